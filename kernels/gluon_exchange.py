"""How the programs of a Gluon loop exchange values: with no barrier, by polling on the data.

Scratch memory is a ring with a slot for each of the last few steps, and a slot is all ones until it is written. A
thread reloads its own operand words until none reads so. With PEERS = 0 the ring is in global memory. Else the
programs are a cluster of that size, each has a ring in its shared memory, and a value is written to all of them.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rnnc.kernels.gluon_tiles import along, per_thread, run_of

_SPARE = gl.constexpr(3)
"""A slot in global memory is wiped this many steps after it was written. Every warp is then known to be past it."""


@gluon.constexpr_function
def _vector(first: int, count: int) -> tuple[str, str]:
    """The type and the operand of an access to `count` words."""
    names = ", ".join(f"${first + n}" for n in range(count))
    return (f"v{count}.b32", f"{{{names}}}") if count > 1 else ("b32", names)


@gluon.constexpr_function
def _poll_ptx(tiles: int, masked: int, count: int, run: int, dtype: Any, delay: int, peers: int) -> tuple[str, str]:
    """Load `count` values of each tile, `run` at a time, until no word is the sentinel. Seconds without is a trap.

    A poll that comes too early costs a whole round trip and slows the stores it waits for, hence `delay` cycles first.
    """
    per_word = 32 // dtype.primitive_bitwidth
    words, space = tiles * count // per_word, "cluster.shared" if peers else "gpu.global"
    pause = "mov.u32 tries, %clock; PAUSE: mov.u32 top, %clock; sub.u32 top, top, tries;"
    pause += f" setp.lt.u32 patient, top, {delay}; @patient bra.uni PAUSE;"
    lines = ["{ .reg .pred missing, waiting, patient; .reg .u32 top, tries;"]
    lines += [f"mov.u32 ${word}, 0;" for word in range(words)]
    lines += [pause if delay else "", "mov.u32 tries, 0; mov.pred missing, -1; AGAIN: mov.u32 top, 0;"]
    for word in range(0, words, run // per_word):
        type, targets = _vector(word, run // per_word)
        guard, address = "@missing", words + word * per_word
        if word * per_word >= (tiles - masked) * count:
            guard = f"setp.ne.and.u32 patient, ${address + masked * count}, 0, missing; @patient"
        lines.append(f"{guard} ld.relaxed.{space}.{type} {targets}, [${address}];")
    lines += [f"max.u32 top, top, ${word};" for word in range(words)]
    lines.append("add.u32 tries, tries, 1; setp.eq.u32 missing, top, 0xffffffff;")
    lines.append("vote.sync.any.pred waiting, missing, -1;")  # a warp that may part loses its uniform registers
    lines.append(f"setp.lt.and.u32 patient, tries, {10**8 if peers else 10**7}, waiting;")
    lines.append("@patient bra.uni AGAIN; @waiting trap; }")
    return "\n".join(lines), ",".join(["=r"] * words + ["l"] * (tiles * count) + ["r"] * (masked * count))


@gluon.constexpr_function
def _raw_types(dtype: Any, count: int) -> tuple[Any, ...]:
    """LLVM aborts on float32 in an integer register."""
    return (gl.int32 if dtype == gl.float32 else dtype,) * count


@gluon.jit
def poll(
    tiles: gl.tuple, masks: gl.tuple, COUNT: gl.constexpr, RUN: gl.constexpr, DELAY: gl.constexpr, PEERS: gl.constexpr
) -> gl.tuple:
    """Wait for this thread's COUNT values in each of these tiles of pointers, all at once.

    The last few tiles may have `masks`, outside of which they give 0.
    """
    DTYPE: gl.constexpr = tiles[0].dtype.element_ty
    PTX: gl.constexpr = _poll_ptx(len(tiles), len(masks), COUNT, RUN, DTYPE, DELAY, PEERS)
    operands = [tile.to(gl.int64) for tile in tiles] + [mask.to(gl.int32) for mask in masks]
    values = gl.inline_asm_elementwise(PTX[0], PTX[1], operands, _raw_types(DTYPE, len(tiles)), False, COUNT)
    return [value.to(DTYPE, bitcast=True) for value in values]


@gluon.jit
def poll_chunks(
    rows: gl.tensor,
    k: gl.tensor,
    CHUNKS: gl.constexpr,
    SIZE: gl.constexpr,
    COUNT: gl.constexpr,
    PRESENT: gl.constexpr,
    LAST: gl.constexpr,
    DELAY: gl.constexpr,
    PEERS: gl.constexpr,
) -> gl.tuple:
    """Chunks of a product's operand. The first is at `k`, and starts no later than LAST. Past PRESENT it is 0."""
    places, masks = (), ()
    for n in gl.static_range(CHUNKS):
        places += (rows + k + n * SIZE,)
        if LAST + (n + 1) * SIZE > PRESENT:
            masks += (k + n * SIZE < PRESENT,)
    return poll(places, masks, COUNT, 128 // rows.dtype.element_ty.primitive_bitwidth, DELAY, PEERS)


@gluon.constexpr_function
def _send_ptx(run: int, dtype: Any, peers: int) -> tuple[str, str]:
    """Operands: `run` values, their addresses, and whether each is wanted."""
    words = run * dtype.primitive_bitwidth // 32
    lines = [f"{{ .reg .pred wanted; setp.ne.u32 wanted, ${2 * words + run}, 0;"]
    lines += [f"min.u32 ${n}, ${words + n}, 0xfffeffff;" for n in range(words)]  # a NaN, but not the sentinel
    type, sources = _vector(0, words)
    lines.append(f"@wanted st.relaxed.{'cluster' if peers else 'gpu.global'}.{type} [${2 * words}], {sources}; }}")
    return "\n".join(lines), ",".join(["=r"] * words + ["r"] * words + ["l"] * run + ["r"] * run)


@gluon.jit
def send(addresses: gl.tensor, value: gl.tensor, wanted: gl.tensor, RUN: gl.constexpr, PEERS: gl.constexpr) -> None:
    PTX: gl.constexpr = _send_ptx(RUN, value.dtype, PEERS)
    raw = value.to(gl.int32, bitcast=True) if value.dtype == gl.float32 else value
    gl.inline_asm_elementwise(PTX[0], PTX[1], [raw, addresses, gl.cast(wanted, gl.int32)], raw.dtype, False, RUN)


@gluon.constexpr_function
def _spread(layout: Any, rows: int, columns: int) -> tuple[int, int, int]:
    """How many threads lie along a row, how many of them differ, and how many threads have each value."""
    down, across = (lanes * warps for lanes, warps in zip(layout.threads_per_warp, layout.warps_per_cta, strict=True))
    distinct = min(across, max(1, columns // layout.size_per_thread[1]))
    return across, distinct, across // distinct * max(1, down // rows)


_TO_PEER = gl.constexpr(
    "{ .reg .u64 own, place; mov.u64 own, global_smem; cvta.shared.u64 place, own;"
    " mapa.u64 place, place, $1; sub.u64 $0, place, own; }"
)
"""What turns a place in this program's shared memory into the generic address of that place in a peer's."""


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
            shift += gl.inline_asm_elementwise(_TO_PEER, "=l,r", [(part + first + copy) % PEERS], gl.int64, True, 1)
        stores += ((shift, first + copy < max(PEERS, 1)),)
    return odd, stores


@gluon.jit
def publish(pointers: gl.tensor, value: gl.tensor, way: gl.tuple, PEERS: gl.constexpr, mask: gl.tensor = True) -> None:
    """Give a [rows, units] tile to all parts, by the `way` that `route` found."""
    RUN: gl.constexpr = run_of(pointers.type.layout, pointers.shape[1], value.dtype)
    odd, stores = way
    if RUN * value.dtype.primitive_bitwidth < 32:  # only a word arrives whole, so neighbouring lanes join their halves
        JOIN: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, 1, 31, -1; prmt.b32 $0, $1, $0, $2;"
        halves = [value.to(gl.uint16, bitcast=True).to(gl.int32), gl.where(odd == 1, 0x1054, 0x5410)]
        value = gl.inline_asm_elementwise(JOIN, "=r,r,r", halves, gl.int32, False, 1)
    for n in gl.static_range(len(stores)):
        send(pointers.to(gl.int64) + stores[n][0], value, stores[n][1] & mask, RUN, PEERS)


@gluon.jit
def collect_parts(
    rows: gl.tensor, PARTS: gl.constexpr, KINDS: gl.constexpr, PRESENT: gl.constexpr, PEERS: gl.constexpr
) -> gl.tuple:
    """As exchange.load_parts, but it waits. Parts past those PRESENT give 0."""
    CELL: gl.constexpr = rows.type.layout
    parts = along(1, PARTS, CELL)
    places = (rows + parts,) if KINDS == 1 else (rows + parts, rows + PARTS + parts)
    return poll(places, [parts < PRESENT for _ in places], per_thread(CELL, rows.shape[0], PARTS), 1, 0, PEERS)


@gluon.constexpr_function
def _wipe_ptx(peers: int) -> str:
    store = f"st.relaxed.{'cluster.shared' if peers else 'gpu.global'}.v4.b32 [$1], {{$0, $0, $0, $0}};"
    return f"{{ .reg .pred wanted; setp.ne.u32 wanted, $2, 0; mov.u32 $0, -1; @wanted {store} }}"


@gluon.jit
def _wipe(start: gl.tensor, size: gl.tensor, MOST: gl.constexpr, PEERS: gl.constexpr) -> None:
    """Fill `size` bytes with ones."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    offsets = 16 * gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    for done in gl.static_range(0, MOST, 16 * THREADS):
        operands = [(start + (offsets + done)).to(gl.int64), (offsets + done < size).to(gl.int32)]
        gl.inline_asm_elementwise(_wipe_ptx(PEERS), "=r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def _instruction(PTX: gl.constexpr) -> None:
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon.jit
def cluster_ring(BYTES: gl.constexpr) -> gl.tensor:
    """Wipe the end of shared memory, which the launch adds to what Triton asks for, and give its address."""
    END: gl.constexpr = (
        "{ .reg .u32 size; mov.u32 size, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, size; }"
    )
    end = gl.inline_asm_elementwise(END, "=r", [], gl.uint32, True, 1)
    ring = (end.to(gl.int64) - BYTES).to(gl.pointer_type(gl.uint8))
    _wipe(ring, BYTES, BYTES, 1)
    _instruction("barrier.cluster.arrive;")
    return ring


@gluon.jit
def await_cluster() -> None:
    """Until every program of the cluster has its ring."""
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
    """Wipe an old slot. Each step has a block barrier after this, and takes some value from every part.

    In global memory each part wipes a share. One fence releases that, and the others acquire it with their next, so
    fences come twice before the ring has gone round.
    """
    if PEERS:
        _wipe(ring + (turn + SLOTS - 2) % SLOTS * BYTES, BYTES, BYTES, PEERS)
    else:
        SHARE: gl.constexpr = (BYTES + 128 * PARTS - 1) // (128 * PARTS) * 128
        start = ring + (turn + SLOTS - _SPARE) % SLOTS * BYTES + part * SHARE
        _wipe(start, gl.minimum(SHARE, BYTES - part * SHARE), SHARE, PEERS)
        if turn % ((SLOTS - _SPARE) // 2) == 0:
            _instruction("fence.acq_rel.gpu;")
