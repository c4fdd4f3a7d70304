"""Bundle the products, totals and joins around a loop, so that one launch does all that are ready together.

    v = outer(h, d_z);  d_R = v[..., :n];  d_U = v[..., n:]         both = bundle(h, d_z, R, U)
    d_x = d_z @ transpose(concat R, U)                        ->    d_R, d_U, d_x = both[0], both[1], both[2]

A bundle reads blocks of its operands where they lie and writes blocks of its results, so no cut or join is ever made
for its sake. That is for short calls, where launching an op takes longer than running it. A long call leaves products
and totals to PyTorch, and bundles only the copies that join weights and cut gradients apart.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal, NamedTuple

from rnnc.ir.graph import ROWS, Node, Type, concat, dependents, rewrite, spans, walk
from rnnc.ir.step import Program
from rnnc.passes.hoist import rewired
from rnnc.passes.merge_totals import merge_totals

Pair = tuple[int, int]
"""Down and across. A vector counts as one row, and so does a per-row value."""
_ORIGIN = 0, 0
_VIEWS = ("slice", "transpose")
_SUMS = ("matmul", "outer", "outers", "total")


class Diagonal(NamedTuple):
    """Where a block starts in a block-diagonal matrix, and the size of a head there."""

    start: Pair
    head: Pair


class Block(NamedTuple):
    """Part of a contiguous tensor, read as a matrix. `tensor` counts a bundle's operands, or its results."""

    tensor: int
    offset: int
    strides: Pair
    diagonal: Diagonal | None = None
    """With this, the tensor holds only the heads, each moved up to the first rows."""

    @property
    def head_shift(self) -> int:
        """How much further each head has been moved than the one before."""
        rows = int(self.strides[0] == 1)  # the axis of the tensor's own rows
        return self.diagonal.head[rows] * self.strides[rows] if self.diagonal else 0

    @property
    def transposed(self) -> Block:
        diagonal = self.diagonal and Diagonal(self.diagonal.start[::-1], self.diagonal.head[::-1])
        return self._replace(strides=self.strides[::-1], diagonal=diagonal)


class Term(NamedTuple):
    """The product of two blocks, or the sum of one's rows."""

    blocks: tuple[Block, ...]
    depth: int | Literal["batch", "rows"]
    """A call's `rows` are its batch times its steps."""


class Job(NamedTuple):
    """A `product` of some terms, a `total` or a `copy`. With `rows` of None it is per-row."""

    kind: str
    rows: int | None
    columns: int
    terms: tuple[Term, ...]


class Value(NamedTuple):
    name: str
    type: Type
    wide: bool


@dataclass(frozen=True, eq=False)
class Bundle:
    operands: list[Value]
    results: list[Value]
    jobs: dict[Job, list[Block]]
    """Each with the blocks of the results that it fills."""

    @property
    def only_copies(self) -> bool:
        return all(job.kind == "copy" for job in self.jobs)


class _Piece(NamedTuple):
    """The block at `start` of `node`, which lies `at` some place in a larger one. All are in `node`'s own axes."""

    node: Node
    start: Pair
    size: Pair
    at: Pair = _ORIGIN
    transposed: bool = False
    diagonal: Diagonal | None = None
    """For the larger one's first element, if only its heads are kept."""

    def outside(self, pair: Pair) -> Pair:
        return pair[::-1] if self.transposed else pair


def bundle_products(programs: Iterable[Program], copies: bool, sums: bool) -> tuple[list[Program], list[Bundle]]:
    """For the host, whose `bundle` ops index the list.

    Without `copies`, PyTorch makes what is not all products and totals, such as the loop's joined weights.
    Without `sums` it makes the products and totals.
    """
    bundles: list[Bundle] = []
    programs = programs if sums else map(merge_totals, programs)
    return [_Bundler(program, copies, sums, bundles).program() for program in programs], bundles


