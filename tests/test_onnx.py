"""ONNX in both directions, against ONNX Runtime and the onnx package's own node cases."""

import importlib
import random
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from random_specs import random_spec
from support import ROOT, assert_near, leaves, random_state

import rnnc

ROLES = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]


def run_onnx(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return [torch.tensor(value) for value in onnxruntime.InferenceSession(path, options).run(None, feed)]


def save_node(path, node, values):
    """With the weights as constants, as in any trained model. Returns what is left to feed."""
    weights = [name for name, role in zip(node.input, ROLES, strict=False) if name and role in "WRBP"]
    feed = {name: value for name, value in values.items() if name not in weights}
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for n, v in feed.items()
    ]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output if name]
    graph = helper.make_graph([node], "g", inputs, outputs, [numpy_helper.from_array(values[n], n) for n in weights])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return feed


def run_imported(path, node, values):
    """The node's outputs, in ONNX's layouts."""
    model, given = (
        rnnc.import_model(path).model,
        {role: values.get(name) for role, name in zip(ROLES, node.input, strict=False)},
    )
    layout, directions = any(a.name == "layout" and a.i for a in node.attribute), len(given["W"])
    roles = ["initial_c", "initial_h"] if node.op_type == "LSTM" else ["initial_h"]
    initial = [
        None if given.get(r) is None else given[r].take(d, int(layout)) for d in range(directions) for r in roles
    ]
    y, state = model(given["X"], given.get("sequence_lens"), model._flow.state.nest(iter(initial)))
    y, finals = (
        y.unflatten(2, (directions, -1)),
        [torch.stack(leaves(state)[n :: len(roles)], int(layout)) for n in range(len(roles))],
    )
    results = [y if layout else y.transpose(1, 2), *reversed(finals)]
    return [result for result, name in zip(results, node.output, strict=False) if name]


def node_cases():
    from onnx.backend.test.case import node

    for name in ("rnn", "gru", "lstm"):
        importlib.import_module(f"{node.__name__}.{name}")
    return [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in ("RNN", "GRU", "LSTM")]


@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_the_onnx_packages_node_cases(case, tmp_path):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    values = dict(zip(filter(None, node.input), inputs, strict=True))
    save_node(tmp_path / "m.onnx", node, values)
    assert_near(run_imported(tmp_path / "m.onnx", node, values), [torch.tensor(y) for y in outputs], 1e-5)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    "operator, attributes",
    [
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Relu"]}),
    ],
)
def test_random_weights_against_onnx_runtime(operator, attributes, direction, tmp_path):
    rng, sides, gates = (
        np.random.default_rng(0),
        1 + (direction == "bidirectional"),
        {"RNN": 4, "GRU": 12, "LSTM": 16}[operator],
    )
    shapes = [
        (5, 2, 3),
        (sides, gates, 3),
        (sides, gates, 4),
        (sides, 2 * gates),
        (),
        (sides, 2, 4),
        (sides, 2, 4),
        (sides, 12),
    ]
    roles = ROLES if operator == "LSTM" else ROLES[:6]
    values = {role: rng.normal(0, 0.5, shape).astype(np.float32) for role, shape in zip(roles, shapes, strict=False)}
    values["sequence_lens"] = np.array([5, 2], np.int32)
    attributes = {name: value * sides if name == "activations" else value for name, value in attributes.items()}
    node = helper.make_node(
        operator, roles, ["y", "h", "c"][: 2 + (operator == "LSTM")], hidden_size=4, direction=direction, **attributes
    )
    feed = save_node(path := tmp_path / "m.onnx", node, values)
    assert_near(run_imported(path, node, values), run_onnx(path, feed), 1e-5)

    node.attribute.append(helper.make_attribute("clip", 1.0))
    save_node(path, node, values)
    with pytest.raises(rnnc.FileError, match="clip is not cell_clip"):
        rnnc.import_model(path)


