"""The work around the loop as Triton launches: all of it in a short call, and the copies in a long one."""

from collections import Counter

import pytest
import torch
from support import assert_matches_float64, assert_near, exact_copy, is_interpreted, run_python

import rnnc
from rnnc.backends.torch import support
from rnnc.bench.compare import outputs_of, training_call
from rnnc.runtime import recurrence

pytestmark = pytest.mark.gpu
pytest.importorskip("triton")
TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5 if is_interpreted() else 3e-3}
CELLS = """
cell apart(n) {
  state h: n
  param Wr: [input, n]
  param Wu: [n, input]
  param Ur: [n, n]
  param Uu: [n, n]
  param one: [n] = 0.1
  param other: [n] = 0.2
  param b: [n] = 0.3
  r = sigmoid(x @ Wr + h @ Ur + (one + other))
  h' = r * h + tanh(x @ transpose(Wu) + h @ transpose(Uu) + b)
  output h'
}
cell chain(n) {
  state h: n
  param A: [input, 3]
  param B: [3 + input, n]
  param U: [n, n]
  param V: [n + input, 2]
  h' = tanh([tanh(x @ A), x] @ B + h @ U)
  output [h', x] @ V
}
cell headed(n, heads) {
  state h: n
  a, b = split(linear(x, h, num_units = 2 * n, heads = heads, name = both))
  h' = sigmoid(a + linear(x, heads = heads, name = gate)) * tanh(b + linear(h, heads = heads, name = again))
  output linear(h', heads = heads, name = out)
}
"""


def compiled(body, dtype, backend):
    model = backend.compile(f"{CELLS} model M {{ {body} }}").to(dtype)
    model.precision = "auto"
    return model


@pytest.mark.parametrize(
    "body, batch, length, dtype",
    [
        ("input 70 basic_rnn(66)", 33, 2, torch.float16),  # two tiles in every direction
        ("input 5 bidirectional { gru(6, reset_after = true) }", 2, 3, torch.bfloat16),
        ("input 5 apart(6)", 2, 3, torch.float32),
        ("input 4 chain(7)", 2, 3, torch.float32),
        ("input 3 layer_norm_lstm(8)", 2, 2, torch.float16),
        ("input 3 slstm(70, heads = 2)", 2, 2, torch.float16),  # a tile has parts of both heads
        ("input 6 headed(9, 3)", 2, 3, torch.float32),
    ],
)
def test_values_and_gradients(body, batch, length, dtype, triton_backend):
    model = compiled(body, dtype, triton_backend)
    assert assert_matches_float64(model, batch, length, TOLERANCES[dtype]).count("bundled") == 2


@pytest.fixture
def long_calls(monkeypatch):
    """Every call counts as one."""
    monkeypatch.setattr("rnnc.backends.triton.emit_bundle.MOST_BYTES_EACH", 0)
    recurrence.compiled.cache_clear()
    yield
    recurrence.compiled.cache_clear()


@pytest.mark.parametrize(
    "body, dtype",
    [
        ("input 70 bidirectional { gru(40, reset_after = true) }", torch.bfloat16),
        ("input 5 apart(6)", torch.float32),
        ("input 3 slstm(70, heads = 2)", torch.float16),
        ("input 6 headed(9, 3)", torch.float32),
    ],
)
def test_long_calls_bundle_their_copies(body, dtype, triton_backend, long_calls):
    model = compiled(body, dtype, triton_backend)
    assert assert_matches_float64(model, 2, 3, TOLERANCES[dtype]).count("the copies around the loop") == 2


@pytest.mark.parametrize(
    "body, dtype", [("input 3 slstm(12, heads = 2)", torch.float16), ("input 6 headed(12, 2)", torch.float32)]
)
def test_long_calls_multiply_large_matrices_by_heads(body, dtype, triton_backend, long_calls, monkeypatch):
    monkeypatch.setattr("rnnc.backends.triton.emit_bundle.LEAST_HEADED", 0)
    heads, seen = support._heads, []
    monkeypatch.setattr(support, "_heads", lambda *arguments: seen.append(1) or heads(*arguments))
    assert_matches_float64(compiled(body, dtype, triton_backend), 2, 3, TOLERANCES[dtype])
    assert seen


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_heads_of_real_sizes(dtype, triton_backend):
    assert_matches_float64(compiled("input 1536 headed(1536, 6)", dtype, triton_backend), 40, 7, TOLERANCES[dtype])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("body", ["input 512 gru(512, reset_after = true)", "input 300 headed(390, 3)"])
