"""The generated function that takes a call past the general path's Python."""

import pytest
import torch
from support import assert_near, exact_copy, random_state, to_exact
from torch.utils.checkpoint import checkpoint

import rnnc

MODES = ["training", "inference", "frozen"]


def prepared(model, mode, backend, monkeypatch):
    """Such that the general path fails, wherever there is a short cut."""
    if backend.name != "torch" or mode == "training":
        monkeypatch.setattr(model._flow, "run", None)
    return model.freeze() if mode == "frozen" else model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", ["", "time_major"])
def test_resets_in_both_directions(order, mode, backend, monkeypatch):
    model = backend.compile(f"input 3 {order}  bidirectional {{ basic_rnn(2) }}")
    exact, x, reset = exact_copy(model), backend.randn(4, 3, 3), (torch.rand(3, 4) < 0.4).t()
    cases = [(mask, exact(to_exact(x), mask=mask, reset=reset)) for mask in (None, torch.rand(4, 3) < 0.7)]
    model = prepared(model, mode, backend, monkeypatch)
    for mask, want in cases:
        with torch.set_grad_enabled(mode == "training"):
            assert_near(model(x, mask=mask, reset=reset), want, 1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("body", ["basic_lstm(4)", "time_major  lstm(4, num_proj = 2)  gru(3)  dense(2)"])
def test_a_step_resets_its_rows(body, mode, backend, monkeypatch):
    model = backend.compile(f"input 3 {body}")
    exact, x = exact_copy(model), backend.randn(3, 5, 3)[:, 2]
    state = rnnc.map_state(lambda leaf: leaf.detach().expand(3, -1), random_state(model, 1))
    ended = torch.tensor([[0, 1], [1, 1], [0, 1]]).bool()[:, 0]
    want = exact.step(to_exact(x), rnnc.map_state(lambda leaf: leaf * ~ended[:, None], to_exact(state)))
    model = prepared(model, mode, backend, monkeypatch)
    for reset in ended, ended.to(backend.device), ended.tolist():
        with torch.set_grad_enabled(mode == "training"):
            assert_near(model.step(x, state, reset=reset), want, 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_autocast_and_all_states(mode, triton_backend, monkeypatch):
    model = triton_backend.compile("input 3  dense(4)  basic_lstm(4)")
    exact, x = exact_copy(model), triton_backend.randn(2, 3, 3)
    want = exact(to_exact(x), all_states=True)
    step = exact.step(to_exact(x[:, 0]), rnnc.map_state(lambda leaf: leaf[:, -1], want[1]))
    model, start = prepared(model, mode, triton_backend, monkeypatch), model.zero_state(2)
    for dtype, tolerance in (torch.float16, 3e-3), (torch.float32, 1e-5):
        autocast = torch.autocast(x.device.type, torch.float16, enabled=dtype is torch.float16)
        with torch.set_grad_enabled(mode == "training"), autocast:
            y, states = got = model(x, None, start, all_states=True)
            last = rnnc.map_state(lambda leaf: leaf[:, -1].contiguous(), states)
            assert_near([got, model.step(x[:, 0].to(dtype, copy=True), last)], [want, step], tolerance)
            assert y.dtype is states.c.dtype is dtype


def test_every_path_draws_the_same_dropout(backend):
    """A checkpoint runs without gradients, and then again with them."""
    cell = "lstm(3, recurrent_dropout = 0.5)"
    model = backend.compile(f"input 3  dropout(0.3)  bidirectional(merge = concat) {{ {cell} }}  dropout(0.3)  {cell}")
    x, results = backend.randn(3, 2, 3).transpose(0, 1), []
    for run in (
        lambda x: model(x)[0],
        lambda x: checkpoint(lambda x: model(x)[0], x, use_reentrant=True),  # first by the general path
        lambda x: checkpoint(lambda x: model(x * 1)[0], x, use_reentrant=True),
    ):
        torch.manual_seed(1)
        y = run(leaf := x.clone().requires_grad_())
        y.square().sum().backward()
        results.append([y, leaf.grad])
    assert_near(results[1:], results[:1] * 2, 1e-5)
    assert not torch.allclose(model.eval()(x)[0], y)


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
