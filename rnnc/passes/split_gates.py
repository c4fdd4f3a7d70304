"""Cut a loop's vectors into gates, so that no pointwise op moves a value from one unit to another.

    z = from_x + h @ U                  p = product(h)              # U as two gates of H units
    a, b = split(z)             ->      a = load(from_x, 0) + gate(p, 0)
    h' = a * tanh(b)                    b = load(from_x, H) + gate(p, 1)

A program can then own a range of units in every gate, and needs other programs only for products and sums.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby, pairwise, product

from rnnc.errors import BackendError
from rnnc.ir.graph import COLUMNS, Graph, Node, Type, locate, rewrite, spans, walk
from rnnc.ir.ops import is_collective
from rnnc.ir.source import Span
from rnnc.ir.step import Loop

MAX_GATES = 32
"""For one vector. A delay line such as `h' = [new, all but the oldest]` would need a gate for each unit."""
GATES_PER_PRODUCT = 4
COLLECTIVES = ("product", "sum", "variance")


class Unplannable(BackendError):
    """The loop is valid, but kernels cannot run it."""

    def __init__(self, reason: str, span: Span | None) -> None:
        super().__init__(f"{reason} ({span.quote()})" if span else reason)


@dataclass(frozen=True)
class Port:
    """Some columns of one of the loop's reads, states or writes."""

    index: int
    offset: int


@dataclass(frozen=True)
class Block:
    """The part of a matrix that a `product` uses: its operands' rows from `row`, `gates` gates from `column`."""

    read: int
    row: int
    column: int
    gates: int
    heads: int
    """More than 1 if each operand meets each gate in a block-diagonal matrix of this many blocks."""


