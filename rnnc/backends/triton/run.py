"""Launching generated kernels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from math import inf
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from rnnc.backends.runner import Packed
from rnnc.backends.source import load
from rnnc.backends.torch.emit import SUPPORT, loops_source
from rnnc.backends.torch.run import Function, host, warn_of_fallback
from rnnc.backends.triton import tf32
from rnnc.backends.triton.cache import ensure_writable
from rnnc.backends.triton.emit import Choice, Kernel, kernel_for, sweep_kernels
from rnnc.backends.triton.emit_bundle import Bundled, BundleKernel, bundled, for_cublas
from rnnc.backends.triton.emit_launch import bundle_source, launch_source
from rnnc.backends.triton.launcher import Launcher, allocator, define, interpreted
from rnnc.backends.triton.tuning import tuned_rank
from rnnc.passes.launch import Launch
from rnnc.passes.plan import KB, Arithmetic, Device
from rnnc.passes.sweep_rows import sweep_rows

INTERPRETER = Device("Triton's interpreter", 90, 8, 227 * KB)
"""Few processors, because it runs the programs one after another."""
_FAILURE = f"Triton {triton.__version__} failed to compile its kernel"
_failed: set[str] = set()
"""The sources of such kernels. Each batch size is planned anew, and should not wait for the same failure."""


@cache
def describe_device(device: torch.device) -> Device:
    if interpreted():
        return INTERPRETER
    ensure_writable()
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Device(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)


class _Task(NamedTuple):
    launch: Launch
    batch: int
    arithmetic: Arithmetic
    device: torch.device


class _Planned:
    """A kernel and its grid. `loops` runs it."""

    def __init__(self, task: _Task, device: Device, choice: Choice, may_wait: bool = True) -> None:
        launch, batch, arithmetic, _ = task
        self.device, self.choice = device, choice
        self.kernel = kernel = kernel_for(launch, batch, device, arithmetic, choice, interpreted())
        self.tiles, all_tiles = kernel.tiles(batch, device.processors), kernel.tiles(batch, None)
        self.persistent = not kernel.exchanges or (may_wait and can_wait(kernel.programs(self.tiles), device))
        if not self.persistent:
            self.tiles = all_tiles
        self.loops: Function = load(launch_source(kernel, launch.time_axis))["bind"](
            self._run_whole if self.persistent else self._run_steps,
            allocator(task.device),
            kernel.layouts,
            self.tiles,
            self.tiles if kernel.is_gluon else all_tiles,
        )
        if kernel.source in _failed:
            self.loops = load(loops_source(launch))["loops"]
        self._programs, self._launchers = kernel.programs(self.tiles), _launchers(kernel, self.persistent, task.device)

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
        self._launchers[arguments[-2] >> 31](self._programs, *arguments)


@lru_cache(maxsize=1024)
def _launchers(kernel: Kernel, persistent: bool, device: torch.device) -> defaultdict[int, Launcher]:
    """By the type of the length, or of a sweep's rows. Batch sizes share them, since each loads its own binary."""
    return defaultdict(
        lambda: Launcher(define(kernel), kernel.options(persistent), kernel.spare_bytes, kernel.peers or 1)
    )


@lru_cache(maxsize=1024)
def _bundle(kernel: BundleKernel, dtype: str, time_axis: int, device: torch.device) -> Function:
    bind = load(bundle_source(kernel, dtype, time_axis))["bind"]
    bundle: Function = bind(Launcher(define(kernel), kernel.options(True)), allocator(device))
    return bundle


@lru_cache(maxsize=1024)
def _sweep(kernel: Kernel, device: torch.device) -> Function:
    launchers, parts = _launchers(kernel, True, device), kernel.programs([1])

    def launch(*arguments: Any) -> None:
        tiles, rows, _ = arguments[-3:]
        launchers[rows >> 31](tiles * parts, *arguments, 0, 1, True)

    sweep: Function = load(launch_source(kernel, 1))["bind"](launch, allocator(device), kernel.layouts, [], [])
    return sweep


def can_wait(programs: int, device: Device) -> bool:
    """Whether this many programs run at the same time, so that they can wait for each other."""
    return programs <= device.processors and not interpreted()


