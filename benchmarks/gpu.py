"""Time rnnc on a GPU, through its public API, beside cuDNN. Prints Markdown tables and draws a plot.

    pip install ".[bench]" && python benchmarks/gpu.py [builtin models cells features] [--backend gluon]

Every figure is a whole call, input products and packing included. Every row's values and gradients are checked against
float64. A row that is wrong gets no figures, and makes the run fail once the others are done.
"""

import argparse
import gc
import math
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from cells import BLOCK, CELLS, EXTRA_CELLS, HEADED, LSTM_OPTIONS, title
from matplotlib.figure import Figure
from torch import nn

import rnnc
from rnnc.bench.compare import error_against_float64, hardware, inference_call, outputs_of, training_call
from rnnc.bench.peers import eager_loop
from rnnc.bench.timing import Call, graphed, microseconds, peak_bytes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SPAWN = multiprocessing.get_context("spawn")
SHAPES = [(16, 64), (32, 128), (1, 256), (64, 256), (32, 512), (256, 512), (16, 1024), (64, 1024)]
TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 4e-2, torch.float32: 5e-3}
CALLS = {"LSTM": "lstm({}{})", "GRU": "gru({}, reset_after = true{})"}


@dataclass(frozen=True)
class Row:
    cell: str
    """`LSTM`, `GRU`, or a call in the spec language with {} for its width."""
    batch: int
    width: int
    dtype: torch.dtype = torch.bfloat16
    steps: int = 256
    features: int = 0
    layers: int = 1
    projection: int = 0
    extra: str = ""
    """`ragged` (which is also bidirectional), `lengths`, `reset`, `all_states`, `autocast`, or `rnnc.nn`."""
    peer: str = "cuDNN"

    def __str__(self) -> str:
        depth, projection = f"{self.layers}x" * (self.layers > 1), f"->{self.projection}" * (self.projection > 0)
        name = f"{title(self.cell)} {depth}{self.width}{projection}"
        return " ".join([name, f"B={self.batch} T={self.steps}", str(self.dtype)[6:], self.extra]).strip()

    def model(self, backend: str) -> rnnc.Model:
        layer = CALLS.get(self.cell, self.cell).format(
            self.width, f", num_proj = {self.projection}" * (self.projection > 0)
        )
        layer = f"bidirectional(merge = concat) {{ {layer} }}" if self.extra == "ragged" else layer
        spec = f"model M {{ input {self.features or self.width} time_major repeat({self.layers}) {{ {layer} }} }}"
        return rnnc.compile(CELLS + spec, backend=backend).to(DEVICE, self.dtype)

    def builtin(self, library: object) -> nn.Module:
        options = {"bidirectional": self.extra == "ragged"} | (
            {"proj_size": self.projection} if self.projection else {}
        )
        kind = getattr(library, self.cell if self.cell in CALLS else "LSTM")
        return kind(self.features or self.width, self.width, self.layers, device=DEVICE, dtype=self.dtype, **options)


def suites(rng: random.Random) -> dict[str, list[Row]]:
    drawn = [(int(2 ** rng.uniform(0, 8)), rng.randint(30, 1100)) for _ in range(3)]
    return {
        "builtin": [Row(cell, *shape, dtype) for dtype in TOLERANCES for cell in CALLS for shape in SHAPES],
        "models": [
            Row("LSTM", 64, 256, torch.float32, steps=160, features=40, layers=3),
            Row("LSTM", 20, 650, torch.float32, steps=35, layers=2),
            Row("LSTM", 32, 128, torch.float32, steps=100, layers=2),
            Row("LSTM", 32, 256, steps=200, layers=2, extra="ragged"),
            Row("LSTM", 32, 1024, projection=256),
            Row("LSTM", 64, 2048),
            Row("LSTM", 1, 256, steps=1),
            Row("LSTM", 32, 512, extra="rnnc.nn"),
            *(Row(rng.choice([*CALLS]), *shape, rng.choice([*TOLERANCES]), rng.randint(20, 300)) for shape in drawn),
        ],
        "cells": [Row(call, 32, 512, peer="compiled cell") for call in [*EXTRA_CELLS, BLOCK]],
        "features": [
            *(Row(call, 32, 512) for call in [*LSTM_OPTIONS, "gru({})", "qrnn({})", *EXTRA_CELLS, BLOCK]),
            *(Row(call, 32, 2048) for call in HEADED),
            *(Row("LSTM", 32, 512, extra=extra) for extra in ("lengths", "reset", "all_states")),
            *(Row("LSTM", 32, width, torch.float32, extra="autocast") for width in (128, 512)),
        ],
    }


