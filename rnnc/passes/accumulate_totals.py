"""Add up the gradient of a gain or a peephole in the loop, row by row, instead of storing every step's term.

    loop { ...;  write g * n }              loop { ...;  sum' = sum + g * n }
    d_gamma = total(g * n)          ->      d_gamma = total(final sum)

A term that is stored anyway, as a bias's is for the weights' products, is left alone. So is a loop with no exchange,
where a second state would rule out a parallel scan, and a term that would draw a large product into the loop, as that
of a gain on the input would.
"""

from dataclasses import replace
from math import prod

from rnnc.ir.graph import Node, dependents, walk
from rnnc.ir.step import State, Step

LARGE_MATRIX = 1 << 19
"""Elements. A smaller product is likely to cost the loop less than the ops that would follow it outside."""


def accumulate_totals(step: Step) -> Step:
    if not step.exchanges():
        return step
    graph, recurrent, sums = step.graph, step.recurrent(), list[State]()
    products = [node for node in walk(step.roots) if node.op == "outer"]
    stored = {part for product in products for operand in product.args for part in operand.parts()}
    outside = recurrent.difference(walk(state.next for state in step.states))
    large = {node for node in outside if node.op == "matmul" and prod(node.args[1].type.shape) >= LARGE_MATRIX}
    behind_large = dependents(walk(step.roots), large.__contains__)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "total" or not node.type.shape or node in behind_large:
            return None
        if args[0] not in recurrent or stored.issuperset(args[0].parts()):
            return None
        key, name = f"sum {len(sums)}", f"{node.name or 'gradient'}_rows"
        value = graph.leaf("state", key, args[0].type, name)
        sums.append(State(value, value + args[0]))
        return graph.leaf("final", key, value.type, name).total()

    step = step.rewritten(rule)
    return replace(step, states=(*step.states, *sums))
