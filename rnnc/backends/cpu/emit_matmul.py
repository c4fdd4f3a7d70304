"""One thread's product of two matrices whose sizes are known only at run time."""

from functools import partial
from itertools import product as pairs
from typing import NamedTuple

from rnnc.backends.cpu.builder import INDEX, Code, Masks, Value
from rnnc.backends.cpu.emit_products import Job
from rnnc.backends.cpu.emit_unpacked import multiply_unpacked
from rnnc.backends.cpu.tiles import BAND, accumulate, each_tile, pack_strip

_DEPTH, _COLUMNS, _ROWS = 256, 384, 24
"""Block sizes: a packed block of the right matrix and one of the left fit L2 together."""
SCRATCH = _DEPTH * _COLUMNS
"""Floats for each thread."""
THIN = 6
"""The most rows that are multiplied sooner than the right matrix is packed."""
_THIN_COLUMNS = 4096 + 16
"""At a time. Rows that lie a power of two apart would share their sets in the cache."""


class Matrix(NamedTuple):
    origin: Value
    down: Value
    across: Value

    def at(self, row: Value, column: Value) -> Value:
        return self.origin.at(row * self.down + column * self.across)


class Matmul(NamedTuple):
    """`out = left @ right`, or with `adds`, `+=`. One stride of `right` is 1, and so is the last of `out`."""

    left: Matrix
    right: Matrix
    out: Matrix
    rows: Value
    depth: Value
    columns: Value
    adds: Value
    scratch: Value

    @property
    def is_thin(self) -> Value:
        return (self.rows < THIN + 1) & (self.depth > 0) & self.left.across.compare("==", 1)


def multiply(code: Code, vectors: int, matmul: Matmul) -> None:
    """With tiles that are so many vectors wide."""
    code.call_routine(_matmul, [vectors], *matmul.left, *matmul.right, *matmul.out, *matmul[3:])


def multiply_thin(code: Code, matmul: Matmul) -> None:
    code.call_routine(_thin_matmul, [], *matmul.left, *matmul.right, *matmul.out, *matmul[3:])


def _parameters(code: Code) -> Matmul:
    left, right, out = (Matrix(*code.parameters[n : n + 3]) for n in (0, 3, 6))
    return Matmul(left, right, out, *code.parameters[9:])


def _matmul(code: Code, vectors: int) -> None:
    left, right, out, rows, depth, columns, adds, packed = _parameters(code)
    panel = vectors * code.lanes
    offsets = range(0, panel, code.lanes)
    is_transposed = right.across > 1
    band = is_transposed.select(_DEPTH, BAND)

    def block(start: Value, k: Value) -> None:
        stop, size = (start + _COLUMNS).at_most(columns), (depth - k).at_most(_DEPTH)

        def pack(top: Value, column: Value) -> None:
            for offset in offsets:
                target, n = packed.at((column - start) * _DEPTH + top * panel + offset), column + offset
                source, extent = right.at(k + top, n), ((size - top).at_most(band), columns - n)
                with code.builder.if_else(is_transposed.ir) as (transposed, plain):
                    with transposed:
                        pack_strip(code, True, target, panel, source, right.across, *extent)
                    with plain:
                        pack_strip(code, False, target, panel, source, right.down, *extent)

        def tiles(top: Value, column: Value) -> None:
            weights = [packed.at((column - start) * _DEPTH + offset) for offset in offsets]

            def tile(first: Value, height: int) -> None:
                operands = [left.at(top + first + r, k) for r in range(height)]
                targets = [out.origin.at((top + first + r) * out.down + column) for r in range(height)]
                for target, offset in pairs(targets, offsets):
                    code.prefetch(target.at(offset), for_writing=True)
                zeros = [code.vector(0)] * (height * vectors)
                sums = accumulate(
                    code, zeros, operands, lambda k, v: code.load(weights[v].at(k * panel)), size, left.across
                )

                def store(first_lanes: Masks) -> None:
                    masks = {offset: first_lanes(columns - column - offset) for offset in offsets}
                    places = [(target.at(offset), masks[offset]) for target, offset in pairs(targets, offsets)]
                    _store(code, sums, places, k + adds)

                code.masking(columns - column, panel, store)

            each_tile(code, (rows - top).at_most(_ROWS), code.machine.tile_rows(vectors), tile)

        code.each("band", 0, size, band, lambda top: code.each("pack", start, stop, panel, partial(pack, top)))
        code.each("top", 0, rows, _ROWS, lambda top: code.each("column", start, stop, panel, partial(tiles, top)))

    end = depth.at_least(1)  # an empty sum still stores its zeros
    code.each("start", 0, columns, _COLUMNS, lambda start: code.each("k", 0, end, _DEPTH, partial(block, start)))


def _thin_matmul(code: Code) -> None:
    """The loop's unpacked product, through scratch memory, since it stores whole vectors."""
    left, right, out, rows, depth, columns, adds, results = _parameters(code)
    numbers, zero = results.at(THIN * _THIN_COLUMNS), code.index(0)
    for row in range(THIN):
        code.write(code.index(row), numbers.at(row, INDEX))

    def block(start: Value) -> None:
        count = (columns - start).at_most(_THIN_COLUMNS)
        job = Job(left.origin, numbers, left.down, results, numbers, code.index(_THIN_COLUMNS), rows, zero, count, zero)
        with code.builder.if_else((right.across > 1).ir) as (transposed, plain):
            with transposed:
                multiply_unpacked(code, True, job, right.at(zero, start), right.across, depth, 0)
            with plain:
                multiply_unpacked(code, False, job, right.at(zero, start), right.down, depth, 0)

        def copy(row: Value, n: Value) -> None:
            sums, target = [code.load(results.at(row * _THIN_COLUMNS + n))], out.at(row, start + n)
            code.masking(count - n, code.lanes, lambda mask: _store(code, sums, [(target, mask(count - n))], adds))

        code.each("row", 0, rows, 1, lambda row: code.each("column", 0, count, code.lanes, partial(copy, row)))

    code.each("start", 0, columns, _THIN_COLUMNS, block)


def _store(code: Code, sums: list[Value], places: list[tuple[Value, Value | None]], adds: Value) -> None:
    totals = code.choose(adds > 0, lambda: [total + code.load(*places[n]) for n, total in enumerate(sums)], sums)
    for total, place in zip(totals, places, strict=True):
        code.store(total, *place)
