"""A scan in ONNX: a standard operator where the cell is one, and else Scan. Sequences are [T, B, n] here."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rnnc.backends.torch.run import evaluate
from rnnc.interop.layouts import from_cell
from rnnc.interop.onnx_graph import OnnxGraph, onnx
from rnnc.ir.network import Scan
from rnnc.ir.step import INPUT, LIVE, OUTPUT, weight_key
from rnnc.passes import Variant, lower

_STANDARD = {
    "basic_rnn": ("RNN", "basic_rnn"),
    "gru": ("GRU", "gru"),
    "lstm": ("LSTM", "lstm"),
    "basic_lstm": ("LSTM", "lstm"),
}


@dataclass(frozen=True)
class Lengths:
    lengths: str
    live: str
    """Bool [T, B, 1]."""
    any_live: str
    """Bool [B, 1]."""


def export_scan(
    graph: OnnxGraph, scan: Scan, weights: Mapping[str, Tensor], x: str, initial: list[str], lengths: Lengths | None
) -> tuple[str, list[str]]:
    """The outputs and the final states."""
    cell, options = scan.cell, scan.cell.options
    functions = [options.get("recurrent_activation", "sigmoid"), options.get("activation")]
    is_plain = options.get("num_proj") is None and options.get("cell_clip") is None
    if cell.is_builtin and cell.name in _STANDARD and is_plain and {"sigmoid", "tanh", "relu"} >= set(functions):
        return _standard(graph, scan, weights, x, initial, lengths, [str(name).capitalize() for name in functions])
    return _general(graph, scan, weights, x, initial, lengths)


def _standard(
    graph: OnnxGraph,
    scan: Scan,
    weights: Mapping[str, Tensor],
    x: str,
    initial: list[str],
    lengths: Lengths | None,
    functions: list[str],
) -> tuple[str, list[str]]:
    (operator, kind), options = _STANDARD[scan.cell.name], scan.cell.options
    gates = from_cell(kind, weights, scan.cell.input_width, float(options.get("forget_bias") or 0), "onnx")
    tensors = [gates.input.t(), gates.recurrent.t(), torch.cat([gates.input_bias, gates.recurrent_bias])]  # type: ignore[list-item]
    inputs = [x, *(graph.constant(tensor[None].numpy()) for tensor in tensors)]
    inputs.append(graph.op("Cast", lengths.lengths, to=onnx.TensorProto.INT32) if lengths else "")
    inputs += [graph.op("Unsqueeze", state, graph.integers(0)) for state in reversed(initial)]
    if options.get("use_peepholes"):
        inputs.append(graph.constant(torch.cat([weights[f"w_{gate}_diag"] for gate in "iof"])[None].numpy()))
    attributes: dict[str, object] = {"hidden_size": scan.width, "direction": "reverse" if scan.backward else "forward"}
    attributes["activations"] = {"RNN": functions[1:], "GRU": functions, "LSTM": [*functions, functions[1]]}[operator]
    attributes |= {"linear_before_reset": 1} if options.get("reset_after") else {}
    y, *states = graph.ops(operator, inputs, 1 + len(initial), **attributes)
    finals = [graph.op("Squeeze", state, graph.integers(0)) for state in reversed(states)]
    if lengths:  # the standard does not say what a row of length 0 returns
        finals = [graph.op("Where", lengths.any_live, *pair) for pair in zip(finals, initial, strict=True)]
    return graph.op("Squeeze", y, graph.integers(1)), finals


def _general(
    graph: OnnxGraph, scan: Scan, weights: Mapping[str, Tensor], x: str, initial: list[str], lengths: Lengths | None
) -> tuple[str, list[str]]:
    program, _ = lower(scan.cell.step, Variant(masked=lengths is not None))
    loop, nodes = program.loop, [*program.before, *program.loop.body, *program.after]
    tensors = {weight_key(index): weights[weight.name] for index, weight in enumerate(scan.weights)}
    fixed = [arg for node in nodes if node.type.per_row for arg in node.args if not arg.type.per_row]
    values = {
        node: graph.constant(value.numpy(), value.numpy().dtype) for node, value in evaluate(fixed, tensors).items()
    }
    sequences = {INPUT: x, LIVE: lengths.live if lengths else ""}
    values |= {leaf: sequences[key] for key, leaf in program.inputs.items() if key in sequences}
    graph.compute((node for node in program.before if node.type.per_row), values, x)

    body, inside = graph.subgraph(), dict(values)
    reads = [read for read in loop.reads if read.type.per_row]
    for node in (*(state.value for state in loop.states), *reads):
        type = onnx.TensorProto.BOOL if node.type.boolean else onnx.TensorProto.FLOAT
        inside[node] = body.input(body.fresh(), ["batch", node.type.width], type)
    scanned = [values[read] for read in reads]
    if not scanned:  # Scan takes its length from its inputs
        scanned = [x]
        body.input(body.fresh(), ["batch", scan.cell.input_width])
    for node in loop.body:  # a value from before the loop has a time axis, so the loop makes its own
        if node.type.per_row:
            inside.pop(node, None)
    body.compute((node for node in loop.body if node.type.per_row), inside, inside[loop.states[0].value])
    results = [*(state.next for state in loop.states), *(write.value for write in loop.writes)]
    directions = {"scan_input_directions": [int(scan.backward)] * len(scanned)}
    directions |= {"scan_output_directions": [int(scan.backward)] * len(loop.writes)} if loop.writes else {}
    inner = body.finish((body.fresh(), inside[node], ["batch", node.type.width]) for node in results)
    outputs = graph.ops(
        "Scan", [*initial, *scanned], len(results), body=inner, num_scan_inputs=len(scanned), **directions
    )

    values |= zip((write.value for write in loop.writes), outputs[len(initial) :], strict=True)
    graph.compute((node for node in program.after if node.type.per_row), values, x)
    return values[program.results[OUTPUT]], outputs[: len(initial)]
