"""The products around the loop in native code."""

import pytest
import torch
from support import assert_matches_float64, assert_near, gradients, leaves

import rnnc
from rnnc.backends.cpu import machine
from rnnc.backends.cpu.bundle import NativeBundle
from rnnc.ir.graph import Type
from rnnc.passes.bundle_products import Block, Bundle, Diagonal, Job, Term, Value

CELLS = """
cell gated(n, heads, other) {
  state h: n
  a = sigmoid(linear(x, h, heads = heads))
  h' = a * h + (1 - a) * linear(x, heads = other, name = new)
  output linear(h', heads = heads, name = out)
}
cell apart(n) {
  state h: n
  param W: [input, n]
  param V: [n, input]
  param U: [n, n]
  param one: [n] = 0.1
  param other: [n] = 0.2
  h' = sigmoid(x @ W + h @ U + (one + other)) * tanh(x @ transpose(V))
  output h'
}
"""
BODIES = ["gru(40, reset_after = true)", "bidirectional { lstm(21) }", "apart(70)", "slstm(64, heads = 2)"]


def make(body):
    return rnnc.compile(f"{CELLS} model M {{ input 64 {body} }}", backend="cpu")


@pytest.mark.parametrize("batch, length, count", [(1, 1, 1), (2, 3, 3), (3, 100, 2)])
@pytest.mark.parametrize("body", [*BODIES, "gated(64, 2, 2)", "gated(64, 4, 1)", "gated(64, 16, 32)"])
def test_values_and_gradients(body, batch, length, count, threads):
    threads(count)
    assert_matches_float64(make(body), batch, length, 1e-5)


@pytest.mark.parametrize("body", [*BODIES, "gated(64, 2, 4)"])
def test_pytorch_neither_multiplies_nor_joins(body):
    model, x = make(body), torch.randn(2, 3, 64, requires_grad=True)
    y = leaves(model(x))[0]
    with torch.autograd.profiler.profile() as profile:
        torch.autograd.grad(y, [x, *model.parameters()], torch.ones_like(y), allow_unused=True)
    names = {event.name.removeprefix("aten::") for event in profile.function_events}
    assert "_FunctionBackward" in names and names.isdisjoint(["mm", "bmm", "cat", "sum", "diag_embed", "diagonal"])


@pytest.mark.parametrize("body", ["slstm(64, heads = 2)", "gated(64, 2, 2)"])
def test_training_never_spreads_heads_into_a_whole_matrix(body):
    model, x = make(body), torch.randn(2, 3, 64, requires_grad=True)
    with torch.autograd.profiler.profile() as profile:
        gradients(model(x), [x, *model.parameters()])
    assert not {"aten::diag_embed", "aten::diagonal"} & {event.name for event in profile.function_events}


def test_backward_copies_no_weights_or_gradients():
    model = rnnc.compile("model M { input 256 gru(256, reset_after = true) }")
    y = model(x := torch.randn(2, 3, 256, requires_grad=True))[0]
    with torch.autograd.profiler.profile() as profile:
        torch.autograd.grad(y, [x, *model.parameters()], torch.ones_like(y))
    names = {event.name for event in profile.function_events}
    assert "_FunctionBackward" in names and names.isdisjoint(["aten::cat", "aten::copy_"])


def whole(tensor, matrix):
    return Block(tensor, 0, (matrix.shape[-1], 1))


def run(job, result, *operands, target=None):
    """The first operand is a sequence."""
    value = Value("", result, False)
    bundle = Bundle([value] * len(operands), [value], {job: [target or Block(0, 0, (result.width, 1))]})
    return NativeBundle(bundle, machine.host(), 1)(operands[0], *operands)[0]


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize(
    "rows, depth, columns", [(8, 9000, 16), (700, 129, 17), (97, 30, 1100), (200, 257, 65), (6, 37, 8300), (1, 1, 1)]
)
def test_products_and_totals(rows, depth, columns, count, threads):
    threads(count)
    x, w, g = torch.randn(rows, 1, depth), torch.randn(depth, columns), torch.randn(rows, 1, columns)
    for matrix, block in ((w, whole(1, w)), (w.t().contiguous(), whole(1, w.t()).transposed)):
        twice = Job("product", None, columns, (Term((whole(0, x), block), depth),) * 2)
        assert_near(run(twice, Type((columns,), True), x, matrix), 2 * x.double() @ w.double(), 1e-6)
    outer = Job("product", depth, columns, (Term((whole(0, x).transposed, whole(1, g)), "rows"),))
    want = x[:, 0].double().t() @ g[:, 0].double()
    assert_near(run(outer, Type((depth, columns)), x, g), want, 1e-6)
    assert_near(run(outer, Type((columns, depth)), x, g, target=whole(0, w.t()).transposed), want.t(), 1e-6)
    total = Job("total", 1, columns, (Term((whole(0, g),), "rows"),))
    assert_near(run(total, Type((columns,)), g), g.double().sum((0, 1)), 1e-6)


@pytest.mark.skipif("+avx2" not in machine.host().features, reason="needs AVX2")
@pytest.mark.parametrize("lanes, registers", [(8, 16), (4, 32)])
def test_products_with_other_vector_widths(lanes, registers, threads, monkeypatch):
    forced = machine.Machine("AVX2", "x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma", lanes, registers)
    monkeypatch.setattr(machine, "host", lambda: forced)
    test_products_and_totals(130, 270, 150, 2, threads)


@pytest.mark.parametrize("rows, count", [(2, 1), (2, 3), (30, 1), (30, 3)])
def test_part_of_a_block_diagonal_matrix(rows, count, threads):
    """It starts inside a head, and its last columns hold only zeros."""
    threads(count)
    heads, x = torch.randn(20, 4 * 50), torch.randn(rows, 1, 30)
    part = Block(1, 7 * 200 + 13, (200, 1), Diagonal((7, 13), (20, 50)))
    job = Job("product", None, 170, (Term((whole(0, x), part), 30),))
    want = x.double() @ torch.block_diag(*heads.double().split(50, 1))[7:37, 13:183]
    assert_near(run(job, Type((170,), True), x, heads), want, 1e-6)
