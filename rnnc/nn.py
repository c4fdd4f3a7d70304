"""Stand-ins for torch.nn.LSTM, GRU and RNN. They are subclasses of those, with only `forward` replaced."""

from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rnnc.errors import InputError
from rnnc.language import check, source_of
from rnnc.runtime.arguments import moved
from rnnc.runtime.engine import Bound, Engine
from rnnc.runtime.weights import attributes

__all__ = ["GRU", "LSTM", "RNN", "convert"]

_Module = TypeVar("_Module", bound=nn.Module)


@cache
def _compile(
    mode: str, features: int, width: int, layers: int, bias: bool, batch_first: bool, p: float, both: bool, proj: int
) -> tuple[Engine, list[str]]:
    """The engine, and torch.nn's names for the weights that it takes."""
    extra = {"LSTM": f", proj_size = {proj}", "RNN_RELU": ", activation = relu"}.get(mode, "")
    cell = f"torch_{mode.partition('_')[0].lower()}({width}, bias = {str(bias).lower()}{extra})"
    layer = f"bidirectional(merge = concat) {{ {cell} }}" if both else cell
    body = (f" dropout({p}) " if p else " ").join(f"l{number}: {layer}" for number in range(layers))
    cells = (files("rnnc.interop") / "torch_cells.rnn").read_text(encoding="utf-8")
    text = f"{cells} model M {{ input {features} {'time_major' * (not batch_first)} stack {{ {body} }} }}"
    engine = Engine(check(source_of(text, "torch_cells.rnn")))
    parts = [name.split(".") for name in engine.flow.weights.names]
    return engine, [f"{part[-1]}_{part[2]}{'_reverse' * ('bw' in part)}" for part in parts]


class _Compiled(nn.RNNBase):
    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        if torch._C._is_tracing() or torch.compiler.is_exporting():  # the graph has to run at any length, without rnnc
            return super().forward(input, hx)  # type: ignore[no-any-return]
        is_packed = isinstance(input, PackedSequence)
        sizes = self.mode, self.input_size, self.hidden_size, self.num_layers
        batch_first = self.batch_first and not is_packed
        engine, names = _compile(*sizes, bool(self.bias), batch_first, self.dropout, self.bidirectional, self.proj_size)
        weights = engine.flow.weights.checked(attributes(self, names))
        batch_axis, mask, is_unbatched = int(not batch_first), None, False
        states = None if hx is None else list(hx) if self.mode == "LSTM" else [hx]
        if isinstance(input, PackedSequence):
            mask = input.batch_sizes[:, None] > torch.arange(int(input.batch_sizes[0]), device="cpu")
            places = moved(mask.flatten().nonzero()[:, 0], input.data.device)
            x = input.data.new_zeros(mask.numel(), *input.data.shape[1:]).index_copy(0, places, input.data)
            x, states = x.unflatten(0, mask.shape), _reordered(states, input.sorted_indices)
        elif is_unbatched := input.dim() == 2:
            x, states = input.unsqueeze(batch_axis), states and [state.unsqueeze(1) for state in states]
        else:
            x = input

        layout, initial = engine.flow.state, None
        if states is not None:
            self._check_states(states, x.shape[batch_axis])
            initial = layout.nest(state[cell] for cell in range(states[0].shape[0]) for state in states)
        y, final = engine.sequence(Bound(weights, self.training), x, None, initial, mask, None, False)
        leaves, kinds = layout.flatten(final, "state"), 2 if self.mode == "LSTM" else 1
        states = [_stacked(leaves[kind::kinds]) for kind in range(kinds)]

        if isinstance(input, PackedSequence):
            y = PackedSequence(y.flatten(0, 1).index_select(0, places), *input[1:])
            states = _reordered(states, input.unsorted_indices)
        elif is_unbatched:
            y, states = y.squeeze(batch_axis), [state.squeeze(1) for state in states]
        return y, tuple(states) if self.mode == "LSTM" else states[0]

    def _check_states(self, states: list[Tensor], batch: int) -> None:
        widths = [self.proj_size or self.hidden_size, self.hidden_size] if self.mode == "LSTM" else [self.hidden_size]
        expected = [[self.num_layers * (1 + self.bidirectional), batch, width] for width in widths]
        if (found := [list(state.shape) for state in states]) != expected:
            raise InputError(f"hx must have the shapes {expected}, but it has {found}")


def _stacked(leaves: list[Tensor]) -> Tensor:
    """Never a view, which `detach_` would refuse."""
    return leaves[0].unsqueeze_(0) if len(leaves) == 1 and not leaves[0].requires_grad else torch.stack(leaves)


def _reordered(states: Any, rows: Tensor | None) -> Any:
    return states if states is None or rows is None else [state.index_select(1, rows) for state in states]


class LSTM(_Compiled, nn.LSTM):
    """torch.nn.LSTM on rnnc's kernels."""


class GRU(_Compiled, nn.GRU):
    """torch.nn.GRU on rnnc's kernels."""


class RNN(_Compiled, nn.RNN):
    """torch.nn.RNN on rnnc's kernels."""


def convert(module: _Module) -> _Module:
    """Make every torch.nn.LSTM, GRU and RNN in `module` one of rnnc's, in place, and return `module`.

    They keep their Parameter objects and hooks, so an optimizer that exists already goes on working.
    """
    replacements: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}
    for child in module.modules():
        child.__class__ = replacements.get(type(child), type(child))
    return module
