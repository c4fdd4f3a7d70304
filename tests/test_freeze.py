"""Frozen models, and the short cut that plain inference takes."""

import copy
import pickle

import pytest
import torch
from support import assert_near, exact_copy, gradients, to_exact

import rnnc

BODIES = [
    "input 3  basic_lstm(16)",
    "input 3 time_major  gru(5)  stack { lstm(7, num_proj = 2, use_peepholes = true) }  dense(2, relu)",
    "input ids  embedding(5, 3)  residual { layer_norm_gru(3) }  dropout(0.5)  last  softmax",
    "input 3  slstm(32, heads = 2)",
    "input 3  bidirectional { min_gru(4) }",
]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("body", BODIES)
@torch.no_grad()
def test_serving_gives_the_same_results(body, frozen, backend):
    model = backend.compile(body).eval()
    exact = exact_copy(model)
    model = model.freeze() if frozen else model
    x = torch.randint(5, (2, 2), device=backend.device) if "ids" in body else backend.randn(2, 2, 3)
    state = None
    for lengths in (None, None, [2, 1], [1, 2]):
        got, want = model(x, lengths, state), exact(to_exact(x), lengths, to_exact(state))
        assert_near(got, want, 1e-5)
        assert repr(rnnc.map_state(torch.numel, got)) == repr(rnnc.map_state(torch.numel, want))
        state = got[1]
    for x_t in () if "bidirectional" in body else (x[0].contiguous(), x[:, 0]):
        assert_near(model.step(x_t, state), exact.step(to_exact(x_t), to_exact(state)), 1e-5)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("order", ["", "time_major"])
@torch.no_grad()
def test_the_short_cut_takes_masks_however_they_lie(order, frozen, backend, monkeypatch):
    model = backend.compile(f"input 3 {order}  dense(4)  bidirectional(merge = concat) {{ gru(5) }}  last")
    exact, x = exact_copy(model), backend.randn(4, 3, 3)
    model = model.freeze() if frozen else model
    flags = torch.rand(6, 8, device=backend.device) < 0.6
    for mask in flags[:4, :3].clone(), flags[1:4, 2:6].t(), flags[0, :3].expand(4, 3):
        padded = torch.where(mask[..., None], x, torch.nan).contiguous()
        want = exact(to_exact(x), mask=mask.cpu())
        with monkeypatch.context() as patch:
            if backend.name != "torch":
                patch.setattr(model._flow, "run", None)  # the general path
            assert_near(model(padded, mask=mask), want, 1e-5)


@pytest.mark.parametrize(
    "lines, frozen",
    [
        ("h' = tanh(linear(x, h, name = z))\n output linear(h', name = y)", False),
        ("h' = 0.5 * h + linear(silu(layer_norm(x, name = a)), name = z)\n output rms_norm(h', name = b)", False),
        ("param a: [1] = 0.3\n h' = sigmoid(a) * h + linear(x, h, name = z)\n output h'", True),
    ],
)
@torch.no_grad()
def test_a_cpu_step_needs_no_pytorch_around_its_loop(lines, frozen, monkeypatch):
    model = rnnc.compile(f"cell c(n) {{ state h: n\n {lines} }}\n model M {{ input 3  c(5) }}")
    exact, x, h = exact_copy(model), torch.randn(2, 3), torch.randn(2, 5)
    model, want = model.freeze() if frozen else model, exact.step(x.double(), h.double())
    monkeypatch.setattr(model._flow, "run", None)  # the general path
    assert_near(model.step(x, h), want, 1e-5)


def test_a_frozen_model_packs_once(backend, monkeypatch):
    if backend.name == "torch":
        pytest.skip("it packs nothing")
    from rnnc.backends.cpu.run import NativeLoop

    model, x = backend.compile("input 3  repeat(2) { gru(3) }").freeze(), backend.randn(2, 3, 3)
    first = model(x), model(x, [3, 1])
    monkeypatch.setattr(*((NativeLoop, "pack", None) if backend.name == "cpu" else ("torch.cat", None)))
    assert_near([model(x), model(x, [3, 1])], first, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.rnn.bias.add_(1),
        lambda model: setattr(model.rnn, "bias", torch.nn.Parameter(torch.ones(2))),
        lambda model: setattr(model, "rnn", copy.deepcopy(model.rnn)),
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: model.double(),
        lambda model: torch.func.functional_call(model, {"rnn.bias": torch.ones(2)}, torch.ones(1, 1, 3)),
    ],
)
def test_changing_a_frozen_model_is_an_error(change):
    model = rnnc.compile("model M { input 3  rnn: basic_rnn(2) }").freeze().to("cpu")
    with pytest.raises(rnnc.InputError, match="frozen"):
        change(model)
        model(torch.ones(1, 1, 3))


def test_a_frozen_model_copies_saves_compiles_and_passes_gradients(tmp_path):
    model, x = rnnc.compile("model M { input 3  gru(4) }"), torch.randn(2, 3, 3, requires_grad=True)
    want = model(x)
    model.freeze().save(tmp_path / "m.rnnc")
    model(x.detach())
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), rnnc.load(tmp_path / "m.rnnc")
    for other in (model, *others, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert_near([other(x), gradients(other(x), [x])], [want, gradients(want, [x], retain_graph=True)], 1e-6)


def test_the_short_cut_still_explains_bad_arguments():
    model, x, h = rnnc.compile("model M { input 3  basic_lstm(4) }").freeze(), torch.zeros(2, 3), torch.zeros(2, 4)
    for arguments in [
        (h,),
        (x.double(),),
        (x, (h, h)),
        (x, rnnc.LSTMStateTuple(h, h[:1])),
        (x, rnnc.LSTMStateTuple(h, 3)),
    ]:
        with pytest.raises(rnnc.Error):
            model.step(*arguments)


def test_the_short_cut_follows_the_batch_the_weights_and_their_dtype(triton_backend):
    model = triton_backend.compile("input 3  gru(4, reset_after = true) basic_lstm(2)")
    for batch, dtype, tolerance in [(2, torch.float32, 1e-5), (5, torch.float32, 1e-5), (5, torch.float16, 3e-3)]:
        for weight in model.to(dtype).parameters():
            weight.data.mul_(-1.1)
        x, exact = triton_backend.randn(batch, 3, 3).to(dtype), exact_copy(model)
        with torch.no_grad():
            (y, state), (exact_y, exact_state) = model(x), exact(to_exact(x))
            got = y, model.step(x[:, 0].clone(), state)
            assert_near(got, (exact_y, exact.step(to_exact(x[:, 0]), exact_state)), tolerance)
