"""What a step costs where weights stay in registers. docs/kernels.md says where the constants come from."""

import math
from collections import defaultdict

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
    "share to add": 0.0017,
    "link in a chain of mma": 0.0057,
}


def polled_bytes(node: Node, plan: LoopPlan, product: ProductPlan, size: int) -> list[int]:
    """What a program loads from others at each wait of a product: for its operand, and for shares of its result."""
    operand = plan.rows * sum(product.held) * size * (1 if plan.wide else plan.warps // product.split)
    return [operand] * (not product.own) + [4 * plan.rows * product.group * plan.columns(node)] * (product.group > 1)


def work(loop: GateLoop, plan: LoopPlan, size: int) -> dict[str, float]:
    """How much a step has of each thing that takes time."""
    counts: dict[str, float] = defaultdict(float)
    exchange = "cluster exchange" if plan.cluster else "global exchange"
    counts[exchange] = plan.exchanges
    counts["128 units"] = plan.each * plan.warps / 4
    for node, product in zip(loop.products, plan.products, strict=True):
        columns, threads, waits = plan.made(node, product), 32 * plan.warps, polled_bytes(node, plan, product, size)
        weights, operand = columns * sum(product.held) * size, plan.rows * sum(product.held) * size
        stays = product.split == 1 and not plan.exchanges
        counts["product"] += 1
        counts[exchange] += len(waits) > 1
        counts["block barrier"] += product.own + plan.wide + (product.group == 1 and not (stays and product.gates > 1))
        counts["share to add"] += product.split * product.group * product.gates * plan.each
        if plan.cluster:
            received = waits[0] if product.own else operand
            counts["KB received"] += received
            stores = received // (threads * (16 if product.own else max(4, plan.each * size)))
            counts["store to a peer"] += max(1 if product.own else len(node.args), stores)
        else:
            counts["KB polled"] += sum(waits)
            counts["KB of shares sent"] += sum(waits[not product.own :])
            sources = plan.parts if product.own else plan.parts / product.group
            counts["root of the parts waited for"] += bool(waits) * math.sqrt(sources)
            counts["root of the KB polled"] += sum(math.sqrt(polled / KB) for polled in waits)
        if product.group == 1 and not stays:
            read = threads * plan.each * product.gates
            counts["KB through shared memory"] += 4 * product.split * (plan.rows * columns + read)
        if plan.wide:
            counts["KB of wide weights"] += weights
            counts["KB of wide weights by 8 rows"] += weights * plan.rows // 8
            counts["KB of weights in shared memory"] += columns * sum(product.held[: product.staged]) * size
            counts["KB through shared memory"] += operand
        else:
            counts["KB of weights"] += max(weights, 16 * plan.warps // product.split * product.depth * size)
            counts["link in a chain of mma"] += product.depth * size // 32 // product.split // product.chains
            if product.own or plan.cluster:  # a warp takes as long over 2 rows as over 8
                lines = (8 if plan.rows > 1 else 4) * plan.warps // product.split
                counts["KB through shared memory"] += lines * product.depth * size
    return {name: count / KB if name.startswith("KB") else count for name, count in counts.items()}


def step_time(loop: GateLoop, plan: LoopPlan, size: int) -> float:
    return sum(MICROSECONDS[name] * count for name, count in work(loop, plan, size).items())
