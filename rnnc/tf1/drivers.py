"""TF1's functions that run cells over sequences. The arguments that steer its graph are accepted and have no effect."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnnc.errors import InputError, InputTypeError
from rnnc.runtime import arguments
from rnnc.tf1.core import RNNCell, drive
from rnnc.tf1.wrappers import checked_cell


def _input(cell: RNNCell, inputs: Any, time_major: bool) -> Tensor:
    return checked_cell(cell).as_input(inputs, ("T", "B") if time_major else ("B", "T"))


def _stacked(cell: RNNCell, inputs: Any) -> Tensor:
    if not isinstance(inputs, list | tuple) or not inputs:
        raise InputTypeError("a static driver takes a list with one [B, D] tensor for each step")
    return torch.stack([checked_cell(cell).as_input(step, ("B",)) for step in inputs])


def dynamic_rnn(
    cell: RNNCell,
    inputs: Any,
    sequence_length: Any = None,
    initial_state: Any = None,
    dtype: Any = None,
    parallel_iterations: Any = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
) -> tuple[Tensor, Any]:
    """(outputs, state). As in TensorFlow, a length below 0 counts as 0 and one above T as T."""
    x = _input(cell, inputs, time_major)
    if sequence_length is not None:
        sequence_length = arguments.integers(sequence_length, "sequence_length").clamp(0, x.shape[not time_major])
    return drive([cell], x, [initial_state], sequence_length, time_major)[0]


def static_rnn(
    cell: RNNCell,
    inputs: Any,
    initial_state: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> tuple[list[Tensor], Any]:
    """(a list of outputs, state)"""
    outputs, state = dynamic_rnn(cell, _stacked(cell, inputs), sequence_length, initial_state, time_major=True)
    return list(outputs.unbind()), state


def bidirectional_dynamic_rnn(
    cell_fw: RNNCell,
    cell_bw: RNNCell,
    inputs: Any,
    sequence_length: Any = None,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    parallel_iterations: Any = None,
    swap_memory: bool = False,
    time_major: bool = False,
    scope: Any = None,
) -> tuple[tuple[Tensor, Tensor], tuple[Any, Any]]:
    """((output_fw, output_bw), (state_fw, state_bw))"""
    cells, x = [cell_fw, checked_cell(cell_bw)], _input(cell_fw, inputs, time_major)
    forward, backward = drive(cells, x, [initial_state_fw, initial_state_bw], sequence_length, time_major)
    return (forward[0], backward[0]), (forward[1], backward[1])


def static_bidirectional_rnn(
    cell_fw: RNNCell,
    cell_bw: RNNCell,
    inputs: Any,
    initial_state_fw: Any = None,
    initial_state_bw: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> tuple[list[Tensor], Any, Any]:
    """(a list of joined outputs, state_fw, state_bw)"""
    x, states = _stacked(cell_fw, inputs), (initial_state_fw, initial_state_bw)
    outputs, states = bidirectional_dynamic_rnn(cell_fw, cell_bw, x, sequence_length, *states, time_major=True)
    return list(torch.cat(outputs, 2).unbind()), *states


def stack_bidirectional_dynamic_rnn(
    cells_fw: Sequence[RNNCell],
    cells_bw: Sequence[RNNCell],
    inputs: Any,
    initial_states_fw: Any = None,
    initial_states_bw: Any = None,
    dtype: Any = None,
    sequence_length: Any = None,
    parallel_iterations: Any = None,
    time_major: bool = False,
    scope: Any = None,
    swap_memory: bool = False,
) -> tuple[Tensor, tuple[Any, ...], tuple[Any, ...]]:
    """(the top layer's joined outputs, the forward states, the backward states)"""
    columns = [
        cells_fw,
        cells_bw,
        *(states or [None] * len(cells_fw) for states in (initial_states_fw, initial_states_bw)),
    ]
    if not cells_fw or any(len(column) != len(cells_fw) for column in columns):
        raise InputError(
            f"each direction needs a cell and a state for each layer, but there are {[*map(len, columns)]}"
        )
    finals = []
    for fw, bw, state_fw, state_bw in zip(*columns, strict=True):
        outputs, final = bidirectional_dynamic_rnn(
            fw, bw, inputs, sequence_length, state_fw, state_bw, time_major=time_major
        )
        inputs = torch.cat(outputs, 2)
        finals.append(final)
    return inputs, tuple(fw for fw, _ in finals), tuple(bw for _, bw in finals)
