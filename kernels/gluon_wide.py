"""A Gluon loop's product of 8 to 64 rows, on Hopper's wgmma. Weights stay in registers, and then in shared memory.

The operand is polled in chunks, and each is multiplied while the next arrives. A step then costs what a program
polls, so a group of programs may split the inner dimension between them (gluon_shares.py).
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from rnnc.kernels.gluon_memory import chunks_of, poll
from rnnc.kernels.gluon_product import for_tensor_cores, in_order
from rnnc.kernels.gluon_tiles import along, coalesced, per_thread


@gluon.constexpr_function
def _wgmma(rows: int, warps: int, dtype: Any) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 256 // dtype.primitive_bitwidth])


@gluon.jit
def hold_wide(weights: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """Each word passes an xor with 0. Otherwise ptxas 13 leaves it where it was loaded, and copies it at every step."""
    WORD: gl.constexpr = 32 // weights.dtype.primitive_bitwidth
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _wgmma(ROWS, gl.num_warps(), weights.dtype), WORD)
    XOR: gl.constexpr = "{ .reg .u32 zero; mov.u32 zero, %ctaid.z; xor.b32 $0, $1, zero; }"
    held = gl.convert_layout(for_tensor_cores(weights, gl.num_warps()), OPERAND)
    return gl.inline_asm_elementwise(XOR, "=r,r", [held], held.dtype, True, WORD)


@gluon.jit
def _stage(tile: gl.tensor) -> gl.shared_memory_descriptor:
    """Into shared memory, as wgmma reads it. It is the only entry of what this gives."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, tile.dtype.primitive_bitwidth)
    staged = gl.allocate_shared_memory(tile.dtype, (1, tile.shape[0], tile.shape[1]), LAYOUT)
    staged.index(0).store(tile)
    return staged


@gluon.jit
def stage(weights: gl.tensor) -> gl.shared_memory_descriptor:
    return _stage(for_tensor_cores(weights, gl.num_warps()))


@gluon.jit
def wide_product(
    shared: gl.tensor,
    start: gl.tensor,
    rounds: gl.tuple,
    step: gl.tensor,
    tag: gl.tensor,
    PRESENT: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    LAST: gl.constexpr,
    DELAY: gl.constexpr,
) -> gl.tensor:
    """[1, columns, ROWS], over the inner dimension from `start` on, which is at most LAST.

    A round is the chunks of weights whose operands are polled together.
    """
    DTYPE: gl.constexpr = shared.dtype.element_ty
    COLUMNS: gl.constexpr = rounds[0][0].shape[-2]
    SIZE: gl.constexpr = rounds[0][0].shape[-1]
    LAYOUT: gl.constexpr = coalesced(ROWS, SIZE, gl.num_warps(), DTYPE, 1)
    COUNT: gl.constexpr = per_thread(LAYOUT, ROWS, SIZE)
    RUN: gl.constexpr = 128 // DTYPE.primitive_bitwidth
    rows, k = shared + along(0, ROWS, LAYOUT) * DEPTH, start + along(1, SIZE, LAYOUT)
    total = gl.zeros((COLUMNS, ROWS), gl.float32, _wgmma(ROWS, gl.num_warps(), DTYPE))
    tiles, masks = chunks_of(rows, k, len(rounds[0]), SIZE, PRESENT, LAST)
    values, busy = poll(tiles, masks, (), tag, COUNT, RUN, 0, DELAY), ()
    for n in gl.static_range(len(rounds)):
        zero = (step < -n).to(gl.int32)  # or LLVM keeps the address of every wgmma's operands in registers of its own
        operands = [_stage(chunk).index(zero).permute((1, 0)) for chunk in values]
        fence_async_shared()
        if n + 1 < len(rounds):
            k += len(operands) * SIZE
            tiles, masks = chunks_of(rows, k, len(rounds[n + 1]), SIZE, PRESENT, LAST + (n + 1) * len(operands) * SIZE)
            values = poll(tiles, masks, (), tag, COUNT, RUN, 0, WAITS=False)
        if n:  # before this round's block barrier, after which the last round's memory is free
            total = _finished(total, busy)
        for m in gl.static_range(len(operands)):
            weights = rounds[n][m]
            total = warpgroup_mma(
                weights.index(zero) if len(weights.shape) == 3 else weights, operands[m], total, is_async=True
            )
        busy = operands
        if n + 1 < len(rounds):
            values = poll(tiles, masks, values, tag, COUNT, RUN, 0)
    return in_order(gl.reshape(_finished(total, busy), (1, COLUMNS, ROWS)), gl.num_warps())


@gluon.jit
def _finished(total: gl.tensor, operands: gl.tuple) -> gl.tensor:
    return warpgroup_mma_wait(0, (total,) + operands)[0]  # noqa: RUF005, since Triton has no * in a tuple