def test_copies_of_real_sizes(body, dtype, triton_backend):
    model = compiled(body, dtype, triton_backend)
    assert assert_matches_float64(model, 700, 7, TOLERANCES[dtype]).count("the copies around the loop") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("body", ["input 128 lstm(128)", "input 41 gru(75, reset_after = true)", "input 64 apart(96)"])
def test_thousands_of_rows(body, dtype, triton_backend):
    model = compiled(body, dtype, triton_backend)
    assert assert_matches_float64(model, 333, 7, TOLERANCES[dtype]).count("bundled") == 2


def launched_by_pytorch(body, backend):
    """In a training step."""
    model = compiled(body, torch.float16, backend)
    model.backend = "gluon"  # the plain loop packs its weights
    step = training_call(outputs_of(model), model, backend.randn(2, 3, 5).half())
    with torch.autograd.profiler.profile() as profile:
        step()
    names = [event.name for event in profile.function_events]
    assert "_FunctionBackward" in names
    return Counter(name[6:] for name in names if name in ("aten::mm", "aten::cat", "aten::sum", "aten::copy_"))


@pytest.mark.skipif(is_interpreted(), reason="the interpreter copies tensors with PyTorch")
@pytest.mark.parametrize("cell", ["apart(6)", "gru(6, reset_after = true)", "slstm(6, heads = 2)"])
def test_pytorch_launches_nothing_in_a_short_training_step(cell, triton_backend):
    assert not launched_by_pytorch(f"input 5 {cell}", triton_backend)


@pytest.mark.skipif(is_interpreted(), reason="the interpreter copies tensors with PyTorch")
def test_many_matrices_take_pytorch_no_more_launches_than_one(triton_backend, long_calls):
    launched = launched_by_pytorch("input 5 slstm(6, heads = 2)", triton_backend)
    assert launched["mm"] == 4 and launched["sum"] == 1 and not launched["cat"]


@pytest.mark.parametrize("cell", ["apart(6)", "headed(6, 2)"])
def test_frozen_weights_are_read_in_their_parts(cell, triton_backend):
    model, x = compiled(f"input 4 {cell}", torch.float32, triton_backend), triton_backend.randn(2, 3, 4)
    want = exact_copy(model)(x.cpu().double())
    assert_near(model.freeze()(x), want, TOLERANCES[torch.float32])


def test_long_calls_and_exact_products_are_left_to_cublas(triton_backend):
    model = rnnc.compile("model M { input 512 lstm(512) }", backend="triton").to(triton_backend.device)
    short, long = (torch.empty(1, device=triton_backend.device).expand(64, steps, 512) for steps in (1, 300))
    assert "bundled" in model.explain(short) and "bundled" not in model.explain(long)
    model.precision = "ieee"
    assert "bundled" not in model.explain(short)


def test_explain_knows_that_frozen_weights_are_joined_already(triton_backend):
    cell = """cell gated(n) {
      state h: n
      param A: [n, n]
      param B: [n, n]
      param C: [n, n]
      h' = sigmoid(h @ A + x) * tanh(h @ B + x) + h @ C
      output h'
    }"""
    model = rnnc.compile(f"{cell} model M {{ input 8 gated(8) }}", backend="triton").to(triton_backend.device)
    x = triton_backend.randn(2, 3, 8)
    with torch.no_grad():
        assert "bundled" in model.explain(x) and "bundled" not in model.freeze().explain(x)


@pytest.mark.skipif(not is_interpreted(), reason="the tests above have run")
def test_in_the_emulator():
    options = ["-q", "-p", "no:cacheprovider", "-k", "basic_rnn or (launches_nothing and slstm) or many_matrices"]
    assert "3 passed" in run_python("-m", "pytest", __file__, *options, env={"RNNC_EMULATE": "cuda:90"})
