"""The register tile that all products are made of, and packing weights for it."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import product as pairs

from rnnc.backends.cpu.builder import FLOAT, INDEX, Code, Masks, Value

BAND = 16
"""Lines of a matrix to pack at a time: few enough for the processor to follow each as a stream."""
_CHAINS = 8
"""Independent sums that it takes to keep two FMA units busy."""

Tile = list[Value]
"""Accumulators, by row and then by vector."""


def tile_vectors(width: int, lanes: int, most: int) -> int:
    """How many vectors wide a tile should be: `most`, unless one fewer saves padding."""
    needed = -(-width // lanes)
    return min(needed, most - 1 if most == 4 and -needed % 3 < -needed % 4 - needed // 24 else most)


def accumulate(
    code: Code,
    tile: Tile,
    rows: Sequence[Value],
    weights: Callable[[Value, int], Value],
    depth: Value | int,
    row_stride: Value | int = 1,
) -> Tile:
    """For each row r and vector v, add the sum over k of `rows[r][k * row_stride] * weights(k, v)`."""
    count, vectors = len(tile), len(tile) // len(rows)
    chains = -(-_CHAINS // count)
    unroll = max(2, chains)
    # The shorter side stays in registers, while the longer passes through one.
    order = sorted(pairs(range(len(rows)), range(vectors)), key=operator.itemgetter(len(rows) < vectors))

    def operand(k: Value, r: int) -> Value:
        return code.splat(code.read(rows[r].at(k * row_stride), FLOAT))

    def advance(first: Value, steps: int, sums: Tile) -> Tile:
        sums = list(sums)
        for step in range(steps):
            weight, value = cache(partial(weights, first + step)), cache(partial(operand, first + step))
            for r, v in order:
                position = step % chains * count + r * vectors + v
                sums[position] = code.intrinsic("fma", value(r), weight(v), sums[position])
        return sums

    sums, even = tile + [code.vector(0)] * (count * (chains - 1)), depth // unroll * unroll
    sums = code.fold("k", 0, even, unroll, sums, lambda k, sums: advance(k, unroll, sums))
    if not isinstance(depth, int) or depth % unroll:
        sums = code.fold("k", even, depth, 1, sums, lambda k, sums: advance(k, 1, sums))
    return [reduce(operator.add, sums[position::count]) for position in range(count)]


def each_tile(code: Code, count: Value, most: int, body: Callable[[Value, int], None]) -> None:
    """Call `body(first row, height)` over `count` rows. The last two tiles share what is left, so neither is thin."""
    if most == 1:
        return code.each("row", 0, count, 1, lambda row: body(row, 1))
    builder = code.builder
    entry = builder.block
    top, latch, end = (builder.append_basic_block(f"tile.{name}") for name in ("body", "next", "end"))
    builder.cbranch((count > 0).ir, top, end)
    builder.position_at_end(top)
    first = Value(code, builder.phi(INDEX, "first_row"))
    left = count - first
    height = (left > most).select(((left + 1) >> 1).at_most(most), left)
    choice = builder.switch(height.ir, latch)
    for rows in range(1, most + 1):
        builder.position_at_end(builder.append_basic_block(f"tile.of.{rows}"))
        choice.add_case(INDEX(rows), builder.block)
        body(first, rows)
        builder.branch(latch)
    builder.position_at_end(latch)
    following = first + height
    first.ir.add_incoming(INDEX(0), entry)
    first.ir.add_incoming(following.ir, latch)
    builder.cbranch((following < count).ir, top, end)
    builder.position_at_end(end)


def pack_strip(code: Code, transposed: bool, *arguments: Value | int) -> None:
    """Copy one vector's width of a matrix. The arguments: target, its stride, source, its stride, depth, columns.

    Lanes past `columns` become zero. If `transposed`, k runs along the source's lines instead of across them.
    """
    code.call_routine(_strip, [transposed], *arguments)


def _strip(code: Code, transposed: bool) -> None:
    target, target_stride, source, stride, depth, columns = code.parameters
    lanes = code.lanes

    def copy(first_lanes: Masks) -> None:
        mask = first_lanes(columns)
        code.each(
            "k", 0, depth, 1, lambda k: code.store(code.load(source.at(k * stride), mask), target.at(k * target_stride))
        )

    def transpose(k: Value, first_lanes: Masks) -> None:
        lines = [
            code.load(source.at(stride * n + k), first_lanes((columns > n).select(depth - k, 0))) for n in range(lanes)
        ]
        half = lanes // 2
        for _ in range(lanes.bit_length() - 1):  # that many perfect shuffles make a transpose
            lines = [
                code.shuffle(lines[n], lines[n + half], [start + lane // 2 + lane % 2 * lanes for lane in range(lanes)])
                for n in range(half)
                for start in (0, half)
            ]
        for n in reversed(range(lanes)):  # lines past the depth land on the last one, which is then written properly
            code.store(lines[n], target.at((k + n).at_most(depth - 1) * target_stride))

    if transposed:
        code.each(
            "k", 0, depth, lanes, lambda k: code.masking(columns.at_most(depth - k), lanes, partial(transpose, k))
        )
    else:
        code.masking(columns, lanes, copy)
