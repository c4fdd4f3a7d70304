"""`rnnc export`: a model as ONNX, in float32 and eval mode, with batch and time left open."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from rnnc.errors import FileError
from rnnc.interop.onnx_cells import Lengths, export_scan
from rnnc.interop.onnx_graph import OnnxGraph, onnx
from rnnc.ir import network as ir
from rnnc.ir.graph import Graph, Type, walk
from rnnc.ir.ops import FUNCTIONS
from rnnc.runtime.artifact import write_whole
from rnnc.runtime.model import Model

_OPSET, _IR_VERSION = 17, 8
_INT64 = onnx.TensorProto.INT64


def export_onnx(model: Model, path: str | os.PathLike[str], *, lengths: bool = False, state: bool = False) -> None:
    """Write `model` as ONNX.

    Its inputs are `inputs`, then with `lengths` an int64 `sequence_length`, then with `state` one input for each leaf
    of the state, named as in `initial_state[0].c`. Its outputs are `outputs` and the leaves, as in `state[0].c`.
    """
    weights = {name: value.detach().cpu().float() for name, value in model._named_weights().items()}
    if sum(value.nbytes for value in weights.values()) >= 1 << 31:
        raise FileError("the weights take 2 GB or more, which is the limit of one ONNX file")
    graph = _Exporter(model._flow.network, weights, model._flow.state.paths, lengths, state).export()
    opsets = [onnx.helper.make_opsetid("", _OPSET)]
    proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="rnnc")
    try:
        write_whole(Path(path), proto.SerializeToString())
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


class _Exporter:
    """Sequences are time-major inside, since ONNX Runtime has no other layout for its recurrent operators."""

    def __init__(
        self, network: ir.Network, weights: Mapping[str, Tensor], paths: list[str], lengths: bool, state: bool
    ):
        self.network, self.weights, self.graph = network, weights, OnnxGraph()
        graph, source = self.graph, network.input
        self.axes: list[int | str] = ["time", "batch"] if network.time_major else ["batch", "time"]
        x = (
            graph.input("inputs", self.axes, _INT64)
            if source.ids
            else graph.input("inputs", [*self.axes, source.width])
        )
        self.x = x if network.time_major else graph.op("Transpose", x, perm=[1, 0] if source.ids else [1, 0, 2])
        self.lengths = self._lengths() if lengths else None
        self.leaves = list(zip(paths, ir.leaves(network.state), strict=True))
        self.initial = iter(
            [graph.input(f"initial_state{path}", ["batch", n]) if state else self._zeros(n) for path, n in self.leaves]
        )
        self.finals: list[str] = []

    def _lengths(self) -> Lengths:
        graph = self.graph
        lengths, zero = graph.input("sequence_length", ["batch"], _INT64), graph.constant(0, np.int64)
        steps = graph.op(
            "Range", zero, graph.op("Squeeze", graph.op("Shape", self.x, end=1)), graph.constant(1, np.int64)
        )
        column = graph.op("Unsqueeze", lengths, graph.integers(1))
        live = graph.op("Less", graph.op("Unsqueeze", steps, graph.integers(1, 2)), column)
        return Lengths(lengths, live, graph.op("Less", zero, column))

    def _zeros(self, width: int) -> str:
        graph = self.graph
        return graph.op(
            "ConstantOfShape",
            graph.op("Concat", graph.op("Shape", self.x, start=1, end=2), graph.integers(width), axis=0),
        )

    def export(self) -> object:
        network, graph = self.network, self.graph
        values: dict[ir.Layer, str] = {network.input: self.x}
        for layer in network.layers:
            values[layer] = self._layer(layer, [values[source] for source in layer.sources])
        outputs: list[tuple[str, str, list[int | str]]] = []
        for number, layer in enumerate(network.outputs):
            is_turned = network.per_step and not network.time_major
            value = graph.op("Transpose", values[layer], perm=[1, 0, 2]) if is_turned else values[layer]
            name = "outputs" if len(network.outputs) == 1 else f"outputs[{number}]"
            outputs.append((name, value, [*(self.axes if network.per_step else ["batch"]), layer.width]))
        outputs += [
            (f"state{path}", final, ["batch", n]) for (path, n), final in zip(self.leaves, self.finals, strict=True)
        ]
        return graph.finish(outputs)

    def _layer(self, layer: ir.Layer, sources: list[str]) -> str:
        graph, x = self.graph, sources[0]
        own = (
            {w.name: self.weights[f"{layer.path}.{w.name}"] for w in layer.weights}
            if isinstance(layer, ir.Weighted)
            else {}
        )
        match layer:
            case ir.Scan():
                y, finals = export_scan(
                    graph, layer, own, x, [next(self.initial) for _ in layer.cell.step.states], self.lengths
                )
                self.finals += finals
                return y
            case ir.Embedding():
                return graph.op("Gather", graph.constant(own["embedding"].numpy()), x)
            case ir.Dense():
                y = graph.op("MatMul", x, graph.constant(own["kernel"].numpy()))
                leaf = Graph().leaf("sequence", "y", Type((layer.width,), per_row=True))
                values = {leaf: graph.op("Add", y, graph.constant(own["bias"].numpy())) if "bias" in own else y}
                graph.compute(walk([result := FUNCTIONS[layer.activation].build(leaf)]), values, y)
                return values[result]
            case ir.Softmax():
                return graph.op("Softmax", x, axis=-1)
            case ir.Join():
                return graph.op("Concat", *sources, axis=-1)
            case ir.Add():
                return graph.op("Add", *sources)
            case ir.ZeroPadding() if self.lengths:
                return graph.op("Where", self.lengths.live, x, graph.constant(0))
            case ir.Last():
                parts = graph.ops(
                    "Split", [x, graph.integers(*(width for width, _ in layer.ends))], len(layer.ends), axis=2
                )
                return graph.op(
                    "Concat",
                    *(self._end(part, first) for part, (_, first) in zip(parts, layer.ends, strict=True)),
                    axis=1,
                )
        return x

    def _end(self, x: str, first: bool) -> str:
        graph = self.graph
        if self.lengths and not first:  # reversing each row's real steps brings its last one to the front
            x, first = graph.op("ReverseSequence", x, self.lengths.lengths, time_axis=0, batch_axis=1), True
        step = graph.op("Gather", x, graph.constant(0 if first else -1, np.int64))
        return graph.op("Where", self.lengths.any_live, step, graph.constant(0)) if self.lengths else step
