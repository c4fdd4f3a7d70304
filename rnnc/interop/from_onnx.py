"""The RNN, GRU and LSTM nodes of an ONNX model."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnc.errors import FileError
from rnnc.interop.draft import Draft, block, directed, in_scope, only
from rnnc.interop.layouts import Gates, Part, to_cell
from rnnc.interop.optional import require

OPERATORS = {"RNN": "basic_rnn", "GRU": "gru", "LSTM": "lstm"}
_DEFAULT_FUNCTIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_FUNCTIONS = {"hardsigmoid": "hard_sigmoid", **{name: name for name in ("tanh", "sigmoid", "relu", "softplus", "elu")}}
_PLUMBING = {
    *("Constant", "Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Concat", "Slice", "Split"),
    *("Shape", "Gather", "Mul", "Add", "Dropout", "ConstantOfShape", "Expand"),
}


class _Graph:
    def __init__(self, path: Path) -> None:
        self.onnx = require("onnx", "reading an ONNX file")
        self.model = self.onnx.load(path, format="protobuf")
        self.makers = {name: node for node in self.model.graph.node for name in node.output}
        self.constants = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.used: set[str] = set()

    def evaluate(self, name: str, given: dict[str, Any]) -> Any:
        """The value called `name`, if rearranging constants and `given` makes it. Otherwise None."""
        needed, pending = set(), [name]
        while pending:
            if not (current := pending.pop()) or current in needed or current in given:
                continue
            needed.add(current)
            if current not in self.constants:
                if current not in self.makers or self.makers[current].op_type not in _PLUMBING:
                    return None
                pending += self.makers[current].input
        helper = self.onnx.helper
        nodes = [node for node in self.model.graph.node if needed.intersection(node.output)]
        inputs, outputs = ([helper.make_empty_tensor_value_info(n) for n in names] for names in (given, [name]))
        graph = helper.make_graph(
            nodes, "part", inputs, outputs, [self.constants[n] for n in needed & self.constants.keys()]
        )
        evaluator = require("onnx.reference", "reading an ONNX file").ReferenceEvaluator
        self.used |= needed
        return evaluator(helper.make_model(graph, opset_imports=self.model.opset_import)).run(None, given)[0]

    def attributes(self, node: Any) -> dict[str, Any]:
        return {attribute.name: self.onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}

    def sizes(self, name: str) -> list[int]:
        """A value's shape, with small numbers for the sizes that are left open."""
        graph = self.onnx.shape_inference.infer_shapes(self.model).graph
        known = [value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info) if value.name == name]
        return [dim.dim_value or 3 + axis for axis, dim in enumerate(known[0])] if known and known[0] else [3, 4]


def draft_from_onnx(path: Path, scope: str | None) -> Draft:
    graph = _Graph(path)
    nodes = [node for node in graph.model.graph.node if node.op_type in OPERATORS and in_scope(_label(node), scope)]
    only(map(_label, nodes[:1]), scope)
    draft, layout = Draft(), graph.attributes(nodes[0]).get("layout", 0)
    for below, node in zip([None, *nodes], nodes, strict=False):
        part, features = _layer(graph, node, draft)
        draft.input = draft.input or f"{features}{' time_major' * (not layout)}"
        draft.parts.append(part)
        if below is not None and not _feeds(graph, below, node):
            only(map(_label, nodes), scope)
    draft.notes.append("The outputs of two directions are joined along the last axis, and the state has c before h.")
    taken = graph.used | {name for node in nodes for name in node.output}
    others = (node for node in graph.model.graph.node if taken.isdisjoint(node.output) and node.op_type != "Constant")
    draft.skipped = [f"{_label(node)} ({node.op_type})" for node in others]
    return draft


def _label(node: Any) -> str:
    return str(node.name or next(filter(None, node.output)))


def _feeds(graph: _Graph, below: Any, node: Any) -> bool:
    """Whether `node` reads exactly what `below` gives. Tried on numbers, since there are many ways to write it."""
    attributes, (first, second, *_) = graph.attributes(below), graph.sizes(below.input[0])
    directions, width, *_ = graph.evaluate(below.input[2], {}).transpose(0, 2, 1).shape
    y = np.random.default_rng(0).normal(size=(first, second, directions, width)).astype(np.float32)
    got = graph.evaluate(node.input[0], {below.output[0]: y if attributes.get("layout") else y.transpose(0, 2, 1, 3)})
    same_call = attributes.get("layout", 0) == graph.attributes(node).get("layout", 0)
    same_call &= [*filter(None, below.input[4:5])] == [*filter(None, node.input[4:5])]
    return bool(same_call and got is not None and np.array_equal(got, y.reshape(first, second, -1)))


def _layer(graph: _Graph, node: Any, draft: Draft) -> tuple[Part, int]:
    attributes, kind = graph.attributes(node), OPERATORS[node.op_type]
    if "clip" in attributes or attributes.get("input_forget"):
        raise FileError(f"{_label(node)} has clip or input_forget, which no built-in cell has (clip is not cell_clip)")
    names = dict(zip(["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"], node.input, strict=False))
    values: dict[str, Tensor] = {}
    for role in (role for role in ("W", "R", "B", "P") if names.get(role)):
        if (value := graph.evaluate(names[role], {})) is None:
            raise FileError(f"the weights {role} of {_label(node)} are not constants of the model")
        values[role] = torch.tensor(value)
    if names.get("sequence_lens"):
        draft.notes.append("Pass the model's sequence_lens as `sequence_length`.")
    if names.get("initial_h") or names.get("initial_c"):
        draft.notes.append("Pass the model's initial_h and initial_c as `initial_state`, unless they are zeros.")

    cells = []
    for side, functions in enumerate(_functions(node, attributes, len(values["W"]))):
        gates = Gates(
            "onnx", values["W"][side].t(), values["R"][side].t(), *(values["B"][side].chunk(2) if "B" in values else ())
        )
        options: dict[str, Any] = {"activation": functions[-1]} | (
            {"recurrent_activation": functions[0]} if functions[1:] else {}
        )
        options |= {"reset_after": True} if attributes.get("linear_before_reset") else {}
        peepholes = (
            dict(zip(["w_i_diag", "w_o_diag", "w_f_diag"], values["P"][side].chunk(3), strict=True))
            if "P" in values
            else {}
        )
        cells.append(to_cell(kind, gates, peepholes, **options, **{"use_peepholes": True} if peepholes else {}))
    part = block("reverse", cells) if attributes.get("direction") == b"reverse" else directed(cells)
    return part, values["W"].shape[2]


def _functions(node: Any, attributes: dict[str, Any], directions: int) -> list[list[str]]:
    defaults = _DEFAULT_FUNCTIONS[node.op_type]
    names = [name.decode().lower() for name in attributes.get("activations", [])] or defaults * directions
    usual = {"activation_alpha": {"hardsigmoid": 0.2, "elu": 1.0}, "activation_beta": {"hardsigmoid": 0.5}}
    for attribute, by_name in usual.items():
        given, expected = attributes.get(attribute, []), [by_name[name] for name in names if name in by_name]
        if not np.allclose(given[: len(expected)], expected[: len(given)]):
            raise FileError(f"{_label(node)} has an {attribute} that the language's functions do not")
    sides = [names[side * len(defaults) : (side + 1) * len(defaults)] for side in range(directions)]
    if not _FUNCTIONS.keys() >= set(names) or any(len(set(side[1:])) > 1 for side in sides):
        raise FileError(f"no built-in cell has the activations {', '.join(names)} of {_label(node)}")
    return [[_FUNCTIONS[name] for name in side] for side in sides]
