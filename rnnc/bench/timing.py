"""Measuring time and memory."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

Call = Callable[[], object]


def microseconds(calls: Sequence[Call], device: torch.device, seconds: float = 0.3, rounds: int = 5) -> list[float]:
    """The time of each call: the median over rounds that take turns, so that a drift in speed hits all alike."""

    def burst(call: Call, count: int) -> float:
        _finish(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        _finish(device)
        return (time.perf_counter() - start) / count

    for call in calls:
        burst(call, 2)
    counts = [max(1, round(seconds / rounds / burst(call, 2))) for call in calls]
    times = [[burst(call, count) for call, count in zip(calls, counts, strict=True)] for _ in range(rounds)]
    return [1e6 * statistics.median(column) for column in zip(*times, strict=True)]


def _finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def graphed(call: Call) -> Call:
    """`call` as a CUDA graph, which leaves out the time that Python and the launches take."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most memory that PyTorch holds during `call`, beyond what it held before."""
    gc.collect()  # or earlier garbage could be freed during the call, and hide what that takes
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return int(max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), default=0))
