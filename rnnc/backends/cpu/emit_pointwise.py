"""The pointwise work of one batch row."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce

from rnnc.backends.cpu.builder import BYTE, FLOAT, Code, Value
from rnnc.backends.cpu.functions import FUNCTIONS
from rnnc.backends.cpu.layout import Layout
from rnnc.ir.graph import Node, walk
from rnnc.ir.names import identifier
from rnnc.passes.split_gates import COLLECTIVES, Port


@dataclass(frozen=True)
class Units:
    """One vector's worth. `mask` is set for the last one, where the width does not fill it."""

    first: Value
    mask: Value | None


@dataclass(frozen=True)
class Frame:
    """What stays the same for all rows and steps of a thread."""

    code: Code
    layout: Layout
    tensors: Mapping[object, Value]
    packed: Value
    ranges: Mapping[int, tuple[Value | int, Value | int]]
    """The units of each width that the thread owns."""

    def each_vector(
        self, width: int, carried: list[Value], body: Callable[[Units, list[Value]], list[Value]]
    ) -> list[Value]:
        code, (start, stop) = self.code, self.ranges[width]
        whole = width - width % code.lanes
        if whole:
            end = code.index(stop).at_most(whole)
            carried = code.fold("unit", start, end, code.lanes, carried, lambda n, c: body(Units(n, None), c))
        if whole < width:  # at most once: for the thread that owns the end
            tail = Units(code.index(whole), code.first_lanes(width - whole))
            owns = (code.index(start) < stop).select(stop, 0)
            carried = code.fold("tail", whole, owns, code.lanes, carried, lambda _, c: body(tail, c))
        return carried

    def each(self, width: int, body: Callable[[Units], None]) -> None:
        def without_carry(units: Units, _: list[Value]) -> list[Value]:
            body(units)
            return []

        self.each_vector(width, [], without_carry)


class Values:
    """Computes nodes for one vector of units. Scalars are vectors of equal lanes."""

    def __init__(self, code: Code, fetch: Callable[[Node], Value], is_fetched: Callable[[Node], bool]) -> None:
        self._code, self._fetch, self._is_fetched = code, fetch, is_fetched
        self.known: dict[Node, Value] = {}

    def __getitem__(self, root: Node) -> Value:
        for node in walk([root], lambda node: node in self.known or self._is_fetched(node)):
            if node in self.known:
                continue
            if self._is_fetched(node):
                value = self._fetch(node)
            elif node.op == "constant":
                value = self._code.vector(node.attrs[0])
            else:
                value = FUNCTIONS[node.op](*(self.known[arg] for arg in node.args))
            self.known[node] = value.named(node.name and identifier(node.name))
        return self.known[root]


def emit_constants(frame: Frame) -> None:
    code, reads = frame.code, frame.layout.loop.source.reads

    def store(node: Node, offset: int, units: Units) -> None:
        def fetch(load: Node) -> Value:
            origin = frame.tensors[reads[load.attrs[0].index]].at(load.attrs[0].offset)
            return (
                code.load(origin.at(units.first), units.mask)
                if load.type.shape
                else code.splat(code.read(origin, FLOAT))
            )

        code.store(Values(code, fetch, lambda node: node.op == "load")[node], frame.packed.at(offset).at(units.first))

    for node, offset in frame.layout.constants.items():
        if node.type.shape:
            frame.each(node.type.width, partial(store, node, offset))
        else:
            store(node, offset, Units(code.index(0), None))


