"""What every backend gives the runtime."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

Packed = dict[Any, Any] | None
"""Where a runner may keep what it packs from the weights. None unless they are frozen."""
_Made = TypeVar("_Made")
_is_wrapper = torch._C._dispatch_isTensorSubclassLike


def is_plain(tensor: Tensor | None) -> bool:
    """Whether a kernel may read its memory. PyTorch negates some tensors lazily, and gives others no memory at all."""
    return tensor is None or not (tensor.is_neg() or tensor._is_zerotensor() or _is_wrapper(tensor))


def kept(packed: Packed, key: object, make: Callable[..., _Made], like: Tensor, *rest: Any) -> _Made:
    """`make(like, *rest)`, which is called only once where the weights are frozen."""
    if packed is None:
        return make(like, *rest)
    made: _Made | None = packed.get(key)
    if made is None:
        made = make(like, *rest)
        if like.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing has run yet
            return made
        if like.is_cuda:  # so that any stream can use it
            torch.cuda.current_stream(like.device).synchronize()
        packed[key] = made
    return made


class Runner(Protocol):
    def __call__(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> Sequence[Tensor]:
        """Run a Launch: take its `inputs`, give its `outputs`. No output shares memory with anything else.

        `like` is a sequence with the batch, length, dtype and device of the call. Only an initial state may be None,
        which means zeros.
        """

    def describe(self, like: Tensor, frozen: bool) -> list[str]:
        """How the launch runs, for `explain`."""
