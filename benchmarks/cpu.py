"""Time rnnc on the CPU in float32, through its public API, beside its peers. Prints Markdown tables.

pip install ".[bench]"
python benchmarks/cpu.py [inference ragged training steps custom cells heads features compiling]
"""

import argparse
import math
import multiprocessing
import os
import random
import struct
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from cells import BLOCK, EXTRA_CELLS, HEADED, LSTM_OPTIONS, title
from cpu_peers import CONTENDERS, Row

from rnnc.backends.cpu import machine as machines
from rnnc.backends.cpu.builder import INDEX, POINTER, Code, Module
from rnnc.backends.cpu.machine import compile_function, machine_for
from rnnc.bench.timing import microseconds

CPU = torch.device("cpu")
SMALL = [(1, 2048, 1, 32), (1, 100, 128, 128), (8, 100, 64, 64), (1, 100, 512, 512)]
LARGE = [(32, 100, 128, 128), (32, 100, 256, 256), (64, 50, 512, 512)]
WIDE = [(8, 64, 1024, 1024), (16, 1, 2048, 2048)]
OPTIONAL = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
"""What holds torch and OpenVINO to AVX2. ONNX Runtime has no such switch."""


def follow_peers() -> None:
    """If the peers are held to AVX2, hold rnnc to it too."""
    if AVX2.items() <= os.environ.items():
        narrow = machine_for(machines.host().triple, "haswell", "+avx2,+fma")
        machines.host = lambda: narrow


def suites(rng: random.Random) -> dict[str, tuple[list[Row], list[str]]]:
    """The rows of each table, and its contenders."""
    drawn = [
        (int(2 ** rng.uniform(0, 6)), rng.randint(20, 200), rng.randint(5, 300), rng.randint(20, 400)) for _ in range(2)
    ]
    builtin = [Row(cell, *shape) for cell in ("lstm", "gru") for shape in [(1, 1, 128, 128), *SMALL, *LARGE, *drawn]]
    runtimes = [name for name, module in OPTIONAL.items() if find_spec(module) and find_spec("onnx")]
    features = [Row(call, *LARGE[0]) for call in LSTM_OPTIONS]
    features += [replace(features[0], extra=extra) for extra in ("reset", "all_states")]
    sizes = (1, 64), (8, 128), (1, 512), (64, 512)
    stepped = [Row(cell, batch, 20, n, n) for cell in ("lstm", "gru") for batch, n in sizes]

    def both(rows: list[Row]) -> list[Row]:
        return rows + [replace(row, training=True) for row in rows]

    return {
        "inference": (builtin, ["rnnc", "rnnc, not frozen", "rnnc.nn", "torch.nn", *runtimes]),
        "ragged": (
            [Row(cell, *shape, ragged=True) for cell in ("lstm", "gru") for shape in LARGE],
            ["rnnc", "torch.nn"],
        ),
        "training": (
            [replace(row, training=True) for row in builtin if row.steps > 1],
            ["rnnc", "rnnc.nn", "torch.nn"],
        ),
        "steps": (
            [*both(stepped), *(replace(row, extra="reset") for row in stepped)],
            ["rnnc step()", "torch.nn cell"],
        ),
        "custom": (both([Row("cifg({})", *shape) for shape in [*SMALL, *LARGE[:2]]]), ["rnnc", "eager loop"]),
        "cells": (both([Row(call, *LARGE[0]) for call in EXTRA_CELLS]), ["rnnc", "eager loop", "compiled cell"]),
        "heads": (
            both([Row(call, *shape) for call in HEADED for shape in WIDE]),
            ["rnnc", "eager loop", "compiled cell"],
        ),
        "block": (
            both([Row(BLOCK, *shape) for shape in [(1, 4, 128, 128), LARGE[0]]]),
            ["rnnc", "eager loop", "compiled cell"],
        ),
        "features": (both(features), ["rnnc"]),
    }


def fma_peak() -> float:
    """GFLOP/s of one core, at its best over a few seconds."""
    machine, rounds, chains = machines.host(), 10**6, 12
    code = Code(Module(machine), "peak", [POINTER], INDEX)
    start = [code.load(code.parameters[0].at(n)) for n in range(chains)]
    sums = code.fold(
        "n", 0, rounds, 1, start, lambda _, sums: [code.intrinsic("fma", v, start[0], start[1]) for v in sums]
    )
    code.store(sum(sums[1:], sums[0]), code.parameters[0].at(32))
    code.finish(0)
    peak = compile_function(code.module.text(), machine, "peak")
    fastest = min(timeit.repeat(lambda: peak(struct.pack("64f", *[0.5] * 64)), number=1, repeat=2000))
    return 2e-9 * rounds * chains * machine.lanes / fastest


