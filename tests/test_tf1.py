"""rnnc.tf1 against results recorded from TensorFlow."""

import copy

import pytest
import torch
from recorded import ALL_CASES, Recorded, nesting, tree
from support import assert_near, leaves

import rnnc
from rnnc import tf1


def make(description, case):
    arguments = dict(description["args"])
    if "cells" in description:
        arguments["cells"] = [make(inner, case) for inner in description["cells"]]
    if "cell" in description:
        arguments["cell"] = make(description["cell"], case)
    if "activation" in arguments:
        arguments["activation"] = getattr(torch, arguments["activation"])
    cell = getattr(tf1, description["class"])(**arguments)
    assert (cell.state_size, cell.output_size) == (tree(description["state_size"], int), description["output_size"])
    if variables := {role.replace("/", "."): key for role, key in description.get("variables", {}).items()}:
        cell.load_state_dict({name: case.tensor(key) for name, key in variables.items()})
        case.tensors |= {key: cell.get_parameter(name) for name, key in variables.items()}
    return cell


@pytest.mark.parametrize("name", [name for name in ALL_CASES if not name.startswith("keras")])
def test_values_nesting_and_gradients(name):
    case = Recorded(name, requires_grad=True)
    model, state, x = case.model, case["initial_state"], case["inputs"]
    x = case.tensor(model["embedding"]["variable"])[x] if model["embedding"] else x
    x, driver = list(x) if case.driver.startswith("static") else x, getattr(tf1, case.driver, None)
    arguments = {"sequence_length": case["sequence_length"], **model["driver"]["args"]}
    if case.driver == "cell_call":
        got = make(model["cell"], case)(x, state)
    elif "cell" in model:
        got = driver(make(model["cell"], case), x, initial_state=state, **arguments)
    else:
        plural = "s" * ("cells_fw" in model)
        for side, initial in zip(("fw", "bw"), state or (None, None), strict=True):
            cells = model[f"cell{plural}_{side}"]
            arguments[f"cell{plural}_{side}"] = [make(cell, case) for cell in cells] if plural else make(cells, case)
            arguments[f"initial_state{plural}_{side}"] = initial
        outputs, *states = driver(inputs=x, **arguments)
        got = outputs, states[0] if len(states) == 1 else tuple(states)
    keys = tree(case.json["outputs"], str), tree(case.json["final_state"], str)
    assert nesting(got) == nesting(keys)
    results = dict(zip(leaves(keys), leaves(got), strict=True))
    if head := model["head"]:
        y = torch.cat(leaves(got[0]), -1)[:, -1 if head["steps"] == "last" else slice(None)]
        if head.get("dense_units"):
            y = y @ case.tensor(head["variables"]["kernel"]) + case.tensor(head["variables"]["bias"])
        results[case.json["head_output"]] = y.softmax(-1) if head["softmax"] else y
    case.assert_values(results)
    case.assert_gradients(results)


def test_weights_are_made_at_the_first_call_and_can_be_shared():
    cell = tf1.GRUCell(4, kernel_initializer=torch.nn.init.zeros_)
    stack = tf1.MultiRNNCell([cell] * 3)
    assert not list(stack.parameters())
    outputs, state = tf1.dynamic_rnn(stack, torch.randn(2, 3, 4), initial_state=stack.zero_state(2, torch.float32))
    assert outputs.shape == (2, 3, 4) and len(state) == 3 and len(list(stack.parameters())) == 4
    assert not cell.gates.kernel.any() and cell.gates.bias.all()
    assert_near(tf1.dynamic_rnn(copy.deepcopy(stack), torch.ones(2, 3, 4))[0], outputs, 0)
    with pytest.raises(rnnc.InputError, match="make a new one for each layer"):
        tf1.dynamic_rnn(tf1.MultiRNNCell([tf1.GRUCell(4)] * 2), torch.randn(2, 3, 5))


def test_a_cell_can_be_moved_before_its_first_call():
    cell = tf1.BasicLSTMCell(2).double()
    assert cell(torch.ones(1, 3).double(), cell.zero_state(1))[0].dtype is cell.kernel.dtype is torch.float64


def test_bad_input_is_treated_as_tensorflow_treats_it():
    cell, x = tf1.BasicLSTMCell(2), torch.randn(2, 3, 4)
    assert_near(tf1.dynamic_rnn(cell, x, [9, -1]), tf1.dynamic_rnn(cell, x, [3, 0]), 0)
    with pytest.raises(ValueError, match="from 0 to 3"):
        tf1.bidirectional_dynamic_rnn(cell, cell, x, [9, 1])
    with pytest.raises(TypeError, match="LSTMStateTuple"):
        tf1.dynamic_rnn(cell, x, initial_state=tuple(cell.zero_state(2)))
    with pytest.raises(TypeError, match="one of torch's"):
        tf1.BasicRNNCell(2, activation=lambda x: x)


@pytest.mark.parametrize("variational", [False, True])
def test_dropout_wrapper(variational):
    def run(cell, **probabilities):
        return tf1.dynamic_rnn(tf1.DropoutWrapper(cell, **probabilities, variational_recurrent=variational), x)

    cell, x = tf1.BasicLSTMCell(300), torch.randn(2, 3, 4)
    plain, dropped = run(cell)[0], run(cell, output_keep_prob=0.8)[0]
    kept = dropped != 0
    assert_near(dropped[kept], plain[kept] / 0.8, 1e-6)
    assert float(kept.float().mean()) == pytest.approx(0.8, abs=0.07)
    assert bool((kept == kept[0, 0]).all()) == variational

    outputs, state = run(cell, state_keep_prob=0.5)
    assert outputs.all() and state.c.all() and torch.equal(state.h[0] == 0, state.h[1] == 0) == variational
    assert_near(state.h, outputs[:, -1] * 2 * (state.h != 0), 1e-6)
    assert not run(tf1.BasicLSTMCell(300, state_is_tuple=False), state_keep_prob=0.5)[1][:, :300].all()
    assert not torch.equal(run(cell, input_keep_prob=0.01)[0], plain)
