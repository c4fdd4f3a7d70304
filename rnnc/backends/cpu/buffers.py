"""Memory for what only rnnc sees, such as the sequences saved for backward.

malloc hands large blocks back to the system, and faulting their pages in again can take a third of a training step.
"""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_SMALLEST, _MOST_IDLE = 1 << 16, 1 << 28
"""Bytes."""
_LINE = 64

_idle: dict[int, list[np.ndarray]] = {}
"""By size. No lock guards it, because the collector may give a block back while this thread takes one."""
empty_strided: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
"""Takes half the time of torch.empty."""

# Once glibc has freed a block this large, it keeps up to twice as much. That covers the tensors that users are given,
# which cannot be recycled: their storage could no longer be resized.
torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def fresh(first: int, second: int, width: int) -> Tensor:
    return empty_strided((first, second, width), (second * width, width, 1), torch.float32)


def recycled(first: int, second: int, width: int) -> Tensor:
    """Its memory is used again once the last tensor that shares it is gone."""
    size = 4 * first * second * width
    if size < _SMALLEST or torch._C._autograd._profiler_enabled():  # it sees only torch's memory
        return fresh(first, second, width)
    grain = 1 << (size.bit_length() - 3)
    capacity = -(-size // grain) * grain + _LINE
    try:
        block = _idle[capacity].pop()
    except LookupError:
        block = np.empty(capacity, np.uint8)  # which asks for huge pages
    lease = np.ndarray((first, second, width), np.float32, block.data, -block.ctypes.data % _LINE)
    weakref.finalize(lease, _give_back, block).atexit = False
    return torch.from_numpy(lease)


def _give_back(block: np.ndarray) -> None:
    if block.size > _MOST_IDLE:
        return
    if block.size + sum(size * len(blocks) for size, blocks in _idle.copy().items()) > _MOST_IDLE:
        _idle.clear()
    _idle.setdefault(block.size, []).append(block)