def measure(contender: str, rows: list[Row], threads: int, seconds: float) -> list[float]:
    torch.set_num_threads(threads)
    return [microseconds([CONTENDERS[contender](row)], CPU, seconds)[0] for row in rows]


def in_new_process(function: Callable[..., list[float]], *arguments: Any) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), follow_peers) as process:
        return process.submit(function, *arguments).result()


def first_calls(row: Row) -> list[float]:
    """Seconds from the spec's text to the first result, and from there to the first gradients."""
    x, times = row.input(), [time.perf_counter()]
    model = row.model()
    with torch.no_grad():
        model(x)
    times.append(time.perf_counter())
    model(x)[0].sum().backward()
    return [times[1] - times[0], time.perf_counter() - times[1]]


def compile_table(rounds: int) -> None:
    print("| model | first call, s | first training step, s |\n|---|---|---|")
    stacks = ["repeat(3) {{ lstm({}) }}", "bidirectional(merge = concat) {{ lstm({}, num_proj = 50) }}"]
    for call in ["lstm", "gru", "cifg({})", EXTRA_CELLS[0], *stacks]:
        runs = [in_new_process(first_calls, Row(call, 8, 10, 64, 128)) for _ in range(rounds)]
        print(f"| {title(call)} | {' | '.join(f'{min(column):.2f}' for column in zip(*runs, strict=True))} |")


def table(rows: list[Row], contenders: list[str], threads: list[int], seconds: float, rounds: int, peak: float) -> None:
    times = {(name, count): [math.inf] * len(rows) for name in contenders for count in threads}
    for name, count in [*times] * rounds:  # the best of several processes, since a shared machine's speed drifts
        measured = in_new_process(measure, name, rows, count, seconds)
        times[name, count] = list(map(min, times[name, count], measured))
    peers = [name for name in contenders if not name.startswith("rnnc")]
    has_peak = all(row.cell in ("lstm", "gru") and not row.training and not row.ragged for row in rows)
    header = ["cell", "B, T, I, H", *contenders, "against the fastest peer" if peers else "against the first row"]
    header += ["% of peak"] * has_peak
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    ratios = []
    for n, row in enumerate(rows):
        ours = [times[contenders[0], count][n] for count in threads]
        first = [other.training for other in rows].index(row.training)
        best = [
            min((times[name, count][n] for name in peers), default=times[contenders[0], count][first])
            for count in threads
        ]
        ratios += [theirs / time for theirs, time in zip(best, ours, strict=True)]
        columns = [
            [f"{t:,.1f}" if (t := times[name, count][n]) < 100 else f"{t:,.0f}" for count in threads]
            for name in contenders
        ]
        columns.append([f"{ratio:.2f}x" for ratio in ratios[-len(threads) :]])
        flops = 2 * row.batch * row.steps * (4 if row.cell == "lstm" else 3) * row.width * (row.features + row.width)
        columns += [
            [f"{flops / time / peak / count / 10:.0f}" for time, count in zip(ours, threads, strict=True)]
        ] * has_peak
        name = ", ".join(filter(None, [title(row.cell), row.extra, "training" * row.training]))
        shape = f"{row.batch}, {row.steps}, {row.features}, {row.width}"
        print(f"| {name} | {shape} | {' | '.join(map(' / '.join, columns))} |")
    if peers:
        print(f"\nGeometric mean: {math.exp(sum(map(math.log, ratios)) / len(ratios)):.2f}x.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help="default: all")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.25, help="for each figure")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="for the shapes drawn at random")
    parser.add_argument("--avx2", action="store_true", help="leave AVX-512 unused, and ONNX Runtime out")
    args = parser.parse_args()
    if args.avx2:
        os.environ.update(AVX2)
        del OPTIONAL["ONNX Runtime"]
    follow_peers()
    available, peak = suites(random.Random(args.seed)), fma_peak()
    names = [*available, "compiling"]
    if unknown := set(args.tables) - set(names):
        parser.error(f"there is no table {unknown.pop()}: choose from {', '.join(names)}")
    machine = machines.host()
    print(f"Code for {machine.cpu} ({machine.name}), FMA peak {peak:.0f} GFLOP/s a core, torch {torch.__version__}.")
    print(f"Microseconds a call, on {' / '.join(map(str, args.threads))} threads. Seed {args.seed}.")
    for name in args.tables or names:
        print(f"\n### {name.capitalize()}\n")
        if name in available:
            table(*available[name], args.threads, args.seconds, args.rounds, peak)
        else:
            compile_table(args.rounds)


if __name__ == "__main__":
    main()
