"""The large products around a loop. torch.mm reaches less than half of the FMA peak on some processors."""

import struct
from functools import cache, partial
from itertools import product as pairs

import torch
from torch import Tensor

from rnnc.backends.cpu import machine as machines
from rnnc.backends.cpu.builder import (
    INDEX,
    POINTER,
    Arguments,
    Code,
    Masks,
    Module,
    Value,
    allocation,
    ceil_div,
    run_team,
)
from rnnc.backends.cpu.machine import Machine, Native, Text, compile_function, has_thread_pool
from rnnc.backends.cpu.tiles import BAND, accumulate, each_tile, pack_strip, tile_vectors
from rnnc.backends.torch import support

_WORDS = (
    "rows",
    "depth",
    "columns",
    "left",
    "row_stride",
    "k_stride",
    "right",
    "stride",
    "transposed",
    "out",
    "out_stride",
    "threads",
)
_DEPTH, _COLUMNS, _ROWS = 256, 384, 24
"""Block sizes: a packed block of the right matrix and one of the left fit L2 together."""
_WORK_PER_THREAD = 1 << 20


def module_text(machine: Machine, vectors: int, pool: bool) -> Text:
    module = Module(machine)
    worker = Code(module, "matmul.worker", [POINTER, INDEX, INDEX, POINTER])
    _emit_worker(worker, vectors)
    code = Code(module, "matmul", [POINTER], INDEX)
    threads = Arguments(code, _WORDS).number("threads")
    with allocation(code, threads * (_DEPTH * _COLUMNS)) as scratch:
        run_team(code, worker, threads, pool, scratch)
    code.finish(0)
    return module.text()


def _emit_worker(code: Code, vectors: int) -> None:
    words, (_, thread, threads, scratch) = Arguments(code, _WORDS), code.parameters
    rows, depth, columns, row_stride, k_stride, stride, out_stride = map(
        words.number, (*_WORDS[:3], "row_stride", "k_stride", "stride", "out_stride")
    )
    left, right, out = map(words.pointer, ("left", "right", "out"))
    panel, packed = vectors * code.lanes, scratch.at(thread * (_DEPTH * _COLUMNS))
    offsets = range(0, panel, code.lanes)
    # Threads share out the longer side, so that each sum is made by one thread, in one order.
    by_rows, panels = rows > columns, ceil_div(columns, panel)
    first_row, last_row = (by_rows.select(rows * n // threads, whole) for n, whole in ((thread, 0), (thread + 1, rows)))
    first_column = by_rows.select(0, panels * thread // threads * panel)
    last_column = by_rows.select(columns, (panels * (thread + 1) // threads * panel).at_most(columns))
    is_transposed = words.number("transposed") > 0
    band = is_transposed.select(_DEPTH, BAND)

    def block(start: Value, k: Value) -> None:
        stop, size = (start + _COLUMNS).at_most(last_column), (depth - k).at_most(_DEPTH)

        def pack(top: Value, column: Value) -> None:
            for offset in offsets:
                target, n = packed.at((column - start) * _DEPTH + top * panel + offset), column + offset
                extent = stride, (size - top).at_most(band), columns - n
                with code.builder.if_else(is_transposed.ir) as (transposed, plain):
                    with transposed:
                        pack_strip(code, True, target, panel, right.at(n * stride + k + top), *extent)
                    with plain:
                        pack_strip(code, False, target, panel, right.at((k + top) * stride + n), *extent)

        def multiply(top: Value, column: Value) -> None:
            weights = [packed.at((column - start) * _DEPTH + offset) for offset in offsets]

            def tile(first: Value, height: int) -> None:
                operands = [left.at((top + first + r) * row_stride + k * k_stride) for r in range(height)]
                targets = [out.at((top + first + r) * out_stride + column) for r in range(height)]
                for target, offset in pairs(targets, offsets):
                    code.prefetch(target.at(offset), for_writing=True)
                zeros = [code.vector(0)] * (height * vectors)
                sums = accumulate(
                    code, zeros, operands, lambda k, v: code.load(weights[v].at(k * panel)), size, k_stride
                )

                def store(first_lanes: Masks) -> None:
                    masks = {offset: first_lanes(columns - column - offset) for offset in offsets}
                    places = [(target.at(offset), masks[offset]) for target, offset in pairs(targets, offsets)]
                    totals = code.choose(k > 0, lambda: [s + code.load(*places[n]) for n, s in enumerate(sums)], sums)
                    for total, place in zip(totals, places, strict=True):
                        code.store(total, *place)

                code.masking(columns - column, panel, store)

            each_tile(code, (last_row - top).at_most(_ROWS), code.machine.tile_rows(vectors), tile)

        code.each("band", 0, size, band, lambda top: code.each("pack", start, stop, panel, partial(pack, top)))
        code.each(
            "top",
            first_row,
            last_row,
            _ROWS,
            lambda top: code.each("column", start, stop, panel, lambda n: multiply(top, n)),
        )

    code.each(
        "start", first_column, last_column, _COLUMNS, lambda n: code.each("k", 0, depth, _DEPTH, lambda k: block(n, k))
    )
    code.finish()


@cache
def _native(machine: Machine, vectors: int) -> Native:
    return compile_function(module_text(machine, vectors, has_thread_pool()), machine, "matmul")


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    (rows, depth), columns = left.shape, right.shape[1]
    right = right if 1 in right.stride() else right.contiguous()
    transposed = right.stride(1) != 1
    threads = max(1, min(torch.get_num_threads(), rows * depth * columns // _WORK_PER_THREAD))
    operands = (left.data_ptr(), *left.stride(), right.data_ptr(), right.stride(int(transposed)), transposed)
    machine = machines.host()
    assert machine is not None
    if _native(machine, tile_vectors(columns, machine.lanes, 4))(
        struct.pack("12q", rows, depth, columns, *operands, out.data_ptr(), out.stride(0), threads)
    ):
        raise MemoryError("rnnc could not allocate scratch memory")
    return out


def _is_worth_it(rows: int, depth: int, columns: int) -> bool:
    """A thin product would be mostly padding, and a small one mostly packing."""
    return rows >= 8 and columns >= 16 and rows * depth * columns >= _WORK_PER_THREAD


def batched(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    _, rows, depth = left.shape
    if not _is_worth_it(rows, depth, right.shape[2]):
        return support.batched(left, right, out)
    for matrices in zip(left, right, out, strict=True):
        _multiply(*matrices)
    return out


def matmul(vectors: Tensor, matrix: Tensor) -> Tensor:
    depth, columns = matrix.shape
    if not _is_worth_it(vectors.numel() // depth, depth, columns):
        return support.matmul(vectors, matrix)
    out = vectors.new_empty((*vectors.shape[:-1], columns))
    _multiply(vectors.reshape(-1, depth), matrix, out.view(-1, columns))
    return out


def outer(left: Tensor, right: Tensor, like: Tensor, out: Tensor | None = None) -> Tensor:
    rows, columns = left.shape[-1], right.shape[-1]
    if not _is_worth_it(rows, left.numel() // rows, columns):
        return support.outer(left, right, like, out)
    out = left.new_empty((rows, columns)) if out is None else out
    return _multiply(left.reshape(-1, rows).t(), right.reshape(-1, columns), out)
