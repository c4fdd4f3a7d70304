"""Building an ONNX graph, and spelling IR nodes in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np

from rnnc.interop.optional import require
from rnnc.ir.graph import Node

onnx = require("onnx", "exporting to ONNX")

_DIRECT = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "neg", "less", "min", "max", "abs", "sqrt")},
    **{name: name.capitalize() for name in ("sigmoid", "tanh", "relu", "exp", "log", "erf", "softplus")},
    **{"select": "Where", "matmul": "MatMul"},
}


class OnnxGraph:
    def __init__(self, serials: Iterator[int] | None = None) -> None:
        self._serials = serials or count()
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.inputs: list[Any] = []

    def subgraph(self) -> OnnxGraph:
        return OnnxGraph(self._serials)

    def fresh(self) -> str:
        return f"v{next(self._serials)}"

    def input(self, name: str, shape: Sequence[int | str], type: int = onnx.TensorProto.FLOAT) -> str:
        self.inputs.append(onnx.helper.make_tensor_value_info(name, type, shape))
        return name

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        self.initializers.append(onnx.numpy_helper.from_array(np.array(value, dtype), name := self.fresh()))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def ops(self, op: str, inputs: Sequence[str], outputs: int, **attributes: Any) -> list[str]:
        names = [self.fresh() for _ in range(outputs)]
        self.nodes.append(onnx.helper.make_node(op, inputs, names, **attributes))
        return names

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(op, inputs, 1, **attributes)[0]

    def slice(self, value: str, start: int, stop: int, axis: int = -1) -> str:
        return self.op("Slice", value, self.integers(start), self.integers(stop), self.integers(axis))

    def finish(self, outputs: Iterable[tuple[str, str, Sequence[int | str]]]) -> Any:
        """`outputs` has the name, value and shape of each."""
        results = []
        for name, value, shape in outputs:
            self.nodes.append(onnx.helper.make_node("Identity", [value], [name]))
            results.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return onnx.helper.make_graph(self.nodes, self.fresh(), self.inputs, results, self.initializers)

    def compute(self, nodes: Iterable[Node], values: dict[Node, str], like: str) -> None:
        """Add to `values` those of `nodes` that it lacks. `like` has the leading axes of a per-row value."""
        for node in nodes:
            if node not in values:
                values[node] = self._spell(node, [values[arg] for arg in node.args], like)

    def _spell(self, node: Node, args: list[str], like: str) -> str:
        match node.op:
            case "constant":
                return self.constant(node.attrs[0])
            case "expm1":
                return self.op("Sub", self.op("Exp", *args), self.constant(1))
            case "slice":
                return self.slice(args[0], *node.attrs[1:])
            case "concat":
                return self.op("Concat", *args, axis=-1)
            case "spread":
                shape = self.op("Concat", self.op("Shape", like, end=-1), self.integers(node.type.width), axis=0)
                return self.op("Expand", *args, shape)
            case "sum":
                return self.op("ReduceSum", *args, self.integers(-1))
            case "variance":
                apart = self.op("Sub", *args, self.op("ReduceMean", *args, axes=[-1]))
                return self.op("ReduceMean", self.op("Mul", apart, apart), axes=[-1])
        return self.op(_DIRECT[node.op], *args)
