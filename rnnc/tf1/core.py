"""How TF1's cells run: a whole sequence through one layer at a time, with two directions side by side."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from rnnc.errors import InputError
from rnnc.ir.network import Cell, Group, Scan, StateTree, leaves
from rnnc.runtime import arguments
from rnnc.runtime.engine import Bound
from rnnc.runtime.stages import Scans
from rnnc.runtime.state import StateLayout


@dataclass(frozen=True)
class Pass:
    """What holds for one direction's pass over a sequence."""

    time_axis: int
    live: Tensor | None
    state_dropouts: tuple[tuple[float, bool, bool], ...] = ()
    """From the wrappers around a cell: the chance to drop, whether one mask serves the run, and whether c is spared."""


@dataclass(frozen=True)
class Request:
    cell: Cell
    x: Tensor
    states: list[Tensor | None]
    weights: list[Tensor]


Run = Generator[Request, tuple[Tensor, list[Any]], tuple[Tensor, Any]]
"""Asks for scans, is sent each one's outputs and final states, and returns the cell's outputs and state."""


class RNNCell(nn.Module):
    """Base of the cells and wrappers. A cell of your own goes in a spec, not in a subclass."""

    state_size: Any
    output_size: int

    _anchor: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Follows .to(), which a cell has no weights to do before its first call.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    def run(self, x: Tensor, state: Any, along: Pass) -> Run:
        raise NotImplementedError(f"{type(self).__name__} is not one of rnnc's cells: write it in a spec instead")

    def forward(self, inputs: Any, state: Any, scope: Any = None) -> tuple[Tensor, Any]:
        """One step: [B, D] and a state give [B, output_size] and the next state."""
        x = self.as_input(inputs, ("B",)).unsqueeze(1)
        ((y, state),) = drive([self], x, [state], None, time_major=False)
        return y.squeeze(1), state

    def zero_state(self, batch_size: int, dtype: torch.dtype | None = None) -> Any:
        layout, like = StateLayout(_tree(self.state_size)), next(self.parameters(), self._anchor)
        return layout.nest(like.new_zeros((batch_size, width), dtype=dtype) for width in layout.widths)

    def as_input(self, inputs: Any, axes: tuple[str, ...]) -> Tensor:
        like = next(self.parameters(), inputs if isinstance(inputs, Tensor) else self._anchor)
        x = arguments.floats(inputs, "inputs", like.device, like.dtype)
        if x.dim() != len(axes) + 1 or not x.is_floating_point():
            raise InputError(
                f"inputs must be floats of shape [{', '.join(axes)}, D], but they are {x.dtype} {list(x.shape)}"
            )
        return x


def _tree(size: Any) -> StateTree:
    if isinstance(size, int):
        return size
    fields = getattr(size, "_fields", ())
    return Group(tuple(map(_tree, size)), type(size).__name__ if fields else "", fields)


def drive(
    cells: Sequence[RNNCell], x: Tensor, states: Sequence[Any], sequence_length: Any, time_major: bool
) -> list[tuple[Tensor, Any]]:
    """Run the first cell forward and the second, if there is one, backward."""
    axis = int(not time_major)
    live = arguments.live_steps(sequence_length, None, x, axis)
    runs, results = {}, {}
    for index, (cell, state) in enumerate(zip(cells, states, strict=True)):
        layout = StateLayout(_tree(cell.state_size))
        checked = arguments.state_leaves(state, "state", layout, x.shape[1 - axis], x)
        runs[index] = cell.run(x, layout.nest(iter(checked)), Pass(axis, live))
    answers: dict[int, Any] = dict.fromkeys(runs)
    while answers:
        requests = {}
        for index, answer in answers.items():
            try:
                requests[index] = runs[index].send(answer)
            except StopIteration as finished:
                results[index] = finished.value
        answers = _serve(requests, live, time_major) if requests else {}
    return [results[index] for index in runs]


def _serve(requests: dict[int, Request], live: Tensor | None, time_major: bool) -> dict[int, Any]:
    stage = _stage(tuple((request.cell, index > 0) for index, request in requests.items()), time_major)
    bound = Bound([weight for request in requests.values() for weight in request.weights], training=True)
    context = bound.context([state for request in requests.values() for state in request.states], live, None)
    outputs = stage(context, [request.x for request in requests.values()])
    finals = [[context.states[position] for position in positions] for positions in stage.states]
    return dict(zip(requests, zip(outputs, finals, strict=True), strict=True))


@cache
def _stage(directed: tuple[tuple[Cell, bool], ...], time_major: bool) -> Scans:
    scans, weights, states = [], [range(0)], [range(0)]
    for cell, backward in directed:
        scans.append(Scan((), cell.output_width, "", cell.weights, cell, backward))
        weights.append(range(weights[-1].stop, weights[-1].stop + len(cell.weights)))
        states.append(range(states[-1].stop, states[-1].stop + len(list(leaves(cell.state)))))
    return Scans(scans, time_major, [list(positions) for positions in weights[1:]], states[1:])