class TritonRunner:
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
        self._task, self._ways = _Task(launch, batch, arithmetic, device), cache(self._find_ways)
        target = describe_device(device)
        self._planned = _Planned(self._task, target, Choice(gluon, rank or 0))
        if rank is None and (tuned := tuned_rank(self.kernel, batch, target)):
            self._planned = _Planned(self._task, target, Choice(gluon, tuned))

    @property
    def kernel(self) -> Kernel:
        return self._planned.kernel

    def describe(self, like: Tensor, frozen: bool) -> list[str]:
        planned = self._planned
        if planned.kernel.source in _failed:
            return [f"a Python loop of PyTorch ops, since {_FAILURE}"]
        lines = planned.kernel.describe(self._task.batch, planned.device)
        if planned.choice.gluon and not planned.kernel.is_gluon:
            lines.append("in plain Triton: Gluon takes 16-bit or TF32 products whose weights fit on the chip")
        if not planned.persistent:
            lines.append(
                f"launched step by step, since these programs cannot wait for each other on {planned.device.name}"
            )
        ways = bundled(self._task.launch, self._task.arithmetic, frozen)
        if way := next((way for way in ways if like.shape[0] * like.shape[1] <= way.most_rows), None):
            work = "the copies" if way.most_rows == inf else "the call is short, so the products"
            lines.append(f"{work} around the loop are bundled into Triton launches")
        if sweep_rows(self._task.launch)[1]:
            lines.append("pointwise work and norms around the loop are fused into Triton sweeps")
        return lines

    def __call__(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> Sequence[Tensor]:
        if like.is_cuda and like.get_device() != torch._C._cuda_getDevice():  # Triton and cuBLAS use the current one
            with torch.cuda.device_of(like):
                return self(like, packed, *inputs)
        shape = like.shape
        for most_rows, run in self._ways(packed is not None):
            if shape[0] * shape[1] <= most_rows:
                return run(like, packed, *inputs)
        raise AssertionError("the last way takes any call")

    def _find_ways(self, frozen: bool) -> list[tuple[float, Function]]:
        """What runs a call of up to so many rows times steps."""
        launch, _, arithmetic, device = self._task
        is_cuda = device.type == "cuda"
        products = tf32.__name__ if is_cuda and arithmetic.dtype == "float32" and not arithmetic.ieee else SUPPORT
        ways, sweeps = [], [_sweep(kernel, device) for kernel in sweep_kernels(launch, arithmetic, interpreted())]
        for way in (*bundled(launch, arithmetic, frozen), Bundled(for_cublas(launch), [], inf)):
            bundles = [_bundle(kernel, arithmetic.dtype, launch.time_axis, device) for kernel in way.kernels]
            run = host(way.launch, self._loops, is_cuda and arithmetic.ieee, products, bundles, sweeps)
            ways.append((way.most_rows, run))
        return ways

    def _loops(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> Sequence[Tensor]:
        planned = self._planned
        try:
            return planned.loops(like, packed, *inputs)
        except triton.OutOfResources:
            # The planner only estimates what Triton will allocate. Nothing has run yet, so plan for less.
            smaller = replace(planned.device, shared_bytes=planned.device.shared_bytes * 3 // 4)
            self._planned = _Planned(self._task, smaller, Choice(planned.choice.gluon))
        except RuntimeError as error:
            if "PassManager" in str(error) and planned.kernel.is_gluon:
                self._planned = _Planned(self._task, planned.device, Choice())
            elif "PassManager" in str(error):  # Triton 3.6 and 3.7 fail on a few cells with many small products
                warn_of_fallback(_FAILURE)
                _failed.add(planned.kernel.source)
                self._planned = _Planned(self._task, planned.device, planned.choice)
            elif planned.persistent and ("cooperative" in str(error) or "cluster" in str(error)):
                # The GPU is shared, and offers fewer processors than it has.
                self._planned = _Planned(self._task, planned.device, Choice(), may_wait=planned.kernel.peers > 0)
            else:
                raise
        return self._loops(like, packed, *inputs)
