"""Choose the rows and units that a program owns, and where its weights live: the cheapest of all tiles that fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rnnc.ir.graph import Node
from rnnc.passes.linearize import linearize
from rnnc.passes.plan import KB, Arithmetic, Device, LoopPlan, ProductPlan, ceil_div, chunks, power_of_two, round_up
from rnnc.passes.plan_cost import shared_bytes, step_time
from rnnc.passes.split_gates import GateLoop, Unplannable

_MAX_ROWS = 64
_MAX_UNITS = 2048
"""Rows times units of one gate in one program. More would spill registers."""
_MAX_WEIGHTS = 1 << 29
"""With its padding, a packed matrix then stays within 32-bit offsets."""
_THREADS_TO_FILL = 512
"""For each processor. With fewer independent units than this, a loop without products only waits for memory."""
_SCAN_STEPS, _SCAN_UNITS = 64, 16
_SWEEP_UNITS = 1024
"""For four warps: each thread loads 16 bytes of a 16-bit gate."""


def plan_launch(
    loops: Sequence[GateLoop], batch: int, device: Device, arithmetic: Arithmetic, rank: int = 0
) -> tuple[LoopPlan, ...]:
    """Plans for loops that run side by side in one launch, each on its share of the processors.

    With a `rank`, those that are that many places behind the cheapest.
    """
    share = replace(device, processors=max(1, device.processors // len(loops)))
    return tuple(_plan_loop(loop, batch, share, arithmetic, rank) for loop in loops)


def _plan_loop(loop: GateLoop, batch: int, device: Device, arithmetic: Arithmetic, rank: int) -> LoopPlan:
    widest = loop.widths[0]
    for node in loop.products:
        if len(node.args) * node.args[0].type.width * node.attrs[0].gates * node.type.width > _MAX_WEIGHTS:
            raise Unplannable(f"a recurrent matrix has more than {_MAX_WEIGHTS:,} elements", node.span)
    if batch * widest < _THREADS_TO_FILL * device.processors and linearize(loop):
        parts = ceil_div(widest, _SCAN_UNITS)
        return LoopPlan(1, parts, _blocks(loop, parts, 1), 4, 0, scan=_SCAN_STEPS)
    if not loop.phases:  # units are independent: one for each thread, and as many programs as that takes
        units = min(power_of_two(widest), 128)
        parts = ceil_div(widest, units)
        return LoopPlan(128 // units, parts, _blocks(loop, parts, 1), 4, 0)
    priced = (
        pair for heads, own in loop.by_heads.items() for pair in _candidates(own, heads, batch, device, arithmetic)
    )
    ranked = sorted(priced, key=lambda pair: pair[0])
    if not ranked:
        raise Unplannable(f"a step does not fit the memory on the chip of {device.name}", loop.phases[0][0].span)
    return ranked[min(rank, len(ranked) - 1)][1]


def plan_sweep(loop: GateLoop) -> LoopPlan:
    """A sum takes its whole row in one program."""
    parts = 1 if loop.has_sums else ceil_div(loop.widths[0], _SWEEP_UNITS)
    blocks = _blocks(loop, parts, 1)
    units = max(blocks[0][1], _SWEEP_UNITS)
    return LoopPlan(units // blocks[0][1], parts, blocks, min(16, 4 * units // _SWEEP_UNITS), 0)


def _blocks(loop: GateLoop, parts: int, least: int) -> tuple[tuple[int, int], ...]:
    return tuple((width, max(least, power_of_two(ceil_div(width, parts)))) for width in loop.widths)


def _candidates(
    loop: GateLoop, heads: int, batch: int, device: Device, arithmetic: Arithmetic
) -> Iterator[tuple[float, LoopPlan]]:
    widest = loop.widths[0]
    for parts in sorted({ceil_div(widest, 8 << shift) for shift in range(widest.bit_length())}):
        if heads * parts > device.processors:
            continue
        exchanges = 0 if parts == 1 else len(loop.phases)
        blocks = _blocks(loop, parts, 8 if exchanges else 16)
        for rows in (1 << shift for shift in range(min(power_of_two(batch), _MAX_ROWS).bit_length())):
            if rows * blocks[0][1] > _MAX_UNITS:
                break
            plan = LoopPlan(rows, parts, blocks, 8, exchanges, heads=heads)
            if fitted := _place_weights(loop, plan, device, arithmetic):
                yield plan.waves(batch, device.processors) * step_time(loop, fitted, device, arithmetic), fitted


def _place_weights(loop: GateLoop, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> LoopPlan | None:
    """Hold all the weights in shared memory if they fit, and else as many as leave room to stream the rest."""
    widest = max((plan.columns(node) for node in loop.products), default=plan.blocks[0][1])
    weights = sum(plan.columns(node) * len(node.args) * node.args[0].type.width for node in loop.products)
    is_one_wgmma = widest == 64 and plan.rows in (16, 32) and weights * arithmetic.bytes <= 128 * KB
    if (is_one_wgmma and device.capability >= 90) or (widest <= 32 and plan.rows * widest < 256):
        plan = replace(plan, warps=4)
    for products in _placements(loop, plan, device, arithmetic):
        placed = replace(plan, products=tuple(products))
        if shared_bytes(loop, placed, device, arithmetic) <= device.shared_bytes and _unrolls(loop, placed, arithmetic):
            return placed
    return None


def _placements(loop: GateLoop, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> Iterator[list[ProductPlan]]:
    """From the most weights held to the fewest."""
    for operand_bytes in (64 * KB, 32 * KB):
        whole = [_product(node, plan, arithmetic, operand_bytes) for node in loop.products]
        yield whole
    for kept in (0.5, 0.25, 0.125, 0.0) if plan.exchanges else ():
        pairs, stage_bytes = zip(loop.products, whole, strict=True), min(32 * KB, device.shared_bytes // 4)
        yield [_streamed(node, product, plan, arithmetic, kept, stage_bytes) for node, product in pairs]


def _product(node: Node, plan: LoopPlan, arithmetic: Arithmetic, operand_bytes: int) -> ProductPlan:
    """A product with all its weights held."""
    gates, width = power_of_two(node.attrs[0].gates), node.args[0].type.width
    if not plan.exchanges:  # operands come straight from registers, one chunk each
        pitch = plan.block(width)
        return ProductPlan(gates, pitch, pitch * len(node.args), (pitch,) * len(node.args), 0, not arithmetic.ieee, 1)
    pitch, columns = round_up(width, 16), plan.columns(node)
    depth = pitch * len(node.args)
    flip = plan.rows >= 16 and columns >= 64 and not arithmetic.ieee
    # A warp takes 8 columns. Where that leaves warps idle, they share the inner dimension instead.
    is_narrow = (columns < 64 or (gates == 1 and not flip)) and max(plan.rows, 16) * columns <= _MAX_UNITS
    split = plan.warps if is_narrow and depth >= 16 * plan.warps and not arithmetic.ieee else 1
    depth = round_up(depth, max(16 * split, power_of_two(depth) // 8))
    largest = max(16 * split, operand_bytes // (max(plan.rows, 16) * arithmetic.bytes))
    return ProductPlan(gates, pitch, depth, chunks(depth, largest), 0, flip, split)


def _streamed(
    node: Node, whole: ProductPlan, plan: LoopPlan, arithmetic: Arithmetic, kept: float, stage_bytes: int
) -> ProductPlan:
    per_unit = (plan.columns(node) + plan.rows) * arithmetic.bytes
    stream = max(16 * whole.split, min(32 if arithmetic.ieee else 256, power_of_two(stage_bytes // per_unit + 1) // 2))
    if whole.depth <= stream:
        return whole
    depth = round_up(whole.pitch * len(node.args), stream)
    # One held chunk: each waits for its operand in turn and takes registers, while the stream is pipelined.
    held = chunks(int(depth * kept) // stream * stream, max(stream, whole.held[0]))[:1]
    return replace(whole, depth=depth, held=held, stream=stream)


def _unrolls(loop: GateLoop, plan: LoopPlan, arithmetic: Arithmetic) -> bool:
    """An exact product is unrolled into one instruction for each term, so only small ones can be held."""
    terms = sum(
        sum(product.held) * ceil_div(plan.rows * plan.columns(node), 32 * plan.warps)
        for node, product in zip(loop.products, plan.products, strict=True)
    )
    return not arithmetic.ieee or terms <= 256
