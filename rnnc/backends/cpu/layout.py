"""Where a loop keeps things on the CPU, and which values each stretch of pointwise work computes.

A step alternates between segments of pointwise work and phases of products. Both pass values through a small record
for each batch row, which stays in cache. Sizes and offsets count floats.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

from rnnc.backends.cpu.machine import Machine
from rnnc.backends.cpu.tiles import tile_vectors
from rnnc.ir.graph import Node, locate, walk
from rnnc.ir.step import LIVE
from rnnc.passes.plan import round_up
from rnnc.passes.split_gates import COLLECTIVES, GateLoop

LINE = 16
_VECTORS = 4
"""In a register tile: all gates of a product, for as many vectors of units as that leaves room for."""


class Area:
    """Hands out offsets, each at the start of a cache line."""

    def __init__(self) -> None:
        self._used = 0

    def take(self, floats: int) -> int:
        offset, self._used = self._used, self._used + round_up(floats, LINE)
        return offset

    @property
    def size(self) -> int:
        """An odd number of lines, so that the records of neighbouring rows fall into different cache sets."""
        return (self._used // LINE | 1) * LINE


@dataclass(frozen=True)
class Source:
    """Where the weights between one operand and one gate lie, in a contiguous matrix."""

    matrix: Node
    offset: int
    transposed: bool
    head_step: int
    """What each further head adds to the offset, where units count on and the inner dimension starts anew."""

    @property
    def stride(self) -> int:
        return self.matrix.type.width


def _source(matrix: Node, row: int, column: int, depth: int, width: int, heads: int) -> Source:
    home, top, left, transposed = locate(matrix, row, column, depth, width)
    step = depth // heads * (1 if transposed else home.type.width)
    if heads > 1 and home.attrs == (heads,):  # read the blocks from the weight, so that nobody has to spread them out
        home, top, left, _ = locate(home.args[0], 0, 0, *home.args[0].type.shape)
        step = step - width // heads * home.type.width if transposed else 0
    return Source(home, top * home.type.width + left, transposed, step)


@dataclass(frozen=True)
class Product:
    sources: list[list[Source]]
    """By operand, then by gate."""
    width: int
    panel: int
    """Units of each gate in a register tile."""
    heads: int
    depth: int
    """How much of each operand a unit depends on."""
    pitch: int
    """The distance between operands."""
    early: bool
    """Whether it reads an input sequence as it is, so that it can be made for several steps at once."""
    packed: int
    operand: int
    result: int

    @property
    def gates(self) -> int:
        return len(self.sources[0])

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def padded(self) -> int:
        return round_up(self.width, self.panel)

    @property
    def floats(self) -> int:
        return len(self.sources) * self.depth * self.gates * self.padded


class Layout:
    def __init__(self, loop: GateLoop, machine: Machine) -> None:
        self.loop, self.lanes, reads = loop, machine.lanes, loop.source.reads
        self.record, self.early_record, self.operands, self.packed = Area(), Area(), Area(), Area()
        self.products = {node: self._product(node) for node in loop.products}
        self.phases = loop.phases_without({node for node, product in self.products.items() if product.early})
        self.live = next((read for read in reads if read.attrs == (LIVE,)), None)

        constant = {
            node for node in loop.nodes if not (node.type.per_row or node.type.boolean or node.op == "constant")
        }
        used = {arg for node in loop.nodes if node not in constant for arg in node.args}
        self.constants = {
            node: self.packed.take(node.type.width) for node in loop.nodes if node in constant and node in used
        }
        """Values that depend on weights alone. They are computed once, and kept with the packed weights."""

        self.slots = {node: self.record.take(node.type.width) for node in loop.carries}
        """What a row's record holds besides products: its state, its sums, and values that a later segment needs."""
        self.segments: list[list[Node]] = []
        """The vectors that each segment computes."""
        targets = [[arg for node in phase for arg in node.args] for phase in self.phases]
        done: set[Node] = set()
        for needed in (*targets, [*loop.carries.values(), *(node for _, node in loop.stores)]):
            nodes = walk(needed, lambda node: node in done or self.is_stored(node))
            self._keep([node for node in nodes if node in done])
            self.segments.append([node for node in nodes if self._is_computed_vector(node) and node not in done])
            done.update(self.segments[-1])
        reductions = [node for phase in self.phases for node in phase if node.op != "product"]
        self._keep([*reductions, *(arg for node in reductions for arg in node.args if arg in done)])

        matrices = [s.matrix for product in self.products.values() for row in product.sources for s in row]
        self.inputs = list(dict.fromkeys([*(read for read in reads if not read.type.is_matrix), *matrices]))
        """The tensors that the kernel reads. A fused matrix is read from its parts, so nobody has to join them."""

    def is_stored(self, node: Node) -> bool:
        """Whether the node's value is in memory before any segment asks for it."""
        return node.op in ("load", "carry", "gate", *COLLECTIVES) or node in self.constants

    def _is_computed_vector(self, node: Node) -> bool:
        return bool(node.type.shape) and not node.type.boolean and not self.is_stored(node)

    def _keep(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node not in self.slots:
                self.slots[node] = self.record.take(node.type.width)

    def _product(self, node: Node) -> Product:
        block, width, depth = node.attrs[0], node.type.width, node.args[0].type.width
        panel = self.lanes * tile_vectors(width, self.lanes, _VECTORS // block.gates)
        heads = math.gcd(block.heads, width // self.lanes) if width % self.lanes == 0 else 1  # whole vectors each
        while heads > 1 and width // heads % panel:
            panel -= self.lanes
        matrix = self.loop.source.reads[block.read]
        sources = [
            [_source(matrix, row, block.column + gate * width, depth, width, heads) for gate in range(block.gates)]
            for row in range(block.row, block.row + len(node.args) * depth, depth)
        ]
        ports = [arg.attrs[0] for arg in node.args if arg.op == "load"]
        is_run = all(b.index == a.index and b.offset == a.offset + depth for a, b in pairwise(ports))
        early = len(ports) == len(node.args) and is_run
        pitch, columns = depth if early else round_up(depth, self.lanes), block.gates * round_up(width, panel)
        return Product(
            *(sources, width, panel, heads, depth // heads, pitch, early),
            packed=self.packed.take(len(sources) * depth // heads * columns),
            operand=0 if early else self.operands.take(len(node.args) * pitch),
            result=(self.early_record if early else self.record).take(columns),
        )

    def grain(self, width: int) -> int:
        """Threads that share a row own multiples of this many units."""
        return math.lcm(LINE, *(product.panel for product in self.products.values() if product.width == width))

    @property
    def words(self) -> list[object]:
        """The kernel's arguments, in order."""
        states, writes = range(len(self.loop.source.states)), range(len(self.loop.source.writes))
        tensors = [*self.inputs, *(("initial", n) for n in states), *(("write", n) for n in writes)]
        return [*tensors, *(("final", n) for n in states), *SIZES]


SIZES = ("packed", "batch", "length", "row_stride", "start", "hop", "threads", "block", "chunk", "room")
"""`packed` is 0 unless the weights are packed already. Else they go to `room`, or if that is 0, to memory from malloc.
Step n of a row is at `row * row_stride + start + n * hop`.
A thread takes `block` rows at a time through the whole sequence, and makes early products `chunk` steps ahead."""
