"""For a masked step that PyTorch differentiates: keep what the cell makes of padding out of the weights' gradients.

    z = v @ W + b       ->      z = select(live, select(live, v, 0) @ W, 0) + select(live, b, 0)

A cell may be singular at the zeros that it sees there, and 0 times NaN spoils a sum over rows. The derivative of a
select is a select, so this holds at any order. `differentiate` zeroes the terms of its own sums instead.
"""

from rnnc.ir.graph import Node, dependents, walk
from rnnc.ir.step import Step


def guard_weights(step: Step) -> Step:
    live = step.live
    if live is None:
        return step
    weighted = dependents(walk(step.roots), lambda node: node.op == "weight")

    def guarded(node: Node) -> Node:
        is_guarded = node.op == "select" and node.args[0] is live and node.args[2].is_zero
        return node if is_guarded else live.select(node, 0)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if not node.type.per_row or node.type.boolean:
            return None
        if node.op == "matmul":
            return guarded(guarded(args[0]) @ args[1])
        args = [
            guarded(arg) if old in weighted and not (old.type.per_row or old.type.boolean) else arg
            for old, arg in zip(node.args, args, strict=True)
        ]
        return (
            args[0].spread(node.type) if node.op == "spread" else step.graph.node(node.op, args, node.type, node.attrs)
        )

    return step.rewritten(rule)