def contenders(row: Row, backend: str) -> Iterator[tuple[str, Callable[[], float], list[Call]]]:
    """For each mode, a way to find rnnc's error, and rnnc's call and the peer's."""
    x = torch.randn(row.steps, row.batch, row.features or row.width, device=DEVICE, dtype=row.dtype)
    lengths = torch.randint(1, row.steps + 1, (row.batch,))
    arguments = {
        "ragged": {"sequence_length": lengths.to(DEVICE)},
        "lengths": {"sequence_length": lengths.to(DEVICE)},
        "reset": {"reset": torch.rand(x.shape[:2], device=DEVICE) < 0.05},
        "all_states": {"all_states": True},
    }.get(row.extra, {})
    model = row.model(backend)
    # A norm amplifies rounding from step to step in any implementation, so few of its steps are checked.
    error = partial(error_against_float64, model, x[:4] if "norm" in row.cell else x, **arguments)
    ours, their_x = row.builtin(rnnc.nn) if row.extra == "rnnc.nn" else model, x
    if row.peer == "cuDNN":
        peer = row.builtin(nn)
        theirs = outputs_of(peer)
    else:
        torch.compiler.reset()
        theirs = peer = eager_loop(model, partial(torch.compile, dynamic=False))
    if row.extra == "ragged":
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        theirs, their_x = (lambda data: [peer(packed._replace(data=data))[0].data]), packed.data
    forward = outputs_of(ours, **arguments)
    if row.extra == "autocast" and x.is_cuda:
        autocast = partial(torch.autocast, "cuda", torch.float16, cache_enabled=False)  # as CUDA graphs require
        error, forward, theirs = (autocast()(function) for function in (error, forward, theirs))
    ours.eval(), peer.eval()
    yield "inference", error, [inference_call(forward, x), inference_call(theirs, their_x)]
    ours.train(), peer.train()
    calls = [training_call(forward, ours, x), training_call(theirs, peer, their_x)]
    yield "training", partial(error, gradients=True), calls


def errors_of(row: Row, backend: str) -> dict[str, float]:
    """For each mode. This also fills the caches on disk."""
    errors = {}
    for mode, find_error, calls in contenders(row, backend):
        errors[mode] = find_error()
        for call in calls:
            call()
    torch.cuda.empty_cache()
    return errors


def first_call(backend: str) -> list[float]:
    """Seconds from a spec to its first result, and then to its first gradients. CUDA itself is running already."""
    x = torch.randn(100, 32, 512, device=DEVICE, dtype=torch.bfloat16)
    (x @ x[0].t()).sum().item()
    times = [time.perf_counter()]
    model = Row("LSTM", 32, 512).model(backend)
    with torch.no_grad():
        model(x)[0].sum().item()
    times.append(time.perf_counter())
    torch.autograd.grad(model(x)[0].sum(), [*model.parameters()])[0].sum().item()
    return [times[1] - times[0], time.perf_counter() - times[1]]


def print_first_calls(backend: str) -> None:
    print("\n### First call\n\n| cache | inference, s | then training, s |\n|---|---|---|")
    with TemporaryDirectory() as cache, patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        for state in ("empty", "warm"):
            with ProcessPoolExecutor(1, SPAWN) as fresh:
                print("| {} | {:.2f} | {:.2f} |".format(state, *fresh.submit(first_call, backend).result()))


def print_host_times(backend: str, seconds: float) -> None:
    """One step of one row, where the GPU waits for Python."""
    print("\n### Time on the host\n\n| | mode | rnnc | with lengths | rnnc.nn | cuDNN | frozen `step()` |")
    print("|---" * 7 + "|")
    lengths = torch.ones(1, dtype=torch.int64, device=DEVICE)
    for row in (Row(cell, 1, 256, dtype, steps=1) for cell in CALLS for dtype in (torch.bfloat16, torch.float32)):
        x, frozen = torch.randn(1, 1, row.width, device=DEVICE, dtype=row.dtype), row.model(backend).freeze()
        modules = [row.model(backend), row.model(backend), row.builtin(rnnc.nn), row.builtin(nn)]
        ways = [*zip(modules, [{}, {"sequence_length": lengths}, {}, {}], strict=True)]
        training = [training_call(outputs_of(module, **given), module, x) for module, given in ways]
        inference = [partial(module, x, **given) for module, given in ways]
        inference.append(partial(frozen.step, x[0], frozen.zero_state(1)))
        for mode, calls in (("training", training), ("inference", inference)):
            with torch.set_grad_enabled(mode == "training"):
                times = [f"{time:,.0f}" for time in microseconds(calls, DEVICE, 5 * seconds)]
            print(f"| {' | '.join([str(row), mode, *times, ''][:7])} |", flush=True)
            for module in modules:
                module.eval()


