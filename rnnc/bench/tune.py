"""`rnnc compile --tune`: time the planner's best few plans for each kernel on this GPU, and remember the winners."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from rnnc.backends.select import triton_obstacle
from rnnc.backends.triton.emit import Kernel
from rnnc.bench.timing import graphed, microseconds
from rnnc.errors import BackendError
from rnnc.listing import Listing
from rnnc.passes.launch import Launch
from rnnc.runtime.recurrence import forms


def tune(listing: Listing, steps: int, seconds: float = 0.1) -> Iterator[str]:
    batch, arithmetic = listing.setting.batch, listing.setting.arithmetic
    device, dtype = (
        torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"),
        getattr(torch, arithmetic.dtype),
    )
    if obstacle := triton_obstacle(device, dtype):
        raise BackendError(f"--tune cannot run: {obstacle}")
    from rnnc.backends.triton.launcher import interpreted
    from rnnc.backends.triton.run import TritonRunner, describe_device
    from rnnc.backends.triton.tuning import CANDIDATES, remember

    gluon = listing.setting.takes_gluon(describe_device(device)) and not interpreted()
    for launch in dict.fromkeys(entry.launch for entry in listing.entries if isinstance(entry.kernel, Kernel)):
        like = torch.empty((steps, batch) if launch.time_major else (batch, steps), dtype=dtype, device=device)
        runners: dict[str, tuple[int, TritonRunner]] = {}
        for rank in range(CANDIDATES):
            runner = TritonRunner(launch, batch, device, arithmetic, gluon, rank)
            runners.setdefault(runner.kernel.source, (rank, runner))
        default = next(iter(runners.values()))[1].kernel
        inputs = random_inputs(launch, like)
        calls = [partial(runner, like, None, *inputs) for _, runner in runners.values()]
        times = microseconds([graphed(call) for call in calls] if device.type == "cuda" else calls, device, seconds)
        best, (rank, winner) = min(zip(times, runners.values(), strict=True), key=lambda pair: pair[0])
        remember(default, batch, describe_device(device), rank)
        yield f"tuned {default.name}: {times[0]:,.0f} -> {best:,.0f} us; {winner.kernel.layouts[0].describe()[0]}"


def random_inputs(launch: Launch, like: Tensor) -> list[Tensor | None]:
    inputs: list[Tensor | None] = []
    shapes = forms(launch, launch.inputs, True, like.shape, like.dtype)
    for (index, key), (shape, dtype) in zip(launch.inputs, shapes, strict=True):
        value = torch.rand(shape, device=like.device)
        value = value < 0.9 if dtype is torch.bool else ((value - 0.5) / shape[-1] ** 0.5).to(dtype)
        inputs.append(None if launch.programs[index].inputs[key].op == "state" else value)
    return inputs
