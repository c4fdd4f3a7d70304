"""Add up the gradient of a gain or a peephole in the loop, row by row, instead of storing every step's term.

    loop { ...;  write g * n }              loop { ...;  sum' = sum + g * n }
    d_gamma = total(g * n)          ->      d_gamma = total(final sum)

A term that is stored anyway, as a bias's is for the weights' products, is left alone. So is a loop with no exchange,
where a second state would rule out a parallel scan.
"""

from dataclasses import replace

from rnnc.ir.graph import Node, walk
from rnnc.ir.step import State, Step


def accumulate_totals(step: Step) -> Step:
    if not step.exchanges():
        return step
    graph, recurrent, sums = step.graph, step.recurrent(), list[State]()
    products = [node for node in walk(step.roots) if node.op == "outer"]
    stored = {part for product in products for operand in product.args for part in operand.parts()}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "total" or not node.type.shape or args[0] not in recurrent or stored.issuperset(args[0].parts()):
            return None
        key, name = f"sum {len(sums)}", f"{node.name or 'gradient'}_rows"
        value = graph.leaf("state", key, args[0].type, name)
        sums.append(State(value, value + args[0]))
        return graph.leaf("final", key, value.type, name).total()

    step = step.rewritten(rule)
    return replace(step, states=(*step.states, *sums))
