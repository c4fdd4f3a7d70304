"""A step's product of a few batch rows with one program's columns of a weight matrix.

Weights are packed as [gates, units, depth] and operands lie as [rows, depth], both padded with zeros, so no load
needs a mask. A product takes one of three forms:

    plain       [rows, k] @ [k, columns]
    FLIP        [columns, k] @ [k, rows], which reaches Hopper's wgmma with as few as 16 rows
    SPLIT > 1   [SPLIT, rows, k / SPLIT] @ [SPLIT, k / SPLIT, columns], which keeps all warps busy on few columns
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def weight_columns(
    packed: tl.tensor,
    part: tl.tensor,
    GATES: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
    FLIP: tl.constexpr,
) -> tl.tensor:
    """Pointers to the columns that `part` owns, ordered so that pairs of gates end up in one thread."""
    RUN: tl.constexpr = 8 if FLIP else 1
    PAIR: tl.constexpr = 2 if GATES > 1 else 1
    column = tl.arange(0, GATES * BLOCK)
    gate = column // (PAIR * BLOCK) * PAIR + column // RUN % PAIR
    unit = column % (PAIR * BLOCK) // (PAIR * RUN) * RUN + column % RUN
    return packed + part * (BLOCK * DEPTH) + (gate * UNITS + unit) * DEPTH


@triton.jit
def _chunk(
    lines: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, LEFT: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """Pointers to SIZE elements of each line, shaped as the left or the right operand of a dot."""
    if SPLIT > 1:
        k = start + tl.arange(0, SPLIT)[:, None] * (SIZE // SPLIT) + tl.arange(0, SIZE // SPLIT)[None, :]
        pointers = lines[None, :, None] + k[:, None, :] if LEFT else lines[None, None, :] + k[:, :, None]
    else:
        k = start + tl.arange(0, SIZE)
        pointers = lines[:, None] + k[None, :] if LEFT else lines[None, :] + k[:, None]
    return pointers


@triton.jit
def load_weights(
    columns: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, FLIP: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    return tl.load(_chunk(columns, start, SIZE, FLIP, SPLIT))


@triton.jit
def load_operand(
    rows: tl.tensor, start: tl.tensor, SIZE: tl.constexpr, FLIP: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tensor:
    """Past the L1 cache, which may hold what other programs published two steps ago."""
    return tl.load(_chunk(rows, start, SIZE, not FLIP, SPLIT), cache_modifier=".cg")


@triton.jit
def multiply(
    operand: tl.tensor, weights: tl.tensor, total: tl.tensor, FLIP: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    if INTERPRETED:  # the interpreter has no bfloat16 arithmetic
        operand, weights = operand.to(tl.float32), weights.to(tl.float32)
    if FLIP:
        total = tl.dot(weights, operand, total, input_precision=PRECISION)
    else:
        total = tl.dot(operand, weights, total, input_precision=PRECISION)
    return total


@triton.jit
def stream(
    rows: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    START: tl.constexpr,
    STOP: tl.constexpr,
    SIZE: tl.constexpr,
    FLIP: tl.constexpr,
    SPLIT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The part of a product whose weights do not fit on chip."""
    for start in tl.range(START, STOP, SIZE, num_stages=3):
        operand = load_operand(rows, start, SIZE, FLIP, SPLIT)
        total = multiply(operand, load_weights(columns, start, SIZE, FLIP, SPLIT), total, FLIP, PRECISION)
    return total


@triton.jit
def _add_shares(total: tl.tensor) -> tl.tensor:
    """The sum over axis 0. Unlike tl.sum, this leaves the tensor cores' layout, in which every warp has a copy."""
    total = tl.permute(total, (1, 2, 0))
    for _ in tl.static_range(3):
        if total.shape[2] > 1:
            even, odd = tl.split(tl.reshape(total, (total.shape[0], total.shape[1], total.shape[2] // 2, 2)))
            total = even + odd
    return tl.reshape(total, (total.shape[0], total.shape[1]))


@triton.jit
def gates(total: tl.tensor, GATES: tl.constexpr, FLIP: tl.constexpr, SPLIT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Undo the form and the order of columns: one [rows, units] tile for each gate."""
    if SPLIT > 1:
        total = _add_shares(total)
    if FLIP:
        total = tl.trans(total)
    RUN: tl.constexpr = 8 if FLIP else 1
    ROWS: tl.constexpr = total.shape[0]
    BLOCK: tl.constexpr = total.shape[1] // GATES
    if GATES == 1:
        return (total,)
    elif GATES == 2:
        pairs = tl.permute(tl.reshape(total, (ROWS, BLOCK // RUN, 2, RUN)), (0, 1, 3, 2))
        first, second = tl.split(tl.reshape(pairs, (ROWS, BLOCK, 2)))
        return first, second
    else:
        pairs = tl.permute(tl.reshape(total, (ROWS, 2, BLOCK // RUN, 2, RUN)), (0, 2, 4, 1, 3))
        even, odd = tl.split(tl.reshape(pairs, (ROWS, BLOCK, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        return first, second, third, fourth
