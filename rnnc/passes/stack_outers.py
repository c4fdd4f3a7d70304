"""Make the parts of a weight's gradient in place, so that nothing has to join them.

d_kernel = concat rows outer(x, d_z), outer(h, d_z)     ->      d_kernel = outers(x, d_z, h, d_z)
"""

from collections import Counter

from rnnc.ir.graph import ROWS, Node, Rule, walk
from rnnc.ir.step import Program, Step
from rnnc.passes.hoist import rewritten_around

_STACKED = {"outer": "outers", "outer_heads": "outer_heads"}


def stack_outers(step: Step) -> Step:
    return step.rewritten(_stacking(step.roots))


def restack_outers(program: Program) -> Program:
    """After a pass that has made new ones."""
    return rewritten_around(program, _stacking(list(program.results.values())))


def _stacking(roots: list[Node]) -> Rule:
    uses = Counter([*roots, *(arg for node in walk(roots) for arg in node.args)])

    def rule(node: Node, args: list[Node]) -> Node | None:
        parts = node.parts(ROWS)
        kind = op, attrs = parts[0].op, parts[0].attrs
        if len(parts) == 1 or op not in _STACKED or any((p.op, p.attrs) != kind or uses[p] > 1 for p in parts):
            return None
        return node.graph.node(_STACKED[op], [side for part in args for side in part.args], node.type, attrs)

    return rule
