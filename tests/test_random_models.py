"""Random models, on every backend, against a float64 reading of the IR before any pass."""

import ctypes
import os
import random
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st
from random_specs import chance, random_spec
from reference import run_network
from support import ROOT, exact_copy, gradients, is_interpreted, leaves, random_state, relative_error, to_exact

import rnnc
from rnnc.backends.cpu import run as native
from rnnc.backends.triton import emit_bundle
from rnnc.passes import plan_cost, split_loops, sweep_rows
from rnnc.runtime.recurrence import compiled

PROGRAMS = int(os.environ.get("RNNC_PROGRAMS", 20))
PER_TEST = min(PROGRAMS, 100)
M_PERTURB = -6


@pytest.fixture
def memory_starts_as_nan(backend):
    """Both what torch.empty gives and what native code gets from malloc."""
    mallopt = ctypes.CDLL(None).mallopt if sys.platform == "linux" else lambda *_: None
    mallopt(M_PERTURB, 256)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    mallopt(M_PERTURB, 0)


@pytest.mark.filterwarnings("ignore:rnnc runs a layer")
@pytest.mark.parametrize("number", range(PROGRAMS // PER_TEST))
def test_values_and_gradients(number, backend, tight_device, persistent, threads, memory_starts_as_nan, monkeypatch):
    per_part = plan_cost._PER_PART

    @seed(number)
    @settings(max_examples=PER_TEST, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=False))
    def run(rng):
        compiled.cache_clear()
        tight_device(rng.choice([227, 24, 16]) * 1024, processors=rng.choice([4, 6]))
        # A negative price makes the planner share even these narrow cells among programs.
        monkeypatch.setattr(plan_cost, "_PER_PART", rng.choice([per_part, -1, -1]))
        monkeypatch.setattr(native, "_FEW", rng.choice([0, 0, 100]))
        monkeypatch.setattr(sweep_rows, "LEAST_OPS", rng.choice([1, 2, 2, 5]))
        monkeypatch.setattr(emit_bundle, "LEAST_HEADED", rng.choice([0, 10**9]))
        monkeypatch.setattr(sys.modules["rnnc.passes.accumulate_totals"], "LARGE_MATRIX", rng.choice([0, 10**9]))
        monkeypatch.setattr(split_loops, "LEAST_WEIGHTS", rng.choice([1, 1, 1000]))
        threads(rng.choice([1, 2, 3]) if backend.name == "cpu" else 1)
        note(spec := random_spec(rng))
        compare(spec, backend, rng, forms(backend, rng, monkeypatch))

    run()


@pytest.mark.filterwarnings("ignore:rnnc runs a layer")
@pytest.mark.parametrize("number", range(PROGRAMS))
@torch.no_grad()
def test_single_steps_and_frozen_models_on_a_cpu(number):
    rng = random.Random(number)
    while (model := rnnc.compile(spec := random_spec(rng), backend="cpu"))._flow.backward_paths:
        pass
    network, batch = model._flow.network, rng.choice([1, 3, 20])
    x, state = (
        torch.randn(batch, 1, network.input.width),
        rnnc.map_state(torch.Tensor.detach, random_state(model, batch)),
    )
    weights, live = {name: value.double() for name, value in model.named_parameters()}, torch.ones(batch, 1).bool()
    want = run_network(network, weights, x.double(), leaves(to_exact(state)), live, ~live, False)
    results = [model.step(x[:, 0], state), model.freeze().step(x[:, 0], state)]
    results.append(model(x.transpose(0, 1) if network.time_major else x, initial_state=state))
    for result in results:
        for got, exact in zip(leaves(result), want, strict=True):
            assert relative_error(got.flatten(), exact.flatten()) < 2e-5, spec


@pytest.mark.parametrize("path", sorted((ROOT / "tests/specs/shrunk").glob("*.rnn")), ids=lambda path: path.stem)
def test_programs_that_once_failed(path, backend):
    for number in range(3):
        compare(path.read_text(), backend, random.Random(number), (backend.name, "ieee"))


def forms(backend, rng, monkeypatch):
    """A backend's name and a precision. Without a GPU, TF32's plans can be tried with exact products."""
    if backend.name != "triton":
        return backend.name, "ieee"
    if is_interpreted():
        return "triton", rng.choice(["auto", "auto", "ieee"])
    prices = random.Random(rng.randrange(1000))
    monkeypatch.setattr("rnnc.passes.plan_registers.step_time", lambda *_: prices.random())  # any of Gluon's plans
    if torch.cuda.is_available():
        return rng.choice([("gluon", "auto"), ("triton", "ieee")])
    monkeypatch.setattr("emulator.instructions.TF32_BITS", 2**32 - 1)
    return rng.choice([("gluon", "auto"), ("gluon", "auto"), ("triton", "auto"), ("triton", "ieee")])


def compare(spec, backend, rng, form):
    torch.manual_seed(rng.randrange(2**32))
    model, batch, length = (
        backend.compile(spec),
        rng.choice([1, 2, 5, 17] if backend.name == "cpu" else [1, 2, 5]),
        rng.randint(1, 4),
    )
    model.backend, model.precision = form
    if chance(rng, 40):  # the general path, where kernels get the input with its strides
        model._engine._short_cut = lambda *arguments: None
    network, everywhere = model._flow.network, torch.ones(batch, length, dtype=torch.bool)
    lengths = torch.randint(length + 1, (batch,)) if chance(rng, 20) else None
    mask = torch.rand(batch, length) < 0.7 if lengths is None and chance(rng, 40) else None
    live = torch.arange(length) < lengths[:, None] if lengths is not None else everywhere if mask is None else mask
    reset, all_states = torch.rand(batch, length) < 0.3 if chance(rng, 30) else None, chance(rng, 30)
    x = torch.randn(length, batch, 2 * network.input.width, device=backend.device).transpose(0, 1)[..., ::2]
    x[~live] = torch.nan
    x, state = x.requires_grad_(), random_state(model, batch, backend.device)

    def laid_out(tensor):
        return tensor.transpose(0, 1) if network.time_major and tensor is not None else tensor

    def call():
        results = model(laid_out(x), lengths, state, mask=laid_out(mask), reset=laid_out(reset), all_states=all_states)
        return [laid_out(result) if result.dim() == 3 else result for result in leaves(results)]

    weights = {name: to_exact(value) for name, value in model.named_parameters()}
    exact_x, exact_state = to_exact(x), leaves(to_exact(state))
    want = run_network(
        network, weights, exact_x, exact_state, live, ~everywhere if reset is None else reset, all_states
    )
    want = [result + 0 * exact_state[0].sum() for result in want]  # so that even a constant has a gradient
    exact = gradients(want, [exact_x, exact_state, list(weights.values())])

    by_autograd = backend.name == "torch" and chance(rng, 30)

    def errors():
        with torch.no_grad():
            served = call()
        got = call()
        found = gradients(got, [x, state, list(model.parameters())], create_graph=by_autograd)
        return [relative_error(a, b) for a, b in zip([*served, *got, *found], [*want, *want, *exact], strict=True)]

    is_tf32 = x.is_cuda and model.precision == "auto"
    bound = 3e-3 if is_tf32 else 2e-5
    ours, bounds = errors(), [bound] * 2 * len(want) + [10 * bound] * len(exact)
    if not all(error <= bound for error, bound in zip(ours, bounds, strict=True)):
        # A few programs in a thousand cancel so badly that float32 cannot meet the bound. Such a one has to be exact
        # in float64, and about as close in float32 as PyTorch's own ops come, or in TF32 as the plain loop does.
        model.backend = "triton" if is_tf32 else "torch"
        bounds = [max(bound, 10 * error) for bound, error in zip(bounds, errors(), strict=True)]
        assert all(error <= bound for error, bound in zip(ours, bounds, strict=True)), ours
        model, x, state = exact_copy(model), to_exact(x), to_exact(state)
        assert all(error < 1e-10 for error in errors())