class _Bundler:
    def __init__(self, program: Program, copies: bool, sums: bool, bundles: list[Bundle]) -> None:
        self.source, self.copies, self.sums, self.bundles = program, copies, sums, bundles
        self.reads, self.results = list(program.loop.reads), dict(program.results)
        self.written = {write.value for write in program.loop.writes}

    def program(self) -> Program:
        while targets := self._ready(self.reads, {}):
            self._bundle(targets)
        while targets := self._ready([], self.results):
            self._bundle(targets)
        return rewired(self.source, self.reads, self.results)

    def _is_sum(self, node: Node) -> bool:
        return self.sums and node.op in _SUMS and node.args[0].type.per_row and node not in self.written

    def _is_work(self, node: Node) -> bool:
        is_join = node.op in ("concat", "block_diagonal", "diagonal_blocks") and not node.type.per_row
        return self._is_sum(node) or (is_join and node not in self.written and self._can_make(node))

    def _can_make(self, node: Node) -> bool:
        return self.copies or all(
            self._is_sum(piece.node) for piece in self._pieces(_Piece(node, _ORIGIN, _size(node)))
        )

    def _ready(self, reads: list[Node], results: dict[str, Node]) -> dict[Node | str, Node]:
        """What has to become a tensor, and needs nothing else that a bundle will make. A key stands for a result."""
        targets: dict[Node | str, Node] = {
            key: node
            for key, node in results.items()
            if not node.type.per_row and ((node.op in _VIEWS and self._can_make(node)) or self._is_work(node))
        }
        pending = [*reads, *(node for key, node in results.items() if key not in targets)]
        pending += [operand for node in targets.values() for operand in self._operands(node)]
        while found := [n for n in walk(pending, self._ends_search) if self._is_work(n) and n not in targets]:
            targets |= {node: node for node in found}
            pending = [operand for node in found for operand in self._operands(node)]
        later = dependents(walk(targets.values(), self.written.__contains__), targets.__contains__)
        return {key: node for key, node in targets.items() if later.isdisjoint(self._operands(node))}

    def _ends_search(self, node: Node) -> bool:
        return node in self.written or self._is_work(node)

    def _operands(self, target: Node) -> list[Node]:
        operands: list[Node] = []
        for _ in self._jobs(target, 0, operands):
            pass
        return operands

    def _bundle(self, targets: dict[Node | str, Node]) -> None:
        operands: list[Node] = []
        jobs = defaultdict(list)
        for number, node in enumerate(targets.values()):
            for job, block in self._jobs(node, number, operands):
                jobs[job].append(block)
        bundle = Bundle([*map(self._value, operands)], [*map(self._value, targets.values())], dict(jobs))
        graph = operands[0].graph
        made = graph.node("bundle", operands, Type((), per_row=True), (len(self.bundles),)).named("bundled")
        self.bundles.append(bundle)
        items = {key: graph.node("item", (made,), node.type, (n,)) for n, (key, node) in enumerate(targets.items())}

        def stops(node: Node) -> bool:
            return node in items or node in self.written or node.op == "bundle"

        roots = [*self.reads, *self.results.values()]
        new = rewrite(roots, graph, lambda node, args: items.get(node, node) if stops(node) else None, stops)
        self.reads = [new[node] for node in self.reads]
        self.results = {key: items.get(key) or new[node] for key, node in self.results.items()}

    def _value(self, node: Node) -> Value:
        def is_product(node: Node) -> bool:
            return node.op in ("matmul", "matmul_heads", "outer", "outers", "outer_heads", "item")

        sources = walk([node], lambda node: node in self.written or is_product(node))
        return Value(node.name, node.type, not self.source.wide_values.isdisjoint(sources))

    def _pieces(self, whole: _Piece) -> Iterator[_Piece]:
        """Follow a block back through slices, joins and transposes."""
        node, start, size, at, transposed, diagonal = whole
        if node.op == "diagonal_blocks" and size == _size(node) and not transposed and not diagonal:
            diagonal = Diagonal((-at[0], -at[1]), _head(node, node.attrs[0]))
            yield from self._pieces(_Piece(node.args[0], _ORIGIN, _size(node.args[0]), at, False, diagonal))
        elif node.op == "outers" and self.sums:
            parts = map(Node.outer, node.args[::2], node.args[1::2])
            yield from self._pieces(whole._replace(node=concat(parts, ROWS)))
        elif node in self.written or node.op not in (*_VIEWS, "concat"):
            yield whole
        elif node.op == "transpose":
            yield from self._pieces(_Piece(node.args[0], start[::-1], size[::-1], at[::-1], not transposed, diagonal))
        elif node.op == "slice":
            yield from self._pieces(whole._replace(node=node.args[0], start=_moved(start, *node.attrs[:2])))
        else:
            axis = node.attrs[0]
            for part, low, high in spans(node.args, axis):
                skipped, end = max(0, low - start[axis]), min(size[axis], high - start[axis])
                if skipped < end:
                    box = _moved(start, axis, skipped - low), _moved(size, axis, end - skipped - size[axis])
                    yield from self._pieces(_Piece(part, *box, _moved(at, axis, skipped), transposed, diagonal))

    def _columns(self, vector: Node, start: int, count: int) -> Iterator[_Piece]:
        return self._pieces(_Piece(vector, (0, start), (1, count)))

    def _jobs(self, target: Node, number: int, operands: list[Node]) -> Iterator[tuple[Job, Block]]:
        """For result `number`. What they read is added to `operands`."""

        def read(piece: _Piece, transposed: bool = False) -> Block:
            node, diagonal = piece.node, None
            if node.op == "block_diagonal":
                node, diagonal = node.args[0], Diagonal(_ORIGIN, _head(node.args[0], node.attrs[0]))
            if node not in operands:
                operands.append(node)
            return _block(operands.index(node), node, piece.start, transposed, diagonal)

        def fills(piece: _Piece, down: int = 0, across: int = 0) -> Block:
            start = piece.outside((piece.at[0] + down, piece.at[1] + across))
            return _block(number, target, start, piece.transposed, piece.diagonal)

        for piece in self._pieces(_Piece(target, _ORIGIN, _size(target))):
            node, (row, column), (rows, columns) = piece[:3]
            if not self._is_sum(node):
                yield Job("copy", rows, columns, (Term((read(piece),), 1),)), fills(piece)
            elif node.op == "total":
                for part in self._columns(node.args[0], column, columns):
                    term = Term((read(part),), "batch" if part.node.op == "final" else "rows")
                    yield Job("total", 1, part.size[1], (term,)), fills(piece, *part.at)
            elif node.op == "outer":
                sides = self._columns(node.args[0], row, rows), self._columns(node.args[1], column, columns)
                for left, right in product(*sides):
                    term = Term((read(left, transposed=True), read(right)), "rows")
                    yield Job("product", left.size[1], right.size[1], (term,)), fills(piece, left.at[1], right.at[1])
            else:
                for start, stop, pairs in self._factors(*node.args):
                    terms = (Term((read(v), read(m, m.transposed)), v.size[1]) for v, m in pairs)
                    yield Job("product", None, stop - start, tuple(terms)), fills(piece, 0, start)

    def _factors(self, vector: Node, matrix: Node) -> Iterator[tuple[int, int, Sequence[tuple[_Piece, _Piece]]]]:
        """Ranges of a product's columns, and for each the pieces of the vector and of the matrix that make it."""
        depth, width = matrix.type.shape
        cuts = {piece.outside(piece.at)[1] for piece in self._pieces(_Piece(matrix, _ORIGIN, (depth, width)))}
        for start, stop in pairwise(sorted({*cuts, width})):
            pairs = [
                (part, piece)
                for part in self._columns(vector, 0, depth)
                for piece in self._pieces(_Piece(matrix, (part.at[1], start), (part.size[1], stop - start)))
            ]
            yield start, stop, [(_beside(part, piece), piece) for part, piece in pairs]


def _beside(vector: _Piece, matrix: _Piece) -> _Piece:
    """The columns of `vector` that meet these rows of the matrix."""
    first, count = matrix.outside(matrix.at)[0], matrix.outside(matrix.size)[0]
    return vector._replace(start=_moved(vector.start, 1, first), size=(1, count))


def _size(node: Node) -> Pair:
    return node.type.shape[0] if node.type.is_matrix else 1, node.type.width


def _moved(pair: Pair, axis: int, by: int) -> Pair:
    return (pair[0] + by, pair[1]) if axis == ROWS else (pair[0], pair[1] + by)


def _head(node: Node, heads: int) -> Pair:
    """Its size, in a matrix that holds only heads."""
    return node.type.shape[0], node.type.width // heads


def _block(tensor: int, node: Node, start: Pair, transposed: bool, diagonal: Diagonal | None) -> Block:
    if diagonal:
        diagonal = diagonal._replace(start=(diagonal.start[0] + start[0], diagonal.start[1] + start[1]))
    block = Block(tensor, start[0] * node.type.width + start[1], (node.type.width, 1), diagonal)
    return block.transposed if transposed else block
