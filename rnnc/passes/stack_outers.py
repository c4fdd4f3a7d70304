"""Make the parts of a weight's gradient in place, so that nothing has to join them.

d_kernel = concat rows outer(x, d_z), outer(h, d_z)     ->      d_kernel = outers(x, d_z, h, d_z)
"""

from collections import Counter

from rnnc.ir.graph import ROWS, Node, Rule, walk
from rnnc.ir.step import Step


def stack_outers(step: Step) -> Step:
    return step.rewritten(stacking(step.roots))


def stacking(roots: list[Node]) -> Rule:
    uses = Counter([*roots, *(arg for node in walk(roots) for arg in node.args)])

    def rule(node: Node, args: list[Node]) -> Node | None:
        parts = node.parts(ROWS)
        if len(parts) == 1 or any(part.op != "outer" or uses[part] > 1 for part in parts):
            return None
        return node.graph.node("outers", [side for part in args for side in part.args], node.type)

    return rule
