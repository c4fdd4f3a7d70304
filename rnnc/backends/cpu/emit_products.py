"""A loop's products, and the packing of their weights."""

from functools import partial
from typing import Any

from rnnc.backends.cpu.builder import INDEX, POINTER, Arguments, Code, Value, ceil_div
from rnnc.backends.cpu.layout import Layout, Product
from rnnc.backends.cpu.machine import Machine
from rnnc.backends.cpu.tiles import Tile, accumulate, each_tile, pack_strip, zero_tile

_BAND = 16


def emit_packing(code: Code, words: Arguments, product: Product, packed: Value, start: Value, stop: Value) -> None:
    """Pack the units from `start` to `stop` as [panel, operand, k, gate, unit]."""
    line = product.gates * product.panel
    # A few lines of the source at a time, so that the processor can follow each as a stream.
    band = product.depth if all(source.transposed for row in product.sources for source in row) else _BAND

    def strip(top: Value, unit: Value) -> None:
        first = unit // product.panel * product.panel
        panel = packed.at(product.packed).at(first * (product.floats // product.padded) + top * line + (unit - first))
        k, depth = _head_start(product, first) + top, (product.depth - top).at_most(band)
        for operand, sources in enumerate(product.sources):
            for gate, source in enumerate(sources):
                target = panel.at(operand * product.depth * line + gate * product.panel)
                corner = unit * source.stride + k if source.transposed else k * source.stride + unit
                origin = words.pointer(source.matrix).at(corner + source.offset)
                pack_strip(code, source.transposed, target, line, origin, source.stride, depth, product.width - unit)

    end = (start < stop).select(ceil_div(stop, product.panel) * product.panel, 0)
    code.each(
        "band", 0, product.depth, band, lambda top: code.each("unit", start, end, code.lanes, partial(strip, top))
    )


def _head_start(product: Product, unit: Value) -> Value:
    """Where the part of an operand that `unit` depends on begins."""
    return unit // (product.width // product.heads) * product.depth if product.heads > 1 else unit.code.index(0)


def define_product(
    module: Any, machine: Machine, name: str, layout: Layout, product: Product, strides: tuple[int, int], packs: bool
) -> None:
    """`name(arguments, packed, operands, operand rows, results, result rows, count, start, stop, backward)`

    Rows are lists of `count` indices, which `strides` turn into offsets. It makes the units from `start` to `stop`.
    """
    code = Code(module, machine, name, [*[POINTER] * 6, *[INDEX] * 4])
    _, packed, operands, operand_rows, results, result_rows, count, start, stop, backward = code.parameters
    columns = [(gate, unit) for gate in range(product.gates) for unit in range(0, product.panel, machine.lanes)]
    line, words = len(columns) * machine.lanes, Arguments(code, layout.words)
    last = (stop - 1) // product.panel * product.panel

    def panel(forward: Value) -> None:
        # Every other step goes backward, and so starts on the weights that are still in cache.
        first = (backward > 0).select(start + last - forward, forward)
        if packs or not product.can_skip_packing:
            base = packed.at(first * (product.floats // product.padded))
            weights, steps = [base.at(n * machine.lanes) for n in range(len(columns))], [line] * len(columns)
        else:
            sources = [(product.sources[0][gate], unit) for gate, unit in columns]
            weights = [words.pointer(source.matrix).at(first + (source.offset + unit)) for source, unit in sources]
            steps = [source.stride for source, _ in sources]
        own = operands.at(_head_start(product, first))

        def tile(top: Value, height: int) -> None:
            def rows(indices: Value, origin: Value, stride: int) -> list[Value]:
                return [origin.at(code.read(indices.at(top + r, INDEX), INDEX) * stride) for r in range(height)]

            sums = _sums(code, product, rows(operand_rows, own, strides[0]), weights, steps)
            for row, values in zip(rows(result_rows, results.at(first), strides[1]), sums, strict=True):
                for (gate, unit), value in zip(columns, values, strict=True):
                    code.store(value, row.at(gate * product.padded + unit))

        each_tile(code, count, machine.tile_rows(len(columns)), tile)

    code.each("panel", start, stop, product.panel, panel)
    code.finish()


def _sums(code: Code, product: Product, rows: list[Value], weights: list[Value], steps: list[int]) -> Tile:
    operands, zeros = len(product.sources), zero_tile(code, len(rows), len(weights))
    if operands == 1 or product.pitch == product.depth:
        return accumulate(code, zeros, rows, weights, operands * product.depth, 1, steps)

    def nested(flat: list[Value]) -> Tile:
        return [flat[start : start + len(weights)] for start in range(0, len(flat), len(weights))]

    def add_operand(n: Value, sums: list[Value]) -> list[Value]:
        columns = [weight.at(n * (product.depth * step)) for weight, step in zip(weights, steps, strict=True)]
        tile = accumulate(
            code, nested(sums), [row.at(n * product.pitch) for row in rows], columns, product.depth, 1, steps
        )
        return [value for row in tile for value in row]

    return nested(code.fold("operand", 0, operands, 1, [value for row in zeros for value in row], add_operand))
