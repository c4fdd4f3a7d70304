"""What every backend gives the runtime."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

Packed = dict[Any, Any] | None
"""Where a runner may keep what it packs from the weights. None unless they are frozen."""


class Runner(Protocol):
    def __call__(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> Sequence[Tensor]:
        """Run a Launch: take its `inputs`, give its `outputs`. No output shares memory with anything else.

        `like` is a sequence with the batch, length, dtype and device of the call. Only an initial state may be None,
        which means zeros.
        """

    def describe(self, like: Tensor) -> list[str]:
        """How the launch runs, for `explain`."""
