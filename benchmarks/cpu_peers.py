"""The contenders of the CPU benchmark. Each runs in a process of its own, where no other thread pool competes."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cells import CELLS
from torch import nn

import rnnc
from rnnc.bench.compare import error_against_float64, inference_call, outputs_of, training_call
from rnnc.bench.peers import eager_loop
from rnnc.bench.timing import Call

CUSTOM = CELLS + (Path(__file__).parent.parent / "specs" / "custom_cell.rnn").read_text()
CALLS = {"lstm": "basic_lstm({})", "gru": "gru({}, reset_after = true)"}


@dataclass(frozen=True)
class Row:
    cell: str
    """`lstm`, `gru`, or a call in the spec language with {} for its width."""
    batch: int
    steps: int
    features: int
    width: int
    training: bool = False
    ragged: bool = False
    extra: str = ""
    """`reset` or `all_states`, as an argument of the call."""

    def input(self) -> torch.Tensor:
        return torch.randn(self.steps, self.batch, self.features)

    def lengths(self) -> torch.Tensor:
        return torch.randint(1, self.steps + 1, (self.batch,), generator=torch.Generator().manual_seed(0))

    def model(self) -> rnnc.Model:
        call = CALLS.get(self.cell, self.cell).format(self.width)
        return rnnc.compile(f"{CUSTOM} model M {{ input {self.features} time_major {call} }}", model="M").train(
            self.training
        )

    def call(self, forward: Any, module: nn.Module) -> Call:
        return training_call(forward, module, self.input()) if self.training else inference_call(forward, self.input())


def with_rnnc(row: Row, frozen: bool = True) -> Call:
    model, arguments = row.model(), {"sequence_length": row.lengths()} if row.ragged else {}
    if row.extra:
        arguments[row.extra] = torch.rand(row.steps, row.batch) < 0.05 if row.extra == "reset" else True
    # A norm amplifies rounding from step to step in any float32 implementation, so few steps are checked.
    x = row.input()[: row.steps if arguments else 8]
    assert error_against_float64(copy.deepcopy(model), x, row.training, **arguments) < 1e-5, row
    if row.training or not frozen:
        return row.call(outputs_of(model, **arguments), model)
    model.freeze()
    if row.steps == 1:
        x, state = row.input()[0], model.zero_state(row.batch)
        return lambda: model.step(x, state)
    x = row.input()
    return lambda: model(x, **arguments)


def _torch_cell(row: Row) -> nn.Module:
    return (nn.LSTMCell if row.cell == "lstm" else nn.GRUCell)(row.features, row.width)


def with_torch(row: Row, library: Any = nn) -> Call:
    if row.steps == 1 and library is nn:
        cell = _torch_cell(row).requires_grad_(False)
        x = row.input()[0]
        state = cell(x)
        return lambda: cell(x, state)
    module, lengths = getattr(library, row.cell.upper())(row.features, row.width), row.lengths()
    if not row.ragged:
        return row.call(outputs_of(module), module)
    packed = nn.utils.rnn.pack_padded_sequence(row.input(), lengths, enforce_sorted=False)
    return inference_call(lambda _: module(packed), packed.data)


def _by_steps(row: Row, step: Callable[..., Any], module: nn.Module) -> Call:
    """As a decoder or an agent runs a cell. `step(x, state, reset)` gives the output and the state."""
    resets = torch.rand(row.steps, row.batch) < 0.05 if row.extra == "reset" else [None] * row.steps

    def forward(x: torch.Tensor) -> list[torch.Tensor]:
        state, outputs = None, []
        for x_t, reset in zip(x, resets, strict=True):
            y, state = step(x_t, state, reset)
            outputs.append(y)
        return [torch.stack(outputs)]

    return row.call(forward, module)


def with_steps(row: Row) -> Call:
    model = row.model()
    return _by_steps(row, lambda x, state, reset: model.step(x, state, reset=reset), model)


def with_cell(row: Row) -> Call:
    cell = _torch_cell(row)

    def step(x: torch.Tensor, state: Any, reset: torch.Tensor | None) -> Any:
        if state is not None and reset is not None:
            kept = ~reset[:, None]
            state = (state[0] * kept, state[1] * kept) if row.cell == "lstm" else state * kept
        state = cell(x, state)
        return state[0] if row.cell == "lstm" else state, state

    return _by_steps(row, step, cell)


def with_loop(row: Row, wrap: Callable[[Any], Any] = lambda step: step) -> Call:
    torch.compiler.reset()
    loop = eager_loop(row.model(), wrap).train(row.training)
    return row.call(loop, loop)


def _onnx(row: Row) -> tuple[bytes, dict[str, np.ndarray]]:
    """One standard node, with state in and out, as a streaming program would use it."""
    from onnx import TensorProto, helper, numpy_helper

    gates, states = (4, ["h", "c"]) if row.cell == "lstm" else (3, ["h"])
    shapes = {
        "W": (gates * row.width, row.features),
        "R": (gates * row.width, row.width),
        "B": (2 * gates * row.width,),
    }
    weights = [
        numpy_helper.from_array((torch.randn(1, *shape) / row.width**0.5).numpy(), name)
        for name, shape in shapes.items()
    ]
    feed = {"x": row.input().numpy()} | {name: np.zeros((1, row.batch, row.width), np.float32) for name in states}
    outputs = ["y", *(f"{name}_final" for name in states)]
    options = {"linear_before_reset": 1} if row.cell == "gru" else {}
    node = helper.make_node(row.cell.upper(), ["x", *shapes, "", *states], outputs, hidden_size=row.width, **options)
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, value.shape) for name, value in feed.items()]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph([node], "rnn", inputs, results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString(), feed


def with_onnxruntime(row: Row) -> Call:
    import onnxruntime

    (model, feed), options = _onnx(row), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def with_openvino(row: Row) -> Call:
    sys.modules["openvino.tools.ovc"] = None  # the model converter, which reports to its maker when it is imported
    import openvino

    (model, feed), core = _onnx(row), openvino.Core()
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": 1}
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)


CONTENDERS: dict[str, Callable[[Row], Call]] = {
    "rnnc": with_rnnc,
    "rnnc, not frozen": lambda row: with_rnnc(row, frozen=False),
    "rnnc.nn": lambda row: with_torch(row, rnnc.nn),
    "torch.nn": with_torch,
    "rnnc step()": with_steps,
    "torch.nn cell": with_cell,
    "ONNX Runtime": with_onnxruntime,
    "OpenVINO": with_openvino,
    "eager loop": with_loop,
    "compiled cell": lambda row: with_loop(row, lambda step: torch.compile(step, dynamic=False)),
}
