"""Launching a kernel. Triton's own lookup of the binary would take a fifth of a short call."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.nvidia.compiler import CUDAOptions

from rnnc.backends.source import load
from rnnc.backends.triton.cache import checked_cache
from rnnc.backends.triton.emit import Kernel
from rnnc.backends.triton.emit_bundle import BundleKernel
from rnnc.passes.plan import KB, round_up


def interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """From a shape, strides and a dtype to a tensor on the current device, in a third of torch.empty's time."""
    empty: Callable[..., Tensor] = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return empty


def define(kernel: Kernel | BundleKernel) -> Any:
    """The function that Triton compiles."""
    return load(kernel.source)[kernel.name]


def compiler_options(own: Mapping[str, int]) -> dict[str, int]:
    """Those that this Triton knows. From 3.9 on, it warns unless it is told whether to fuse multiplying and adding."""
    wanted = {"enable_fp_fusion": True, **own}
    return {name: value for name, value in wanted.items() if name in CUDAOptions.__dataclass_fields__}


class Launcher:
    """The first call compiles, for its arguments' types and the current device. Later ones have to keep to those."""

    def __init__(self, function: Any, options: Mapping[str, int], spare_bytes: int = 0, peers: int = 1) -> None:
        self._function, self._spare_bytes, self._peers = function, spare_bytes, peers
        self._options = compiler_options(options)
        self._run: Callable[..., None] | None = None

    def __call__(self, programs: int, *arguments: Any) -> None:
        if self._run is None and interpreted():
            with np.errstate(all="ignore"):  # its NumPy would warn about unused lanes
                self._function[programs, 1, 1](*arguments, **self._options)
            return
        run = self._run or self._compile(arguments)
        binary, clusters = self._binary, programs // self._peers
        run(clusters, 1, 1, self._stream(), binary.function, binary.packed_metadata, None, None, None, *arguments)

    def _compile(self, arguments: tuple[Any, ...]) -> Callable[..., None]:
        with checked_cache():
            binary = self._function.warmup(*arguments, grid=(1, 1, 1), **self._options)
            if self._spare_bytes:
                # Triton knows nothing of the rings in shared memory. Its own clusters share every tile, so these
                # programs are compiled alone and only launched together.
                binary, shared = copy(binary), round_up(binary.metadata.shared, KB) + self._spare_bytes
                binary.metadata = binary.metadata._replace(shared=shared)
                binary.packed_metadata = binary.metadata.num_warps, self._peers, shared
            run: Callable[..., None] = binary.run
        driver = triton.runtime.driver.active
        self._binary, self._stream = binary, partial(driver.get_current_stream, driver.get_current_device())
        self._run = run  # last, since other threads go by it
        return run
