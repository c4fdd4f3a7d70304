"""Calling native loops."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import islice

import torch
from torch import Tensor

from rnnc.backends.cpu import machine as machines
from rnnc.backends.cpu.buffers import empty_strided, fresh, recycled
from rnnc.backends.cpu.bundle import NativeBundle
from rnnc.backends.cpu.emit import Form, module_text
from rnnc.backends.cpu.layout import SIZES, Layout
from rnnc.backends.cpu.machine import Machine, Native, compile_function, has_thread_pool
from rnnc.backends.runner import Packed, kept
from rnnc.backends.torch.emit import SUPPORT
from rnnc.backends.torch.run import host
from rnnc.errors import BackendError
from rnnc.ir.step import Program, is_saved
from rnnc.passes.bundle_products import bundle_products
from rnnc.passes.hoist import rewired
from rnnc.passes.keep_input_products import keep_input_products
from rnnc.passes.launch import Launch
from rnnc.passes.plan import ceil_div
from rnnc.passes.split_gates import split_gates
from rnnc.passes.sweep_rows import sweep_rows

_BLOCK = 64
"""The most rows that go through the sequence together. More would push their records out of the cache."""
_AHEAD = 48
"""Rows times steps in one early product: enough to be worth a pass over its weights."""
_FEW = 32
"""The most rows times steps in a call that is faster without packing its weights."""
_MOST_FROM_MALLOC = 1 << 22
"""Floats of packed weights. More are recycled, since faulting in their pages can take longer than the call."""
_WORK_TO_FORK = 1 << 19
_WORK_TO_MEET = 1 << 15
"""Multiply-adds for each thread: in a call, to pay for waking it, and in a phase, to pay for a barrier."""
_POINTWISE_WORK = 4
"""Multiply-adds that one pointwise op on one unit costs, roughly."""


@dataclass(frozen=True)
class Schedule:
    form: Form
    threads: int
    native: Native
    sizes: bytes
    """The last arguments of `native`, from `batch` on."""


class NativeLoop:
    def __init__(self, program: Program, reverse: bool, time_major: bool, machine: Machine) -> None:
        self.machine, self._reverse, self._time_major = machine, reverse, time_major
        self.layout = layout = Layout(split_gates(keep_input_products(program)), machine)
        loop = replace(layout.loop.source, body=())
        self.host_program = rewired(replace(program, loop=loop), layout.inputs, program.results)
        self.write_widths = [write.value.type.width for write in loop.writes]
        public = {node for key, node in program.results.items() if not is_saved(key)}
        self._makers = [(fresh if write.value in public else recycled, write.value.type.width) for write in loop.writes]
        self.state_widths = [state.value.type.width for state in program.loop.states]
        self.arity = len(layout.inputs) + len(self.state_widths)
        self.words = struct.Struct(f"{self.arity + len(self.write_widths) + len(self.state_widths) + 1}q").pack
        self.schedule = lru_cache(maxsize=1024)(self._schedule)
        self.native = lru_cache(maxsize=None)(self._native)

    def _native(self, form: Form, name: str = "run") -> Native:
        return compile_function(module_text(self.layout, self.machine, form, has_thread_pool()), self.machine, name)

    @cached_property
    def _work(self) -> int:
        """For one row and step."""
        pointwise = sum(node.type.width for segment in self.layout.segments for node in segment)
        return sum(product.floats for product in self.layout.products.values()) + _POINTWISE_WORK * pointwise

    def _schedule(self, batch: int, length: int, available: int, is_packed: bool) -> Schedule:
        layout = self.layout
        threads = max(1, min(available if has_thread_pool() else 1, batch * length * self._work // _WORK_TO_FORK))
        sharing = min(threads, ceil_div(layout.loop.widths[0], layout.grain(layout.loop.widths[0])))
        sharing = min(sharing, batch * self._work // (_WORK_TO_MEET * len(layout.phases))) if layout.phases else sharing
        # With few rows each, threads would all stream all the weights for thin tiles.
        shares_rows = not layout.loop.has_sums and batch < 4 * threads and sharing > 1 and 4 * sharing > batch
        threads = sharing if shares_rows else min(threads, batch)
        rows = batch if shares_rows else ceil_div(batch, threads)
        block = rows if shares_rows else ceil_div(rows, ceil_div(rows, _BLOCK))
        row_stride, hop = (1, batch) if self._time_major else (length, 1)
        start, hop = ((length - 1) * hop, -hop) if self._reverse else (0, hop)
        chunk = max(1, min(length, _AHEAD // block))
        form = Form(shares_rows, packs=is_packed or batch * length > _FEW, one_row=block == 1)
        sizes = struct.pack("8q", batch, length, row_stride, start, hop, threads, block, chunk)
        if form.packs and not is_packed and layout.packed.size > _MOST_FROM_MALLOC:
            return Schedule(form, threads, partial(self._with_room, self.native(form)), sizes)
        return Schedule(form, threads, self.native(form), sizes + struct.pack("q", 0))

    def _with_room(self, native: Native, words: bytes) -> int:
        room = recycled(1, 1, self.layout.packed.size)
        return native(words + struct.pack("q", room.data_ptr()))

    def __call__(self, like: Tensor, frozen: Packed, *given: Tensor | None) -> list[Tensor]:
        first, second = like.shape[:2]
        batch, length = (second, first) if self._time_major else (first, second)
        if not self.state_widths:  # a sweep, whose steps are independent too
            batch, length = first * second, 1
        inputs = [None if tensor is None else tensor.contiguous() for tensor in given]
        packed = None if frozen is None else kept(frozen, self, lambda _: self.pack(inputs), like)
        outputs = [make(first, second, width) for make, width in self._makers]
        outputs += [empty_strided((batch, width), (width, 1), torch.float32) for width in self.state_widths]
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in (*inputs, *outputs, packed)]
        schedule = self.schedule(batch, length, torch.get_num_threads(), packed is not None)
        if schedule.native(self.words(*pointers) + schedule.sizes):
            raise MemoryError("rnnc could not allocate scratch memory")
        return outputs

    def pack(self, inputs: Sequence[Tensor | None]) -> Tensor:
        """The weights among `inputs`, laid out for the kernel."""
        packed = torch.empty(self.layout.packed.size, dtype=torch.float32, device="cpu")
        inputs = [None if tensor is None else tensor.contiguous() for tensor in inputs]
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
        unused = [0] * (len(self.layout.words) - len(SIZES) - len(pointers))
        self.native(Form(), "pack")(self.words(*pointers, *unused, packed.data_ptr()))
        return packed

    def describe(self, batch: int, length: int, frozen: bool) -> str:
        schedule = self.schedule(batch, length, torch.get_num_threads(), frozen)
        owned = "units of each row" if schedule.form.shares_rows else "rows"
        threads = f"{schedule.threads} threads that share out the {owned}" if schedule.threads > 1 else "1 thread"
        return f"the whole loop in {self.machine.name} machine code, on {threads}"


class CpuRunner:
    def __init__(self, launch: Launch) -> None:
        machine = machines.host()
        assert machine is not None
        self._time_axis = launch.time_axis
        self.loops = [
            NativeLoop(p, r, launch.time_major, machine) for p, r in zip(launch.programs, launch.reverse, strict=True)
        ]
        launch, sweeps = sweep_rows(replace(launch, programs=tuple(loop.host_program for loop in self.loops)))
        programs, bundles = bundle_products(launch.programs, copies=False, sums=True)
        self._run = host(
            *(replace(launch, programs=tuple(programs)), self._loops, False, SUPPORT),
            [NativeBundle(bundle, machine, launch.time_axis) for bundle in bundles],
            [NativeLoop(sweep.programs[0], False, False, machine) for sweep in sweeps],
        )

    def __call__(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> Sequence[Tensor]:
        return self._run(like, packed, *inputs)

    def describe(self, like: Tensor, frozen: bool) -> list[str]:
        batch, length = like.shape[1 - self._time_axis], like.shape[self._time_axis]
        return list(dict.fromkeys(loop.describe(batch, length, frozen) for loop in self.loops))

    def _loops(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> list[Tensor]:
        remaining = iter(inputs)
        return [output for loop in self.loops for output in loop(like, packed, *islice(remaining, loop.arity))]


def llvm_source(launch: Launch) -> str:
    """For people to read: each loop's module and the routines that it calls, for this processor."""
    if machines.host() is None:
        raise BackendError("the native CPU code needs AVX2 or NEON")
    texts = [module_text(loop.layout, loop.machine, Form(), has_thread_pool()) for loop in CpuRunner(launch).loops]
    return "\n".join(dict.fromkeys(module for text in texts for module in text.modules()))
