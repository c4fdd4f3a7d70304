"""A Gluon loop's product of 8 to 64 rows, on Hopper's wgmma. Weights stay in registers, and then in shared memory.

The operand is polled in chunks, and each is multiplied while the next arrives. A step then costs what a program
polls, so GROUP programs may split the inner dimension between them: each makes a share of all their columns.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from rnnc.kernels.gluon_exchange import poll, poll_chunks, send
from rnnc.kernels.gluon_product import to_gates
from rnnc.kernels.gluon_tiles import along, coalesced, per_thread


@gluon.constexpr_function
def _wgmma(rows: int, warps: int, dtype: Any) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 256 // dtype.primitive_bitwidth])


@gluon.jit
def hold_wide(weights: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    MMA: gl.constexpr = _wgmma(ROWS, gl.num_warps(), weights.dtype)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, MMA, 32 // weights.dtype.primitive_bitwidth))


@gluon.jit
def stage(tile: gl.tensor) -> gl.shared_memory_descriptor:
    """Into shared memory, as wgmma reads it. It is the only entry of what this gives."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, tile.dtype.primitive_bitwidth)
    staged = gl.allocate_shared_memory(tile.dtype, (1, tile.shape[0], tile.shape[1]), LAYOUT)
    staged.index(0).store(tile)
    return staged


@gluon.jit
def wide_product(
    shared: gl.tensor,
    start: gl.tensor,
    rounds: gl.tuple,
    step: gl.tensor,
    PRESENT: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    LAST: gl.constexpr,
    DELAY: gl.constexpr,
) -> gl.tensor:
    """[columns, ROWS], over the inner dimension from `start` on, which is at most LAST.

    A round is the chunks of weights whose operands are polled together.
    """
    DTYPE: gl.constexpr = shared.dtype.element_ty
    COLUMNS: gl.constexpr = rounds[0][0].shape[-2]
    SIZE: gl.constexpr = rounds[0][0].shape[-1]
    LAYOUT: gl.constexpr = coalesced(ROWS, SIZE, gl.num_warps(), DTYPE, 1)
    COUNT: gl.constexpr = per_thread(LAYOUT, ROWS, SIZE)
    rows, k = shared + along(0, ROWS, LAYOUT) * DEPTH, start + along(1, SIZE, LAYOUT)
    total = gl.zeros((COLUMNS, ROWS), gl.float32, _wgmma(ROWS, gl.num_warps(), DTYPE))
    values = poll_chunks(rows, k, len(rounds[0]), SIZE, COUNT, PRESENT, LAST, DELAY, 0)
    zero = (step < 0).to(gl.int32)  # or LLVM keeps the address of every wgmma's operands in registers of its own
    for n in gl.static_range(len(rounds)):
        operands = [stage(chunk).index(zero).permute((1, 0)) for chunk in values]
        fence_async_shared()
        for m in gl.static_range(len(operands)):
            weights = rounds[n][m]
            total = warpgroup_mma(
                weights.index(zero) if len(weights.shape) == 3 else weights, operands[m], total, is_async=True
            )
        if n + 1 < len(rounds):
            k += len(operands) * SIZE
            values = poll_chunks(
                rows, k, len(rounds[n + 1]), SIZE, COUNT, PRESENT, LAST + (n + 1) * len(operands) * SIZE, 0, 0
            )
        total = warpgroup_mma_wait(0, (total,) + operands)[0]  # noqa: RUF005, since Triton has no * in a tuple
    return total


@gluon.constexpr_function
def _by_member(cell: Any, group: int, gates: int) -> Any:
    """For [members, rows, units, gates]."""
    threads, warps = ([1, *side, 1] for side in (cell.threads_per_warp, cell.warps_per_cta))
    return gl.BlockedLayout([group, *cell.size_per_thread, gates], threads, warps, [3, 2, 1, 0])


@gluon.jit
def wide_gates(
    total: gl.tensor,
    shares: gl.tensor,
    part: gl.tensor,
    GROUP: gl.constexpr,
    GATES: gl.constexpr,
    CELL: gl.constexpr,
    DELAY: gl.constexpr,
) -> gl.tuple:
    """A [rows, units] tile for each gate. The members of a group trade shares through `shares`, and add them up."""
    ROWS: gl.constexpr = total.shape[1]
    BLOCK: gl.constexpr = total.shape[0] // GROUP // GATES
    LAYOUT: gl.constexpr = _by_member(CELL, GROUP, GATES)
    own = gl.convert_layout(gl.permute(gl.reshape(total, (GROUP, BLOCK, GATES, ROWS)), (0, 3, 1, 2)), LAYOUT)
    if GROUP > 1:
        SIZE: gl.constexpr = ROWS * BLOCK * GATES
        EACH: gl.constexpr = min(CELL.size_per_thread[1], BLOCK) * GATES
        RUN: gl.constexpr = min(4, EACH)
        index = gl.set_auto_layout(gl.reshape(gl.arange(0, GROUP * SIZE), (GROUP, ROWS, BLOCK, GATES)), LAYOUT)
        # Both sides have the same layout, so a share can lie in the order that makes a warp's accesses adjacent.
        member, index = index // SIZE, index % SIZE
        index = index % EACH // RUN * (SIZE // EACH * RUN) + index // EACH * RUN + index % RUN
        mine = part % GROUP
        send((shares + ((part - mine + member) * GROUP + mine) * SIZE + index).to(gl.int64), own, True, RUN, 0)
        COUNT: gl.constexpr = GROUP * GATES * per_thread(CELL, ROWS, BLOCK)
        (own,) = poll((shares + (part * GROUP + member) * SIZE + index,), (), COUNT, RUN, DELAY, 0)
    return to_gates(gl.sum(own, 0), CELL)
