"""Time the Gluon planner's cheapest plans on a GPU, and fit its cost model to them.

    pip install ".[bench]" && python benchmarks/gpu_plans.py

It times the loop alone, forward and backward. The last line has the constants for passes/plan_register_cost.py.
"""

import argparse
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from gpu import DEVICE, SHAPES
from scipy.optimize import nnls

from rnnc.backends.triton.run import TritonRunner, describe_device
from rnnc.bench.compare import hardware
from rnnc.bench.timing import Call, graphed, microseconds
from rnnc.bench.tune import random_inputs
from rnnc.language import check, source_of
from rnnc.listing import Setting
from rnnc.passes.launch import launches
from rnnc.passes.plan import Arithmetic, ceil_div
from rnnc.passes.plan_register_cost import MICROSECONDS, step_time, work

LAYERS = [
    *((f"lstm({width})", batch) for batch, width in [*SHAPES, (20, 650), (1024, 256)]),
    ("lstm(1024, num_proj = 256)", 32),
    ("layer_norm_lstm(512)", 32),
]


class Job(NamedTuple):
    layer: tuple[str, int]
    dtype: str
    backward: bool
    rank: int


class LoopRunner(TritonRunner):
    def __init__(self, job: Job) -> None:
        (scan,) = check(source_of(f"model M {{ input 16 {job.layer[0]} }}")).scans
        self.job, self.launch = (
            job,
            launches([scan], [Setting(training=job.backward).variant(scan)], True)[job.backward],
        )
        super().__init__(self.launch, job.layer[1], torch.device(DEVICE.type, 0), Arithmetic(job.dtype), True, job.rank)

    def _loops(self, *arguments: Any) -> Sequence[torch.Tensor]:
        self.arguments = arguments
        return super()._loops(*arguments)

    def loop(self, steps: int) -> Call:
        """The loop alone, on what a whole call gave it."""
        like = torch.empty((steps, self.job.layer[1]), dtype=getattr(torch, self.job.dtype), device=DEVICE)
        self(like, None, *random_inputs(self.launch, like))
        arguments = self.arguments
        return lambda: self._loops(*arguments)


def compile_ahead(job: Job) -> None:
    LoopRunner(job).loop(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plans", type=int, default=8, help="for each layer")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="processes that compile ahead")
    args = parser.parse_args()
    if DEVICE.type != "cuda":
        parser.error("there is no GPU")
    jobs = [*map(Job._make, product(LAYERS, ("float16", "float32"), (False, True), range(args.plans)))]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_ahead, jobs))
    fit(jobs, (8, 136))


def fit(jobs: list[Job], lengths: tuple[int, int]) -> None:
    """A step's time is the difference between two lengths. The fit is of relative errors."""
    print(f"{hardware(DEVICE)}. Microseconds a step.\n\n| layer | rank | measured | model | plan |\n{'|---' * 5}|")
    equations, processors = [], describe_device(torch.device(DEVICE.type, 0)).processors
    for job in jobs:
        runner = LoopRunner(job)
        (layout,), (cell, batch) = runner.kernel.layouts, job.layer
        if not runner.kernel.is_gluon:
            continue
        calls = [runner.loop(steps) for steps in lengths]  # a graph does not keep its inputs alive
        short, long = microseconds([graphed(call) for call in calls], DEVICE, 0.005)
        measured, step = (long - short) / (lengths[1] - lengths[0]), (layout.loop, layout.plan, layout.arithmetic.bytes)
        waves, counts = ceil_div(layout.plan.row_tiles(batch), layout.plan.resident(processors)), work(*step)
        equations.append([waves * counts.get(name, 0) / measured for name in MICROSECONDS])
        name = f"{cell} B={batch} {job.dtype}{' backward' * job.backward}"
        plan = f"{layout.plan.warps} warps; {'; '.join(layout.describe())}"
        print(f"| {name} | {job.rank} | {measured:.2f} | {waves * step_time(*step):.2f} | {plan} |", flush=True)
    constants, residual = nnls(np.array(equations), np.ones(len(equations)))
    print(f"\nThese are off by {residual / len(equations) ** 0.5:.0%} (root mean square):")
    print({name: float(f"{value:.2g}") for name, value in zip(MICROSECONDS, constants, strict=True)})


if __name__ == "__main__":
    main()
