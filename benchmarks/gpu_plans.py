"""Time the Gluon planner's likely plans on a GPU, and fit its cost model to them.

    pip install ".[bench]" && python benchmarks/gpu_plans.py

It times the loop alone, forward and backward. The last lines have the constants for passes/plan_register_cost.py.
"""

import argparse
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from itertools import cycle, islice, product
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from gpu import DEVICE, SHAPES, SPAWN
from scipy.optimize import minimize
from scipy.special import softmax

from rnnc.backends.triton import run
from rnnc.bench.compare import hardware
from rnnc.bench.tune import random_inputs
from rnnc.language import check, source_of
from rnnc.listing import Setting
from rnnc.passes.launch import Launch, launches
from rnnc.passes.plan import Arithmetic, LoopPlan
from rnnc.passes.plan_register_cost import DELAYS, MICROSECONDS, work
from rnnc.passes.plan_registers import ranked_plans

OTHER_SHAPES = [(20, 650), (1024, 256), (100, 100), (8, 384), (128, 800), (3, 740), (48, 1536)]
LAYERS = [
    *((f"lstm({width})", batch) for batch, width in [*SHAPES, *OTHER_SHAPES]),
    ("lstm(1024, num_proj = 256)", 32),
    ("gru(320)", 24),
    ("layer_norm_lstm(512)", 32),
    ("layer_norm_gru(200)", 10),
    ("slstm(1024, heads = 4)", 32),
]
LENGTHS = (16, 144)
"""A step's time is the difference between these."""
PATIENCE = (0, 0.5, 1, 1.6)
"""Multiples of a plan's delay."""
FIRST_GUESS = np.array([*MICROSECONDS.values()])
GPU = torch.device(DEVICE.type, 0)
turn: AbstractContextManager[Any] = nullcontext()
"""Processes compile side by side, but are timed one at a time."""


class Case(NamedTuple):
    cell: str
    batch: int
    dtype: str
    backward: bool

    def __str__(self) -> str:
        return f"{self.cell} B={self.batch} {self.dtype}{' backward' * self.backward}"


Timings = dict[Case, dict[LoopPlan | None, float]]
"""Microseconds a step. None stands for the plain Triton loop."""


@cache
def launch_of(case: Case) -> Launch:
    (scan,) = check(source_of(f"model M {{ input 16 {case.cell} }}")).scans
    return launches([scan], [Setting(training=case.backward).variant(scan)], True)[case.backward]


@cache
def counts(case: Case) -> dict[LoopPlan, np.ndarray]:
    """The work in each of the case's plans, in the order of a measured search."""
    (loop,), device, size = launch_of(case).gate_loops, run.describe_device(GPU), Arithmetic(case.dtype).bytes
    plans = (plan for (plan,) in ranked_plans([loop], case.batch, device, size))
    found = {plan: work(loop.by_heads[plan.heads], plan, size) for plan in plans}
    return {
        plan: plan.waves(case.batch, device.processors) * np.array([amounts[name] for name in MICROSECONDS])
        for plan, amounts in found.items()
    }


def cheapest(case: Case, constants: np.ndarray) -> list[LoopPlan]:
    return sorted(counts(case), key=lambda plan: counts(case)[plan] @ constants)


def with_patience(plan: LoopPlan, patience: float) -> LoopPlan:
    return replace(plan, delay=round(patience * plan.delay))


def likely_plans(case: Case) -> list[LoopPlan | None]:
    """The cheapest, those that would be with other constants, and other delays for the cheapest of each form."""
    guesses = FIRST_GUESS * np.random.default_rng(0).lognormal(0, 0.8, (40, len(FIRST_GUESS)))
    plans = [*[*counts(case)][:10], *(cheapest(case, guess)[0] for guess in guesses)]
    leaders = {plan.form: plan for plan in reversed(plans[:4]) if plan.form in DELAYS}
    return [*dict.fromkeys([*plans, *(with_patience(*pair) for pair in product(leaders.values(), PATIENCE)), None])]


class LoopRunner(run.TritonRunner):
    """Keeps what a whole call gives its loop."""

    def __init__(self, case: Case, plan: LoopPlan | None) -> None:
        with patch("rnnc.backends.triton.emit.plan_registers", return_value=plan and (plan,)):
            super().__init__(launch_of(case), case.batch, GPU, Arithmetic(case.dtype), True, 0)

    def _loops(self, *arguments: Any) -> Sequence[torch.Tensor]:
        self.arguments = arguments
        return super()._loops(*arguments)


def measure(case: Case, plans: list[LoopPlan | None]) -> dict[LoopPlan | None, float]:
    """Each plan has to give the first one's results."""
    first, arguments, times = LoopRunner(case, next(iter(counts(case)))), [], {}
    for steps in LENGTHS:
        like = torch.empty((steps, case.batch), dtype=getattr(torch, case.dtype), device=DEVICE)
        first(like, None, *random_inputs(launch_of(case), like))
        arguments.append(first.arguments)
    want = first._loops(*arguments[0])
    for plan in plans:
        runner = LoopRunner(case, plan)
        pairs = zip(runner._loops(*arguments[0]), want, strict=True)  # this compiles it
        with turn:
            if not all((a.float() - b).norm() <= 0.05 * b.float().norm() for a, b in pairs):
                print(f"WRONG: {case}, {plan}", flush=True)
            elif runner.kernel.is_gluon == (plan is not None):
                short, long = device_times(runner, arguments)
                times[plan] = (long - short) / (LENGTHS[1] - LENGTHS[0])
    return times