def table(
    rows: list[Row], errors: dict[Row, dict[str, float]], backend: str, seconds: float
) -> dict[str, dict[Row, float]]:
    columns = f"rnnc | as a graph | a step | {rows[0].peer} | as a graph"
    print(f"| | mode | {columns} | rnnc is | eager alone | peak MB | the peer's | error |")
    print("|---" * 12 + "|")
    ratios: dict[str, dict[Row, float]] = {"inference": {}, "training": {}}
    for row in rows:
        for mode, _, calls in contenders(row, backend):
            if not (error := errors[row][mode]) < TOLERANCES[row.dtype] * (3 if mode == "training" else 1):
                print(f"| {row} | {mode} | WRONG {'| ' * 9}{error:.1e} |", flush=True)
                continue
            memory = [f"{peak_bytes(call, DEVICE) / 1e6:,.0f}" for call in calls]
            eager = microseconds(calls, DEVICE, seconds)
            graphs = (
                microseconds([graphed(call) for call in calls], DEVICE, seconds) if DEVICE.type == "cuda" else eager
            )
            ours, theirs = map(min, eager, graphs)
            ratios[mode][row] = theirs / ours
            times = [
                f"{eager[0]:,.0f}",
                f"{graphs[0]:,.0f}",
                f"{ours / row.steps:.2f}",
                f"{eager[1]:,.0f}",
                f"{graphs[1]:,.0f}",
            ]
            speeds = [f"{theirs / ours:.2f}x", f"{eager[1] / eager[0]:.2f}x"]
            print(f"| {' | '.join([str(row), mode, *times, *speeds, *memory])} | {error:.1e} |", flush=True)
    for mode, by_row in ((mode, by_row) for mode, by_row in ratios.items() if by_row):
        mean, worst = math.exp(sum(map(math.log, by_row.values())) / len(by_row)), min(by_row, key=by_row.__getitem__)
        print(f"\n{mode.capitalize()}: geometric mean {mean:.2f}x, worst {by_row[worst]:.2f}x ({worst}).", flush=True)
    return ratios


def plot(ratios: dict[str, dict[Row, float]], path: Path) -> None:
    figure = Figure(figsize=(9, 1.5 + 0.2 * len(ratios["inference"])), layout="constrained")
    axes = figure.subplots(
        subplot_kw={"xscale": "log", "xlabel": "times as fast as the peer", "title": hardware(DEVICE)}
    )
    for mode, by_row in ratios.items():
        axes.plot(list(by_row.values()), [f"{row} / {row.peer}" for row in by_row], "o", label=mode)
    axes.axvline(1, color="black")
    axes.invert_yaxis()
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["builtin", "models"])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=0.05, help="for each figure")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="processes that compile ahead")
    parser.add_argument("--plot", type=Path, default=Path("runs/gpu.png"))
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="for the shapes drawn at random")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes on any device, to try the script itself")
    args = parser.parse_args()
    available = suites(random.Random(args.seed))
    if unknown := set(args.tables) - available.keys():
        parser.error(f"there is no table {unknown.pop()}: choose from {', '.join(available)}")
    if DEVICE.type != "cuda" and not args.smoke:
        parser.error("there is no GPU")
    tables = {name: available[name] for name in args.tables}
    if args.smoke:
        shrink = partial(replace, batch=2, width=8, steps=3, dtype=torch.float32)
        tables = {
            n: [*dict.fromkeys(shrink(r, projection=min(r.projection, 4)) for r in rows)] for n, rows in tables.items()
        }
    every_row = [row for rows in tables.values() for row in rows][::-1]  # the slowest to compile go first
    with ProcessPoolExecutor(args.jobs, SPAWN) as pool:
        errors = dict(zip(every_row, pool.map(partial(errors_of, backend=args.backend), every_row), strict=True))
    gc.freeze()  # or each collection walks all of torch

    print(f"{hardware(DEVICE)}. Microseconds a call. Seed {args.seed}.")
    print("`rnnc is` compares the faster way of launching each, and `eager alone` the launches from Python.")
    ratios: dict[str, dict[Row, float]] = {"inference": {}, "training": {}}
    for name, rows in tables.items():
        print(f"\n### {name.capitalize()}\n")
        for mode, by_row in table(rows, errors, args.backend, args.seconds).items():
            ratios[mode] |= by_row
    plot(ratios, args.plot)
    if "models" in tables and not args.smoke:
        print_host_times(args.backend, args.seconds)
        print_first_calls(args.backend)
    if wrong := {str(row) for rows in tables.values() for row in rows for timed in ratios.values() if row not in timed}:
        sys.exit(f"These disagree with float64: {'; '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
