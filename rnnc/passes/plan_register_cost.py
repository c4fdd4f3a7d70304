"""What a step costs where weights stay in registers. docs/kernels.md says where the constants come from."""

import math
from collections import defaultdict
from collections.abc import Iterator

from rnnc.ir.graph import Node
from rnnc.passes.plan import KB, LoopPlan, ProductPlan
from rnnc.passes.split_gates import GateLoop

MICROSECONDS = {
    "product": 0.1,
    "global exchange": 0.25,
    "root of the KB polled": 0.16,
    "KB polled": 0.013,
    "KB of shares sent": 0.025,
    "root of the parts waited for": 0.04,
    "cluster exchange": 0.25,
    "KB received": 0.015,
    "store to a peer": 0.007,
    "block barrier": 0.03,
    "KB through shared memory": 0.0038,
    "KB of weights": 0.0013,
    "KB of wide weights": 0.0025,
    "KB of wide weights by 8 rows": 0.00096,
    "KB of weights in shared memory": 0.0015,
    "128 units": 0.016,
    "128 units in a phase of sums": 0.06,
    "share to add": 0.0017,
    "link in a chain of mma": 0.0057,
    "register spilled": 0.008,
}
DELAYS = {"global": 140, "global shares": 140, "wide": 140, "wide shares": 140}
"""Cycles before the first poll, for each root of the KB polled."""
Counts = Iterator[tuple[str, float]]


def polled_bytes(node: Node, plan: LoopPlan, product: ProductPlan, size: int) -> list[int]:
    """What a program loads from others at each wait of a product: for its operand, and for shares of its result."""
    operand = plan.rows * sum(product.held) * size * (1 if plan.wide else plan.warps // product.split)
    return [operand] * (not product.own) + [4 * plan.rows * product.group * plan.columns(node)] * (product.group > 1)


def weight_registers(node: Node, plan: LoopPlan, product: ProductPlan, size: int) -> int:
    """In each thread. Warps that find no columns left hold copies, so narrow products count as wider."""
    columns = max(plan.made(node, product), 16 * plan.warps // product.split)
    return columns * sum(product.held[product.staged :]) * size // (128 * plan.warps)


def spilled_registers(loop: GateLoop, plan: LoopPlan, size: int) -> int:
    """An estimate for cells with norms, whose gradients keep many values alive."""
    if not loop.has_sums:
        return 0
    values = sum(node.op in ("load", "carry") and node.type.per_row for node in loop.nodes)
    weights = sum(weight_registers(n, plan, p, size) for n, p in zip(loop.products, plan.products, strict=True))
    return max(0, weights + 4 * values * _each(loop, plan) + 60 - 255)


def _each(loop: GateLoop, plan: LoopPlan) -> int:
    return max(plan.each, plan.run(loop.has_sums))


def work(loop: GateLoop, plan: LoopPlan, size: int) -> dict[str, float]:
    """How much a step of one wave has of each thing that takes time."""
    sums = sum(any(node.op != "product" for node in phase) for phase in loop.phases)
    units = _each(loop, plan) * plan.warps / 4
    counts = [("128 units", units), ("128 units in a phase of sums", sums * units)]
    counts.append(("register spilled", spilled_registers(loop, plan, size)))
    counts.append(("cluster exchange" if plan.cluster else "global exchange", plan.exchanges))
    if plan.exchanges and not plan.cluster:
        counts += [("root of the KB polled", sums), ("root of the parts waited for", sums * math.sqrt(plan.parts))]
    stays = plan.stays(loop.has_sums)
    for node, product in zip(loop.products, plan.products, strict=True):
        counts += [*_waiting(node, plan, product, size), *_multiplying(node, plan, product, size, stays)]
    totals: dict[str, float] = defaultdict(float)
    for name, count in counts:
        totals[name] += count / KB if name.startswith("KB") else count
    return totals


def _waiting(node: Node, plan: LoopPlan, product: ProductPlan, size: int) -> Counts:
    waits = polled_bytes(node, plan, product, size)
    if plan.cluster:
        received = waits[0] if product.own else plan.rows * product.depth * size
        stores = received // (32 * plan.warps * (16 if product.own else max(4, plan.each * size)))
        yield "KB received", received
        yield "store to a peer", max(1 if product.own else len(node.args), stores)
    elif waits:
        yield "global exchange", len(waits) - 1
        yield "KB polled", sum(waits)
        yield "root of the KB polled", sum(math.sqrt(polled / KB) for polled in waits)
        yield "KB of shares sent", waits[-1] * (product.group > 1)
        yield "root of the parts waited for", math.sqrt(plan.parts if product.own else plan.parts / product.group)


def _multiplying(node: Node, plan: LoopPlan, product: ProductPlan, size: int, stays: bool) -> Counts:
    columns, share = plan.made(node, product), sum(product.held) * size
    yield "product", 1
    yield "block barrier", product.own + plan.wide + (product.group == 1 and not (stays and product.gates > 1))
    yield "share to add", product.split * product.group * product.gates * plan.each
    if product.group == 1 and not stays:
        read = 32 * plan.warps * plan.each * product.gates
        yield "KB through shared memory", 4 * product.split * (plan.rows * columns + read)
    if plan.wide:
        yield "KB of wide weights", columns * share
        yield "KB of wide weights by 8 rows", columns * share * plan.rows // 8
        yield "KB of weights in shared memory", columns * sum(product.held[: product.staged]) * size
        yield "KB through shared memory", plan.rows * share
        return
    yield "KB of weights", weight_registers(node, plan, product, size) * 128 * plan.warps
    yield "link in a chain of mma", share // 32 // product.split // product.chains
    if product.own or plan.cluster:  # a warp takes as long over 2 rows as over 8
        yield "KB through shared memory", (8 if plan.rows > 1 else 4) * plan.warps // product.split * share


def step_time(loop: GateLoop, plan: LoopPlan, size: int) -> float:
    return sum(MICROSECONDS[name] * count for name, count in work(loop, plan, size).items())
