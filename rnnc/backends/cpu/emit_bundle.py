"""The products around a loop. They are read from a table, so that bundles share their machine code."""

from functools import cache
from itertools import product as pairs
from typing import NamedTuple

from rnnc.backends.cpu.builder import (
    INDEX,
    POINTER,
    VOID,
    Arguments,
    Code,
    Module,
    Value,
    allocation,
    ceil_div,
    run_team,
)
from rnnc.backends.cpu.emit_matmul import SCRATCH, Matmul, Matrix, multiply, multiply_thin
from rnnc.backends.cpu.machine import Machine, Text

WORDS = ("batch", "rows", "threads", "table", "count", "tensors")
"""The addresses of the tensors start at the last."""


class Entry(NamedTuple):
    """One Matmul. A size of ~n stands for word n of the call.

    The columns are cut into heads, each with its own lines of `right` or of `out`, whichever has a `head_shift`.
    """

    vectors: int
    panel: int
    """Threads take whole panels of columns."""
    adds: int
    rows: int
    depth: int
    columns: int
    first_line: int
    first_column: int
    head_lines: int
    head_columns: int


class Place(NamedTuple):
    tensor: int
    offset: int
    down: int
    across: int
    head_shift: int


Record = tuple[Entry, Place, Place, Place]
_FIELDS = (*Entry._fields, *pairs(("left", "right", "out"), Place._fields))


@cache
def module_text(machine: Machine, widths: frozenset[int], thin: bool, pool: bool) -> Text:
    """For entries with these numbers of `vectors`. With `thin`, products of few rows are not packed."""
    module = Module(machine)
    entry = Code(module, "bundle.entry", [POINTER, POINTER, INDEX, INDEX, POINTER])
    _emit_entry(entry, widths, thin)
    worker = Code(module, "bundle.worker", [POINTER, INDEX, INDEX, POINTER])
    words = Arguments(worker, WORDS)

    def call(start: Value) -> None:
        worker.call(entry.function.name, VOID, words.pointer("table").at(start, INDEX), *worker.parameters)

    worker.each("entry", 0, words.number("count") * len(_FIELDS), len(_FIELDS), call)
    worker.finish()
    code = Code(module, "bundle", [POINTER], INDEX)
    threads = Arguments(code, WORDS).number("threads")
    with allocation(code, threads * SCRATCH) as scratch:
        run_team(code, worker, threads, pool, scratch)
    code.finish(0)
    return module.text()


def _emit_entry(code: Code, widths: frozenset[int], thin: bool) -> None:
    field, (_, call, thread, threads, scratch) = Arguments(code, _FIELDS).number, code.parameters

    def size(name: str) -> Value:
        word = code.read(call.at((-1 - field(name)).at_least(0), INDEX), INDEX)
        return (field(name) < 0).select(word, field(name))

    # Threads share out the longer side first. A sum's terms agree in sides and panel, so one thread adds them all.
    rows, depth, columns = map(size, ("rows", "depth", "columns"))
    panel = field("panel")
    panels = ceil_div(columns, panel)
    abreast = (rows > columns).select(1, threads.at_most(panels))
    layer, layers = thread // abreast, threads // abreast
    first_row, last_row = ((rows * n // layers).at_most(rows) for n in (layer, layer + 1))
    start, stop = ((panels * (thread - layer * abreast + n) // abreast * panel).at_most(columns) for n in (0, 1))
    skipped, width = field("first_column"), field("head_columns")

    def lines(head: Value, name: str, low: Value, high: Value) -> tuple[Value, Value]:
        own, is_cut = head * field("head_lines") - field("first_line"), field((name, "head_shift")) > 0
        low, high = (
            is_cut.select(own.at_least(low), low),
            is_cut.select((own + field("head_lines")).at_most(high), high),
        )
        return low, (high - low).at_least(0)

    def matrix(head: Value, name: str, row: Value, column: Value) -> Matrix:
        tensor, offset, down, across, shift = (field((name, part)) for part in Place._fields)
        origin = code.read(call.at(tensor + WORDS.index("tensors"), INDEX), POINTER)
        return Matrix(origin.at(offset - head * shift + row * down + column * across), down, across)

    def one_head(head: Value) -> None:
        (top, height), (k, count) = lines(head, "out", first_row, last_row), lines(head, "right", code.index(0), depth)
        n, end = (head * width - skipped).at_least(start), (head * width + width - skipped).at_most(stop)
        matrices = matrix(head, "left", top, k), matrix(head, "right", k, n), matrix(head, "out", top, n)
        matmul = Matmul(*matrices, height, count, end - n, field("adds"), scratch.at(thread * SCRATCH))
        vectors = (height > 0).select(field("vectors"), 0)
        if thin:
            vectors = matmul.is_thin.select(0, vectors)
            with code.when(matmul.is_thin):
                multiply_thin(code, matmul)
        for known in sorted(widths):
            with code.when(vectors.compare("==", known)):
                multiply(code, known, matmul)

    code.each("head", (skipped + start) // width, ceil_div(skipped + stop, width), 1, one_head)
    code.finish()
