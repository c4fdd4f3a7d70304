"""How the programs of a Gluon loop exchange tiles, through rings with a slot for each of the last few steps.

With PEERS = 0 the rings are in global memory. Else the programs are a cluster of that size, each has rings in its
shared memory, and a tile is written to all of them. Rings start as all ones.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rnnc.kernels.gluon_memory import poll, send, to_peer, untagged, wipe
from rnnc.kernels.gluon_tiles import along, per_thread, run_of

_SPARE = gl.constexpr(3)
"""A slot in global memory is wiped this many steps after it was written. Every warp is then known to be past it."""


@gluon.constexpr_function
def _spread(layout: Any, rows: int, columns: int) -> tuple[int, int, int]:
    """How many threads lie along a row, how many of them differ, and how many threads have each value."""
    down, across = (lanes * warps for lanes, warps in zip(layout.threads_per_warp, layout.warps_per_cta, strict=True))
    distinct = min(across, max(1, columns // layout.size_per_thread[1]))
    return across, distinct, across // distinct * max(1, down // rows)


@gluon.jit
def route(
    part: gl.tensor,
    ROWS: gl.constexpr,
    UNITS: gl.constexpr,
    DTYPE: gl.constexpr,
    CELL: gl.constexpr,
    PEERS: gl.constexpr,
) -> gl.tuple:
    """How this thread publishes its words of a [ROWS, UNITS] tile. Those that have the same word share out the peers.

    Gives whether its lane is odd, and for each store the bytes to add to the address and whether to make it.
    """
    SPREAD: gl.constexpr = _spread(CELL, ROWS, UNITS)
    LANES: gl.constexpr = 2 if run_of(CELL, UNITS, DTYPE) * DTYPE.primitive_bitwidth < 32 else 1
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1)
    copy = thread // SPREAD[0] // ROWS * (SPREAD[0] // SPREAD[1]) + thread % SPREAD[0] // SPREAD[1]
    copy, odd = copy * LANES + thread % LANES, thread % LANES
    stores = ()
    for first in gl.static_range(0, max(PEERS, 1), SPREAD[2] * LANES):
        shift = -2 * odd.to(gl.int64)
        if PEERS:  # each program starts with another peer
            shift += to_peer((part + first + copy) % PEERS)
        stores += ((shift, first + copy < max(PEERS, 1)),)
    return odd, stores


@gluon.jit
def publish(
    pointers: gl.tensor, value: gl.tensor, way: gl.tuple, tag: gl.tensor, PEERS: gl.constexpr, mask: gl.tensor = True
) -> None:
    """Give a [rows, units] tile to all parts, by the `way` that `route` found."""
    RUN: gl.constexpr = run_of(pointers.type.layout, pointers.shape[1], value.dtype)
    odd, stores = way
    if RUN * value.dtype.primitive_bitwidth < 32:  # only a word arrives whole, so neighbouring lanes join their halves
        JOIN: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, 1, 31, -1; prmt.b32 $0, $1, $0, $2;"
        halves = [value.to(gl.uint16, bitcast=True).to(gl.int32), gl.where(odd == 1, 0x1054, 0x5410)]
        value = gl.inline_asm_elementwise(JOIN, "=r,r,r", halves, gl.int32, False, 1)
    for n in gl.static_range(len(stores)):
        send(pointers.to(gl.int64) + stores[n][0], value, stores[n][1] & mask, tag, RUN, PEERS)


@gluon.jit
def collect_parts(
    starts: gl.tuple, tag: gl.tensor, PARTS: gl.constexpr, PRESENT: gl.constexpr, PEERS: gl.constexpr
) -> gl.tuple:
    """For each of these [rows, 1] pointers, wait for a number from every part. Parts past those PRESENT give 0."""
    CELL: gl.constexpr = starts[0].type.layout
    COUNT: gl.constexpr = per_thread(CELL, starts[0].shape[0], PARTS)
    parts = along(1, PARTS, CELL)
    places, masks = [start + parts for start in starts], [parts < PRESENT for _ in starts]
    return [untagged(value) for value in poll(places, masks, (), tag, COUNT, 1, PEERS)]


@gluon.jit
def _instruction(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon.jit
def meet() -> None:
    """A block barrier. Where it costs nothing, it spares Triton from adding one before it next uses shared memory."""
    tl.debug_barrier()


@gluon.jit
def spare_memory(BYTES: gl.constexpr) -> gl.tensor:
    """The end of shared memory, which the launch adds to what Triton asks for."""
    END: gl.constexpr = (
        "{ .reg .u32 size; mov.u32 size, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, size; }"
    )
    end = gl.inline_asm_elementwise(END, "=r", [], gl.uint32, True, 1)
    return (end.to(gl.int64) - BYTES).to(gl.pointer_type(gl.uint8))


@gluon.jit
def join_cluster(rings: gl.tensor, BYTES: gl.constexpr, PEERS: gl.constexpr) -> None:
    wipe(rings, BYTES, BYTES, PEERS)
    _instruction("barrier.cluster.arrive;")


@gluon.jit
def await_cluster() -> None:
    """Until every program of the cluster has its rings."""
    _instruction("barrier.cluster.wait;")


@gluon.jit
def recycle(
    ring: gl.tensor,
    turn: gl.tensor,
    part: gl.tensor,
    SLOTS: gl.constexpr,
    BYTES: gl.constexpr,
    PARTS: gl.constexpr,
    PEERS: gl.constexpr,
) -> None:
    """Wipe an old slot of 16-bit values. A block barrier has to follow, and each step takes something from every part.

    In global memory each part wipes a share. One fence releases that, and the others acquire it with their next, so
    fences come twice before the ring has gone round.
    """
    if PEERS:
        wipe(ring + (turn + SLOTS - 2) % SLOTS * BYTES, BYTES, BYTES, PEERS)
    else:
        SHARE: gl.constexpr = (BYTES + 128 * PARTS - 1) // (128 * PARTS) * 128
        start = ring + (turn + SLOTS - _SPARE) % SLOTS * BYTES + part * SHARE
        wipe(start, gl.minimum(SHARE, BYTES - part * SHARE), SHARE, PEERS)
        if turn % ((SLOTS - _SPARE) // 2) == 0:
            _instruction("fence.acq_rel.gpu;")
