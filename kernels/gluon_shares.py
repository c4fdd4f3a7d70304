"""How programs that split a product's inner dimension trade their shares of its result.

Each member of a group makes a share of all the group's columns, and sends it to their owners straight from the tensor
cores' registers. MEMBERS is the size of a group rounded up to a power of two, and PRESENT is that size.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rnnc.kernels.gluon_memory import poll, send, to_peer, untagged
from rnnc.kernels.gluon_product import to_gates
from rnnc.kernels.gluon_tiles import along, per_thread


@gluon.constexpr_function
def _columns_first(layout: Any) -> Any:
    """The same [columns, rows] in each thread, with neighbouring columns in neighbouring registers."""
    registers = sorted((basis for basis in layout.reg_bases if any(basis)), key=lambda basis: basis[::-1])
    return gl.DistributedLinearLayout(registers, layout.lane_bases, layout.warp_bases, [], layout.shape)


@gluon.constexpr_function
def _run(layout: Any) -> int:
    return 4 if [2, 0] in layout.reg_bases else 2


@gluon.constexpr_function
def _by_member(cell: Any, members: int, gates: int) -> Any:
    """For [members, rows, units, gates]."""
    threads, warps = ([1, *side, 1] for side in (cell.threads_per_warp, cell.warps_per_cta))
    return gl.BlockedLayout([members, *cell.size_per_thread, gates], threads, warps, [3, 2, 1, 0])


@gluon.jit
def _place(index: gl.tensor, SIZE: gl.constexpr, EACH: gl.constexpr) -> gl.tensor:
    """Where a share's value lies, so that a warp's loads are adjacent even if a thread wants more than 16 bytes."""
    return index if EACH <= 4 else index % EACH // 4 * (SIZE // EACH * 4) + index // EACH * 4 + index % 4


@gluon.jit
def send_shares(
    total: gl.tensor,
    shares: gl.tensor,
    part: gl.tensor,
    tag: gl.tensor,
    MEMBERS: gl.constexpr,
    PRESENT: gl.constexpr,
    GATES: gl.constexpr,
    CELL: gl.constexpr,
    PEERS: gl.constexpr,
) -> None:
    """`total` is [1, columns, rows]."""
    COLUMNS: gl.constexpr = total.shape[1]
    ROWS: gl.constexpr = total.shape[2]
    OWNED: gl.constexpr = COLUMNS // MEMBERS
    total = gl.reshape(total, (COLUMNS, ROWS))
    LAYOUT: gl.constexpr = _columns_first(total.type.layout)
    column, mine = along(0, COLUMNS, LAYOUT), part % PRESENT
    owner, index = column // OWNED, along(1, ROWS, LAYOUT) * OWNED + column % OWNED
    place = mine * ROWS * OWNED + _place(index, ROWS * OWNED, min(CELL.size_per_thread[1] * GATES, OWNED))
    if PEERS:
        addresses = shares.to(gl.int64) + (to_peer(owner % PRESENT) + 4 * place)
    else:
        addresses = (shares + ((part - mine + owner) * PRESENT * ROWS * OWNED + place)).to(gl.int64)
    wanted = True if MEMBERS == PRESENT else owner < PRESENT
    send(addresses, gl.convert_layout(total, LAYOUT, True), wanted, tag, _run(LAYOUT), PEERS)


@gluon.jit
def collect_shares(
    shares: gl.tensor,
    part: gl.tensor,
    tag: gl.tensor,
    SHAPE: gl.constexpr,
    PRESENT: gl.constexpr,
    CELL: gl.constexpr,
    DELAY: gl.constexpr,
    PEERS: gl.constexpr,
) -> gl.tuple:
    """Wait for the shares of this program's columns, and add them up. SHAPE is (members, rows, units, gates)."""
    SIZE: gl.constexpr = SHAPE[1] * SHAPE[2] * SHAPE[3]
    EACH: gl.constexpr = min(CELL.size_per_thread[1], SHAPE[2]) * SHAPE[3]
    index = gl.reshape(gl.arange(0, SHAPE[0] * SIZE), SHAPE)
    index = gl.set_auto_layout(index, _by_member(CELL, SHAPE[0], SHAPE[3]))
    member, own = index // SIZE, shares if PEERS else shares + part * PRESENT * SIZE
    places, masks = own + (member * SIZE + _place(index % SIZE, SIZE, EACH)), ()
    if SHAPE[0] > PRESENT:
        masks += (member < PRESENT,)
    COUNT: gl.constexpr = SHAPE[0] * SHAPE[3] * per_thread(CELL, SHAPE[1], SHAPE[2])
    (values,) = poll((places,), masks, (), tag, COUNT, min(4, EACH), PEERS, DELAY)
    return to_gates(gl.sum(untagged(values), 0), CELL)
