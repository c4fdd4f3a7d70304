"""Add up a sequence once, where several biases each take some of its columns.

d_a = total(d_z[..., :n]);  d_b = total(d_z[..., n:])     ->      v = total(d_z);  d_a = v[:n];  d_b = v[n:]
"""

from collections import Counter

from rnnc.ir.graph import Node
from rnnc.ir.step import Program
from rnnc.passes.hoist import rewritten_around


def merge_totals(program: Program) -> Program:
    slices = {node for node in program.after if node.op == "slice"}
    wholes = {node: node.args[0].args[0] for node in program.after if node.op == "total" and node.args[0] in slices}
    counts = Counter(wholes.values())

    def rule(node: Node, args: list[Node]) -> Node | None:
        is_shared = node in wholes and counts[wholes[node]] > 1
        return args[0].args[0].total().slice(*args[0].attrs[1:]) if is_shared else None

    return rewritten_around(program, rule)
