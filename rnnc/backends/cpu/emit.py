"""A loop as an LLVM module with two functions: `run`, and `pack`, which only packs the weights."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from rnnc.backends.cpu.builder import (
    BYTE,
    INDEX,
    POINTER,
    VOID,
    Arguments,
    Code,
    Module,
    Value,
    allocation,
    barrier,
    ceil_div,
    run_team,
)
from rnnc.backends.cpu.emit_pointwise import Frame, Row, Units, emit_constants
from rnnc.backends.cpu.emit_products import Job, emit_packing, emit_product
from rnnc.backends.cpu.emit_unpacked import emit_unpacked_product
from rnnc.backends.cpu.layout import LINE, SIZES, Layout
from rnnc.backends.cpu.machine import Machine, Text
from rnnc.ir.graph import Node
from rnnc.passes.plan import ceil_div as ceil_div_int

_PAGE = 1024

_Rows = tuple[Value, Value, int]
"""An origin, a list of indices, and their stride."""


@dataclass(frozen=True)
class Form:
    shares_rows: bool = False
    """Threads each own some units of every row, and meet at each phase. Otherwise they own rows and never meet."""
    packs: bool = True
    """Otherwise weights are read where they lie if that is possible, which is faster for a few rows."""
    one_row: bool = False
    """Rows go through the sequence one at a time."""


def module_text(layout: Layout, machine: Machine, form: Form, pool: bool) -> Text:
    module = Module(machine)
    packer = Code(module, "pack.share", [POINTER, INDEX, INDEX, POINTER])
    _emit_packer(packer, layout, form)
    worker = Code(module, "run.share", [POINTER, INDEX, INDEX, POINTER, POINTER])
    _Worker(worker, layout, form, pool).emit()

    code = Code(module, "pack", [POINTER], INDEX)
    run_team(code, packer, code.index(1), False, Arguments(code, layout.words).pointer("packed"))
    code.finish(0)

    code = Code(module, "run", [POINTER], INDEX)
    words = Arguments(code, layout.words)
    threads, sizes = words.number("threads"), _Scratch(words, layout)
    scratch, is_given = sizes.shared + threads * sizes.private, words.number("packed") + words.number("room") > 0
    given = (words.number("packed") > 0).select(words.pointer("packed"), words.pointer("room"))
    with allocation(code, scratch + is_given.select(0, layout.packed.size)) as memory:
        run_team(code, worker, threads, pool, memory, is_given.select(given, memory.at(scratch)))
    code.finish(0)
    return module.text()


def _reads_state(layout: Layout, node: Node, form: Form) -> bool:
    """Whether a product takes its operand straight from the row's record."""
    return not form.shares_rows and len(node.args) == 1 and node.args[0].op == "carry"


