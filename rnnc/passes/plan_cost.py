"""What a plan costs: shared memory, and time for a step. docs/kernels.md has the timings behind the constants."""

from dataclasses import dataclass

from rnnc.ir.graph import Node
from rnnc.passes.plan import KB, Arithmetic, Device, LoopPlan, ProductPlan, power_of_two
from rnnc.passes.split_gates import GateLoop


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

_STREAM_STAGES = 3


def _rates(node: Node, product: ProductPlan, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> _Rates:
    left, right = (plan.columns(node), plan.rows)[:: 1 if product.flip else -1]
    if arithmetic.ieee:
        return _EXACT
    return _WGMMA if device.capability >= 90 and product.split == 1 and left >= 64 and right >= 8 else _MMA


def shared_bytes(loop: GateLoop, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> int:
    """An upper estimate: the held weights, and the largest of the buffers that come and go within a step."""
    held, passing = 0, 4 * max(plan.rows, 2 * plan.scan) * max(plan.blocks[0][1], power_of_two(plan.parts))
    for node, product in zip(loop.products, plan.products, strict=True):
        columns = plan.columns(node)
        held += sum(product.held) * columns * arithmetic.bytes
        buffers = [size * plan.rows * arithmetic.bytes for size in product.held]
        buffers.append(_STREAM_STAGES * product.stream * (columns + plan.rows) * arithmetic.bytes)
        is_asynchronous = _rates(node, product, plan, device, arithmetic) is _WGMMA  # so its buffers all stay in use
        passing = max(
            passing, sum(buffers) if is_asynchronous else max(buffers), 4 * plan.rows * columns * product.split
        )
    return held + passing + 2 * KB


def step_time(loop: GateLoop, plan: LoopPlan, device: Device, arithmetic: Arithmetic) -> float:
    time = _STEP + plan.exchanges * (_EXCHANGE + _PER_PART * plan.parts)
    time += _PER_1024_UNITS * plan.rows * plan.blocks[0][1] / 1024
    for node, product in zip(loop.products, plan.products, strict=True):
        rates, columns, held = _rates(node, product, plan, device, arithmetic), plan.columns(node), sum(product.held)
        per_column = held * rates.per_kb_held + (product.depth - held) * _PER_KB_STREAMED
        per_row = product.depth * rates.per_kb_operand if plan.exchanges else 0
        time += rates.fixed + (columns * per_column + plan.rows * per_row) * arithmetic.bytes / KB
        time += rates.per_million_fma * plan.rows * columns * product.depth / 1e6
    return time
