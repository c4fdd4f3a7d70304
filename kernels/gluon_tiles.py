"""How a Gluon loop's [rows, units] tiles lie over its threads. Gluon is Triton's dialect with explicit layouts."""

import math
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def cell_layout(rows: int, units: int, warps: int, run: int, least: int) -> Any:
    """Rows and units spread over the threads: at least `run` neighbouring units in each, and `least` warps in a row."""
    each = min(units, max(run, min(8, rows * units // (32 * warps))))
    lanes = max(1, min(32, units // each // least))
    across = max(1, min(warps, units // each // lanes))
    return gl.BlockedLayout([1, each], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.constexpr_function
def with_inner(cell: Any, first: int, second: int) -> Any:
    """`cell` with one or two more axes, which stay inside a thread."""
    inner = [first, second] if second else [first]
    ones, order = [1] * len(inner), list(range(len(inner) + 1, -1, -1))
    return gl.BlockedLayout(
        [*cell.size_per_thread, *inner], [*cell.threads_per_warp, *ones], [*cell.warps_per_cta, *ones], order
    )


@gluon.constexpr_function
def coalesced(lines: int, length: int, warps: int, dtype: Any, axis: int) -> Any:
    """For `lines` of `length` values that lie along `axis` in memory: a thread has 16 bytes in a row."""
    each = min(length, 128 // dtype.primitive_bitwidth)
    lanes = min(32, length // each)
    down = max(1, min(warps, lines * lanes // 32))
    sides = [1, each], [32 // lanes, lanes], [down, warps // down], [1, 0]
    return gl.BlockedLayout(*(side if axis else side[::-1] for side in sides))


@gluon.constexpr_function
def per_thread(layout: Any, rows: int, columns: int) -> int:
    """How many values of a [rows, columns] tile a thread has."""
    sides = zip((rows, columns), layout.size_per_thread, layout.threads_per_warp, layout.warps_per_cta, strict=True)
    return math.prod(max(each, size // (lanes * warps)) for size, each, lanes, warps in sides)


@gluon.constexpr_function
def run_of(layout: Any, columns: int, dtype: Any) -> int:
    """How many neighbours in a row a thread can move at once."""
    return int(min(layout.size_per_thread[1], columns, 128 // dtype.primitive_bitwidth))


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The numbers up to SIZE, along the rows (0) or the units (1) of a tile."""
    return gl.expand_dims(gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, LAYOUT)), 1 - AXIS)


@gluon.constexpr_function
def _prefetch_ptx(run: int) -> tuple[str, str]:
    fetch = f"setp.ne.u32 wanted, ${2 * run}, 0; @wanted prefetch.global.L2 [${run}];"
    return f"{{ .reg .pred wanted; {fetch} }}", ",".join(["=r"] * run + ["l"] * run + ["r"] * run)


@gluon.jit
def prefetch(pointers: gl.tensor, mask: gl.tensor) -> None:
    """Bring a later step's values into L2. Memory takes longer to answer than a step does."""
    RUN: gl.constexpr = run_of(pointers.type.layout, pointers.shape[1], pointers.dtype.element_ty)
    PTX: gl.constexpr = _prefetch_ptx(RUN)
    gl.inline_asm_elementwise(PTX[0], PTX[1], [pointers.to(gl.int64), mask.to(gl.int32)], gl.int32, False, RUN)


@gluon.constexpr_function
def _load_ptx(dtype: Any) -> str:
    load = f"ld.global.u{max(8, dtype.primitive_bitwidth)} $0, [$1];"
    return f"{{ .reg .pred wanted; setp.ne.u32 wanted, $2, 0; mov.u32 $0, 0; @wanted {load} }}"


@gluon.jit
def load_words(pointers: gl.tensor, mask: gl.tensor) -> gl.tensor:
    """Values as they come in 32-bit registers. To pack, unpack or test them would wait for the load a step too soon."""
    DTYPE: gl.constexpr = pointers.dtype.element_ty
    if gl.float32 == DTYPE:
        return gl.load(pointers, mask, 0)
    elif gl.int1 != DTYPE and run_of(pointers.type.layout, pointers.shape[1], DTYPE) > 1:
        return gl.inline_asm_elementwise("mov.b32 $0, $2;", "=r,=r,r", [gl.load(pointers, mask, 0)], gl.int32, True, 2)
    else:
        operands = [pointers.to(gl.int64), mask.to(gl.int32)]
        return gl.inline_asm_elementwise(_load_ptx(DTYPE), "=r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def from_words(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if words.dtype == gl.float32:
        return words
    elif gl.int1 == DTYPE:
        return _only_now(words) != 0
    elif run_of(words.type.layout, words.shape[1], DTYPE) > 1:
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], DTYPE.value, False, 2).to(gl.float32)
    else:
        return _only_now(words).to(gl.int16).to(DTYPE, bitcast=True).to(gl.float32)


@gluon.jit
def _only_now(word: gl.tensor) -> gl.tensor:
    """The same word. LLVM would otherwise narrow it right after its load."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [word], gl.int32, False, 1)


@gluon.jit
def opaque(position: gl.tensor) -> gl.tensor:
    """The same number. If LLVM sees how it moves, every address that it is part of takes two registers."""
    return gl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [position], gl.int64, True, 1)
