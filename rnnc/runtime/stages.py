"""The layers of a network, over tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rnnc.backends.torch.run import activation
from rnnc.ir import network as ir
from rnnc.runtime import autograd
from rnnc.runtime.arguments import autocast_dtype, check_range
from rnnc.runtime.recurrence import register


@dataclass
class Context:
    """What the stages of one call share."""

    weights: list[Tensor]
    states: list[Tensor | None]
    """The leaves of the initial state. Each scan replaces its own with its results."""
    live: Tensor | None
    reset: Tensor | None
    all_states: bool
    training: bool
    backend: str
    precision: str
    packed: dict[Any, Any] | None = None
    """For frozen weights: what each stage has packed from them."""


Stage = Callable[[Context, list[Tensor]], Sequence[Tensor]]
"""From the values of its sources to the values of its layers."""


class Scans:
    """The scans of one launch. `weights` and `states` give each one's positions in the Context."""

    def __init__(
        self, scans: Sequence[ir.Scan], time_major: bool, weights: list[list[int]], states: Sequence[Sequence[int]]
    ):
        self.scans, self.digest, self.time_axis = scans, register(scans, time_major), int(not time_major)
        self.weights, self.states = weights, [list(positions) for positions in states]
        self.noises = [[astuple(n) for n in scan.cell.noises] for scan in scans]
        self.is_noisy = any(self.noises)
        self.backward = [scan.backward for scan in scans]
        self.widths = [list(ir.leaves(scan.cell.state)) for scan in scans]

    def __call__(self, context: Context, sources: list[Tensor]) -> Sequence[Tensor]:
        live, reset = context.live, context.reset
        inputs: list[Tensor | None] = []
        for index, x in enumerate(sources):
            inputs.append(x)
            if live is not None:
                inputs.append(live.unsqueeze(2))
            if reset is not None:
                inputs.append(self.starts(index, reset, live).unsqueeze(2))
            if context.training:
                inputs += [keep_mask(x, self.time_axis, *noise) for noise in self.noises[index]]
            for position, width in zip(self.states[index], self.widths[index], strict=True):
                state = context.states[position]
                if state is None and torch.compiler.is_compiling():  # an operator's list cannot hold None
                    state = x.new_zeros((x.shape[1 - self.time_axis], width))
                inputs.append(state)
            inputs += [context.weights[position] for position in self.weights[index]]
        if (dtype := autocast_dtype(sources[0])) is not None:
            inputs = [autocast(tensor, dtype) for tensor in inputs]
        flags = [live is not None, reset is not None, context.all_states, context.training and self.is_noisy]
        packed = None if context.packed is None else context.packed.setdefault(self, {})
        results = iter(autograd.run(self.digest, context.backend, context.precision, flags, inputs, packed))
        outputs = []
        for positions in self.states:
            outputs.append(next(results))
            for position in positions:
                context.states[position] = next(results)
        return outputs

    def starts(self, index: int, reset: Tensor, live: Tensor | None) -> Tensor:
        """A reset marks an episode's first step. Going backward, an episode starts at the real step before that."""
        reset = reset if live is None else reset & live
        if not self.backward[index]:
            return reset
        axis, live = self.time_axis, torch.ones_like(reset) if live is None else live
        rank = live.cumsum(axis)  # 1 at the first real step
        by_rank = functional.pad(torch.zeros_like(reset), (0, 2) if axis else (0, 0, 0, 2)).scatter(
            axis, rank * reset, True
        )
        return by_rank.gather(axis, rank + 1) & live


def stateless(layer: ir.Layer, weights: list[int], time_axis: int) -> Stage:
    match layer:
        case ir.Embedding():
            return _Embedding(weights[0])
        case ir.Dense():
            return _Dense(weights, layer.activation)
        case ir.Last():
            return _Last(layer.ends, time_axis)
        case ir.Dropout(p=p):  # the mask depends on the layout, and a recomputation has to draw the same one
            return lambda context, sources: [functional.dropout(sources[0].contiguous(), p, context.training)]
        case ir.Softmax():
            return lambda context, sources: [sources[0].softmax(-1)]
        case ir.Join():
            return lambda context, sources: [torch.cat(sources, -1)]
        case ir.Add():
            return lambda context, sources: [sources[0] + sources[1]]
        case _:
            assert isinstance(layer, ir.ZeroPadding)
            return lambda context, sources: [zero_padding(sources[0], context.live)]


def autocast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor if tensor is None or tensor.dtype in (dtype, torch.bool) else tensor.to(dtype)


def keep_mask(x: Tensor, time_axis: int, width: int, p: float, per_sequence: bool, per_row: bool) -> Tensor:
    """Bool, for each row and step of `x`: false with chance `p`. It follows torch's generator for the device."""
    shape = [x.shape[0], x.shape[1], width]
    if per_sequence:
        shape[time_axis] = 1
    if not per_row:
        shape[1 - time_axis] = 1
    return (torch.rand(shape, dtype=torch.float32, device=x.device) >= p).expand(x.shape[0], x.shape[1], width)


def zero_padding(x: Tensor, live: Tensor | None) -> Tensor:
    return x if live is None else torch.where(live.unsqueeze(2), x, 0)


class _Embedding:
    def __init__(self, table: int) -> None:
        self.table = table

    def __call__(self, context: Context, sources: list[Tensor]) -> Sequence[Tensor]:
        table = context.weights[self.table]
        check_range(sources[0], table.shape[0] - 1, "each token id")
        return [functional.embedding(sources[0], table)]


class _Dense:
    def __init__(self, weights: list[int], function: str) -> None:
        self.weights, self.activation = weights, activation(function)

    def __call__(self, context: Context, sources: list[Tensor]) -> Sequence[Tensor]:
        kernel, *bias = [context.weights[position] for position in self.weights]
        return self.activation(functional.linear(sources[0], kernel.t(), *bias))


class _Last:
    def __init__(self, ends: tuple[tuple[int, bool], ...], time_axis: int) -> None:
        self.ends, self.axis = ends, time_axis

    def __call__(self, context: Context, sources: list[Tensor]) -> Sequence[Tensor]:
        if sources[0].shape[self.axis] == 0:
            return [sources[0].sum(self.axis)]
        parts = sources[0].split([width for width, _ in self.ends], -1)
        picked = [self._end(part, context.live, first) for part, (_, first) in zip(parts, self.ends, strict=True)]
        return [torch.cat(picked, -1)]

    def _end(self, x: Tensor, live: Tensor | None, first: bool) -> Tensor:
        if live is None:
            return x.select(self.axis, 0 if first else -1)
        # The count of real steps so far peaks first at the last real step.
        index = (live.int() if first else live.cumsum(self.axis)).argmax(self.axis, keepdim=True)
        picked = torch.take_along_dim(x, index.unsqueeze(2), self.axis).squeeze(self.axis)
        return torch.where(live.any(self.axis).unsqueeze(1), picked, 0)
