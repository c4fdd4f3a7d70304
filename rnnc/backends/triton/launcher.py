"""Launching a compiled kernel. Triton's own lookup of the binary would take a fifth of a short call."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from rnnc.backends.source import load
from rnnc.backends.triton.cache import checked_cache
from rnnc.backends.triton.emit import Kernel
from rnnc.backends.triton.emit_bundle import BundleKernel
from rnnc.passes.plan import KB, round_up

Launcher = Callable[..., None]
"""Takes a count of programs, and the kernel's arguments."""


def interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """From a shape, strides and a dtype to a tensor on the current device, in a third of torch.empty's time."""
    empty: Callable[..., Tensor] = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return empty


def launcher(kernel: Kernel | BundleKernel, arguments: Sequence[Any], together: bool = True) -> Launcher:
    """For the current device, and arguments of these types."""
    function, options, peers = load(kernel.source)[kernel.name], kernel.options(together), 1
    if interpreted():  # its NumPy would warn about unused lanes
        return np.errstate(all="ignore")(lambda programs, *given: function[programs, 1, 1](*given, **options))
    with checked_cache():
        binary = function.warmup(*arguments, grid=(1, 1, 1), **options)
        if isinstance(kernel, Kernel) and kernel.spare_bytes:
            # Triton knows nothing of the rings in shared memory. Its own clusters share every tile, so these
            # programs are compiled alone and only launched together.
            binary, peers = copy(binary), kernel.peers or 1
            shared = round_up(binary.metadata.shared, KB) + kernel.spare_bytes
            binary.metadata = binary.metadata._replace(shared=shared)
            binary.packed_metadata = kernel.warps, peers, shared
        run, driver = binary.run, triton.runtime.driver.active
    stream = partial(driver.get_current_stream, driver.get_current_device())
    return lambda programs, *given: run(
        programs // peers, 1, 1, stream(), binary.function, binary.packed_metadata, None, None, None, *given
    )
