"""Cells with token shifts and causal convolutions, against PyTorch written over whole sequences."""

import copy

import pytest
import torch
from support import assert_near, exact_copy, gradients, leaves, random_state, to_exact
from torch import sigmoid, tanh
from torch.nn import functional

import rnnc
from rnnc.passes import split_loops

CELLS = """
cell qrnn(n, p = 0) {
  state c: n, before: input
  z, f, o = split(linear(x, before, num_units = 3 * n, name = gates))
  c' = zoneout(c, sigmoid(f) * c + (1 - sigmoid(f)) * tanh(z), p)
  before' = x
  output sigmoid(o) * c'
}
cell conv_block(n) {
  state d2: n, h: n, d1: n
  param taps: [3 * n] = uniform(1)
  k0, k1, k2 = split(taps)
  u, gate = split(linear(x, num_units = 2 * n, name = up))
  v = silu(k0 * d2 + k1 * d1 + k2 * u)
  d1' = u
  d2' = d1
  a = sigmoid(linear(v))
  h' = a * h + (1 - a) * v
  output h' * gelu(gate)
}
"""


def pooled(forget, values, start):
    steps = [start]
    for f, value in zip(forget.unbind(1), values.unbind(1), strict=True):
        steps.append(torch.lerp(value, steps[-1], f))
    return torch.stack(steps[1:], 1)


def qrnn(w, x, c, before):
    padded, kernel = torch.cat([before[:, None], x], 1), w.gates.kernel.unflatten(0, (2, -1)).flip(0)
    z, f, o = functional.conv1d(padded.mT, kernel.permute(2, 1, 0), w.gates.bias).mT.chunk(3, 2)
    c = pooled(sigmoid(f), tanh(z), c)
    return sigmoid(o) * c, c[:, -1], x[:, -1]


def conv_block(w, x, d2, h, d1):
    u, gate = (x @ w.up.kernel + w.up.bias).chunk(2, 2)
    padded = torch.cat([d2[:, None], d1[:, None], u], 1)
    v = functional.silu(functional.conv1d(padded.mT, w.taps.view(3, 1, -1).permute(2, 1, 0), groups=h.shape[1]).mT)
    h = pooled(sigmoid(v @ w.a.kernel + w.a.bias), v, h)
    return h * functional.gelu(gate), padded[:, -2], h[:, -1], padded[:, -1]


@pytest.fixture(autouse=True)
def even_small_cells_split(monkeypatch):
    monkeypatch.setattr(split_loops, "LEAST_WEIGHTS", 1)


@pytest.mark.parametrize("cell", [qrnn, conv_block])
def test_values_and_gradients(cell, backend):
    model = backend.compile(f"{CELLS} model M {{ input 6  rnn: {cell.__name__}(9) }}")
    x, state = backend.randn(2, 4, 6, requires_grad=True), random_state(model, 2)
    exact, exact_x, exact_state = exact_copy(model), to_exact(x), to_exact(state)
    got, want = model(x, initial_state=state), cell(exact.rnn, exact_x, *exact_state)
    assert "loop 2 of 2" in model.explain(x)
    assert_near(got, want, 1e-5)
    exact_gradients = gradients(want, [exact_x, exact_state, *exact.parameters()])
    assert_near(gradients(got, [x, state, *model.parameters()]), exact_gradients, 1e-4)


@pytest.mark.parametrize("frozen", [False, True])
@torch.no_grad()
def test_steps_carry_on_from_a_sequence(frozen, backend):
    model = backend.compile(f"{CELLS} model M {{ input 6  conv_block(9) dense(5) qrnn(4) last }}")
    model, x = model.freeze() if frozen else model, backend.randn(2, 4, 6)
    y, state = model(x[:, :2])
    for x_t in x[:, 2:].unbind(1):
        y, state = model.step(x_t.contiguous(), state)
    assert_near((y, state), model(x), 1e-5)


@pytest.mark.parametrize("layer", ["qrnn(9, p = 0.5)", "bidirectional { qrnn(9, p = 0.5) conv_block(5) }"])
def test_a_seed_draws_the_same_masks_as_in_one_loop(layer, monkeypatch):
    spec, x, lengths = f"{CELLS} model M {{ input 6 {layer} }}", torch.randn(3, 5, 6), [5, 0, 2]
    results = []
    for least in (1, 10**9):
        monkeypatch.setattr(split_loops, "LEAST_WEIGHTS", least)
        torch.manual_seed(0)
        model = rnnc.compile(spec)
        assert ("loop 2" in model.explain(x)) == (least == 1)
        results.append(model(x, lengths, all_states=True))
    assert_near(*results, 1e-5)


def test_a_long_chain_takes_few_loops():
    links = "".join(f"state s{n}: 2\n s{n}' = tanh(linear(s{n - 1}, name = z{n}))\n" for n in range(1, 9))
    model = rnnc.compile(f"cell c(n) {{ state s0: 2\n s0' = x\n {links} output s8' }} model M {{ input 2 c(2) }}")
    x = torch.randn(1, 12, 2)
    want = x[:, -9]
    for n in range(1, 9):
        want = tanh(want @ model.get_parameter(f"layers.0.z{n}.kernel") + model.get_parameter(f"layers.0.z{n}.bias"))
    assert_near(model(x)[0][:, -1], want, 1e-5)
    assert "loop 4 of 4" in model.explain(x)


def test_a_split_model_is_saved_copied_and_traced_whole(tmp_path):
    model, x = rnnc.compile(f"{CELLS} model M {{ input 6 conv_block(9) }}"), torch.randn(2, 4, 6)
    model.save(tmp_path / "m.rnnc")
    want = model(x)
    assert len(leaves(want[1])) == 3
    traced = torch.compile(model, backend="aot_eager", fullgraph=True)
    for other in (rnnc.load(tmp_path / "m.rnnc"), copy.deepcopy(model), traced):
        assert_near(other(x), want, 1e-6)
