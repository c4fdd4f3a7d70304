"""Choose how a loop is laid over a GPU: the rows and units that a program owns, and where its weights live.

Every choice of tiles that fits is priced with a small cost model, and the cheapest wins. docs/kernels.md gives the
reasons behind the forms and the constants.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rnnc.ir.graph import Node
from rnnc.passes.linearize import linearize
from rnnc.passes.split_gates import GateLoop, Unplannable

KB = 1024


@dataclass(frozen=True)
class Device:
    name: str
    capability: int
    processors: int
    shared_bytes: int
    """The most shared memory that one program may use."""


TARGETS = {
    f"cuda:{device.capability}": device
    for device in (
        Device("A100", 80, 108, 163 * KB),
        Device("A10", 86, 72, 99 * KB),
        Device("L40S", 89, 142, 99 * KB),
        Device("H100", 90, 132, 227 * KB),
    )
}
"""What to plan for when there is no GPU to ask."""


@dataclass(frozen=True)
class Arithmetic:
    """How products are computed."""

    dtype: str
    ieee: bool = False
    """Exact float32 products, which rules out the tensor cores."""

    @property
    def bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class ProductPlan:
    gates: int
    """Rounded up to a power of two."""
    pitch: int
    """The room that each operand takes in the inner dimension, where they lie end to end."""
    depth: int
    """The inner dimension, with its padding."""
    held: tuple[int, ...]
    """The chunks of the inner dimension whose weights stay on chip. The rest is streamed at every step."""
    stream: int
    """The size of a streamed chunk."""
    flip: bool
    """Whether the weights are the left operand."""
    split: int
    """How many warps share the inner dimension."""


@dataclass(frozen=True)
class LoopPlan:
    rows: int
    parts: int
    """How many programs share a tile of rows. Each owns a block of units in every width."""
    blocks: tuple[tuple[int, int], ...]
    """(width, the size of a program's tile of units)"""
    warps: int
    exchanges: int
    """How often in a step the parts wait for each other."""
    products: tuple[ProductPlan, ...] = ()
    by_heads: bool = False
    """Whether each part is a head of block-diagonal products, and so needs no other part's units."""
    scan: int = 0
    """How many steps are taken at once by a parallel scan, if any."""
    in_registers: bool = False
    """Whether weights are held in registers, and parts poll on the data after `delay` cycles."""
    delay: int = 0

    def owned(self, width: int) -> int:
        """How many units a part owns, which is less than its block where heads are no power of two."""
        return width // self.parts if self.by_heads else self.block(width)

    def block(self, width: int) -> int:
        return dict(self.blocks)[width]

    def row_tiles(self, batch: int) -> int:
        return ceil_div(batch, self.rows)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(a: int) -> int:
    """The least that is at least `a`."""
    return 1 << max(a - 1, 0).bit_length()


@dataclass(frozen=True)
class _Rates:
    """Microseconds that a product adds to a step."""

    fixed: float
    per_kb_held: float
    per_kb_operand: float
    per_million_fma: float


# Microseconds, fitted to timings of hand-written kernels on an H100. The rates for exact products are estimates.
_STEP = 0.33
_EXCHANGE = 1.1
_PER_PART = 0.0008
_PER_1024_UNITS = 0.3
_PER_KB_STREAMED = 0.025
_MMA = _Rates(0.0, 0.0063, 0.024, 0.3)
_WGMMA = _Rates(0.05, 0.0035, 0.018, 0.2)
_EXACT = _Rates(0.0, 0.0063, 0.024, 9.0)

_MAX_ROWS = 64
_MAX_UNITS = 2048
"""Rows times units of one gate in one program. More would spill registers."""
_MAX_WEIGHTS = 1 << 29
"""With its padding, a packed matrix then stays within 32-bit offsets."""
_STREAM_STAGES = 3
_THREADS_TO_FILL = 512
"""For each processor. With fewer independent units than this, a loop without products only waits for memory."""
_SCAN_STEPS, _SCAN_UNITS = 64, 16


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
    ranked = sorted(_candidates(loop, batch, device, arithmetic), key=lambda pair: pair[0])
    if not ranked:
        raise Unplannable(f"a step does not fit the memory on the chip of {device.name}", loop.phases[0][0].span)
    return ranked[min(rank, len(ranked) - 1)][1]


def _blocks(loop: GateLoop, parts: int, least: int) -> tuple[tuple[int, int], ...]:
    return tuple((width, max(least, power_of_two(ceil_div(width, parts)))) for width in loop.widths)


def _candidates(loop: GateLoop, batch: int, device: Device, arithmetic: Arithmetic) -> Iterator[tuple[float, LoopPlan]]:
    widest = loop.widths[0]
    choices = [(ceil_div(widest, 8 << shift), False) for shift in range(widest.bit_length())]
    heads = math.gcd(*(node.attrs[0].heads if node.op == "product" else 1 for phase in loop.phases for node in phase))
    heads = math.gcd(heads, *loop.widths)
    choices += [(parts, True) for parts in range(2, min(heads, device.processors) + 1) if heads % parts == 0]
    for parts, by_heads in sorted(set(choices)):
        if parts > device.processors:
            continue
        exchanges = 0 if parts == 1 or by_heads else len(loop.phases)
        blocks = _blocks(loop, parts, 8 if exchanges else 16)
        for rows in (1 << shift for shift in range(min(power_of_two(batch), _MAX_ROWS).bit_length())):
            if rows * blocks[0][1] > _MAX_UNITS:
                break
            plan = LoopPlan(rows, parts, blocks, 8, exchanges, by_heads=by_heads)
            if fitted := _place_weights(loop, plan, device, arithmetic):
                waves = ceil_div(plan.row_tiles(batch), device.processors // parts)
                yield waves * _step_time(loop, fitted, device, arithmetic), fitted


def _columns(node: Node, plan: LoopPlan) -> int:
    return power_of_two(node.attrs[0].gates) * plan.block(node.type.width)


def _place_weights(loop: GateLoop, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> LoopPlan | None:
    """Hold all the weights in shared memory if they fit, and else as many as leave room to stream the rest."""
    widest = max((_columns(node, plan) for node in loop.products), default=plan.blocks[0][1])
    weights = sum(_columns(node, plan) * len(node.args) * node.args[0].type.width for node in loop.products)
    is_one_wgmma = widest == 64 and plan.rows in (16, 32) and weights * arithmetic.bytes <= 128 * KB
    if is_one_wgmma or (widest <= 32 and plan.rows * widest < 256):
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
    pitch, columns = round_up(width, 16), _columns(node, plan)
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
    per_unit = (_columns(node, plan) + plan.rows) * arithmetic.bytes
    stream = max(16 * whole.split, min(32 if arithmetic.ieee else 256, power_of_two(stage_bytes // per_unit + 1) // 2))
    if whole.depth <= stream:
        return whole
    depth = round_up(whole.pitch * len(node.args), stream)
    # One held chunk: each waits for its operand in turn and takes registers, while the stream is pipelined.
    held = chunks(int(depth * kept) // stream * stream, max(stream, whole.held[0]))[:1]
    return replace(whole, depth=depth, held=held, stream=stream)


def chunks(total: int, largest: int) -> tuple[int, ...]:
    """`total` as a sum of powers of two, since Triton's tiles have no other sizes."""
    rest = total % largest
    return (largest,) * (total // largest) + tuple(1 << n for n in reversed(range(rest.bit_length())) if rest >> n & 1)


def _unrolls(loop: GateLoop, plan: LoopPlan, arithmetic: Arithmetic) -> bool:
    """An exact product is unrolled into one instruction for each term, so only small ones can be held."""
    terms = sum(
        sum(product.held) * ceil_div(plan.rows * _columns(node, plan), 32 * plan.warps)
        for node, product in zip(loop.products, plan.products, strict=True)
    )
    return not arithmetic.ieee or terms <= 256


def _rates(node: Node, product: ProductPlan, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> _Rates:
    left, right = (_columns(node, plan), plan.rows)[:: 1 if product.flip else -1]
    if arithmetic.ieee:
        return _EXACT
    return _WGMMA if device.capability >= 90 and product.split == 1 and left >= 64 and right >= 8 else _MMA


def shared_bytes(loop: GateLoop, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> int:
    """An upper estimate: the held weights, and the largest of the buffers that come and go within a step."""
    held, passing = 0, 4 * max(plan.rows, 2 * plan.scan) * max(plan.blocks[0][1], power_of_two(plan.parts))
    for node, product in zip(loop.products, plan.products, strict=True):
        columns = _columns(node, plan)
        held += sum(product.held) * columns * arithmetic.bytes
        buffers = [size * plan.rows * arithmetic.bytes for size in product.held]
        buffers.append(_STREAM_STAGES * product.stream * (columns + plan.rows) * arithmetic.bytes)
        is_asynchronous = _rates(node, product, plan, device, arithmetic) is _WGMMA  # so its buffers all stay in use
        passing = max(
            passing, sum(buffers) if is_asynchronous else max(buffers), 4 * plan.rows * columns * product.split
        )
    return held + passing + 2 * KB


def _step_time(loop: GateLoop, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> float:
    time = _STEP + plan.exchanges * (_EXCHANGE + _PER_PART * plan.parts)
    time += _PER_1024_UNITS * plan.rows * plan.blocks[0][1] / 1024
    for node, product in zip(loop.products, plan.products, strict=True):
        rates, columns, held = _rates(node, product, plan, device, arithmetic), _columns(node, plan), sum(product.held)
        per_column = held * rates.per_kb_held + (product.depth - held) * _PER_KB_STREAMED
        per_row = product.depth * rates.per_kb_operand if plan.exchanges else 0
        time += rates.fixed + (columns * per_column + plan.rows * per_row) * arithmetic.bytes / KB
        time += rates.per_million_fma * plan.rows * columns * product.depth / 1e6
    return time
