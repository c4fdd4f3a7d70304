"""Calling native bundles, for calls of any length: torch.mm reaches under half of the FMA peak on some processors."""

import struct
from array import array
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from math import prod

import torch
from torch import Tensor

from rnnc.backends.cpu.buffers import empty_strided, fresh
from rnnc.backends.cpu.emit_bundle import WORDS, Entry, Place, Record, module_text
from rnnc.backends.cpu.emit_matmul import THIN
from rnnc.backends.cpu.machine import Machine, Native, compile_function, has_thread_pool
from rnnc.backends.cpu.tiles import tile_vectors
from rnnc.backends.torch.support import cast
from rnnc.passes.bundle_products import Block, Bundle, Diagonal, Job

_WORK_PER_THREAD = 1 << 20
_MOVING = 16
"""Rows that take as long to multiply as a matrix takes to pack or to store."""
_ONE = array("f", [1])
"""A total is a product with ones. This is the tensor between a bundle's operands and its results."""


class NativeBundle:
    """It has no copies among its jobs."""

    def __init__(self, bundle: Bundle, machine: Machine, time_axis: int) -> None:
        ones = Block(len(bundle.operands), 0, (0, 0))
        records = [
            record
            for job, blocks in bundle.jobs.items()
            for out in blocks
            for record in _records(job, out._replace(tensor=ones.tensor + 1 + out.tensor), ones, machine.lanes)
        ]
        self._table, entries = array("q", chain(*chain(*records))), [entry for entry, *_ in records]
        self._constants, self._work = (self._table.buffer_info()[0], len(entries)), sum(map(_work, entries))
        self._native = cache(partial(_compile, machine, frozenset(entry.vectors for entry in entries)))
        self._words = struct.Struct(f"{len(WORDS) + len(bundle.operands) + len(bundle.results)}q").pack
        self._batch_axis = 1 - time_axis
        self._results = [
            (type.per_row, type.shape or (1,), (type.width, 1) if type.is_matrix else (1,))
            for _, type, _ in bundle.results
        ]

    def __call__(self, like: Tensor, *given: Tensor) -> list[Tensor]:
        first, second, *_ = sizes = like.shape
        operands = [cast(operand, torch.float32).contiguous() for operand in given]
        results = [
            fresh(first, second, *shape) if per_row else empty_strided(shape, strides, torch.float32)
            for per_row, shape, strides in self._results
        ]
        rows = first * second
        threads = max(1, min(torch.get_num_threads(), self._work * (rows + _MOVING) // _WORK_PER_THREAD))
        pointers = *map(Tensor.data_ptr, operands), _ONE.buffer_info()[0], *map(Tensor.data_ptr, results)
        if self._native(rows <= THIN)(self._words(sizes[self._batch_axis], rows, threads, *self._constants, *pointers)):
            raise MemoryError("rnnc could not allocate scratch memory")
        return results


def _compile(machine: Machine, widths: frozenset[int], thin: bool) -> Native:
    return compile_function(module_text(machine, widths, thin, has_thread_pool()), machine, "bundle")


def _work(entry: Entry) -> int:
    """Multiply-adds for each row of a call."""
    return prod(size for size in (entry.rows, entry.depth, min(entry.head_columns, entry.columns)) if size > 0)


def _records(job: Job, target: Block, ones: Block, lanes: int) -> Iterator[Record]:
    for number, (blocks, depth) in enumerate(job.terms):
        left, right, out = (ones, *blocks, target)[-3:]
        rows, columns = job.rows or ~WORDS.index("rows"), job.columns
        if out.strides[1] != 1:
            left, right, out, rows, columns = right.transposed, left.transposed, out.transposed, columns, rows
        start, head = right.diagonal or out.diagonal or Diagonal((0, 0), (0, columns))
        sizes = rows, ~WORDS.index(depth) if isinstance(depth, str) else depth, columns
        entry = Entry(
            tile_vectors(min(head[1], columns), lanes, 4),
            tile_vectors(columns, lanes, 4) * lanes,
            number > 0,
            *sizes,
            *start,
            *head,
        )
        yield entry, _place(left), _place(right), _place(out)


def _place(block: Block) -> Place:
    return Place(block.tensor, block.offset, *block.strides, block.head_shift)
