"""Make the products around a loop head by head, so that nobody builds or multiplies the zeros between heads.

from_x = x @ concat(block_diagonal A, B)               from_x = concat(matmul_heads(x, A), x @ B)
d_A = diagonal_blocks(outer(x, d_z)[..., :n])    ->    d_A = outer_heads(x, d_z[:n])
"""

import operator
from functools import reduce
from itertools import groupby
from math import prod

from rnnc.ir.graph import COLUMNS, ROWS, Node, Rule, concat, dependents, locate, spans
from rnnc.ir.step import Program
from rnnc.passes.hoist import rewritten_around
from rnnc.passes.stack_outers import restack_outers


def separate_heads(program: Program, least_size: int) -> Program:
    """For block-diagonal matrices of `least_size` and more, zeros included."""
    return restack_outers(rewritten_around(program, by_heads([*program.before, *program.after], least_size)))


def by_heads(nodes: list[Node], least_size: int = 0) -> Rule:
    large = [node for node in nodes if node.type.is_matrix and prod(node.type.shape) >= least_size]
    headed = dependents(nodes, {node for node in large if node.op == "block_diagonal"}.__contains__)
    gradients = {node for node in nodes if node.op == "diagonal_blocks" and node.args[0] in large}
    cut = {_home(node.args[0]) for node in gradients}

    def product(vector: Node, matrix: Node, transposed: bool) -> Node:
        if matrix in headed and matrix.op == "transpose":
            return product(vector, matrix.args[0], not transposed)
        if matrix in headed and matrix.op == "block_diagonal":
            type = vector.type.resized(COLUMNS, matrix.type.shape[ROWS if transposed else COLUMNS])
            return matrix.graph.node("matmul_heads", (vector, *matrix.args), type, (*matrix.attrs, transposed))
        if matrix not in headed or matrix.op != "concat":
            return vector @ (matrix.transpose() if transposed else matrix)
        (axis,) = matrix.attrs
        parts = [concat(run, axis) for _, run in groupby(matrix.args, lambda part: part in headed and part)]
        if (axis == ROWS) == transposed:
            return concat(product(vector, part, transposed) for part in parts)
        terms = (product(vector.view(*span), part, transposed) for part, *span in spans(parts, axis))
        return reduce(operator.add, terms)

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op == "matmul" and node.type.per_row and args[1] in headed:
            return product(args[0], args[1], False)
        if node.op == "slice" and args[0].op == "outer" and _home(node) in cut:
            (left, right), (axis, *span) = args[0].args, node.attrs
            return left.view(*span).outer(right) if axis == ROWS else left.outer(right.view(*span))
        if node in gradients and args[0].op == "outer":
            return node.graph.node("outer_heads", args[0].args, node.type, node.attrs)
        return None

    return rule


def _home(block: Node) -> Node:
    return locate(block, 0, 0, *block.type.shape)[0]
