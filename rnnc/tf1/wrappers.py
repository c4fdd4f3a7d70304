"""TF1's cells that hold other cells."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rnnc.errors import InputError, InputTypeError
from rnnc.runtime.stages import keep_mask, zero_padding
from rnnc.tf1.cells import split_state
from rnnc.tf1.core import Pass, RNNCell, Run


def checked_cell(cell: Any) -> RNNCell:
    if not isinstance(cell, RNNCell):
        raise InputTypeError(f"a cell must be one of rnnc.tf1's, but it is a {type(cell).__name__}")
    return cell


class MultiRNNCell(RNNCell):
    def __init__(self, cells: Sequence[RNNCell], state_is_tuple: bool = True) -> None:
        super().__init__()
        if not isinstance(cells, list | tuple) or not cells:
            raise InputError("MultiRNNCell needs a list of at least one cell")
        self.cells: Any = nn.ModuleList(map(checked_cell, cells))
        self._sizes = tuple(cell.state_size for cell in cells)
        if not state_is_tuple and any(isinstance(size, tuple) for size in self._sizes):
            raise InputError(f"with state_is_tuple=False no cell's state may be a tuple, but they are {self._sizes}")
        self.state_size, self.output_size = self._sizes if state_is_tuple else sum(self._sizes), cells[-1].output_size

    def run(self, x: Tensor, state: Any, along: Pass) -> Run:
        is_tuple, finals = isinstance(self.state_size, tuple), []
        for cell, initial in zip(self.cells, state if is_tuple else split_state(state, self._sizes), strict=True):
            x, final = yield from cell.run(x, initial, along)
            finals.append(final)
        return x, tuple(finals) if is_tuple else torch.cat(finals, 1)


class _Wrapper(RNNCell):
    def __init__(self, cell: RNNCell) -> None:
        super().__init__()
        self.cell = checked_cell(cell)
        self.state_size, self.output_size = cell.state_size, cell.output_size


class ResidualWrapper(_Wrapper):
    def __init__(self, cell: RNNCell, residual_fn: Callable[[Tensor, Tensor], Tensor] | None = None) -> None:
        super().__init__(cell)
        self._join = residual_fn

    def run(self, x: Tensor, state: Any, along: Pass) -> Run:
        if self._join is None and x.shape[2] != self.output_size:
            raise InputError(
                f"ResidualWrapper adds an input of size {x.shape[2]} to an output of size {self.output_size}"
            )
        y, state = yield from self.cell.run(x, state, along)
        joined = (self._join or operator.add)(zero_padding(x, along.live).flatten(0, 1), y.flatten(0, 1))
        return zero_padding(joined.unflatten(0, x.shape[:2]), along.live), state


class DropoutWrapper(_Wrapper):
    """As in TensorFlow it has no training flag: for evaluation, set its keep probabilities to 1."""

    def __init__(
        self,
        cell: RNNCell,
        input_keep_prob: float = 1.0,
        output_keep_prob: float = 1.0,
        state_keep_prob: float = 1.0,
        variational_recurrent: bool = False,
        input_size: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(cell)
        self.input_keep_prob, self.output_keep_prob = input_keep_prob, output_keep_prob
        self.state_keep_prob, self.variational_recurrent = state_keep_prob, variational_recurrent
        self._chances()

    def _chances(self) -> list[float]:
        kept = [float(self.input_keep_prob), float(self.output_keep_prob), float(self.state_keep_prob)]
        if not all(0 < probability <= 1 for probability in kept):
            raise InputError(f"keep probabilities must be above 0 and at most 1, but they are {kept}")
        return [1 - probability for probability in kept]

    def run(self, x: Tensor, state: Any, along: Pass) -> Run:
        (on_input, on_output, on_state), shared = self._chances(), self.variational_recurrent

        def dropped(value: Tensor, p: float) -> Tensor:
            if not p:
                return value
            return torch.where(
                keep_mask(value, along.time_axis, value.shape[2], p, shared, not shared), value / (1 - p), 0
            )

        if on_state:
            along = replace(along, state_dropouts=((on_state, shared, True), *along.state_dropouts))
        y, state = yield from self.cell.run(dropped(x, on_input), state, along)
        return dropped(y, on_output), state