@dataclass(frozen=True)
class Row:
    """One batch row at one step."""

    frame: Frame
    record: Value
    early: Value
    operands: Value
    position: Value
    """In the sequences."""
    hop: Value

    def segment(self, number: int, published: Mapping[Node, list[int]]) -> None:
        """The pointwise work before phase `number`, or after the last. `published` gives operands their offsets."""
        layout = self.frame.layout
        loop, computed, is_last = layout.loop, dict.fromkeys(layout.segments[number]), number == len(layout.phases)
        earlier = {node for segment in layout.segments[:number] for node in segment}
        stores = [(port, node) for port, node in loop.stores if node in computed or (is_last and node not in earlier)]
        saves = [(self.record, layout.slots[node], node) for node in computed if node in layout.slots]
        saves += [(self.operands, offset, node) for node, offsets in published.items() for offset in offsets]
        saves += self._next_states() if is_last else []
        self._compute(stores, saves, lambda node: node in earlier or layout.is_stored(node), self._fetch)
        for node in () if is_last else layout.phases[number]:
            if node.op != "product":
                self._reduce(node)

    def padding(self) -> None:
        """A step that is not real. No product is made for it: all that reaches a result from one is zero."""
        code, layout = self.frame.code, self.frame.layout
        reads = layout.loop.source.reads

        def is_masked(node: Node) -> bool:
            return (
                node.op == "select" and node.args[0].op == "load" and reads[node.args[0].attrs[0].index] is layout.live
            )

        def is_fetched(node: Node) -> bool:
            return is_masked(node) or layout.is_stored(node)

        def fetch(node: Node, units: Units | None) -> Value:
            if is_masked(node):
                return Values(code, lambda inner: fetch(inner, units), is_fetched)[node.args[2]]
            return code.vector(0) if node.op in ("gate", *COLLECTIVES) else self._fetch(node, units)

        changes = [
            save
            for save, carry in zip(self._next_states(), layout.loop.carries, strict=True)
            if not (is_masked(save[2]) and save[2].args[2] is carry)
        ]
        self._compute(layout.loop.stores, changes, is_fetched, fetch)

    def _next_states(self) -> list[tuple[Value, int, Node]]:
        layout = self.frame.layout
        return [(self.record, layout.slots[carry], following) for carry, following in layout.loop.carries.items()]

    def _compute(
        self,
        stores: Iterable[tuple[Port, Node]],
        saves: list[tuple[Value, int, Node]],
        is_fetched: Callable[[Node], bool],
        fetch: Callable[[Node, Units | None], Value],
    ) -> None:
        code, writes, stores = self.frame.code, self.frame.layout.loop.source.writes, list(stores)
        roots = [*(node for _, node in stores), *(node for _, _, node in saves)]
        scalars = Values(code, lambda node: fetch(node, None), is_fetched)
        for node in walk(roots, is_fetched):
            if not node.type.shape:
                scalars[node]

        def target(port: Port) -> tuple[Value, int]:
            width = writes[port.index].value.type.width
            return self.frame.tensors["write", port.index].at(self.position * width + port.offset), width

        def vector(width: int, units: Units) -> None:
            values = Values(code, lambda node: fetch(node, units), is_fetched)
            values.known.update(scalars.known)
            for node in roots:  # everything is read before anything is stored, since states change in place
                if node.type.shape == (width,):
                    values[node]
            for port, node in stores:
                if node.type.shape == (width,):
                    address, stride = target(port)
                    code.store(values[node], address.at(units.first), units.mask)
                    code.prefetch(address.at(units.first).at(self.hop * stride), for_writing=True)
            for origin, offset, node in saves:
                if node.type.shape == (width,):
                    code.store(values[node], origin.at(offset).at(units.first))

        for port, node in stores:
            if not node.type.shape:
                code.store(scalars[node], target(port)[0], code.first_lanes(1))
        for width in dict.fromkeys(node.type.width for node in roots if node.type.shape):
            self.frame.each(width, partial(vector, width))

    def _fetch(self, node: Node, units: Units | None) -> Value:
        code, layout = self.frame.code, self.frame.layout
        first = units.first if units and node.type.shape else 0
        if node in layout.constants:
            return code.load(self.frame.packed.at(layout.constants[node]).at(first))
        if node.op == "gate":
            product = layout.products[node.args[0]]
            record = self.early if product.early else self.record
            return code.load(record.at(product.result + node.attrs[0] * product.padded).at(first))
        if node.op != "load":
            return code.load(self.record.at(layout.slots[node]).at(first))
        read, element = layout.loop.source.reads[node.attrs[0].index], BYTE if node.type.boolean else FLOAT
        address = self.frame.tensors[read].at(self.position * read.type.width + node.attrs[0].offset + first, element)
        if units and node.type.shape:
            code.prefetch(address.at(self.hop * read.type.width, element), for_writing=False)
            value = code.load(address, units.mask, element)
        else:
            value = code.splat(code.read(address, element))
        return value.compare("!=", 0) if node.type.boolean else value

    def _reduce(self, node: Node) -> None:
        code, width = self.frame.code, node.args[0].type.width

        def total(term: Callable[[Value], Value]) -> Value:
            def add(units: Units, sums: list[Value]) -> list[Value]:
                value = reduce(operator.add, (term(self._fetch(arg, units)) for arg in node.args))
                return [sums[0] + (value if units.mask is None else units.mask.select(value, 0.0))]

            return code.add_lanes(self.frame.each_vector(width, [code.vector(0)], add)[0])

        result = total(lambda value: value)
        if node.op == "variance":
            mean = result * (share := 1 / (width * len(node.args)))
            result = total(lambda value: (value - mean) * (value - mean)) * share
        code.store(result, self.record.at(self.frame.layout.slots[node]))
