"""A loop's products, and the packing of their weights."""

from collections.abc import Sequence
from functools import partial
from itertools import product as pairs
from typing import NamedTuple

from rnnc.backends.cpu.builder import INDEX, Arguments, Code, Value, ceil_div
from rnnc.backends.cpu.layout import Product
from rnnc.backends.cpu.tiles import BAND, Tile, accumulate, each_tile, pack_strip


def emit_packing(code: Code, words: Arguments, product: Product, packed: Value, start: Value, stop: Value) -> None:
    """Pack the units from `start` to `stop` as [panel, operand, k, gate, unit]."""
    line = product.gates * product.panel
    band = product.depth if all(source.transposed for row in product.sources for source in row) else BAND

    def strip(top: Value, unit: Value) -> None:
        first = unit // product.panel * product.panel
        panel = packed.at(product.packed).at(first * (product.floats // product.padded) + top * line + (unit - first))
        head, depth = first // product.head_width, (product.depth - top).at_most(band)
        for operand, sources in enumerate(product.sources):
            for gate, source in enumerate(sources):
                target = panel.at(operand * product.depth * line + gate * product.panel)
                corner = unit * source.stride + top if source.transposed else top * source.stride + unit
                origin = words.pointer(source.matrix).at(corner + head * source.head_step + source.offset)
                pack_strip(code, source.transposed, target, line, origin, source.stride, depth, product.width - unit)

    end = (start < stop).select(ceil_div(stop, product.panel) * product.panel, 0)
    code.each(
        "band", 0, product.depth, band, lambda top: code.each("unit", start, end, code.lanes, partial(strip, top))
    )


class Job(NamedTuple):
    """Make the units from `start` to `stop` for `count` rows. Lists of rows hold indices, which the strides scale."""

    operands: Value
    operand_rows: Value
    operand_stride: Value
    results: Value
    result_rows: Value
    result_stride: Value
    count: Value  # type: ignore[assignment]
    start: Value
    stop: Value
    backward: Value

    def rows(self, top: Value, height: int) -> list[tuple[Value, Value]]:
        """Each row's operand and result."""
        sides = (
            (self.operands, self.operand_rows, self.operand_stride),
            (self.results, self.result_rows, self.result_stride),
        )
        operands, results = (
            [origin.at(top.code.read(indices.at(top + r, INDEX), INDEX) * stride) for r in range(height)]
            for origin, indices, stride in sides
        )
        return list(zip(operands, results, strict=True))


def emit_product(code: Code, product: Product, packed: Value, job: Job, one_row: bool) -> None:
    """From packed weights. A step of one row is too short to pay for a call, and its code is small."""
    places = [
        gate * product.padded + unit for gate, unit in pairs(range(product.gates), range(0, product.panel, code.lanes))
    ]
    sizes = [product.panel, product.head_width, len(product.sources), product.depth, product.pitch]
    if product.pitch == product.depth:  # the operands lie end to end, and count as one
        sizes[2:4] = 1, len(product.sources) * product.depth
    if one_row:
        _multiply(code, 1, job, packed.at(product.packed), sizes, places)
    else:
        code.call_routine(_product, [len(places)], *job, packed.at(product.packed), *sizes, *places)


def _product(code: Code, vectors: int) -> None:
    job, (packed, *numbers) = code.parameters[: len(Job._fields)], code.parameters[len(Job._fields) :]
    _multiply(code, code.machine.tile_rows(vectors), Job(*job), packed, numbers[:-vectors], numbers[-vectors:])


def _multiply(
    code: Code, most: int, job: Job, packed: Value, sizes: Sequence[Value | int], places: Sequence[Value | int]
) -> None:
    panel, head_width, operands, depth, pitch = sizes
    vectors, line = len(places), len(places) * code.lanes
    first_panel, end = job.start // panel, ceil_div(job.stop, panel)

    def make_panel(forward: Value) -> None:
        # Every other step goes backward, and so starts on the weights that are still in cache.
        number = (job.backward > 0).select(first_panel + end - 1 - forward, forward)
        first, own = number * panel, packed.at(number * (operands * depth * line))
        head = first // head_width * depth  # where the part of an operand that these units depend on begins

        def tile(top: Value, height: int) -> None:
            rows = job.rows(top, height)

            def add_operand(n: Value, sums: Tile) -> Tile:
                weights = [own.at(n * (depth * line)).at(v * code.lanes) for v in range(vectors)]
                sources = [operand.at(head + n * pitch) for operand, _ in rows]
                return accumulate(code, sums, sources, lambda k, v: code.load(weights[v].at(k * line)), depth)

            sums = code.fold("operand", 0, operands, 1, [code.vector(0)] * (height * vectors), add_operand)
            for value, ((_, result), place) in zip(sums, pairs(rows, places), strict=True):
                code.store(value, result.at(first).at(place))

        each_tile(code, job.count, most, tile)

    code.each("panel", first_panel, (job.start < job.stop).select(end, 0), 1, make_panel)
