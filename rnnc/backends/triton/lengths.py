"""Which steps are real. PyTorch would take six launches to check the lengths and compare them."""

from collections.abc import Callable

import torch
from torch import Tensor

from rnnc.backends.triton.launcher import Launcher, allocator
from rnnc.kernels.lengths import mark_steps
from rnnc.passes.plan import ceil_div

_BLOCK = 128


def step_marker(device: torch.device, time_axis: int) -> Callable[[Tensor, int], Tensor]:
    """From plain int64 lengths and the count of steps, to flags that are laid out as a sequence is."""
    launch, empty = Launcher(mark_steps, {"debug": True, "sanitize_overflow": False}), allocator(device)

    def mark(lengths: Tensor, length: int) -> Tensor:
        batch = lengths.shape[0]
        shape = (batch, length) if time_axis else (length, batch)
        with torch.cuda.device_of(lengths):
            live = empty(shape, (shape[1], 1), torch.bool)
            launch(ceil_div(batch * length, _BLOCK), lengths.contiguous(), live, batch, length, not time_axis, _BLOCK)
        return live

    return mark
