"""What a step costs where weights stay in registers. docs/kernels.md says where the constants come from."""

import math
from collections import defaultdict

from rnnc.passes.plan import KB, LoopPlan, ProductPlan
from rnnc.passes.split_gates import GateLoop

MICROSECONDS = {
    "product": 0.2,
    "global exchange": 0.35,
    "part to wait for": 0.003,
    "root of the KB polled": 0.17,
    "cluster exchange": 0.2,
    "trade of shares": 0.6,
    "wide product": 0.25,
    "KB polled": 0.012,
    "KB received": 0.02,
    "KB traded": 0.035,
    "KB through shared memory": 0.004,
    "KB of weights": 0.0017,
    "KB of weights by 8 wide rows": 0.0007,
    "unit in a thread": 0.05,
    "link in a chain of mma": 0.004,
    "link in a chain of wgmma": 0.004,
    "store to a peer": 0.004,
}


def polled_bytes(plan: LoopPlan, product: ProductPlan, size: int) -> int:
    """What a program loads of the operand in a step."""
    return plan.rows * sum(product.held) * size * (1 if plan.wide else plan.warps // product.split)


def work(loop: GateLoop, plan: LoopPlan, size: int) -> dict[str, float]:
    """How much a step has of each thing that takes time."""
    counts: dict[str, float] = defaultdict(float)
    counts["cluster exchange" if plan.cluster else "global exchange"] = plan.exchanges
    counts["unit in a thread"] = plan.each
    for node, product in zip(loop.products, plan.products, strict=True):
        columns = product.group * plan.columns(node)
        weights = columns * sum(product.held) * size
        counts["product"] += 1
        counts[f"link in a chain of {'wg' * plan.wide}mma"] += sum(product.held) * size // 32 // product.split
        if plan.cluster:
            counts["KB received"] += plan.rows * product.depth * size
            words = plan.rows * len(node.args) * product.pitch * size // 4
            counts["store to a peer"] += max(len(node.args), words // (32 * plan.warps * max(1, plan.each * size // 4)))
            counts["KB through shared memory"] += polled_bytes(plan, product, size)
        elif plan.exchanges:
            counts["KB polled"] += polled_bytes(plan, product, size)
            counts["root of the KB polled"] += math.sqrt(polled_bytes(plan, product, size) / KB)
            counts["part to wait for"] += plan.parts / product.group
        if plan.wide:
            counts["wide product"] += 1
            counts["KB of weights by 8 wide rows"] += weights * plan.rows // 8
            counts["trade of shares"] += product.group > 1
            counts["KB traded"] += (product.group > 1) * 4 * plan.rows * columns
        else:
            counts["KB of weights"] += weights
            read = 32 * plan.warps * plan.each * product.gates
            counts["KB through shared memory"] += 4 * product.split * (plan.rows * columns + read)
    return {name: count / KB if name.startswith("KB") else count for name, count in counts.items()}


def step_time(loop: GateLoop, plan: LoopPlan, size: int) -> float:
    return sum(MICROSECONDS[name] * count for name, count in work(loop, plan, size).items())