def _share(layout: Layout, width: int, thread: Value, threads: Value) -> tuple[Value, Value]:
    grain = layout.grain(width)
    start, stop = ((n * ceil_div_int(width, grain) // threads * grain).at_most(width) for n in (thread, thread + 1))
    return start, stop


def _frame(code: Code, layout: Layout, packed: Value, place: tuple[Value, Value] | None) -> Frame:
    words = Arguments(code, layout.words)
    tensors = {word: words.pointer(word) for word in layout.words if word not in SIZES}
    return Frame(
        code, layout, tensors, packed, {w: _share(layout, w, *place) if place else (0, w) for w in layout.loop.widths}
    )


def _emit_packer(code: Code, layout: Layout, form: Form) -> None:
    _, thread, threads, packed = code.parameters
    for product in layout.products.values() if form.packs else ():
        emit_packing(
            code, Arguments(code, layout.words), product, packed, *_share(layout, product.width, thread, threads)
        )
    with code.when(thread.compare("==", 0)):
        emit_constants(_frame(code, layout, packed, None))
    code.finish()


class _Scratch:
    """Offsets in a thread's private memory. Each thread has pages of its own, against false sharing."""

    def __init__(self, words: Arguments, layout: Layout) -> None:
        block = words.number("block")
        ahead = block * words.number("chunk")
        self.early = block * layout.record.size
        self.operands = self.early + ahead * layout.early_record.size
        self.lists = self.operands + block * layout.operands.size
        self.list_size = ceil_div(ahead * 2, LINE) * LINE
        self.private = ceil_div(self.lists + self.list_size * 3 + _PAGE, _PAGE) * _PAGE
        self.shared = block * (2 * layout.operands.size) + _PAGE


class _Worker:
    def __init__(self, code: Code, layout: Layout, form: Form, pool: bool) -> None:
        self.code, self.layout, self.form, self.pool = code, layout, form, pool
        _, self.thread, self.threads, self.memory, packed = code.parameters
        self.frame = _frame(code, layout, packed, (self.thread, self.threads) if form.shares_rows else None)
        words = Arguments(code, layout.words)
        self.size = {name: words.number(name).named(name) for name in SIZES}
        scratch = _Scratch(words, layout)
        self.records = self.memory.at(scratch.shared + self.thread * scratch.private)
        self.early, self.operands = self.records.at(scratch.early), self.records.at(scratch.operands)
        self.active, self.positions, self.places = (
            self.records.at(scratch.lists + scratch.list_size * n) for n in range(3)
        )

    def emit(self) -> None:
        code, batch, thread, threads = self.code, self.size["batch"], self.thread, self.threads
        with code.when(self.size["packed"].compare("==", 0)):
            code.call("pack.share", VOID, code.parameters[0], thread, threads, self.frame.packed)
            barrier(code, threads, self.pool)
        if self.form.shares_rows:
            first, apart, count = code.index(0), code.index(1), batch
        elif self.layout.live:  # dealt out in turn, because batches often come sorted by length
            first, apart, count = thread, threads, ceil_div(batch - thread, threads)
        else:
            first, apart = batch * thread // threads, code.index(1)
            count = batch * (thread + 1) // threads - first

        def block(start: Value) -> None:
            self.first_row, self.apart = first + start * apart, apart
            self.rows = code.index(1) if self.form.one_row else (count - start).at_most(self.size["block"])
            self._each_row(self._read_state)
            self._each_row(lambda row: code.write(row, self.active.at(row, INDEX)))
            code.each("chunk", 0, self.size["length"], self.size["chunk"], self._chunk)
            self._each_row(self._write_state)

        code.each("block", 0, count, self.size["block"], block)
        code.finish()

    def _each_row(self, body: Callable[[Value], None]) -> None:
        self.code.each("row", 0, self.rows, 1, body)

    def _position(self, row: Value, step: Value) -> Value:
        size = self.size
        return (self.first_row + row * self.apart) * size["row_stride"] + size["start"] + step * size["hop"]

    def _is_live(self, position: Value) -> Value:
        flags = self.frame.tensors[self.layout.live]
        return self.code.read(flags.at(position, BYTE), BYTE).compare("!=", 0)

    def _each_state(self, kind: str, row: Value, body: Callable[[Value, Value, Value, Units], None]) -> None:
        for carry in self.layout.loop.carries:
            port = carry.attrs[0]
            tensor, width = (
                self.frame.tensors[kind, port.index],
                self.layout.loop.source.states[port.index].value.type.width,
            )
            outside = tensor.at((self.first_row + row * self.apart) * width + port.offset)
            inside = self.records.at(row * self.layout.record.size + self.layout.slots[carry])
            self.frame.each(carry.type.width, partial(body, tensor, outside, inside))

    def _read_state(self, row: Value) -> None:
        def read(tensor: Value, outside: Value, inside: Value, units: Units) -> None:
            self.code.store(self.code.vector(0), inside.at(units.first))
            with self.code.when(tensor.cast("ptrtoint", INDEX).compare("!=", 0)):
                self.code.store(self.code.load(outside.at(units.first), units.mask), inside.at(units.first))

        self._each_state("initial", row, read)

    def _write_state(self, row: Value) -> None:
        def write(tensor: Value, outside: Value, inside: Value, units: Units) -> None:
            self.code.store(self.code.load(inside.at(units.first)), outside.at(units.first), units.mask)

        self._each_state("final", row, write)

    def _list_live(self, step: Value, count: Value, entries: Callable[[Value], list[tuple[Value, Value]]]) -> Value:
        """Append `entries(row)` to their lists for each row at which `step` is real, and return the new count."""

        def append(row: Value, carried: list[Value]) -> list[Value]:
            for indices, entry in entries(row):
                self.code.write(entry, indices.at(carried[0], INDEX))
            return [
                carried[0] + (self._is_live(self._position(row, step)).cast("zext", INDEX) if self.layout.live else 1)
            ]

        return self.code.fold("row", 0, self.rows, 1, [count], append)[0]

    def _chunk(self, start: Value) -> None:
        code, layout = self.code, self.layout
        stop = (start + self.size["chunk"]).at_most(self.size["length"])

        def list_step(step: Value, count: list[Value]) -> list[Value]:
            def entries(row: Value) -> list[tuple[Value, Value]]:
                return [(self.positions, self._position(row, step)), (self.places, (step - start) * self.rows + row)]

            return [self._list_live(step, count[0], entries)]

        if early := [node for node, product in layout.products.items() if product.early]:
            (count,) = code.fold("ahead", start, stop, 1, [code.index(0)], list_step)
            for node in early:
                port = node.args[0].attrs[0]
                read = layout.loop.source.reads[port.index]
                sequence = self.frame.tensors[read].at(port.offset), self.positions, read.type.width
                self._product(node, sequence, (self.early, self.places, layout.early_record.size), count, 0)
        code.each(
            "step",
            start,
            stop,
            1,
            lambda step: self._step(step, self.early.at((step - start) * self.rows * layout.early_record.size)),
        )

    def _product(self, node: Node, operands: _Rows, results: _Rows, count: Value, backward: Value | int) -> None:
        code, product = self.code, self.layout.products[node]
        results = results[0].at(product.result), *results[1:]
        job = Job(*map(code.index, (*operands, *results, count, *self.frame.ranges[product.width], backward)))
        if self.form.packs:
            emit_product(code, product, self.frame.packed, job, self.form.one_row and not product.early)
        else:
            emit_unpacked_product(code, product, Arguments(code, self.layout.words), job)

    def _step(self, step: Value, early: Value) -> None:
        code, layout, count, operands = self.code, self.layout, self.rows, self.operands
        if self.form.shares_rows:  # two slots in turn, so that a thread which is ahead overwrites nothing in use
            operands = self.memory.at((step & 1) * self.size["block"] * layout.operands.size)

        def at(row: Value) -> Row:
            records = (self.records, layout.record), (early, layout.early_record), (operands, layout.operands)
            record, ahead, published = (origin.at(row * area.size) for origin, area in records)
            return Row(self.frame, record, ahead, published, self._position(row, step), self.size["hop"])

        def pad(row: Value) -> None:
            with code.when(self._is_live(self._position(row, step)).compare("==", 0)):
                at(row).padding()

        if layout.live:
            count = self._list_live(step, code.index(0), lambda row: [(self.active, row)])
            self._each_row(pad)
        for number, phase in enumerate([*layout.phases, []]):
            products = [node for node in phase if node.op == "product"]
            published: dict[Node, list[int]] = defaultdict(list)
            for node in (node for node in products if not _reads_state(layout, node, self.form)):
                for index, operand in enumerate(node.args):
                    published[operand].append(layout.products[node].operand + index * layout.products[node].pitch)

            def segment(n: Value, number: int = number, published: dict[Node, list[int]] = published) -> None:
                row = code.index(0) if self.form.one_row else code.read(self.active.at(n, INDEX), INDEX)
                at(row).segment(number, published)

            code.each("live_row", 0, count, 1, segment)
            if products and self.form.shares_rows:
                barrier(code, self.threads, self.pool)
            for node in products:
                if _reads_state(layout, node, self.form):
                    source = self.records.at(layout.slots[node.args[0]]), self.active, layout.record.size
                else:
                    source = operands.at(layout.products[node].operand), self.active, layout.operands.size
                self._product(node, source, (self.records, self.active, layout.record.size), count, step & 1)
