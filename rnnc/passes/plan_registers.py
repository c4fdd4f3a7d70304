"""Plan loops whose weights stay in registers, and whose programs poll on the data instead of meeting at a counter.

docs/kernels.md describes the forms.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import product as combinations

from rnnc.ir.graph import Node
from rnnc.passes.plan import (
    KB,
    OWN_SLOTS,
    TAGGED_SLOTS,
    Arithmetic,
    Device,
    LoopPlan,
    ProductPlan,
    ceil_div,
    power_of_two,
    round_up,
)
from rnnc.passes.plan_register_cost import DELAYS, polled_bytes, spilled_registers, step_time, weight_registers
from rnnc.passes.split_gates import GateLoop

_WEIGHT_REGISTERS = 128
"""In each thread. In a wide plan a cell with norms gets half, since their gradients need the rest."""
_NARROW_ROWS, _WIDE_ROWS = 8, 64
_MAX_EACH = 8
"""Values of one gate in a thread. More would spill, as would more than a quarter of that with norms or 4 warps."""
_WARP_BYTES = 64
"""The least of the inner dimension that gives each thread of a warp one 16-byte word."""
_CHUNK_BYTES = 32 * KB
"""A chunk of weights. It stays in shared memory, or passes through there on its way to registers."""
_POLL_BYTES = 32 * KB
"""How much of a wide product's operand is polled at once. Even half as much comes in two rounds, so that one is
multiplied while the other arrives."""
_RING_BYTES = 8 * KB * KB
"""All rings in global memory together, so that they stay in L2."""
_BUSY_CHAINS = 4
"""How many mma a warp needs under way to keep its tensor core busy."""
_CLUSTER_SLOTS = 4
_HANDICAP = 1.2
_SEARCH = [*((place, 1) for place in range(8)), *combinations((0, 1), (0, 2))]
_Priced = tuple[float, LoopPlan] | None
"""A plan with the time of a step of one wave, unless it does not fit."""


def plan_registers(
    loops: Sequence[GateLoop], batch: int, device: Device, arithmetic: Arithmetic, rank: int = 0
) -> tuple[LoopPlan, ...] | None:
    """None where this form does not apply: exact float32, no product, or too many weights.

    A measured search goes by `rank`: through the cheapest plans, and then through other delays for the first two.
    """
    if arithmetic.ieee or not (ranked := ranked_plans(loops, batch, device, arithmetic.bytes)):
        return None
    place, patience = _SEARCH[rank % len(_SEARCH)]
    return tuple(replace(plan, delay=round(patience * plan.delay)) for plan in ranked[min(place, len(ranked) - 1)])


def ranked_plans(loops: Sequence[GateLoop], batch: int, device: Device, size: int) -> list[tuple[LoopPlan, ...]]:
    """The cheapest first. Loops in one launch have the same warps and cluster. `size` is the bytes of an operand."""
    share = replace(device, processors=device.processors // len(loops))
    first, *others = (sorted(_priced(loop, batch, share, size), key=lambda pair: pair[0]) for loop in loops)
    launches = []
    for time, plan in first:
        fitting = [[(t, p) for t, p in own if (p.warps, p.peers) == (plan.warps, plan.peers)] for own in others]
        if all(fitting):
            times, plans = zip((time, plan), *(own[0] for own in fitting), strict=True)
            launches.append((max(times), plans))
    return _varied(sorted(launches, key=lambda pair: pair[0]))


def _varied(launches: list[tuple[float, tuple[LoopPlan, ...]]]) -> list[tuple[LoopPlan, ...]]:
    """The cost model errs most between forms, so each further plan of a form moves back, and a search sees several."""
    handicaps: dict[str, float] = {}
    scored = []
    for time, plans in launches:
        form = plans[0].form
        handicaps[form] = _HANDICAP * handicaps.get(form, 1)
        scored.append((time * handicaps[form], plans))
    return [plans for _, plans in sorted(scored, key=lambda pair: pair[0])]


def _priced(loop: GateLoop, batch: int, device: Device, size: int) -> Iterator[tuple[float, LoopPlan]]:
    """Each outline with the fewest rows that let all tiles run at once, and with half as many."""
    for outline, with_rows in _choices(loop, device, size) if loop.products else ():
        least, most = (_NARROW_ROWS, _WIDE_ROWS) if outline.wide else (1, _NARROW_ROWS)
        enough = min(most, power_of_two(ceil_div(batch, outline.resident(device.processors))))
        for rows in (enough, enough // 2)[: 1 + (enough > _NARROW_ROWS)]:
            if priced := with_rows(max(least, rows)):
                time, plan = priced
                yield time * plan.waves(batch, device.processors), plan


@lru_cache(maxsize=256)
def _choices(loop: GateLoop, device: Device, size: int) -> list[tuple[LoopPlan, Callable[[int], _Priced]]]:
    """Each batch size is planned anew, so all that does not depend on it is kept."""
    return [
        (outline, cache(partial(_with_rows, own, outline, groups, device, size)))
        for heads, own in loop.by_heads.items()
        for outline, groups in dict.fromkeys(_outlines(own, heads, device, size))
        if outline.programs <= device.processors
    ]


def _outlines(loop: GateLoop, heads: int, device: Device, size: int) -> Iterator[tuple[LoopPlan, tuple[int, ...]]]:
    """Plans that lack their rows. A wide one also lacks its products, and comes with the size of each one's group."""
    counts = sorted({ceil_div(loop.widths[0], 8 << shift) for shift in range(5)} - {1})
    outlines = [(1, 0, False, False)]
    outlines += [(parts, len(loop.phases), False, False) for parts in counts]
    if device.is_hopper:  # Triton launches no cluster of 9 to 15
        outlines += [(parts if parts <= 8 else 16, len(loop.phases), True, False) for parts in counts if parts <= 16]
        outlines += [(parts, len(loop.phases), False, True) for parts in counts]
    for (parts, exchanges, cluster, wide), warps in combinations(outlines, (8, 4)):
        least = _WARP_BYTES // size // (4 if exchanges else 1)
        blocks = {width: max(least, power_of_two(ceil_div(width, parts))) for width in loop.widths}
        for node in () if wide else loop.products:  # a tensor-core tile has 16 columns
            blocks[node.type.width] = max(blocks[node.type.width], 16 // power_of_two(node.attrs[0].gates))
        outline = LoopPlan(1, parts, tuple(blocks.items()), warps, exchanges, heads=heads)
        outline = replace(outline, in_registers=True, cluster=cluster, wide=wide)
        if not wide:
            for copies, trades in combinations((1, 2, 4, 8), (False, True)):
                products = tuple(_narrow(n, loop, outline, min(copies, warps), trades, size) for n in loop.products)
                yield replace(outline, products=products), ()
        elif warps == 8 or not loop.has_sums:  # with norms, 4 warps would spill
            for boost in (1, 2, 4):  # times as many members as it takes to give each warp 16 columns
                groups = tuple(max(1, boost * 16 * warps // outline.columns(node)) for node in loop.products)
                yield replace(outline, parts=round_up(parts, max(groups))), groups


def _with_rows(loop: GateLoop, plan: LoopPlan, groups: Sequence[int], device: Device, size: int, rows: int) -> _Priced:
    plan = replace(plan, rows=rows)
    plan = replace(plan, products=tuple(_wide(loop, plan, groups, size))) if plan.wide else plan
    if not _fits(loop, plan, device, size):
        return None
    return step_time(loop, plan, size), _timed(loop, plan, device, size)


def _pitch(node: Node, loop: GateLoop, plan: LoopPlan, size: int) -> int:
    """The widest operand is published with its padding, so that no part can run ahead of one that owns only that."""
    width = node.args[0].type.width
    if width == max(other.args[0].type.width for other in loop.products):
        return plan.parts * plan.block(width)
    return round_up(width, 16 // size)


def _narrow(node: Node, loop: GateLoop, plan: LoopPlan, copies: int, trades: bool, size: int) -> ProductPlan:
    """`copies` warps read each share of the operand, and have different columns.

    With `trades`, each part multiplies its own units and sends out shares of the result, if those are fewer bytes.
    """
    columns, pitch, group = plan.columns(node), _pitch(node, loop, plan, size), 1
    every_column = power_of_two(plan.parts) * columns
    if plan.exchanges and trades and 16 * plan.warps <= every_column < len(node.args) * pitch * size / 4:
        columns, copies, group = every_column, plan.warps, plan.parts
    if own := group > 1 or not plan.exchanges:
        pitch = plan.block(node.args[0].type.width)
    copies = min(copies, columns // 16)
    least = plan.warps // copies * _WARP_BYTES // size
    depth = round_up(len(node.args) * pitch, least)
    chains = max(1, min(_BUSY_CHAINS * 16 * copies // columns, depth // least // 2))
    most = min(power_of_two(depth // chains + 1) // 2, _CHUNK_BYTES // columns // size)
    chunk = min(depth & -depth, max(least, most))
    gates, held = power_of_two(node.attrs[0].gates), (chunk,) * (depth // chunk)
    return ProductPlan(gates, pitch, depth, held, 0, True, plan.warps // copies, group, own=own, chains=chains)


def _wide(loop: GateLoop, plan: LoopPlan, groups: Sequence[int], size: int) -> Iterator[ProductPlan]:
    room = _WEIGHT_REGISTERS // (1 + loop.has_sums) * 128 * plan.warps
    for node, group in zip(loop.products, groups, strict=True):
        pitch, columns = _pitch(node, loop, plan, size), group * plan.columns(node)
        share = ceil_div(len(node.args) * pitch, group)
        share = round_up(share, max(128 // size, power_of_two(share) // 8))
        most = _CHUNK_BYTES * (2 if share * columns * size <= 2 * room else 1)  # each chunk has its own overhead
        chunk = min(share & -share, _POLL_BYTES // plan.rows // size, max(128, most // columns) // size)
        held = (chunk,) * (share // chunk)
        operand = share * plan.rows * size
        polled = ceil_div(len(held), max(ceil_div(operand, _POLL_BYTES), 1 + (2 * operand >= _POLL_BYTES)))
        staged = next(n for n in range(len(held) + 1) if sum(held[n:]) * columns * size <= room)
        room -= sum(held[staged:]) * columns * size
        gates = power_of_two(node.attrs[0].gates)
        yield ProductPlan(gates, pitch, group * share, held, 0, True, 1, group, staged, polled)


def _fits(loop: GateLoop, plan: LoopPlan, device: Device, size: int) -> bool:
    """`passing` registers and a `buffer` in shared memory are needed only for a moment."""
    threads, weights, passing, kept, buffer = 32 * plan.warps, 0, 0, 0, 0
    for node, product in zip(loop.products, plan.products, strict=True):
        columns, share = plan.made(node, product), sum(product.held) * size
        weights += weight_registers(node, plan, product, size)
        buffer = max(buffer, columns * product.held[0] * size)
        if plan.wide:
            polled = product.polled * product.held[0] * size
            passing = max(passing, plan.rows * (columns + polled // 4) // threads)
            kept += sum(product.held[: product.staged]) * columns * size
            buffer = max(buffer, plan.rows * max(min(2 * polled, share), 4 * columns))
        else:
            passing = max(passing, share // (16 * product.split))
            kept += (OWN_SLOTS if product.own else plan.cluster * _CLUSTER_SLOTS) * plan.rows * (share + 128)
            buffer = max(buffer, 4 * product.split * columns * plan.rows)
        if product.group > 1:
            passing = max(passing, 8 * columns // threads, product.group * product.gates * plan.each)
            kept += plan.cluster * TAGGED_SLOTS * 4 * plan.rows * columns
    has_registers = weights <= _WEIGHT_REGISTERS and passing <= 64 and spilled_registers(loop, plan, size) <= 128
    has_threads = plan.each <= (_MAX_EACH if plan.warps == 8 and not loop.has_sums else _MAX_EACH // 4)
    return has_registers and has_threads and kept + buffer + 2 * KB <= device.shared_bytes


def _timed(loop: GateLoop, plan: LoopPlan, device: Device, size: int) -> LoopPlan:
    """With its delay and its ring."""
    if plan.cluster or not plan.exchanges:
        return replace(plan, slots=_CLUSTER_SLOTS * plan.cluster)
    pairs = zip(loop.products, plan.products, strict=True)
    polled = max(polled_bytes(node, plan, product, size)[0] for node, product in pairs)
    rings = plan.heads * plan.resident(device.processors)
    slot = sum(plan.rows * product.depth * size for product in plan.products) * rings
    between_fences = max(2, min(16, _RING_BYTES // (4 * slot)))
    return replace(plan, slots=2 * between_fences + 3, delay=round(DELAYS[plan.form] * math.sqrt(min(64, polled / KB))))
