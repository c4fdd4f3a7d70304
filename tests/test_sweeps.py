"""Pointwise work and norms around the loop, fused into loops without state."""

import pytest
import torch
from support import assert_matches_float64, assert_near, exact_copy

import rnnc
from rnnc.bench.compare import outputs_of, training_call
from rnnc.listing import Listing, Setting
from rnnc.passes.sweep_rows import WIDEST_SUM, sweep_rows

TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5}
CELLS = """
cell block(n, hidden) {  # a norm before the loop, and a gated layer after it
  state h: n
  u = layer_norm(x)
  h' = tanh(linear(u, h))
  a, b = split(linear(h', num_units = 2 * hidden, name = up))
  output x + layer_norm(linear(gelu(a) * b, num_units = input, name = down), name = last)
}
cell wide(n, hidden) {  # no sum, so programs share out a row
  state h: n
  h' = tanh(linear(silu(linear(x, num_units = hidden, name = up)), h))
  output h'
}
cell shared {
  state h: input
  normed = rms_norm(x, epsilon = 0.1)
  gate = linear(x, num_units = 1)
  h' = tanh(x * sigmoid(gate))
  output 0.5 * x + sigmoid(normed)
}
cell averaged {
  state h: input
  h' = 0.5 * h + layer_norm(x, name = norm)
  output h'
}
cell summed {
  state h: input
  h' = x + tanh(linear(h, num_units = input) * 0.001)
  output rms_norm(h', name = norm)
}
cell normed(n) {
  state h: n
  h' = tanh(linear(layer_norm(x), h))
  output h'
}
"""


def spec(body):
    return f"{CELLS} model M {{ {body} }}"


def count_sweeps(body, **setting):
    listing = Listing(rnnc.compile(spec(body))._flow.network, Setting(**setting))
    return [len(sweep_rows(entry.launch)[1]) for entry in listing.entries]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("body", ["input 5 block(6, 7)", "input 3 bidirectional { wide(4, 1100) }"])
def test_values_and_gradients(body, masked, backend):
    assert_matches_float64(backend.compile(spec(body)), 3, 3, 1e-5, masked)


def test_a_value_that_is_made_before_the_loop_and_stored_by_it(backend):
    """In backward, the masked input is."""
    assert_matches_float64(backend.compile(spec("input 3 shared")), 2, 3, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_in_16_bits(dtype, triton_backend):
    model = triton_backend.compile(spec("input 130 block(6, 7)")).to(dtype)
    assert assert_matches_float64(model, 2, 3, TOLERANCES[dtype]).count("sweeps") == 2


@pytest.mark.parametrize("cell", ["averaged", "summed"])
def test_the_sums_of_a_norm_may_pass_the_range_of_float16(cell, backend):
    model = backend.compile(spec(f"input 20 {cell}")).to(backend.needs(torch.float16))
    x = 1000 * backend.randn(2, 3, 20).half()
    assert_near(model(x), exact_copy(model)(x.cpu().double()), TOLERANCES[torch.float16])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("body", ["input 300 block(64, 700)", f"input {WIDEST_SUM} normed(32)"])
def test_real_sizes(body, dtype, triton_backend):
    assert_matches_float64(triton_backend.compile(spec(body)).to(dtype), 333, 7, TOLERANCES[dtype])


@pytest.mark.parametrize("batch, length", [(1, 200), (70, 3)])
def test_threads_share_out_rows_and_steps(batch, length, threads):
    threads(3)
    assert_matches_float64(rnnc.compile(spec("input 37 block(6, 50)"), backend="cpu"), batch, length, 1e-5)


def test_pytorch_does_no_pointwise_work_in_a_training_step():
    model = rnnc.compile(spec("input 5 normed(6)"), backend="cpu")
    step = training_call(outputs_of(model), model, torch.randn(2, 3, 5))
    with torch.autograd.profiler.profile() as profile:
        step()
    names = {event.name.removeprefix("aten::") for event in profile.function_events}
    assert "_FunctionBackward" in names and names.isdisjoint(["mul", "sub", "mean", "sqrt"])


def test_one_sweep_for_each_round_of_products():
    assert count_sweeps("input 5 block(6, 7)") == [3]


@pytest.mark.parametrize("body", ["input 5 lstm(6)", "input 5 gru(6)", "input 5 layer_norm_lstm(6)"])
def test_cells_with_all_pointwise_work_in_the_loop_get_none(body):
    assert count_sweeps(body, training=True, masked=True) == [0, 0]


def test_a_sum_too_wide_for_a_program_is_left_to_pytorch():
    assert [count_sweeps(f"input {WIDEST_SUM + extra} normed(2)") for extra in (0, 1)] == [[1], [0]]
