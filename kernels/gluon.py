"""The loop's helpers in Gluon, Triton's dialect with explicit layouts: weights in registers, and polling on the data.

There is no barrier between programs. They exchange through a buffer that has a place for every step and starts out
filled with 0xFFFF, and each thread reloads its own operand words until none reads so. For 16-bit operands only.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2


@gluon.constexpr_function
def cell_layout(rows: int, units: int, warps: int, publishes: bool) -> Any:
    """Rows and units spread over the threads, with units in pairs if they get published."""
    each = max(2 if publishes else 1, min(8, rows * units // (32 * warps)))
    lanes = min(32, units // each)
    across = max(1, min(warps, units // each // lanes))
    return gl.BlockedLayout([1, each], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.constexpr_function
def _with_inner(cell: Any, first: int, second: int) -> Any:
    """`cell` with one or two more axes, which stay inside a thread."""
    inner = [first, second] if second else [first]
    ones, order = [1] * len(inner), list(range(len(inner) + 1, -1, -1))
    return gl.BlockedLayout(
        [*cell.size_per_thread, *inner], [*cell.threads_per_warp, *ones], [*cell.warps_per_cta, *ones], order
    )


@gluon.constexpr_function
def _mma(split: int, warps: int) -> Any:
    return gl.NVMMADistributedLayout([2, 0], [split, warps // split, 1], [1, 16, 8])


@gluon.constexpr_function
def _poll_ptx(count: int, delay: int) -> str:
    """Load `count` 16-bit values as 16-byte words until no pair is the sentinel. Seconds without data is a trap.

    A poll that comes too early costs a whole round trip and slows the stores it waits for, hence `delay` cycles first.
    """
    words = count // 2
    pause = "mov.u32 tries, %clock; PAUSE: mov.u32 top, %clock; sub.u32 top, top, tries;"
    pause += f" setp.lt.u32 patient, top, {delay}; @patient bra PAUSE;"
    lines = ["{ .reg .pred missing, patient; .reg .u32 top, tries;", pause if delay else ""]
    lines.append("mov.u32 tries, 0; AGAIN: mov.u32 top, 0;")
    for w in range(0, words, 4):
        lines.append(f"ld.relaxed.gpu.global.v4.b32 {{${w}, ${w + 1}, ${w + 2}, ${w + 3}}}, [${words + 2 * w}];")
    lines += [f"max.u32 top, top, ${w};" for w in range(words)]
    lines.append("add.u32 tries, tries, 1; setp.eq.u32 missing, top, 0xffffffff;")
    lines.append("setp.lt.and.u32 patient, tries, 10000000, missing; @patient bra AGAIN; @missing trap; }")
    return "\n".join(lines)


@gluon.constexpr_function
def _poll_constraints(count: int) -> str:
    return ",".join(["=r"] * (count // 2) + ["l"] * count)


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr, CELL: gl.constexpr) -> gl.tensor:
    """The numbers up to SIZE, along the rows (0) or the units (1) of a tile."""
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, CELL)), 1 - AXIS)


@gluon.jit
def _axes(LAYOUT: gl.constexpr, A: gl.constexpr, B: gl.constexpr, C: gl.constexpr) -> tuple[gl.tensor, ...]:
    a = gl.arange(0, A, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    b = gl.arange(0, B, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    c = gl.arange(0, C, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return a[:, None][:, :, None], b[None, :][:, :, None], c[None, :][:, None, :]


@gluon.jit
def hold_weights(
    packed: gl.tensor,
    SIZE: gl.constexpr,
    GATES: gl.constexpr,
    BLOCK: gl.constexpr,
    UNITS: gl.constexpr,
    DEPTH: gl.constexpr,
    SPLIT: gl.constexpr,
) -> gl.tensor:
    """[SPLIT, BLOCK * GATES, SIZE / SPLIT] from [gates, UNITS, DEPTH], with a unit's gates next to each other."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _mma(SPLIT, gl.num_warps()), 8)
    share, column, k = _axes(LAYOUT, SPLIT, GATES * BLOCK, SIZE // SPLIT)
    return gl.load(packed + ((column % GATES * UNITS + column // GATES) * DEPTH + share * (SIZE // SPLIT) + k))


@gluon.jit
def publish(pointers: gl.tensor, value: gl.tensor) -> None:
    """Store pairs of units. A NaN that looks like the sentinel becomes another NaN."""
    gl.inline_asm_elementwise(
        "min.u32 $0, $3, 0xfffeffff; st.relaxed.gpu.global.b32 [$1], $0;",
        "=r,l,l,r",
        [pointers.to(gl.int64), value],
        value.dtype,
        False,
        2,
    )


@gluon.jit
def collect(
    shared: gl.tensor,
    SIZE: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    SPLIT: gl.constexpr,
    DELAY: gl.constexpr,
) -> gl.tensor:
    """Wait for SIZE values of each row, straight into the product's operand layout."""
    COUNT: gl.constexpr = SIZE // SPLIT // 4
    share, k, row = _axes(gl.DotOperandLayout(1, _mma(SPLIT, gl.num_warps()), 8), SPLIT, SIZE // SPLIT, ROWS)
    addresses = (shared + (share * (SIZE // SPLIT) + k + row * DEPTH)).to(gl.int64)
    return gl.inline_asm_elementwise(
        _poll_ptx(COUNT, DELAY), _poll_constraints(COUNT), [addresses], shared.dtype.element_ty, False, COUNT
    )


@gluon.jit
def from_registers(operands: gl.tuple) -> gl.tensor:
    """One, two or four [rows, units] tiles of a program that owns them whole. Each goes to warps of its own."""
    SPLIT: gl.constexpr = len(operands)
    if SPLIT == 1:
        joined = operands[0]
    elif SPLIT == 2:
        joined = gl.join(operands[0], operands[1])
    else:
        joined = gl.join(gl.join(operands[0], operands[2]), gl.join(operands[1], operands[3]))
    stacked = gl.permute(gl.reshape(joined, (operands[0].shape[0], operands[0].shape[1], SPLIT)), (2, 1, 0))
    return gl.convert_layout(stacked, gl.DotOperandLayout(1, _mma(SPLIT, gl.num_warps()), 8))


@gluon.jit
def no_shares(SPLIT: gl.constexpr, COLUMNS: gl.constexpr, ROWS: gl.constexpr) -> gl.tensor:
    return gl.zeros((SPLIT, COLUMNS, ROWS), gl.float32, _mma(SPLIT, gl.num_warps()))


@gluon.jit
def add_product(shares: gl.tensor, weights: gl.tensor, operand: gl.tensor) -> gl.tensor:
    return mma_v2(weights, operand, shares)


@gluon.jit
def to_gates(shares: gl.tensor, GATES: gl.constexpr, CELL: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Add up the warps' shares, in the one pass through shared memory: a [rows, units] tile for each gate."""
    SPLIT: gl.constexpr = shares.shape[0]
    BLOCK: gl.constexpr = shares.shape[1] // GATES
    ROWS: gl.constexpr = shares.shape[2]
    by_unit = gl.permute(gl.reshape(shares, (SPLIT, BLOCK, GATES, ROWS)), (3, 1, 2, 0))
    total = gl.sum(gl.convert_layout(by_unit, _with_inner(CELL, GATES, SPLIT)), 3)
    total = gl.convert_layout(total, _with_inner(CELL, GATES, 0), True)
    if GATES == 1:
        return (gl.convert_layout(gl.reshape(total, (ROWS, BLOCK)), CELL, True),)
    elif GATES == 2:
        first, second = gl.split(total)
        return gl.convert_layout(first, CELL, True), gl.convert_layout(second, CELL, True)
    else:
        even, odd = gl.split(gl.reshape(total, (ROWS, BLOCK, 2, 2)))
        first, third = gl.split(even)
        second, fourth = gl.split(odd)
        return (
            gl.convert_layout(first, CELL, True),
            gl.convert_layout(second, CELL, True),
            gl.convert_layout(third, CELL, True),
            gl.convert_layout(fourth, CELL, True),
        )
