"""Reverse-mode differentiation of a step, from the op table.

    z = x @ W + h @ U           d_z = (d_h + d_y) * (1 - tanh(z) * tanh(z))     # z and h are saved
    h' = y = tanh(z)    ->      d_h' = d_z @ transpose(U)
                                d_x = d_z @ transpose(W);  d_W = outer(x, d_z);  d_U = outer(h, d_z)

The result is a step like any other, to be run from the last time to the first.
"""

import operator
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from rnnc.ir.graph import COLUMNS, ROWS, Graph, Node, Type, concat, dependents, rewrite, spans, walk
from rnnc.ir.ops import LEAVES, OPS, is_collective
from rnnc.ir.step import State, Step, gradient_key, saved_key


def differentiate(step: Step, wanted: frozenset[str]) -> tuple[Step, Step]:
    """The step with results added for what its derivative needs, and that derivative."""
    padding = _Padding(step.live)
    derivative = _derivative(step, wanted, padding)
    saved = _choose_saved(step, derivative, padding)
    keys = {node: saved_key(index) for index, node in enumerate(saved)}
    graph = Graph()
    for node in saved:
        node.named(next((f"{arg.name}_saved" for arg in node.args if arg.name), "saved"))

    def rule(node: Node, args: list[Node]) -> Node | None:
        return graph.leaf("sequence", keys[node], node.type, node.name) if node in keys else None

    new = rewrite([*(state.value for state in derivative.states), *derivative.roots], graph, rule, keys.__contains__)
    wide = frozenset(keys[node] for node, is_wide in saved.items() if is_wide)
    states = tuple(State(new[state.value], new[state.next]) for state in derivative.states)
    forward = replace(step, results=step.results | {key: node for node, key in keys.items()}, wide=wide)
    return (
        padding.without_spare_guards(forward),
        Step(states, {key: new[node] for key, node in derivative.results.items()}, wide=wide),
    )


class _Padding:
    """Zeroes padding in whatever gets summed over steps: there, 0 times NaN would spoil a whole gradient."""

    def __init__(self, live: Node | None) -> None:
        self.live = live
        self._zeroed: set[Node] = set()

    def is_zeroed(self, node: Node) -> bool:
        if node.op == "select":
            return node.args[0] is self.live and node.args[2].is_zero
        if node.op in ("matmul", "slice", "concat", "add") and node not in self._zeroed:
            sources = node.args[:1] if node.op == "matmul" else node.args
            if all(arg in self._zeroed or (arg.op != "add" and self.is_zeroed(arg)) for arg in sources):
                self._zeroed.add(node)
        return node in self._zeroed or node.is_zero

    def zero(self, node: Node) -> Node:
        if self.live is None or not node.type.per_row or self.is_zeroed(node):
            return node
        if node.op == "concat":
            return concat(map(self.zero, node.args)).named(node.name)
        return self.live.select(node, 0).named(node.name)

    def simplify(self, node: Node) -> Node:
        return node.args[1] if node.op == "select" and self.is_zeroed(node) and self.is_zeroed(node.args[1]) else node

    def without_spare_guards(self, step: Step) -> Step:
        """An input product may see padding unless the derivative took it for zero. That saves a pass over the input."""
        if self.live is None:
            return step
        recurrent = step.recurrent()

        def rule(node: Node, args: list[Node]) -> Node | None:
            if node.op != "matmul" or node in recurrent or node in self._zeroed:
                return None
            return args[0].args[1] @ args[1] if args[0].op == "select" and self.is_zeroed(args[0]) else None

        return step.rewritten(rule)


def _derivative(step: Step, wanted: frozenset[str], padding: _Padding) -> Step:
    graph, nodes = step.graph, walk([*(state.value for state in step.states), *step.roots])
    active = dependents(nodes, lambda node: node.op == "state" or (node.op in LEAVES and node.attrs[0] in wanted))
    pending: dict[Node, list[Node]] = defaultdict(list)
    carried = [graph.leaf("state", gradient_key(s.key), s.value.type, f"d_{s.value.name}") for s in step.states]
    for state, cotangent in zip(step.states, carried, strict=True):
        pending[state.next].append(cotangent)
    for key, result in step.results.items():
        pending[result].append(graph.leaf("sequence", gradient_key(key), result.type))

    gradients: dict[Node, Node] = {}
    for node in reversed(nodes):
        if node not in active or not pending[node]:
            continue
        graph.origin = node.span
        g = gradients[node] = _add_up(pending[node]).named(node.name and f"d_{node.name}")
        if node.op in LEAVES:
            continue
        vjp, args = OPS[node.op].vjp, node.args
        assert vjp is not None
        if node.op == "matmul":
            g, args = padding.zero(g), (padding.zero(args[0]), args[1])
        for arg, part in zip(node.args, vjp(g, node, *args), strict=True):
            if part is not None and arg in active:
                pending[arg].append(_unbroadcast(padding.simplify(part), arg.type, padding))
    graph.origin = None

    states = [
        State(value, gradients.get(state.value) or graph.zeros(value.type))
        for state, value in zip(step.states, carried, strict=True)
    ]
    leaves = [node for node in nodes if node.op in ("sequence", "weight") and node in gradients]
    return Step(tuple(states), {gradient_key(leaf.attrs[0]): gradients[leaf] for leaf in leaves})


def _unbroadcast(g: Node, to: Type, padding: _Padding) -> Node:
    if g.type.per_row and not to.per_row:
        g = padding.zero(g).total()
    return g.sum() if g.type.shape and not to.shape else g


def _add_up(terms: list[Node]) -> Node:
    """A sum in which the zeros that pad the cotangents of slices cost nothing."""
    padded = [axis for term in terms for axis in (ROWS, COLUMNS) if any(p.is_zero for p in term.parts(axis))]
    if len(terms) == 1 or not padded or not terms[0].type.shape:
        return reduce(operator.add, terms)
    axis = padded[0]
    cuts = sorted({0, *(stop for term in terms for _, _, stop in spans(term.parts(axis), axis))})
    pieces = []
    for start, stop in pairwise(cuts):
        slices = [term.slice(start, stop, axis) for term in terms]
        pieces.append(reduce(operator.add, [piece for piece in slices if not piece.is_zero] or slices[:1]))
    return concat(pieces, axis)


def _choose_saved(step: Step, derivative: Step, padding: _Padding) -> dict[Node, bool]:
    """The forward values to keep, and for each whether it needs float32.

    Products are kept, along with the sums that follow them, and all later pointwise work is redone. So a gate is kept
    before its activation: in 16 bits a saturated sigmoid rounds to 1, and its gradient would vanish.
    """
    nodes, recurrent = walk(step.roots), step.recurrent()
    products = [node for node in nodes if node.op == "matmul" and node.type.per_row]
    sums = set(products)
    for node in nodes:
        if node.op in ("slice", "add", "sub") and not sums.isdisjoint(node.args):
            sums.add(node)
    operands = {padding.zero(product.args[0]) for product in products if product in recurrent}
    narrow = {*products, *operands, *(sums & recurrent)}
    wide = {node for node in nodes if node.op == "state" or (node.type.per_row and is_collective(node))}
    kept = narrow | wide
    return {node: node not in narrow for node in walk(derivative.roots, kept.__contains__) if node in kept}
