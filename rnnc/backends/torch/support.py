"""Functions that generated PyTorch code calls."""

from collections.abc import Callable

import torch
from torch import Tensor


def cast(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Much faster than `to` where there is nothing to do."""
    return value if value.dtype is dtype else value.to(dtype)


def matmul(vectors: Tensor, matrix: Tensor) -> Tensor:
    return cast(vectors, matrix.dtype) @ matrix


def outer(left: Tensor, right: Tensor, like: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.mm(cast(left, like.dtype).flatten(0, -2).t(), cast(right, like.dtype).flatten(0, -2), out=out)


def outers(outer: Callable[..., Tensor], like: Tensor, *operands: Tensor) -> Tensor:
    """The `outer` of each pair of operands, one below the other."""
    lefts, rights = operands[::2], operands[1::2]
    heights = [left.shape[-1] for left in lefts]
    whole = rights[0].new_empty((sum(heights), rights[0].shape[-1]), dtype=like.dtype)
    for left, right, part in zip(lefts, rights, whole.split_with_sizes(heights), strict=True):
        outer(left, right, like, part)
    return whole


def variance(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True)


def block_diagonal(matrix: Tensor, heads: int) -> Tensor:
    blocks = torch.diag_embed(matrix.unflatten(1, (heads, -1)).transpose(1, 2), dim1=0, dim2=2)
    return blocks.reshape(heads * matrix.shape[0], matrix.shape[1])


def diagonal_blocks(matrix: Tensor, heads: int) -> Tensor:
    blocks: Tensor = matrix.unflatten(1, (heads, -1)).unflatten(0, (heads, -1)).diagonal(dim1=0, dim2=2)
    return blocks.transpose(1, 2).flatten(1).clone()


def spread(value: Tensor | float, shape: tuple[int, ...], like: Tensor) -> Tensor:
    return value.expand(shape) if isinstance(value, Tensor) else like.new_full(shape, value)


def maximum(a: Tensor | float, b: Tensor | float) -> Tensor:
    """Unlike torch.maximum, a tie sends the whole gradient to `a`."""
    if isinstance(a, Tensor) and not isinstance(b, Tensor):
        return torch.clamp_min(a, b)
    return torch.where((a >= b) | (a != a), a, b)  # type: ignore[arg-type]


def minimum(a: Tensor | float, b: Tensor | float) -> Tensor:
    if isinstance(a, Tensor) and not isinstance(b, Tensor):
        return torch.clamp_max(a, b)
    return torch.where((a <= b) | (a != a), a, b)  # type: ignore[arg-type]


def softplus(x: Tensor) -> Tensor:
    return torch.nn.functional.softplus(x, threshold=40)  # the default of 20 is too low for float64


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What state is kept in."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def widen(value: Tensor) -> Tensor:
    return value.to(wide_dtype(value.dtype))


def stack(steps: list[Tensor], axis: int, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Empties `steps`, so that they are freed before the next sequence is stacked."""
    whole = torch.stack(steps, axis).to(dtype) if steps else like.new_zeros(shape, dtype=dtype)
    steps.clear()
    return whole
