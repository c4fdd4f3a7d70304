"""Launching generated kernels."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from rnnc.backends.runner import Packed
from rnnc.backends.source import load
from rnnc.backends.torch.emit import SUPPORT
from rnnc.backends.torch.run import HostRunner
from rnnc.backends.triton import tf32
from rnnc.backends.triton.cache import checked_cache, ensure_writable
from rnnc.backends.triton.emit import Choice, Kernel, kernel_for
from rnnc.backends.triton.layout import Layout
from rnnc.backends.triton.tuning import tuned_rank
from rnnc.ir.graph import Node
from rnnc.passes.launch import Launch
from rnnc.passes.plan import KB, Arithmetic, Device, round_up

INTERPRETER = Device("Triton's interpreter", 90, 8, 227 * KB)
"""Few processors, because it runs the programs one after another."""


def interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


@cache
def describe_device(device: torch.device) -> Device:
    if interpreted():
        return INTERPRETER
    ensure_writable()
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Device(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)


def pack(matrix: Tensor, node: Node, layout: Layout) -> Tensor:
    """A product's weights as [gates, units, depth]. Registers are filled from the matrix itself."""
    if layout.plan.in_registers:
        strides = layout.strides(node)
        return matrix if matrix.stride() == strides else matrix.new_empty_strided(matrix.shape, strides).copy_(matrix)
    block, product = node.attrs[0], layout.products[node]
    operands, depth, width = len(node.args), node.args[0].type.width, node.type.width
    if matrix.shape != (operands * depth, block.gates * width):
        matrix = matrix[block.row : block.row + operands * depth, block.column : block.column + block.gates * width]
    shape = (product.gates, layout.units(width), product.depth)
    if shape == (block.gates, width, operands * depth) and not layout.plan.by_heads:
        return matrix.t().contiguous()
    heads = layout.plan.parts if layout.plan.by_heads else 1
    blocks = matrix.unflatten(1, (block.gates, heads, -1)).unflatten(0, (operands, heads, -1)).diagonal(dim1=1, dim2=4)
    packed = matrix.new_zeros(shape)
    room = packed.unflatten(1, (heads, -1))[: block.gates, :, : width // heads, : operands * product.pitch]
    room.unflatten(3, (operands, product.pitch))[..., : depth // heads] = blocks.permute(2, 4, 3, 0, 1)
    return packed


def _settled(like: Tensor) -> bool:
    """Wait for what was just packed, so that any stream can use it. While a graph is captured, nothing has run."""
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    if like.is_cuda:
        torch.cuda.current_stream(like.device).synchronize()
    return True


class _Operands:
    """The tensors of one loop in one call."""

    def __init__(self, layout: Layout, like: Tensor, batch: int, tiles: int, inputs: Iterator[Any], packed: Packed) -> None:
        source, lead = layout.loop.source, like.shape[:2]
        reads = [next(inputs) for _ in source.reads]
        self.constants = [reads[index].contiguous() for index in layout.vectors]
        if packed is None or (matrices := packed.get(layout)) is None:
            matrices = [pack(reads[node.attrs[0].read], node, layout) for node in layout.products]
            if packed is not None and _settled(like):
                packed[layout] = matrices
        self.constants += matrices
        self.initial = [None if (state := next(inputs)) is None else state.contiguous() for _ in source.states]
        self.writes = [
            like.new_empty((*lead, write.value.type.width), dtype=torch.float32 if write.wide else None)
            for write in source.writes
        ]
        self.final = [like.new_empty((batch, state.value.type.width)) for state in source.states]
        self.scratch = []
        if layout.takes_scratch:
            rings, fill = (tiles, 255) if layout.plan.in_registers else (layout.plan.row_tiles(batch), 0)
            self.scratch = [like.new_full((rings * layout.tile_bytes,), fill, dtype=torch.uint8)]

    def wide_initial(self) -> list[Tensor]:
        return [
            torch.zeros_like(end, dtype=torch.float32) if start is None else start.to(torch.float32, copy=True)
            for start, end in zip(self.initial, self.final, strict=True)
        ]

    def arguments(self, initial: Sequence[Tensor | None], final: list[Tensor]) -> list[Tensor | int]:
        # An absent state is a flag and any pointer, which needs neither a fill nor another compilation.
        pointers = [end if start is None else start for start, end in zip(initial, final, strict=True)]
        given = [int(start is not None) for start in initial]
        return [*self.constants, *pointers, *self.writes, *final, *given, *self.scratch]


class _Planned:
    """A kernel and its grid."""

    def __init__(self, launch: Launch, batch: int, device: Device, arithmetic: Arithmetic, choice: Choice) -> None:
        self.batch, self.device, self.choice = batch, device, choice
        self.kernel = kernel_for(launch, batch, device, arithmetic, choice, interpreted())
        self.function = define(self.kernel)
        self.tiles = self.kernel.tiles(batch, device.processors)
        self.persistent = not self.kernel.exchanges or can_wait(self.kernel.programs(self.tiles), device)
        self._compiled: dict[tuple[object, ...], Callable[..., None]] = {}

    def run(self, loops: list[_Operands], length: int) -> None:
        if self.persistent:
            self._launch(
                [loop.arguments(loop.initial, loop.final) for loop in loops],
                self.tiles,
                length,
                0,
                length,
                together=True,
            )
        else:
            self._run_steps(loops, length)

    def _run_steps(self, loops: list[_Operands], length: int) -> None:
        """See kernels/exchange.py. State passes from launch to launch in float32."""
        tiles = self.kernel.tiles(self.batch, None)
        old = [loop.wide_initial() for loop in loops]
        new = [[torch.empty_like(state) for state in states] for states in old]
        for step in range(length):
            arguments = [loop.arguments(initial, final) for loop, initial, final in zip(loops, old, new, strict=True)]
            for _ in range(self.kernel.exchanges + 1):
                self._launch(arguments, tiles, length, step, step + 1, together=False)
            old, new = new, old
        for loop, states in zip(loops, old, strict=True):
            for final, state in zip(loop.final, states, strict=True):
                final.copy_(state)

    def _launch(
        self, loops: list[list[Tensor | int]], tiles: list[int], length: int, first: int, last: int, together: bool
    ) -> None:
        arguments = [argument for own, count in zip(loops, tiles, strict=True) for argument in (*own, count)]
        # All that Triton tells binaries apart by. Its own lookup takes a fifth of a short call.
        key = (together, length >> 31, *[(a.dtype, a.data_ptr() % 16) for a in arguments if not isinstance(a, int)])
        arguments += self.batch, length, first, last, together
        if key not in self._compiled:
            self._compiled[key] = self._compile(arguments, self.kernel.programs(tiles), together)
        self._compiled[key](*arguments)

    def _compile(self, arguments: list[Tensor | int], programs: int, together: bool) -> Callable[..., None]:
        kernel = self.kernel
        if interpreted():  # its NumPy would warn about unused lanes
            return np.errstate(all="ignore")(partial(self.function[programs, 1, 1], **kernel.options(together)))
        with checked_cache():
            binary = self.function.warmup(*arguments, grid=(programs, 1, 1), **kernel.options(together))
            if kernel.peers:
                # Triton's own clusters share every tile. These programs are compiled alone and only launched together.
                binary, programs = copy(binary), programs // kernel.peers
                binary.metadata = binary.metadata._replace(shared=round_up(binary.metadata.shared, KB) + kernel.ring_bytes)
                binary.packed_metadata = kernel.warps, kernel.peers, binary.metadata.shared
            launch: Callable[..., None] = binary[programs, 1, 1]
            return launch


def define(kernel: Kernel) -> Any:
    return load(kernel.source)[kernel.name]


def can_wait(programs: int, device: Device) -> bool:
    """Whether this many programs run at the same time, so that they can wait for each other."""
    return programs <= device.processors and not interpreted()


class TritonRunner(HostRunner):
    """For one batch size, on one device."""

    def __init__(
        self,
        launch: Launch,
        batch: int,
        device: torch.device,
        arithmetic: Arithmetic,
        gluon: bool = False,
        rank: int | None = None,
    ):
        is_cuda = device.type == "cuda"
        is_tf32 = is_cuda and arithmetic.dtype == "float32" and not arithmetic.ieee
        super().__init__(launch, self._loops, is_cuda and arithmetic.ieee, tf32.__name__ if is_tf32 else SUPPORT)
        self._launch, self._arithmetic = launch, arithmetic
        target = describe_device(device)
        if rank is None:
            rank = tuned_rank(
                kernel_for(launch, batch, target, arithmetic, Choice(gluon), interpreted()), batch, target
            )
        self._planned = _Planned(launch, batch, target, arithmetic, Choice(gluon, rank))

    @property
    def kernel(self) -> Kernel:
        return self._planned.kernel

    def describe(self, like: Tensor) -> list[str]:
        planned = self._planned
        lines = planned.kernel.describe(planned.batch, planned.device)
        if planned.choice.gluon and not planned.kernel.is_gluon:
            lines.append("in plain Triton: Gluon takes few rows, and 16-bit or TF32 products that fit in registers")
        if not planned.persistent:
            lines.append(
                f"launched step by step, since these programs cannot wait for each other on {planned.device.name}"
            )
        return lines

    def _loops(self, like: Tensor, packed: Packed, *inputs: Tensor | None) -> list[Tensor]:
        planned, remaining = self._planned, iter(inputs)
        loops = [_Operands(layout, like, planned.batch, tiles, remaining, packed) for layout, tiles in zip(planned.kernel.layouts, planned.tiles, strict=True)]
        try:
            with torch.cuda.device_of(like):
                planned.run(loops, like.shape[self._launch.time_axis])
        except triton.OutOfResources:
            # The planner only estimates what Triton will allocate. Nothing has run yet, so plan for less.
            smaller = replace(planned.device, shared_bytes=planned.device.shared_bytes * 3 // 4)
            self._planned = _Planned(self._launch, planned.batch, smaller, self._arithmetic, Choice())
        except RuntimeError as error:
            if not ("cooperative" in str(error) or "cluster" in str(error)) or not planned.persistent:
                raise
            # The GPU is shared, and offers fewer processors than it has.
            self._planned = _Planned(self._launch, planned.batch, planned.device, self._arithmetic, Choice())
            self._planned.persistent = False
        else:
            return [tensor for loop in loops for tensor in (*loop.writes, *loop.final)]
        return self._loops(like, packed, *inputs)
