"""Launching generated kernels."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from rnnc.backends.runner import Packed
from rnnc.backends.source import load
from rnnc.backends.torch.emit import SUPPORT, loops_source
from rnnc.backends.torch.run import HostRunner, warn_of_fallback
from rnnc.backends.triton import tf32
from rnnc.backends.triton.cache import checked_cache, ensure_writable
from rnnc.backends.triton.emit import Choice, Kernel, kernel_for
from rnnc.backends.triton.emit_launch import launch_source
from rnnc.backends.triton.tuning import tuned_rank
from rnnc.passes.launch import Launch
from rnnc.passes.plan import KB, Arithmetic, Device, round_up

INTERPRETER = Device("Triton's interpreter", 90, 8, 227 * KB)
"""Few processors, because it runs the programs one after another."""
_FAILURE = f"Triton {triton.__version__} failed to compile its kernel"
_failed: set[str] = set()
"""The sources of such kernels. Each batch size is planned anew, and should not wait for the same failure."""


def interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


@cache
def describe_device(device: torch.device) -> Device:
    if interpreted():
        return INTERPRETER
    ensure_writable()
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Device(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)


class _Planned:
    """A kernel and its grid. `loops` runs it."""

    def __init__(
        self, launch: Launch, batch: int, device: Device, arithmetic: Arithmetic, choice: Choice, may_wait: bool = True
    ) -> None:
        self.batch, self.device, self.choice = batch, device, choice
        self.kernel = kernel = kernel_for(launch, batch, device, arithmetic, choice, interpreted())
        self.function = define(kernel)
        self.tiles, all_tiles = kernel.tiles(batch, device.processors), kernel.tiles(batch, None)
        self.persistent = not kernel.exchanges or (may_wait and can_wait(kernel.programs(self.tiles), device))
        if not self.persistent:
            self.tiles = all_tiles
        self.loops: Callable[..., Sequence[Tensor]] = load(launch_source(kernel, launch.time_axis))["bind"](
            self._run_whole if self.persistent else self._run_steps,
            kernel.layouts,
            self.tiles,
            self.tiles if kernel.is_gluon else all_tiles,
        )
        if kernel.source in _failed:
            self.loops = load(loops_source(launch))["loops"]
        self._compiled: dict[int, Callable[..., None]] = {}

    def _run_whole(self, *arguments: Any) -> None:
        self._launch(*arguments, 0, arguments[-1], True)

    def _run_steps(self, *given: Any) -> None:
        """See kernels/exchange.py. State passes from launch to launch in float32."""
        arguments, states = list(given), self.kernel.states
        for initial, final, is_given in states:
            start = given[initial].float() if given[is_given] else torch.zeros_like(given[final], dtype=torch.float32)
            arguments[initial], arguments[final], arguments[is_given] = torch.empty_like(start), start.clone(), 1
        for step in range(given[-1]):
            for initial, final, _ in states:
                arguments[initial], arguments[final] = arguments[final], arguments[initial]
            for _ in range(self.kernel.exchanges + 1):
                self._launch(*arguments, step, step + 1, False)
        for _, final, _ in states:
            given[final].copy_(arguments[final])

    def _launch(self, *arguments: Any) -> None:
        """Triton's own lookup of a binary takes a fifth of a short call, and only the length's type can differ."""
        if (key := arguments[-2] >> 31) not in self._compiled:
            self._compiled[key] = self._compile(arguments)
        self._compiled[key](*arguments)

    def _compile(self, arguments: Sequence[Any]) -> Callable[..., None]:
        kernel, programs = self.kernel, self.kernel.programs(self.tiles)
        if interpreted():  # its NumPy would warn about unused lanes
            return np.errstate(all="ignore")(partial(self.function[programs, 1, 1], **kernel.options(self.persistent)))
        with checked_cache():
            binary = self.function.warmup(*arguments, grid=(programs, 1, 1), **kernel.options(self.persistent))
            if kernel.spare_bytes:
                # Triton knows nothing of the rings in shared memory. Its own clusters share every tile, so these
                # programs are compiled alone and only launched together.
                binary, peers = copy(binary), kernel.peers or 1
                shared = round_up(binary.metadata.shared, KB) + kernel.spare_bytes
                binary.metadata = binary.metadata._replace(shared=shared)
                binary.packed_metadata, programs = (kernel.warps, peers, shared), programs // peers
            run, driver = binary.run, triton.runtime.driver.active
        stream = partial(driver.get_current_stream, driver.get_current_device())
        return lambda *given: run(
            programs, 1, 1, stream(), binary.function, binary.packed_metadata, None, None, None, *given
        )


def define(kernel: Kernel) -> Any:
    return load(kernel.source)[kernel.name]


def can_wait(programs: int, device: Device) -> bool:
    """Whether this many programs run at the same time, so that they can wait for each other."""
    return programs <= device.processors and not interpreted()


class TritonRunner(HostRunner):
    """For one batch size, on one device."""

    def __init__(
        self,
        launch: Launch,
        batch: int,
        device: torch.device,
        arithmetic: Arithmetic,
        gluon: bool = False,
        rank: int | None = None,
    ):
        is_cuda = device.type == "cuda"
        is_tf32 = is_cuda and arithmetic.dtype == "float32" and not arithmetic.ieee
        super().__init__(launch, self._loops, is_cuda and arithmetic.ieee, tf32.__name__ if is_tf32 else SUPPORT)
        self._launch, self._arithmetic = launch, arithmetic
        target = describe_device(device)
        if rank is None:
            rank = tuned_rank(
                kernel_for(launch, batch, target, arithmetic, Choice(gluon), interpreted()), batch, target
            )
        self._planned = _Planned(launch, batch, target, arithmetic, Choice(gluon, rank))

    @property
    def kernel(self) -> Kernel:
        return self._planned.kernel

    def describe(self, like: Tensor) -> list[str]:
        planned = self._planned
        if planned.kernel.source in _failed:
            return [f"a Python loop of PyTorch ops, since {_FAILURE}"]
        lines = planned.kernel.describe(planned.batch, planned.device)
        if planned.choice.gluon and not planned.kernel.is_gluon:
            lines.append("in plain Triton: Gluon takes 16-bit or TF32 products whose weights fit on the chip")
        if not planned.persistent:
            lines.append(
                f"launched step by step, since these programs cannot wait for each other on {planned.device.name}"
            )
        return lines

    def __call__(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> Sequence[Tensor]:
        if like.is_cuda and like.get_device() != torch._C._cuda_getDevice():  # Triton and cuBLAS use the current one
            with torch.cuda.device_of(like):
                return self(like, packed, *inputs)
        return HostRunner.__call__(self, like, packed, *inputs)

    def _loops(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> Sequence[Tensor]:
        planned = self._planned
        try:
            return planned.loops(like, packed, *inputs)
        except triton.OutOfResources:
            # The planner only estimates what Triton will allocate. Nothing has run yet, so plan for less.
            smaller = replace(planned.device, shared_bytes=planned.device.shared_bytes * 3 // 4)
            self._planned = _Planned(
                self._launch, planned.batch, smaller, self._arithmetic, Choice(planned.choice.gluon)
            )
        except RuntimeError as error:
            if "PassManager" in str(error) and planned.kernel.is_gluon:
                self._planned = _Planned(self._launch, planned.batch, planned.device, self._arithmetic, Choice())
            elif "PassManager" in str(error):  # Triton 3.6 and 3.7 fail on a few cells with many small products
                warn_of_fallback(_FAILURE)
                _failed.add(planned.kernel.source)
                self._planned = _Planned(self._launch, planned.batch, planned.device, self._arithmetic, planned.choice)
            elif planned.persistent and ("cooperative" in str(error) or "cluster" in str(error)):
                # The GPU is shared, and offers fewer processors than it has.
                may_wait = planned.kernel.peers > 0
                self._planned = _Planned(
                    self._launch, planned.batch, planned.device, self._arithmetic, Choice(), may_wait
                )
            else:
                raise
        return self._loops(like, packed, *inputs)
