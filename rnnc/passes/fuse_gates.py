"""Cut each product into an input part and a recurrent part, then merge the products that share an operand.

r = [x, h] @ R              from_x = x @ [R[:D], U[:D]]
u = [x, h] @ U      ->      from_h = h @ [R[D:], U[D:]]
                            r = from_x[:H] + from_h[:H]
                            u = from_x[H:] + from_h[H:]
"""

import operator
from collections import defaultdict
from functools import reduce
from itertools import groupby

from rnnc.ir.graph import ROWS, Node, concat, spans, walk
from rnnc.ir.step import Step


def fuse_gates(step: Step) -> Step:
    return _merge(_cut(step))


def _cut(step: Step) -> Step:
    recurrent = step.recurrent()

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "matmul":
            return None
        terms, (operand, matrix) = [], args
        for _, run in groupby(spans(node.args[0].parts()), lambda span: span[0] in recurrent):
            parts = list(run)
            start, stop = parts[0][1], parts[-1][2]
            terms.append(operand.slice(start, stop) @ matrix.slice(start, stop, ROWS))
        return reduce(operator.add, terms)

    return step.rewritten(rule)


def _merge(step: Step) -> Step:
    sharing: dict[Node, list[Node]] = defaultdict(list)
    for node in walk(step.roots):
        if node.op == "matmul":
            sharing[node.args[0]].append(node)
    columns = {node: (start, stop) for group in sharing.values() for node, start, stop in spans(group)}
    matrices = {operand: concat(node.args[1] for node in group) for operand, group in sharing.items()}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "matmul":
            return None
        operand = node.args[0]
        product = args[0] @ matrices[operand]
        if len(sharing[operand]) > 1 or not node.name:
            product.named(f"from_{operand.name or 'gates'}")
        return product.slice(*columns[node])

    return step.rewritten(rule)
