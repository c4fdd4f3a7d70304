"""Launching generated kernels."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import numpy as np
import torch
import triton
from torch import Tensor

from rnnc.backends.source import load
from rnnc.backends.torch.run import HostRunner
from rnnc.backends.triton.emit import kernel_for
from rnnc.backends.triton.layout import Layout
from rnnc.ir.graph import Node
from rnnc.passes.launch import Launch
from rnnc.passes.plan import KB, Arithmetic, Device

INTERPRETER = Device("Triton's interpreter", 90, 8, 227 * KB)
"""Few processors, because it runs the programs one after another."""


def interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


@cache
def describe_device(device: torch.device) -> Device:
    if interpreted():
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    return Device(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def pack(matrix: Tensor, node: Node, layout: Layout) -> Tensor:
    """A product's weights as [gates, units, depth]. Packed at every call, since a weight can change unnoticed."""
    block, product = node.attrs[0], layout.products[node]
    operands, depth, width = len(node.args), node.args[0].type.width, node.type.width
    if matrix.shape != (operands * depth, block.gates * width):
        matrix = matrix[block.row : block.row + operands * depth, block.column : block.column + block.gates * width]
    shape = (product.gates, layout.units(width), product.depth)
    if shape == (block.gates, width, operands * depth):
        return matrix.t().contiguous()
    packed = matrix.new_zeros(shape)
    room = packed[: block.gates, :width, : operands * product.pitch].unflatten(2, (operands, product.pitch))
    room[..., :depth] = matrix.t().unflatten(1, (operands, depth)).unflatten(0, (block.gates, width))
    return packed


class _Operands:
    """The tensors of one loop in one call."""

    def __init__(self, layout: Layout, like: Tensor, batch: int, inputs: Sequence[Tensor | None]) -> None:
        source, lead = layout.loop.source, like.shape[:2]
        reads = [read for read in inputs[: len(source.reads)] if read is not None]
        self.constants = [reads[index].contiguous() for index in layout.vectors]
        self.constants += [pack(reads[node.attrs[0].read], node, layout) for node in layout.products]
        self.initial = [None if state is None else state.contiguous() for state in inputs[len(source.reads) :]]
        self.writes = [
            like.new_empty((*lead, write.value.type.width), dtype=torch.float32 if write.wide else None)
            for write in source.writes
        ]
        self.final = [like.new_empty((batch, state.value.type.width)) for state in source.states]
        size = layout.plan.row_tiles(batch) * layout.tile_bytes
        self.scratch = [like.new_zeros(size, dtype=torch.uint8)] if size else []

    def arguments(self, initial: Sequence[Tensor | None], final: list[Tensor], tiles: int) -> list[Tensor | int]:
        # An absent state is a flag and any pointer, which needs neither a fill nor another compilation.
        pointers = [end if start is None else start for start, end in zip(initial, final, strict=True)]
        given = [int(start is not None) for start in initial]
        return [*self.constants, *pointers, *self.writes, *final, *given, *self.scratch, tiles]


class TritonRunner(HostRunner):
    """For one batch size, on one device."""

    def __init__(self, launch: Launch, batch: int, device: torch.device, arithmetic: Arithmetic, cuda_precision: str | None):
        super().__init__(launch, self._loops, cuda_precision)
        self._batch, self._time_axis, self._device = batch, launch.time_axis, describe_device(device)
        self._interpreted = interpreted()
        self.kernel = kernel_for(launch, batch, self._device, arithmetic, self._interpreted)
        self._function = load(self.kernel.source)[self.kernel.name]
        self._tiles = self.kernel.tiles(batch, self._device.processors)
        fits = self.kernel.programs(self._tiles) <= self._device.processors
        self.persistent = not self.kernel.exchanges or (fits and not self._interpreted)

    def describe(self) -> list[str]:
        lines = self.kernel.describe(self._batch, self._device)
        if not self.persistent:
            lines.append(f"launched step by step, since these programs cannot wait for each other on {self._device.name}")
        return lines

    def _loops(self, like: Tensor, *inputs: Tensor | None) -> list[Tensor]:
        loops, start = [], 0
        for layout in self.kernel.layouts:
            stop = start + len(layout.loop.source.reads) + len(layout.loop.source.states)
            loops.append(_Operands(layout, like, self._batch, inputs[start:stop]))
            start = stop
        length = like.shape[self._time_axis]
        # The interpreter computes with NumPy, which would warn about the unused lanes of a tile.
        with np.errstate(all="ignore") if self._interpreted else nullcontext(), torch.cuda.device_of(like):
            if self.persistent:
                try:
                    self._launch_once(loops, length)
                except RuntimeError as error:
                    if "cooperative" not in str(error):
                        raise
                    self.persistent = False  # the GPU is shared, and offers fewer processors than it has
            if not self.persistent:
                self._launch_steps(loops, length)
        return [tensor for loop in loops for tensor in (*loop.writes, *loop.final)]

    def _launch_once(self, loops: list[_Operands], length: int) -> None:
        arguments = [a for loop, n in zip(loops, self._tiles, strict=True) for a in loop.arguments(loop.initial, loop.final, n)]
        self._launch(arguments, self._tiles, length, 0, length, together=True)

    def _launch_steps(self, loops: list[_Operands], length: int) -> None:
        """See kernels/exchange.py. State passes from launch to launch in float32."""
        tiles = self.kernel.tiles(self._batch, None)
        old = [
            [
                torch.zeros_like(end, dtype=torch.float32) if start is None else start.to(torch.float32, copy=True)
                for start, end in zip(loop.initial, loop.final, strict=True)
            ]
            for loop in loops
        ]
        new = [[torch.empty_like(state) for state in states] for states in old]
        for step in range(length):
            arguments = [a for loop, *rest in zip(loops, old, new, tiles, strict=True) for a in loop.arguments(*rest)]  # type: ignore[arg-type]
            for _ in range(self.kernel.exchanges + 1):
                self._launch(arguments, tiles, length, step, step + 1, together=False)
            old, new = new, old
        for loop, states in zip(loops, old, strict=True):
            for final, state in zip(loop.final, states, strict=True):
                final.copy_(state)

    def _launch(self, arguments: list[Tensor | int], tiles: list[int], length: int, first: int, last: int, together: bool) -> None:
        self._function[(self.kernel.programs(tiles),)](
            *arguments, self._batch, length, first, last, together, **self.kernel.options(together)
        )
