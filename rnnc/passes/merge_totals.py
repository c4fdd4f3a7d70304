"""Add up a sequence once, where several biases each take some of its columns.

d_a = total(d_z[..., :n]);  d_b = total(d_z[..., n:])     ->      v = total(d_z);  d_a = v[:n];  d_b = v[n:]
"""

from collections import Counter

from rnnc.ir.graph import Node, rewrite, walk
from rnnc.ir.step import Program
from rnnc.passes.hoist import around


def merge_totals(program: Program) -> Program:
    written, roots = {write.value for write in program.loop.writes}, list(program.results.values())
    parts = {node: node.args[0] for node in walk(roots, written.__contains__) if node.op == "total"}
    wholes = {node: part.args[0] for node, part in parts.items() if part.op == "slice" and part not in written}
    counts = Counter(wholes.values())
    if max(counts.values(), default=0) < 2:
        return program

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node in wholes and counts[wholes[node]] > 1:
            return args[0].args[0].total().slice(*args[0].attrs[1:])
        return node if node in written else None

    new = rewrite(roots, roots[0].graph, rule, written.__contains__)
    return around(program.loop, {key: new[node] for key, node in program.results.items()}, program.wide)
