"""Undo the merging of gates in the products after a loop, for calls so short that copying weights takes longest.

    v = outer(h, d_z);  d_R = v[..., :n];  d_U = v[..., n:]        d_R = outer(h, d_z[:n]);  d_U = outer(h, d_z[n:])
    d_x = d_z @ transpose(concat A, B)                        ->   d_x = d_z[:n] @ transpose(A) + d_z[n:] @ transpose(B)

Each gradient is then made where it belongs, and no weights are joined.
"""

import operator
from functools import reduce
from math import prod

from rnnc.ir.graph import ROWS, Node, spans
from rnnc.ir.step import Program
from rnnc.passes.hoist import rewritten_around
from rnnc.passes.stack_outers import restack_outers

LEAST_SIZE = 1 << 17
"""A smaller matrix is copied sooner than another product starts."""


def separate_products(program: Program) -> Program:
    whole = {*program.results.values(), *(arg for node in program.after if node.op != "slice" for arg in node.args)}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op == "slice" and args[0].op == "outer" and node.args[0] not in whole and _is_large(args[0]):
            return sliced_outer(args[0], *node.attrs)
        parts = args[1].args[0].parts() if node.op == "matmul" and args[1].op == "transpose" else ()
        if len(parts) > 1 and _is_large(args[1]):
            return reduce(operator.add, (args[0].view(*span) @ part.transpose() for part, *span in spans(parts)))
        return None

    return restack_outers(rewritten_around(program, rule))


def sliced_outer(outer: Node, axis: int, start: int, stop: int) -> Node:
    left, right = outer.args
    return left.view(start, stop).outer(right) if axis == ROWS else left.outer(right.view(start, stop))


def _is_large(matrix: Node) -> bool:
    return prod(matrix.type.shape) >= LEAST_SIZE
