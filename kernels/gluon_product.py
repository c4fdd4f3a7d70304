"""A Gluon loop's product of up to 8 rows with weights that stay in registers. Products are 16-bit or TF32.

SPLIT groups of warps share the inner dimension, and each loads its share of the operand straight into registers.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from rnnc.kernels.gluon_memory import chunks_of, poll
from rnnc.kernels.gluon_tiles import along, coalesced, with_inner


@gluon.constexpr_function
def _mma(split: int, warps: int) -> Any:
    return gl.NVMMADistributedLayout([2, 0], [split, warps // split, 1], [1, 16, 8])


@gluon.constexpr_function
def _operand(index: int, split: int, warps: int, dtype: Any) -> Any:
    return gl.DotOperandLayout(index, _mma(split, warps), 32 // dtype.primitive_bitwidth)


@gluon.jit
def read_weights(
    corner: gl.tensor,
    units: gl.tensor,
    depth: gl.tensor,
    start: gl.tensor,
    SIZE: gl.constexpr,
    BLOCK: gl.constexpr,
    GATES: gl.constexpr,
    OPERANDS: gl.constexpr,
    STRIDES: gl.constexpr,
) -> gl.tensor:
    """[BLOCK * gates, SIZE] from the matrix where it lies, with a unit's gates next to each other. Padding is 0.

    From `corner`, `units` units of each gate matter, and `depth` of each operand. GATES is (count, padded, width),
    and OPERANDS is (count, pitch, width). `start` counts in pitches, as the operands lie in a ring.
    """
    COLUMNS: gl.constexpr = GATES[1] * BLOCK
    DTYPE: gl.constexpr = corner.dtype.element_ty
    if STRIDES[0] == 1:
        LAYOUT: gl.constexpr = coalesced(COLUMNS, SIZE, gl.num_warps(), DTYPE, 1)
    else:
        LAYOUT: gl.constexpr = coalesced(SIZE, COLUMNS, gl.num_warps(), DTYPE, 0)  # type: ignore[no-redef]
    column, k = along(0, COLUMNS, LAYOUT), start + along(1, SIZE, LAYOUT)
    gate, unit, operand, k = column // BLOCK, column % BLOCK, k // OPERANDS[1], k % OPERANDS[1]
    offsets = (operand * OPERANDS[2] + k) * STRIDES[0] + (gate * GATES[2] + unit) * STRIDES[1]
    exists = ((gate < GATES[0]) & (unit < units)) & ((operand < OPERANDS[0]) & (k < depth))
    by_gate = gl.reshape(gl.load(corner + offsets, exists, 0.0), (GATES[1], BLOCK, SIZE))
    return gl.reshape(gl.permute(by_gate, (1, 0, 2)), (COLUMNS, SIZE))


@gluon.constexpr_function
def _digits(columns: int, warps: int) -> tuple[int, ...]:
    """A column's number as (warp, tile, lane, tile, half of the tile): a thread gets up to 4 neighbours at a time."""
    warps = min(warps, columns // 16)
    tiles = columns // 16 // warps
    return warps, max(1, tiles // 2), 8, min(2, tiles), 2


@gluon.jit
def for_tensor_cores(weights: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    """Reorder the columns of [columns, k], which WARPS warps share. `in_order` undoes that in the result."""
    D: gl.constexpr = _digits(weights.shape[0], WARPS)
    by_digit = gl.reshape(weights, (D[0], D[1], D[2], D[3], D[4], weights.shape[1]))
    return gl.reshape(gl.permute(by_digit, (1, 3, 0, 4, 2, 5)), weights.shape)


@gluon.jit
def in_order(shares: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    """Of [shares, columns, rows]."""
    D: gl.constexpr = _digits(shares.shape[1], WARPS)
    by_digit = gl.reshape(shares, (shares.shape[0], D[1], D[3], D[0], D[4], D[2], shares.shape[2]))
    return gl.reshape(gl.permute(by_digit, (0, 3, 1, 5, 2, 4, 6)), shares.shape)


@gluon.jit
def hold(weights: gl.tensor, SPLIT: gl.constexpr) -> gl.tensor:
    """A tensor core gives a thread every fourth word of the operand. It loads four in a row, so weights follow suit."""
    COLUMNS: gl.constexpr = weights.shape[0]
    SIZE: gl.constexpr = weights.shape[1]
    WORD: gl.constexpr = 32 // weights.dtype.primitive_bitwidth
    weights = for_tensor_cores(weights, gl.num_warps() // SPLIT)
    weights = gl.permute(gl.reshape(weights, (COLUMNS, SIZE // (16 * WORD), 4, 4, WORD)), (0, 1, 3, 2, 4))
    shares = gl.permute(gl.reshape(weights, (COLUMNS, SPLIT, SIZE // SPLIT)), (1, 0, 2))
    return gl.convert_layout(shares, _operand(0, SPLIT, gl.num_warps(), weights.dtype))


@gluon.jit
def collect(
    shared: gl.tensor,
    weights: gl.tuple,
    tag: gl.tensor,
    PRESENT: gl.constexpr,
    ROWS: gl.constexpr,
    STRIDE: gl.constexpr,
    DELAY: gl.constexpr,
    PEERS: gl.constexpr,
) -> gl.tuple:
    """Wait for the operand of each chunk of weights."""
    SPLIT: gl.constexpr = weights[0].shape[0]
    SHARE: gl.constexpr = weights[0].shape[2]
    DTYPE: gl.constexpr = shared.dtype.element_ty
    LAYOUT: gl.constexpr = _operand(1, SPLIT, gl.num_warps(), DTYPE)
    share = gl.arange(0, SPLIT, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    WORD: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    k = gl.arange(0, SHARE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    word = k // WORD
    k = share * SHARE + (word // 16 * 16 + word % 4 * 4 + word // 4 % 4) * WORD + k % WORD
    rows = shared + gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :] * STRIDE
    tiles, masks = chunks_of(rows, k, len(weights), SPLIT * SHARE, PRESENT, 0)
    return poll(tiles, masks, (), tag, SHARE // 4, 4 * WORD, PEERS, DELAY)


@gluon.jit
def narrow_product(weights: gl.tuple, operands: gl.tuple, CHAINS: gl.constexpr) -> gl.tensor:
    """[SPLIT, columns, rows]. An mma waits for the one before it in its chain, so chunks are dealt to several."""
    SPLIT: gl.constexpr = weights[0].shape[0]
    zeros = gl.zeros((SPLIT, weights[0].shape[1], operands[0].shape[2]), gl.float32, _mma(SPLIT, gl.num_warps()))
    total = zeros
    for chain in gl.static_range(CHAINS):
        shares = zeros
        for n in gl.static_range(chain, len(weights), CHAINS):
            shares = mma_v2(weights[n], operands[n], shares, "tf32")
        total = total + shares if chain else shares
    return in_order(total, gl.num_warps() // SPLIT)


@gluon.jit
def own_gates(shares: gl.tensor, GATES: gl.constexpr, CELL: gl.constexpr) -> gl.tuple:
    """A [rows, units] tile for each gate. The warps' shares are added up in the one pass through shared memory."""
    SPLIT: gl.constexpr = shares.shape[0]
    by_unit = gl.permute(gl.reshape(shares, (SPLIT, shares.shape[1] // GATES, GATES, shares.shape[2])), (3, 1, 2, 0))
    return to_gates(gl.sum(gl.convert_layout(by_unit, with_inner(CELL, GATES, SPLIT)), 3), CELL)


@gluon.jit
def to_gates(total: gl.tensor, CELL: gl.constexpr) -> gl.tuple:
    """From [rows, units, gates], where each thread has all the gates of its units."""
    total = gl.convert_layout(total, with_inner(CELL, total.shape[2], 0), True)
    if total.shape[2] == 1:
        gates = (gl.reshape(total, (total.shape[0], total.shape[1])),)
    elif total.shape[2] == 2:
        gates = gl.split(total)
    else:
        even, odd = gl.split(gl.reshape(total, (total.shape[0], total.shape[1], 2, 2)))
        first, third = gl.split(even)
        second, fourth = gl.split(odd)
        gates = first, second, third, fourth
    return [gl.convert_layout(gate, CELL, True) for gate in gates]
