"""The Python API."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
from support import assert_near, exact_copy, leaves, random_state
from torch import nn

import rnnc
from rnnc.language.reserved import MODEL_ATTRIBUTES, MODULE_ATTRIBUTES

STACK = "input 3  lstm(5, num_proj = 2)  gru(4)"
BOTH = "input 3  bidirectional { basic_lstm(4) }"


def make(body):
    return rnnc.compile(f"model Test {{ {body} }}")


def test_matches_nn_lstm(backend):
    model, peer = backend.compile("input 6  rnn: lstm(20, num_proj = 7, forget_bias = 0)"), nn.LSTM(6, 20, proj_size=7)
    order = torch.arange(80).view(4, 20)[[0, 2, 1, 3]].flatten()
    model.rnn.load_state_dict(
        {
            "kernel": torch.cat([peer.weight_ih_l0, peer.weight_hh_l0], 1)[order].t(),
            "bias": (peer.bias_ih_l0 + peer.bias_hh_l0)[order],
            "projection.kernel": peer.weight_hr_l0.t(),
        }
    )
    x = torch.randn(3, 5, 6)
    (y, state), (want, (h, c)) = model(x.to(backend.device)), peer.double()(x.double().transpose(0, 1))
    assert_near([y, state.c, state.h], [want.transpose(0, 1), c[0], h[0]], 1e-5)


def test_steps_add_up_to_a_sequence(backend):
    model, x, reset = backend.compile(f"{STACK} dense(2, tanh)"), backend.randn(2, 4, 3), torch.rand(2, 4) < 0.4
    y, history = model(x, reset=reset, all_states=True)
    state = None
    for t in range(4):
        output, state = model.step(x[:, t], state, reset=reset[:, t])
        assert_near([output, state], [y[:, t], rnnc.map_state(lambda leaf, t=t: leaf[:, t], history)], 1e-5)


def test_left_padding_gives_what_right_padding_does(backend):
    model, x = backend.compile(f"{BOTH} last"), backend.randn(2, 5, 3)
    padded = torch.cat([torch.full_like(x[:, :2], torch.nan), x], 1)
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 0], [0] * 7], dtype=torch.bool)
    got = model(padded, mask=mask)
    assert_near(got, model(x, sequence_length=[3, 0]), 1e-6)
    assert not got[0][1].any()


def test_resets_keep_episodes_apart_in_both_directions(backend):
    model, x = backend.compile(BOTH), backend.randn(1, 5, 3)
    together, _ = model(x, reset=torch.tensor([[True, False, True, False, False]]))
    apart = [torch.cat(pair, 1) for pair in zip(model(x[:, :2])[0], model(x[:, 2:])[0], strict=True)]
    assert_near(together, apart, 1e-6)


@pytest.mark.parametrize("merge", ["none", "sum"])
@pytest.mark.parametrize("lengths", [None, [4, 2, 0]])
def test_last_is_where_each_direction_ends(merge, lengths):
    model = make(f"input 3  bidirectional(merge = {merge}) {{ gru(4) }}  last")
    y, (fw, bw) = model(torch.randn(3, 4, 3), lengths)
    assert_near(y, fw + bw if merge == "sum" else torch.cat([fw, bw], 1), 1e-6)


def test_reverse_reads_each_row_from_its_own_end():
    backward, forward, x = make("input 3  reverse { gru(4) }"), make("input 3  stack { gru(4) }"), torch.randn(1, 5, 3)
    forward.load_state_dict(backward.state_dict())
    assert_near(backward(x, [3])[0][:, :3], forward(x[:, :3].flip(1))[0].flip(1), 1e-6)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_empty_input(shape, backend):
    model = backend.compile(f"{STACK} last")
    state = random_state(model, shape[0])
    y, final = model(backend.randn(*shape, 3), [0] * shape[0], state)
    assert y.shape == (shape[0], 4) and not y.any()
    assert all(torch.equal(a, b) for a, b in zip(leaves(final), leaves(state), strict=True))
    final[1].sum().backward()
    assert torch.equal(state[1].grad, torch.ones_like(state[1]))


def test_partial_and_broadcast_initial_state(backend):
    model, x, h = backend.compile(STACK), backend.randn(3, 2, 3), backend.randn(2, requires_grad=True)
    zeros = model.zero_state(3)
    full = h.detach().expand(3, 2).clone().requires_grad_()
    got = model(x, initial_state=(rnnc.LSTMStateTuple(None, h), None))[0]
    want = model(x, initial_state=(rnnc.LSTMStateTuple(zeros[0].c, full), zeros[1]))[0]
    (got.sum() + want.sum()).backward()
    assert_near([got, h.grad], [want, full.grad.sum(0)], 1e-6)


def test_sizes():
    model = make("input 3  bidirectional { forward { lstm(5, num_proj = 2) } backward { gru(4) } }").double()
    assert model.state_size == (rnnc.LSTMStateTuple(5, 2), 4) and model.output_size == (2, 4)
    zeros = model.zero_state(7)
    assert zeros[0].c.shape == (7, 5) and zeros[1].dtype is torch.float64 and not zeros[0].h.any()


def test_initializers_are_tensorflows():
    model = make("input 100  a: gru(200)  b: lstm(300, use_peepholes = true)").requires_grad_(False)
    for value, fans in [(model.a.gates.kernel, 700), (model.b.kernel, 1700), (model.b.w_f_diag, 600)]:
        assert float(value.abs().max()) == pytest.approx((6 / fans) ** 0.5, rel=0.03)
    assert (model.a.gates.bias == 1).all() and not model.a.candidate.bias.any() and not model.b.bias.any()


def test_numpy_inputs():
    model, x = make(STACK), np.random.default_rng(0).normal(size=(2, 4, 3))[:, ::-1]
    state = rnnc.map_state(lambda zeros: zeros.numpy() + 0.5, model.zero_state(2))
    want = model(torch.tensor(x.copy()).float(), torch.tensor([4, 1]), rnnc.map_state(torch.tensor, state))
    assert_near(model(x, np.array([4, 1], np.uint8), state), want, 0)


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_sixteen_bit_types(dtype, tolerance, backend):
    model, x = backend.compile(STACK).to(backend.needs(dtype)), backend.randn(3, 6, 3).to(dtype)
    got = model(x)
    assert {leaf.dtype for leaf in leaves(got)} == {dtype}
    assert_near(got, exact_copy(model)(x.cpu().double()), tolerance)


def test_state_stays_float32_between_steps(backend):
    backend.needs(torch.bfloat16)
    model = backend.compile("cell c { state h: 1 \n h' = h + x \n output h' } model M { input 1 c }").bfloat16()
    x = torch.tensor([256.0] + [0.25] * 16, device=backend.device).bfloat16().view(1, -1, 1)
    assert float(model(x)[1]) == 260  # in bfloat16, 256 + 0.25 is 256


def test_changed_weights_are_never_stale(backend):
    model, x = backend.compile(STACK), backend.randn(2, 3, 3)
    with torch.no_grad():
        model(x)
        for parameter in model.parameters():
            parameter.data.mul_(-2)
        assert_near(model(x), exact_copy(model)(x.cpu().double()), 1e-5)


def test_nan_in_real_data_stays_in_its_row(backend):
    model, x = backend.compile(STACK), backend.randn(3, 3, 3)
    x[1, 1, 0] = torch.nan
    assert model(x)[0].isnan().any(2).tolist() == [[False] * 3, [False, True, True], [False] * 3]


def test_a_cell_that_kernels_cannot_plan_still_runs(triton_backend):
    spec = (
        "cell c {\n state h: 99 \n old, kept = split(h, 1, 98) \n h' = [kept, x] \n output h' }\n model M { input 1 c }"
    )
    model, x = triton_backend.compile(spec), triton_backend.randn(1, 99, 1)
    with pytest.warns(UserWarning, match=r"PyTorch backend.*<spec>:[34]") as caught:
        model(x), model(x.expand(2, -1, -1))
    assert len(caught) == 1
    assert torch.equal(model(x)[1], x[..., 0])


X = torch.zeros(2, 4, 3)
C = torch.zeros(2, 5)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"inputs": torch.zeros(2, 4, 7)}, ValueError, "shape [B, T, 3], but it has [2, 4, 7]"),
        ({"inputs": torch.zeros(4, 3)}, ValueError, "shape [B, T, 3], but it has [4, 3]"),
        ({"inputs": X.double()}, TypeError, "torch.float32 like the model, but it is torch.float64"),
        ({"inputs": X.to("meta")}, TypeError, "on cpu like the model, but it is on meta"),
        ({"inputs": "text"}, TypeError, "but it is a str"),
        ({"inputs": np.zeros((2, 4, 3), int)}, TypeError, "floating-point numbers"),
        ({"sequence_length": [5, 1]}, ValueError, "from 0 to 4, but one is 5"),
        ({"sequence_length": [-1, 1]}, ValueError, "from 0 to 4, but one is -1"),
        ({"sequence_length": [1.0, 2.0]}, TypeError, "must hold integers"),
        ({"sequence_length": [1]}, ValueError, "shape [2], but it has [1]"),
        ({"sequence_length": (C, C)}, TypeError, "initial_state="),
        ({"sequence_length": [1, 1], "mask": torch.ones(2, 4) > 0}, ValueError, "not both"),
        ({"mask": torch.ones(2, 4)}, TypeError, "torch.bool, but it is torch.float32"),
        ({"reset": torch.ones(4, 2) > 0}, ValueError, "shape [2, 4], but it has [4, 2]"),
        ({"initial_state": ((C, C), None)}, TypeError, "Write rnnc.LSTMStateTuple(c, h)"),
        ({"initial_state": C}, TypeError, "must be (LSTMStateTuple(c=[B, 5], h=[B, 2]), [B, 4]), but it is a Tensor"),
        ({"initial_state": (None,)}, TypeError, "but it is a tuple of 1"),
        ({"initial_state": rnnc.LSTMStateTuple(None, None)}, TypeError, "but it is a LSTMStateTuple"),
        ({"initial_state": (rnnc.LSTMStateTuple(C, C), None)}, ValueError, "initial_state[0].h must have shape [2, 2]"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)) as caught:
        make(STACK)(**{"inputs": X} | arguments)
    assert isinstance(caught.value, rnnc.Error)


@pytest.mark.parametrize(
    "ids, message", [([[20]], "0 to 19, but one is 20"), ([[-1]], "one is -1"), ([[1.0]], "integers")]
)
def test_bad_token_ids(ids, message):
    with pytest.raises(rnnc.Error, match=message):
        make("input ids  embedding(20, 3)  gru(2)")(ids)


def test_other_misuse():
    with pytest.raises(rnnc.InputError, match=r"layers\.0\.bw\.0, which reads the sequence backward"):
        make(BOTH).step(X[:, 0])
    with pytest.raises(rnnc.BackendError, match="did you mean `triton`"):
        rnnc.compile("model M { input 1 gru(1) }", backend="tritn")
    with pytest.raises(rnnc.SpecError, match="did you mean `width`"):
        rnnc.compile("model M(width = 1) { input 1 gru(width) }", widht=2)
    with pytest.raises(rnnc.SpecError, match="defines A, B"):
        rnnc.compile("model A { input 1 gru(1) } model B { input 1 gru(1) }")
    with pytest.raises(rnnc.InputTypeError, match=r"rnnc\.load takes a path"):
        rnnc.compile("tagger.rnn")
    model = make("input 3  rnn: basic_rnn(2)")
    model.rnn.bias = nn.Parameter(torch.zeros(1))
    with pytest.raises(rnnc.InputError, match=r"rnn\.bias must have shape \[2\]"):
        model(X)


def test_copies_and_pickles():
    spec = "cell c(n) { state P(a: 2, b: 2) \n a' = linear(x, b) \n b' = a \n output a' } model M { input 3 c(2) }"
    model = rnnc.compile(spec, precision="ieee")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.precision == "ieee" and next(other.parameters()) is not next(model.parameters())
        assert_near(other(X + 1), model(X + 1), 0)
    state = pickle.loads(pickle.dumps(model.zero_state(2)))
    assert model(X, initial_state=state)[1].a.shape == (2, 2)


def test_explain_names_the_backend_and_the_reason(backend):
    text = backend.compile(BOTH).explain(backend.randn(2, 4, 3))
    assert f"forward: {backend.name}, because it was asked for" in text and "backward: " in text
    assert "torch, because" in make(BOTH).double().explain(X.double())


def test_every_attribute_of_a_model_is_a_reserved_name():
    assert {name for name in dir(make(STACK)) if not name.startswith("_")} <= MODULE_ATTRIBUTES | MODEL_ATTRIBUTES
