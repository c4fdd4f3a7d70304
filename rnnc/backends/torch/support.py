"""Functions that generated PyTorch code calls."""

from collections.abc import Callable, Iterator, Sequence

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
    whole, pairs = _stacked(like, operands, 1)
    for left, right, part in pairs:
        outer(left, right, like, part)
    return whole


def _stacked(like: Tensor, operands: Sequence[Tensor], heads: int) -> tuple[Tensor, Iterator[tuple[Tensor, ...]]]:
    """Room for the results, and each pair with its part of that."""
    lefts, rights = operands[::2], operands[1::2]
    heights = [left.shape[-1] // heads for left in lefts]
    whole = rights[0].new_empty((sum(heights), rights[0].shape[-1]), dtype=like.dtype)
    return whole, zip(lefts, rights, whole.split_with_sizes(heights), strict=True)


def batched(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    return torch.bmm(left, right, out=out)


def _heads(value: Tensor, heads: int) -> Tensor:
    """[heads, rows, the columns of one head]"""
    return value.reshape(-1, heads, value.shape[-1] // heads).transpose(0, 1)


def matmul_heads(
    batched: Callable[..., Tensor], vectors: Tensor, matrix: Tensor, heads: int, transposed: bool
) -> Tensor:
    """The product with `block_diagonal(matrix, heads)`, or with its transpose."""
    blocks = _heads(matrix, heads).mT if transposed else _heads(matrix, heads)
    out = matrix.new_empty((*vectors.shape[:-1], heads * blocks.shape[2]))
    batched(_heads(cast(vectors, matrix.dtype), heads), blocks, _heads(out, heads))
    return out


def outer_heads(batched: Callable[..., Tensor], like: Tensor, heads: int, *operands: Tensor) -> Tensor:
    """As `outers`, but only the `diagonal_blocks` of each."""
    whole, pairs = _stacked(like, operands, heads)
    for pair in pairs:
        left, right, part = (_heads(cast(value, like.dtype), heads) for value in pair)
        batched(left.mT, right, part)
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
