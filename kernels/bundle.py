"""The work around a loop, a tile to a program. A matrix is a pointer and its form, which is its two strides.

A block-diagonal matrix is stored as its heads alone. Its form goes on with the row and column where the block starts,
the rows and columns of a head, and how far each head has been moved from the place that the strides give.
"""

import triton
import triton.language as tl

from rnnc.kernels.product import INTERPRETED, multiply

if INTERPRETED:
    from rnnc.kernels.interpreter import steps as range


@triton.jit
def tile_at(
    tile: tl.tensor, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the columns of a tile."""
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    return tile // ACROSS * HEIGHT + tl.arange(0, HEIGHT)[:, None], tile % ACROSS * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _places(
    FORM: tl.constexpr, down: tl.tensor, across: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    offsets, stored = down * FORM[0] + across * FORM[1], (down < rows) & (across < columns)
    if len(FORM) > 2:
        head = (FORM[2] + down) // FORM[4]
        offsets, stored = offsets - head * FORM[6], stored & (head == (FORM[3] + across) // FORM[5])
    return offsets, stored


@triton.jit
def load_tile(
    matrix: tl.tensor, FORM: tl.constexpr, down: tl.tensor, across: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    offsets, stored = _places(FORM, down, across, rows, columns)
    return tl.load(matrix + offsets, stored, 0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    FORM: tl.constexpr,
    down: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    value: tl.tensor,
) -> None:
    offsets, stored = _places(FORM, down, across, rows, columns)
    tl.store(matrix + offsets, value, stored)


@triton.jit
def add_product(
    left: tl.tensor,
    LEFT: tl.constexpr,
    right: tl.tensor,
    RIGHT: tl.constexpr,
    down: tl.tensor,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    total: tl.tensor,
    CHUNK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    for start in range(0, depth, CHUNK):
        inner = start + tl.arange(0, CHUNK)
        a = load_tile(left, LEFT, down, inner[None, :], rows, depth)
        b = load_tile(right, RIGHT, inner[:, None], across, depth, columns)
        total = multiply(a.to(DTYPE), b.to(DTYPE), total, False, "tf32")
    return total


@triton.jit
def add_rows(
    matrix: tl.tensor,
    FORM: tl.constexpr,
    across: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros((CHUNK, across.shape[1]), tl.float32)
    for start in range(0, rows, CHUNK):
        down = start + tl.arange(0, CHUNK)[:, None]
        totals += load_tile(matrix, FORM, down, across, rows, columns).to(tl.float32)
    return tl.sum(totals, 0, keep_dims=True)
