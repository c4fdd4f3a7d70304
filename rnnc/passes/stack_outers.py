"""Make the parts of a weight's gradient in place, so that nothing has to join them.

d_kernel = concat rows outer(x, d_z), outer(h, d_z)     ->      d_kernel = outers(x, h, d_z)
"""

from collections import Counter

from rnnc.ir.graph import ROWS, Node, walk
from rnnc.ir.step import Step


def stack_outers(step: Step) -> Step:
    uses = Counter([*step.roots, *(arg for node in walk(step.roots) for arg in node.args)])

    def rule(node: Node, args: list[Node]) -> Node | None:
        parts = node.parts(ROWS)
        if len(parts) == 1 or any(part.op != "outer" or uses[part] > 1 for part in parts):
            return None
        lefts, rights = zip(*(part.args for part in args), strict=True)
        return step.graph.node("outers", (*lefts, rights[0]), node.type) if len(set(rights)) == 1 else None

    return step.rewritten(rule)