@dataclass(frozen=True, eq=False)
class GateLoop:
    """A loop over gates and scalars. Besides pointwise ops, `spread`, `sum` and `variance`, its nodes are:

    `load` and `carry` (a Port), `product` (a Block, over operands of one width) and `gate` (an index into a product).
    A `variance` may take several gates of one width together.
    """

    source: Loop
    carries: dict[Node, Node]
    """The next value of each `carry`."""
    stores: tuple[tuple[Port, Node], ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return walk([*self.carries, *self.carries.values(), *(node for _, node in self.stores)])

    @cached_property
    def widths(self) -> list[int]:
        return sorted({node.type.width for node in self.nodes if node.type.shape}, reverse=True)

    @cached_property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "product"]

    @cached_property
    def phases(self) -> list[list[Node]]:
        """The products and sums, grouped so that all in a group can share one exchange."""
        return self.phases_without(set())

    @property
    def has_sums(self) -> bool:
        return any(node.op != "product" for phase in self.phases for node in phase)

    @cached_property
    def by_heads(self) -> dict[int, GateLoop]:
        """For each count of equal ranges of units that need nothing of each other, the loop over the first range.

        Its ports and blocks still count the whole's columns.
        """
        counts = [node.attrs[0].heads if node.op == "product" else 1 for phase in self.phases for node in phase]
        most = math.gcd(*counts, *self.widths) if counts else 1
        return {1: self} | {heads: self._narrowed(heads) for heads in range(2, most + 1) if most % heads == 0}

    def _narrowed(self, heads: int) -> GateLoop:
        graph = Graph()

        def rule(node: Node, args: list[Node]) -> Node:
            type = node.type.resized(COLUMNS, node.type.width // heads) if node.type.shape else node.type
            return graph.node(node.op, args, type, node.attrs)

        new = rewrite(self.nodes, graph, rule)
        carries = {new[carry]: new[following] for carry, following in self.carries.items()}
        return GateLoop(self.source, carries, tuple((port, new[node]) for port, node in self.stores))

    def phases_without(self, ready: set[Node]) -> list[list[Node]]:
        """The same, given that the products in `ready` are made before the step."""
        depth: dict[Node, int] = {}
        phases: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes:
            depth[node] = max((depth[arg] for arg in node.args), default=0)
            if node.op in COLLECTIVES and node not in ready:
                depth[node] += 1
                phases[depth[node]].append(node)
        return [phases[level] for level in sorted(phases)]


def split_gates(loop: Loop) -> GateLoop:
    splitter = _Splitter(loop)
    carries: dict[Node, Node] = {}
    for state in loop.states:
        carries.update(zip(splitter.gates(state.value), splitter.gates(state.next), strict=True))
    stores = [
        (Port(index, start), gate)
        for index, write in enumerate(loop.writes)
        for gate, start, _ in spans(splitter.gates(write.value))
    ]
    return GateLoop(loop, carries, tuple(stores))


def _find_cuts(loop: Loop) -> dict[Node, set[int]]:
    """Where each vector is cut. A cut spreads to every vector whose units line up with it."""
    links: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    work: list[tuple[Node, int, Span | None]] = []

    def link(whole: Node, part: Node, start: int, cause: Span | None) -> None:
        links[whole].append((part, -start))
        links[part].append((whole, start))
        work.extend((whole, cut, cause) for cut in (start, start + part.type.width))

    for node in loop.body:
        if node.op == "slice":
            link(node.args[0], node, node.attrs[1], node.span)
        elif node.op == "concat":
            for part, start, _ in spans(node.args):
                link(node, part, start, node.span)
        elif not is_collective(node):
            for arg in node.args:
                if arg.type.shape:
                    link(node, arg, 0, node.span)
    for state in loop.states:
        link(state.value, state.next, 0, state.next.span)

    cuts: dict[Node, set[int]] = defaultdict(set)
    while work:
        node, cut, cause = work.pop()
        if 0 < cut < node.type.width and cut not in cuts[node]:
            cuts[node].add(cut)
            if len(cuts[node]) >= MAX_GATES:
                raise Unplannable(f"splits and joins cut a vector into more than {MAX_GATES} parts", cause)
            work.extend((other, cut + shift, cause) for other, shift in links[node])
    return cuts


class _Splitter:
    def __init__(self, loop: Loop) -> None:
        self._graph, self._cuts = Graph(), _find_cuts(loop)
        self._reads = {node: index for index, node in enumerate(loop.reads)}
        self._gates: dict[Node, list[Node]] = {}
        for index, read in enumerate(loop.reads):
            if not read.type.is_matrix:
                self._define(read, self._leaves("load", index, read))
        for index, state in enumerate(loop.states):
            self._define(state.value, self._leaves("carry", index, state.value))
        for node in loop.body:
            self._graph.origin = node.span
            self._define(node, self._split(node))

    def gates(self, node: Node) -> list[Node]:
        return self._gates[node]

    def _define(self, node: Node, gates: list[Node]) -> None:
        self._gates[node] = gates
        for index, gate in enumerate(gates):
            if node.op == "slice" and node.name and gate.args:
                gate.name = node.name  # `i` says more than `z0`
            gate.named(f"{node.name}{index}" if node.name and len(gates) > 1 else node.name)

    def _ranges(self, node: Node) -> list[tuple[int, Type]]:
        """The offset and type of each of a node's gates."""
        if not node.type.shape:
            return [(0, node.type)]
        edges = [0, *sorted(self._cuts[node]), node.type.width]
        return [(start, replace(node.type, shape=(stop - start,))) for start, stop in pairwise(edges)]

    def _leaves(self, op: str, index: int, node: Node) -> list[Node]:
        return [self._graph.node(op, (), type, (Port(index, start),)) for start, type in self._ranges(node)]

    def _split(self, node: Node) -> list[Node]:
        if node.op == "slice":
            _, start, stop = node.attrs
            return [gate for gate, offset, _ in spans(self.gates(node.args[0])) if start <= offset < stop]
        if node.op == "concat":
            return [gate for part in node.args for gate in self.gates(part)]
        if node.op in ("sum", "variance"):
            return [self._reduction(node)]
        if node.op == "matmul":
            return list(self._product(node))
        return [
            self._graph.node(node.op, [self.gates(a)[n if a.type.shape else 0] for a in node.args], type, node.attrs)
            for n, (_, type) in enumerate(self._ranges(node))
        ]

    def _reduction(self, node: Node) -> Node:
        runs = [list(run) for _, run in groupby(self.gates(node.args[0]), lambda gate: gate.type.width)]
        sums = [reduce(operator.add, run).sum() for run in runs]
        total = reduce(operator.add, sums)
        if node.op == "sum":
            return total
        variances = [self._graph.node("variance", run, node.type) for run in runs]
        if len(runs) == 1:
            return variances[0]
        terms, width = [], node.args[0].type.width
        for run, own_sum, variance in zip(runs, sums, variances, strict=True):
            count = len(run) * run[0].type.width
            apart = own_sum * (1 / count) - total * (1 / width)
            terms.append((variance + apart * apart) * (count / width))
        return reduce(operator.add, terms)

    def _product(self, node: Node) -> Iterator[Node]:
        operand, matrix = node.args
        operands = [list(run) for _, run in groupby(spans(self.gates(operand)), lambda span: span[0].type.width)]
        for type, run in groupby(self._ranges(node), lambda pair: pair[1]):
            for columns in _batches([start for start, _ in run], GATES_PER_PRODUCT):
                products = [
                    self._graph.node(
                        "product",
                        [gate for gate, _, _ in rows],
                        type,
                        (
                            Block(
                                self._reads[matrix],
                                rows[0][1],
                                columns[0],
                                len(columns),
                                _heads(matrix, rows, columns, type.width),
                            ),
                        ),
                    ).named(node.name)
                    for rows in operands
                ]
                for index in range(len(columns)):
                    yield reduce(operator.add, (self._graph.node("gate", (p,), type, (index,)) for p in products))


def _heads(matrix: Node, operands: list[tuple[Node, int, int]], columns: Sequence[int], width: int) -> int:
    counts = set()
    for (_, start, stop), column in product(operands, columns):
        home, _, _, transposed = locate(matrix, start, column, stop - start, width)
        is_whole = home.type.shape == (stop - start, width)[:: -1 if transposed else 1]
        counts.add(home.attrs[0] if home.op == "block_diagonal" and is_whole else 1)
    return math.gcd(*counts)


def _batches(items: Sequence[int], size: int) -> list[Sequence[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