def test_a_stack_that_pytorch_exported_and_one_with_a_layer_between(tmp_path):
    class Interrupted(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high = torch.nn.GRU(3, 3), torch.nn.GRU(3, 3)

        def forward(self, x):
            return self.high(2 * self.low(x)[0])[0]

    stack, x = torch.nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)
    with warnings.catch_warnings(action="ignore"):
        for name, module in [("stack", stack), ("interrupted", Interrupted())]:
            torch.onnx.export(module, (x,), tmp_path / f"{name}.onnx", dynamo=False)
    assert_near(rnnc.import_model(tmp_path / "stack.onnx").model(x)[0], stack(x)[0], 1e-5)
    with pytest.raises(rnnc.FileError, match="choose one with --scope"):
        rnnc.import_model(tmp_path / "interrupted.onnx")


def assert_exports(model, path, full):
    network = model._flow.network
    rnnc.export_onnx(model, path, lengths=full, state=full)
    onnx.checker.check_model(path, full_check=True)
    for batch, length in [(3, 4), (1, 7)]:
        shape = (length, batch) if network.time_major else (batch, length)
        x = torch.randint(5, shape) if network.input.ids else torch.randn(*shape, network.input.width)
        lengths, state = (torch.tensor([2, 0, 4][:batch]), random_state(model, batch)) if full else (None, None)
        feed = {"inputs": x.numpy()}
        if full:
            feed |= {
                f"initial_state{p}": leaf.detach().numpy()
                for p, leaf in zip(model._flow.state.paths, leaves(state), strict=True)
            }
            feed["sequence_length"] = lengths.numpy()
        assert_near(run_onnx(path, feed), model.eval()(x, lengths, state), 2e-5)
    return [node.op_type for node in onnx.load(path).graph.node if node.op_type in ("RNN", "GRU", "LSTM", "Scan")]


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    "body, operators",
    [
        ("input ids  embedding(5, 3)  bidirectional { basic_lstm(4) }  last  dense(2, gelu)  softmax", "LSTM LSTM"),
        (
            "input 3 time_major  gru(4)  reverse { gru(2, reset_after = true) }  basic_rnn(2, relu, false)",
            "GRU GRU RNN",
        ),
        ("input 3  residual { lstm(3, use_peepholes = true, forget_bias = 2) }  dropout(0.5)", "LSTM"),
        ("input 3  bidirectional { lstm(4, num_proj = 2, cell_clip = 0.3) }", "Scan Scan"),
        ("input 3  layer_norm_lstm(8, recurrent_dropout = 0.5)  slstm(4, heads = 2)  sru(4)  last", "Scan Scan Scan"),
    ],
)
def test_export(body, operators, full, tmp_path):
    model = rnnc.compile(f"model M {{ {body} }}")
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    assert assert_exports(model, tmp_path / "m.onnx", full) == operators.split()


@pytest.mark.filterwarnings("ignore:rnnc runs a layer")
@pytest.mark.parametrize("seed", range(40))
def test_export_of_random_cells(seed, tmp_path):
    spec = random_spec(random.Random(seed))
    print(spec)
    assert "Scan" in assert_exports(rnnc.compile(spec, backend="torch"), tmp_path / "m.onnx", seed % 2 > 0)


def test_a_cell_that_shadows_a_builtin_is_exported_as_itself(tmp_path):
    cell = "cell gru(num_units, activation = tanh) { state h: num_units \n h' = activation(linear(x, h)) \n output h' }"
    assert assert_exports(rnnc.compile(f"{cell} model M {{ input 2 gru(3) }}"), tmp_path / "m.onnx", False) == ["Scan"]


def test_export_from_the_command_line(cli):
    model = rnnc.load(ROOT / "specs" / "tagger.rnn")
    model.save("tagger.rnnc")
    assert "tagger.onnx" in cli("export", "tagger.rnnc")
    assert_near(run_onnx("tagger.onnx", {"inputs": np.array([[1, 2]])}), model([[1, 2]]), 1e-5)
    assert "random ones would replace" in cli("export", ROOT / "specs" / "tagger.rnn", "-o", "tagger.onnx", status=1)
