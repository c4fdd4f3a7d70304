"""The register tile that all products are made of, and packing weights for it."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from rnnc.backends.cpu.builder import FLOAT, INDEX, POINTER, VOID, Code, Value
from rnnc.backends.cpu.machine import Machine

_CHAINS = 8
"""Independent sums that it takes to keep two FMA units busy."""

Tile = list[list[Value]]
"""Accumulators, by row and then by vector."""


def tile_vectors(width: int, lanes: int, most: int) -> int:
    """How many vectors wide a tile should be: `most`, unless one fewer saves padding."""
    needed = -(-width // lanes)
    return min(needed, most - 1 if most == 4 and -needed % 3 < -needed % 4 - needed // 24 else most)


def zero_tile(code: Code, rows: int, vectors: int) -> Tile:
    return [[code.vector(0)] * vectors for _ in range(rows)]


def accumulate(
    code: Code,
    tile: Tile,
    rows: Sequence[Value],
    columns: Sequence[Value],
    depth: Value | int,
    row_stride: Value | int,
    column_strides: Sequence[int],
) -> Tile:
    """tile[r][v] + the sum over k of rows[r][k * row_stride] * columns[v][k * column_strides[v]]"""
    height, vectors = len(rows), len(columns)
    count = height * vectors
    unroll = max(2, -(-_CHAINS // count))
    chains = unroll if count < _CHAINS else 1

    def advance(k: Value, steps: int, sums: list[Value]) -> list[Value]:
        sums = list(sums)
        for step in range(steps):
            weights = [
                code.load(c.at(k * stride).at(step * stride)) for c, stride in zip(columns, column_strides, strict=True)
            ]
            for r, row in enumerate(rows):
                value = code.splat(code.read(row.at(k * row_stride).at(row_stride * step), FLOAT))
                for v, weight in enumerate(weights):
                    position = step % chains * count + r * vectors + v
                    sums[position] = code.intrinsic("fma", value, weight, sums[position])
        return sums

    sums = [value for row in tile for value in row] + [code.vector(0)] * (count * (chains - 1))
    even = depth // unroll * unroll
    sums = code.fold("k", 0, even, unroll, sums, lambda k, sums: advance(k, unroll, sums))
    if not isinstance(depth, int) or depth % unroll:
        sums = code.fold("k", even, depth, 1, sums, lambda k, sums: advance(k, 1, sums))
    return [[reduce(operator.add, sums[r * vectors + v :: count]) for v in range(vectors)] for r in range(height)]


def each_tile(code: Code, count: Value, most: int, body: Callable[[Value, int], None]) -> None:
    """Call `body(first row, height)` over `count` rows. The last two tiles share what is left, so neither is thin."""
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
    name = "strip.transposed" if transposed else "strip"
    if name not in code.module.globals:
        _define_pack(code.module, code.machine, name, transposed)
    code.call(name, VOID, *map(code.index, arguments))


def _define_pack(module: Any, machine: Machine, name: str, transposed: bool) -> None:
    code = Code(module, machine, name, [POINTER, INDEX, POINTER, INDEX, INDEX, INDEX])
    target, target_stride, source, stride, depth, columns = code.parameters
    lanes, mask = code.lanes, code.first_lanes(columns)

    def copy(k: Value) -> None:
        code.store(code.load(source.at(k * stride), mask), target.at(k * target_stride))

    def transpose(k: Value) -> None:
        lines = [
            code.load(source.at(stride * n + k), code.first_lanes((columns > n).select(depth - k, 0)))
            for n in range(lanes)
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

    code.each("k", 0, depth, lanes if transposed else 1, transpose if transposed else copy)
    code.finish()
