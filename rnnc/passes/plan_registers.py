"""Plan loops whose weights stay in registers, and whose programs poll on the data instead of meeting at a counter.

A step then costs what each program polls, so a program gets few rows and as many units as its registers hold.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from rnnc.ir.graph import Node
from rnnc.passes.plan import KB, Arithmetic, Device, LoopPlan, ProductPlan, ceil_div, chunks, power_of_two, round_up
from rnnc.passes.split_gates import GateLoop

_WEIGHT_BYTES = 128 * KB
"""Half of a processor's registers."""
_MAX_ROWS = 8
"""One tensor-core tile. With 32, registers spill."""
_WARP_DEPTH = 32
"""The least of the inner dimension that gives each thread of a warp one 16-byte word."""


def plan_registers(
    loops: Sequence[GateLoop], batch: int, device: Device, arithmetic: Arithmetic
) -> tuple[LoopPlan, ...] | None:
    """None where this form does not apply: float32, norms, no product, or too many weights or rows."""
    plans = [_plan(loop, batch, device.processors // len(loops)) for loop in loops] if arithmetic.bytes == 2 else [None]
    found = [plan for plan in plans if plan]
    return (
        tuple(replace(plan, warps=max(p.warps for p in found)) for plan in found) if len(found) == len(plans) else None
    )


def _plan(loop: GateLoop, batch: int, processors: int) -> LoopPlan | None:
    if not loop.products or any(node.op != "product" for phase in loop.phases for node in phase):
        return None
    for parts in (1, *(ceil_div(loop.widths[0], units) for units in (32, 16))):
        plan = _tiles(loop, parts)
        if plan is None or plan.parts > processors:
            continue
        rows = power_of_two(ceil_div(batch, processors // plan.parts))
        if rows <= _MAX_ROWS:
            polled = rows * max(product.depth for product in plan.products) * 2 / KB
            return replace(plan, rows=rows, delay=min(1100, round(150 * math.sqrt(polled))) if polled >= 4 else 0)
    return None


def _tiles(loop: GateLoop, parts: int) -> LoopPlan | None:
    least = _WARP_DEPTH if parts == 1 else 4
    blocks = {width: max(least, power_of_two(ceil_div(width, parts))) for width in loop.widths}
    for node in loop.products:  # a tensor-core tile has 16 columns
        blocks[node.type.width] = max(blocks[node.type.width], 16 // power_of_two(node.attrs[0].gates))
    if parts > 1:  # whoever polls a place needs someone to publish it, so padding gets programs too
        parts = round_up(
            parts, max(1, 4 * _WARP_DEPTH // min(blocks[node.args[0].type.width] for node in loop.products))
        )
    plan = LoopPlan(1, parts, tuple(blocks.items()), 8, len(loop.phases) if parts > 1 else 0, in_registers=True)
    products = [_product(node, plan) for node in loop.products]
    columns = [plan.columns(node) for node in loop.products]
    # Warps that find no columns left hold copies, so narrow products count as wider.
    size = sum(2 * max(n, 16 * plan.warps // p.split) * p.depth for n, p in zip(columns, products, strict=True))
    if size > _WEIGHT_BYTES or (parts == 1 and any(product.split > 4 for product in products)):
        return None
    return replace(
        plan,
        products=tuple(products),
        warps=4 if size <= _WEIGHT_BYTES // 2 and max(p.split for p in products) <= 4 else 8,
    )


def _product(node: Node, plan: LoopPlan) -> ProductPlan:
    gates, pitch = power_of_two(node.attrs[0].gates), plan.parts * plan.block(node.args[0].type.width)
    if not plan.exchanges:
        split = power_of_two(len(node.args))
        return ProductPlan(gates, pitch, split * pitch, (split * pitch,), 0, True, split)
    depth = len(node.args) * pitch
    split = 8 if plan.columns(node) < 128 and depth % (8 * _WARP_DEPTH) == 0 else 4
    return ProductPlan(gates, pitch, depth, chunks(depth, power_of_two(depth)), 0, True, split)
