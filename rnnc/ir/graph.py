"""Typed values, interned so that equal expressions are one object."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rnnc.ir.source import Span

ROWS, COLUMNS = 0, -1
"""Axes of `slice` and `concat`. Only a matrix has ROWS."""


@dataclass(frozen=True)
class Type:
    """A scalar, vector or matrix. With `per_row` there is one for each batch row and step, else one in all."""

    shape: tuple[int, ...]
    per_row: bool = False
    boolean: bool = False

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    def resized(self, axis: int, size: int) -> Type:
        shape = list(self.shape)
        shape[axis] = size
        return replace(self, shape=tuple(shape))

    def __str__(self) -> str:
        kind = "bool" if self.boolean else "row" if self.per_row else "weight"
        return f"{kind}[{', '.join(map(str, self.shape))}]"


def _operator(op: str, reflected: bool = False) -> Callable[[Node, Node | float], Node]:
    def method(self: Node, other: Node | float) -> Node:
        return self.graph.pointwise(op, other, self) if reflected else self.graph.pointwise(op, self, other)

    return method


@dataclass(eq=False, repr=False)
class Node:
    """The result of one op. `name` and `span` say where it came from and are no part of its meaning."""

    graph: Graph
    serial: int
    """Its place in the order of creation, which follows the spec and has arguments first."""
    op: str
    args: tuple[Node, ...]
    attrs: tuple[Any, ...]
    type: Type
    span: Span | None
    name: str = ""

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)

    def __neg__(self) -> Node:
        return self.apply("neg")

    def __matmul__(self, matrix: Node) -> Node:
        return self.graph.node("matmul", (self, matrix), self.type.resized(COLUMNS, matrix.type.width))

    def __lt__(self, other: Node | float) -> Node:
        return self.graph.pointwise("less", self, other, boolean=True)

    def __gt__(self, other: Node | float) -> Node:
        return self.graph.pointwise("less", other, self, boolean=True)

    def __repr__(self) -> str:
        return f"<{self.name or self.op}: {self.type}>"

    def apply(self, op: str, *others: Node | float) -> Node:
        return self.graph.pointwise(op, self, *others)

    def select(self, if_true: Node | float, if_false: Node | float) -> Node:
        return self.apply("select", if_true, if_false)

    def named(self, name: str) -> Node:
        """Give the value a name for people to read. The first name stays."""
        self.name = self.name or name
        return self

    @property
    def is_zero(self) -> bool:
        return self.args[0].is_zero if self.op == "spread" else self.op == "constant" and self.attrs == (0.0,)

    def parts(self, axis: int = COLUMNS) -> tuple[Node, ...]:
        """What this value was joined from along `axis`, or just itself."""
        return self.args if self.op == "concat" and self.attrs == (axis,) else (self,)

    def slice(self, start: int, stop: int, axis: int = COLUMNS) -> Node:
        if (start, stop) == (0, self.type.shape[axis]):
            return self
        if self.op == "slice" and self.attrs[0] == axis:
            return self.args[0].slice(self.attrs[1] + start, self.attrs[1] + stop, axis)
        if self.op == "spread" and not self.args[0].type.shape:
            return self.args[0].spread(self.type.resized(axis, stop - start))
        if len(self.parts(axis)) == 1:
            return self.view(start, stop, axis)
        pieces = [
            part.slice(max(start, low) - low, min(stop, high) - low, axis)
            for part, low, high in spans(self.parts(axis), axis)
            if low < stop and start < high
        ]
        return concat(pieces, axis)

    def view(self, start: int, stop: int, axis: int = COLUMNS) -> Node:
        """A slice that is not simplified."""
        return self.graph.node("slice", (self,), self.type.resized(axis, stop - start), (axis, start, stop))

    def spread(self, to: Type) -> Node:
        """Repeat the value over units, over rows or both."""
        return self if self.type == to else self.graph.node("spread", (self,), to)

    def sum(self) -> Node:
        """Add up the units."""
        return self.graph.node("sum", (self,), replace(self.type, shape=()))

    def mean(self) -> Node:
        return self.sum() * (1 / self.type.width)

    def variance(self) -> Node:
        return self.graph.node("variance", (self,), replace(self.type, shape=()))

    def total(self) -> Node:
        """Add up all rows and steps."""
        return self.graph.node("total", (self,), replace(self.type, per_row=False))

    def outer(self, other: Node) -> Node:
        """The outer product, added up over all rows and steps."""
        return self.graph.node("outer", (self, other), Type((self.type.width, other.type.width)))

    def transpose(self) -> Node:
        if self.op in ("transpose", "outer"):
            return self.args[0] if self.op == "transpose" else self.args[1].outer(self.args[0])
        return self.graph.node("transpose", (self,), Type(self.type.shape[::-1]))

    def block_diagonal(self, heads: int) -> Node:
        """Cut a matrix into `heads` ranges of columns, and give each range rows of its own."""
        return self.graph.node("block_diagonal", (self,), self.type.resized(ROWS, heads * self.type.shape[0]), (heads,))

    def diagonal_blocks(self, heads: int) -> Node:
        """The reverse of `block_diagonal`."""
        return self.graph.node(
            "diagonal_blocks", (self,), self.type.resized(ROWS, self.type.shape[0] // heads), (heads,)
        )


class Graph:
    """The nodes of one cell. New nodes are attributed to `origin`."""

    def __init__(self) -> None:
        self.origin: Span | None = None
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def node(self, op: str, args: Sequence[Node], type: Type, attrs: tuple[Any, ...] = ()) -> Node:
        key = (op, tuple(args), attrs, type)
        if key not in self._nodes:
            self._nodes[key] = Node(self, len(self._nodes), op, tuple(args), attrs, type, self.origin if args else None)
        return self._nodes[key]

    def leaf(self, kind: str, key: str, type: Type, name: str = "") -> Node:
        """A `sequence`, `state` or `weight`, which the caller supplies under `key`."""
        return self.node(kind, (), type, (key,)).named(name or key)

    def constant(self, value: float) -> Node:
        return self.node("constant", (), Type(()), (float(value),))

    def zeros(self, type: Type) -> Node:
        return self.constant(0).spread(type)

    def pointwise(self, op: str, *operands: Node | float, boolean: bool = False) -> Node:
        args = [operand if isinstance(operand, Node) else self.constant(operand) for operand in operands]
        shapes = {arg.type.shape for arg in args} - {()}
        assert len(shapes) <= 1, f"{op} of {args}"
        return self.node(op, args, Type(max(shapes, default=()), any(arg.type.per_row for arg in args), boolean))


def concat(values: Iterable[Node], axis: int = COLUMNS) -> Node:
    """Join values. Neighbouring slices of one value become one slice again."""
    parts: list[Node] = []
    for part in (part for value in values for part in value.parts(axis)):
        if parts and _adjacent(parts[-1], part, axis):
            parts[-1] = part.args[0].slice(parts[-1].attrs[1], part.attrs[2], axis)
        else:
            parts.append(part)
    if len(parts) == 1:
        return parts[0]
    per_row = any(part.type.per_row for part in parts)
    parts = [part.spread(replace(part.type, per_row=per_row)) for part in parts]
    size = sum(part.type.shape[axis] for part in parts)
    return parts[0].graph.node("concat", parts, parts[0].type.resized(axis, size), (axis,))


def _adjacent(left: Node, right: Node, axis: int) -> bool:
    if not (left.op == right.op == "slice" and left.args == right.args):
        return False
    return bool(left.attrs[0] == right.attrs[0] == axis and left.attrs[2] == right.attrs[1])


def spans(parts: Iterable[Node], axis: int = COLUMNS) -> Iterator[tuple[Node, int, int]]:
    """Each part with its start and stop, were they laid end to end."""
    stop = 0
    for part in parts:
        start, stop = stop, stop + (part.type.shape[axis] if part.type.shape else 1)
        yield part, start, stop


def locate(matrix: Node, row: int, column: int, rows: int, columns: int) -> tuple[Node, int, int, bool]:
    """Follow a block of a matrix back through slices, joins and transposes, for as long as it stays in one piece.

    Gives the matrix that it lies in, its first row and column there, and whether it is transposed.
    """
    start, size, transposed = [row, column], [rows, columns], False
    while True:
        if matrix.op == "transpose":
            matrix, start, size, transposed = matrix.args[0], start[::-1], size[::-1], not transposed
        elif matrix.op == "slice":
            start[matrix.attrs[0]] += matrix.attrs[1]
            matrix = matrix.args[0]
        elif matrix.op == "concat":
            axis = matrix.attrs[0]
            part, low, high = next(span for span in spans(matrix.args, axis) if start[axis] < span[2])
            if start[axis] + size[axis] > high:
                break
            matrix, start[axis] = part, start[axis] - low
        else:
            break
    return matrix, start[0], start[1], transposed


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """All that `roots` need, arguments first. Nodes for which `stop` holds are listed, but not their arguments."""
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if stop(node) else node.args
    return sorted(found, key=lambda node: node.serial)


def dependents(nodes: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """Those of `nodes`, given in `walk` order, that are sources or depend on one."""
    found: set[Node] = set()
    for node in nodes:
        if is_source(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


Rule = Callable[[Node, list[Node]], Node | None]
"""Given a node and its rewritten arguments, its replacement, or None to keep it."""


def rewrite(
    roots: Iterable[Node], graph: Graph, rule: Rule, stop: Callable[[Node], bool] = lambda node: False
) -> dict[Node, Node]:
    """Rebuild `roots` in `graph`, and map each old node to its new one. Nodes that `stop` picks get no arguments."""
    new: dict[Node, Node] = {}
    for node in walk(roots, stop):
        graph.origin = node.span
        args = [] if stop(node) else [new[arg] for arg in node.args]
        new[node] = (rule(node, args) or graph.node(node.op, args, node.type, node.attrs)).named(node.name)
    graph.origin = None
    return new