def device_times(runner: LoopRunner, arguments: list[Any], rounds: int = 4) -> np.ndarray:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds * len(arguments) + 1)]
    torch.cuda._sleep(1_500_000)  # while Python queues the launches
    events[0].record()
    for given, event in zip(arguments * rounds, events[1:], strict=True):
        runner._loops(*given)
        event.record()
    events[-1].synchronize()
    return 1e3 * np.reshape([*map(torch.cuda.Event.elapsed_time, events, events[1:])], (rounds, -1)).min(0)


def best_patience(timings: Timings) -> dict[str, tuple[float, float]]:
    """For each form: the multiple of its delay that does best on average, and its time relative to now."""
    ratios: dict[str, list[list[float]]] = defaultdict(list)
    for case, times in timings.items():
        for plan in (plan for plan in counts(case) if plan.form in DELAYS):
            if all(with_patience(plan, patience) in times for patience in PATIENCE):
                ratios[plan.form].append([times[with_patience(plan, n)] / times[plan] for n in PATIENCE])
    means = {form: np.exp(np.log(rows).mean(0)) for form, rows in ratios.items()}
    return {form: (PATIENCE[mean.argmin()], mean.min()) for form, mean in means.items()}


def fit(timings: Timings) -> np.ndarray:
    """Minimises the time lost by picking the cheapest plan, and with less weight the error of each price."""
    gains, most = {form: gain for form, (_, gain) in best_patience(timings).items()}, max(map(len, timings.values()))
    rows = {case: [*islice(cycle(p for p in counts(case) if p in timings[case]), most)] for case in timings}
    amounts = np.array([[counts(case)[plan] for plan in row] for case, row in rows.items()])
    measured = np.log([[timings[case][plan] * gains.get(plan.form, 1) for plan in row] for case, row in rows.items()])

    def loss(logs: np.ndarray) -> float:
        prices = np.log(amounts @ (FIRST_GUESS * np.exp(logs)))
        picked = (softmax(-prices / 0.04, axis=1) * measured).sum(1)
        return np.mean(picked - measured.min(1)) + np.hypot(prices - measured, 0.05).mean() + 1e-4 * logs @ logs

    fitted = FIRST_GUESS * np.exp(minimize(loss, np.zeros_like(FIRST_GUESS), method="L-BFGS-B", tol=1e-7).x)
    return np.array([float(f"{value:.2g}") for value in fitted])


def report(timings: Timings, constants: np.ndarray) -> None:
    print(f"{hardware(DEVICE)}. Microseconds a step.\n")
    print("| layer | plans | fastest | picked now | picked after the fit | its price | its form | plain loop |")
    print("|---" * 8 + "|")
    losses = []
    for case, times in timings.items():
        now, then = (next(p for p in cheapest(case, c) if p in times) for c in (FIRST_GUESS, constants))
        best = min(times[plan] for plan in counts(case) if plan in times)
        figures = " | ".join(f"{n:.2f}" for n in (best, times[now], times[then], counts(case)[then] @ constants))
        print(f"| {case} | {len(times)} | {figures} | {then.form} | {times.get(None, np.nan):.2f} |")
        losses.append((times[now] / best, times[then] / best))
    now, then = (statistics.geometric_mean(column) - 1 for column in zip(*losses, strict=True))
    print(f"\nThe picks take {now:.1%} longer than the fastest plans now, and {then:.1%} after the fit.\n")
    print("MICROSECONDS =", dict(zip(MICROSECONDS, constants.tolist(), strict=True)))
    print("DELAYS =", DELAYS | {form: round(DELAYS[form] * n) for form, (n, _) in best_patience(timings).items()})


def take_turns(lock: AbstractContextManager[Any]) -> None:
    global turn
    turn = lock


def all_cases() -> list[Case]:
    cases = [Case(*layer, *rest) for layer, *rest in product(LAYERS, ("float16", "float32"), (False, True))]
    return [case for case in reversed(cases) if counts(case)]  # the slowest go first


def sweep(jobs: int, rounds: int) -> tuple[Timings, np.ndarray]:
    """Each further round times the plans that the last fit likes."""
    timings: Timings = defaultdict(dict)
    with ProcessPoolExecutor(jobs, SPAWN, take_turns, (SPAWN.Lock(),)) as pool:
        wanted = {case: likely_plans(case) for case in all_cases()}
        for _ in range(rounds):
            for case, times in zip(wanted, pool.map(measure, wanted, wanted.values()), strict=True):
                timings[case] |= times
            constants = fit(timings)
            liked = {case: [p for p in cheapest(case, constants)[:2] if p not in timings[case]] for case in timings}
            wanted = {case: plans for case, plans in liked.items() if plans}
    return timings, constants


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="of timing and fitting")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="processes")
    args = parser.parse_args()
    if DEVICE.type != "cuda":
        parser.error("there is no GPU")
    report(*sweep(args.jobs, args.rounds))


if __name__ == "__main__":
    main()
