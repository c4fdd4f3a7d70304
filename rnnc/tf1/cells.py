"""TF1's cell classes. Each is one of the language's built-in cells, and makes its weights at its first call."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from rnnc.errors import InputError, InputTypeError
from rnnc.ir.network import Cell, OptionValue
from rnnc.ir.ops import FUNCTIONS
from rnnc.language import option_value, source_of
from rnnc.language.builtins import builtin_cells
from rnnc.language.cells import check_cell
from rnnc.language.parse import parse
from rnnc.runtime.state import LSTMStateTuple
from rnnc.runtime.weights import WeightTree, initial_value
from rnnc.tf1.core import Pass, Request, RNNCell, Run

Initializer = Callable[[Tensor], object] | None
"""Fills a tensor in place, as those of torch.nn.init do."""


@cache
def _cell(
    kind: str,
    options: tuple[tuple[str, OptionValue], ...],
    features: int,
    dropouts: tuple[tuple[float, bool, bool], ...],
) -> tuple[Cell, WeightTree]:
    lines, is_shared = [], []
    for p, variational, spares_c in dropouts:
        for name in "ch" if "lstm" in kind and not spares_c else "h":
            lines.append(f"{name}' = dropout({name}', {p}, per = {'sequence' if variational else 'step'})")
            is_shared.append(variational)
    definition = builtin_cells()[kind]
    added = parse(source_of("cell added {\n" + "\n".join(lines) + "\n}", "DropoutWrapper")).cells["added"].block
    cell = check_cell(replace(definition, block=definition.block + added), dict(options), features)
    noises = tuple(replace(noise, per_row=not shared) for noise, shared in zip(cell.noises, is_shared, strict=True))
    return replace(cell, noises=noises), WeightTree({weight.name: weight for weight in cell.weights})


def _function_name(activation: Any) -> str:
    for name in FUNCTIONS:
        if activation in (name, getattr(torch, name, name), getattr(nn.functional, name, name)):
            return name
    if activation is None:
        return "tanh"
    raise InputTypeError(f"activation must be one of torch's, such as torch.relu, but it is {activation!r}")


class _Builtin(RNNCell):
    def __init__(self, kind: str, options: dict[str, Any], dtype: Any, initializers: dict[str, Initializer]) -> None:
        super().__init__()
        options["activation"] = _function_name(options["activation"])
        self._kind, self._options = kind, tuple((name, option_value(name, value)) for name, value in options.items())
        self._dtype, self._initializers, self._features = dtype, initializers, 0
        self.state_size = self.output_size = _cell(kind, self._options, 1, ())[0].output_width

    def build(self, features: int, like: Tensor) -> None:
        """Make the weights now, as the first call would."""
        for weight in _cell(self._kind, self._options, features, ())[0].weights:
            *path, name = weight.name.split(".")
            value, holder = initial_value(weight).to(like.device, self._dtype or like.dtype), self
            if initializer := self._initializers.get("bias" if name == "bias" else "kernel"):
                initializer(value)
            for part in path:
                if not hasattr(holder, part):
                    holder.add_module(part, nn.Module())
                holder = getattr(holder, part)
            holder.register_parameter(name, nn.Parameter(value))
        self._features = features

    def run(self, x: Tensor, state: Any, along: Pass) -> Run:
        y, (state,) = yield self._request(x, [state], along)
        return y, state

    def _request(self, x: Tensor, states: list[Tensor | None], along: Pass) -> Request:
        if not self._features:
            self.build(x.shape[2], x)
        if x.shape[2] != self._features:
            raise InputError(
                f"this {type(self).__name__} has weights for inputs of size {self._features}, but it got {x.shape[2]}. "
                "`[cell] * n` shares one cell: make a new one for each layer"
            )
        cell, tree = _cell(self._kind, self._options, self._features, along.state_dropouts)
        values = dict(zip(tree.names, tree.checked([attrgetter(name)(self) for name in tree.names]), strict=True))
        return Request(cell, x, states, [values[weight.name] for weight in cell.weights])

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **keywords: Any) -> None:
        kernel = state_dict.get(f"{prefix}kernel", state_dict.get(f"{prefix}gates.kernel"))
        if not self._features and kernel is not None:
            self.build(len(kernel) - self.output_size, kernel)
        super()._load_from_state_dict(state_dict, prefix, *args, **keywords)


class BasicRNNCell(_Builtin):
    def __init__(self, num_units: int, activation: Any = None, reuse: Any = None, name: Any = None, dtype: Any = None):
        super().__init__("basic_rnn", {"num_units": num_units, "activation": activation}, dtype, {})


class GRUCell(_Builtin):
    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        kernel_initializer: Initializer = None,
        bias_initializer: Initializer = None,
        name: Any = None,
        dtype: Any = None,
    ) -> None:
        initializers = {"kernel": kernel_initializer, "bias": bias_initializer}
        super().__init__("gru", {"num_units": num_units, "activation": activation}, dtype, initializers)


class LSTMCell(_Builtin):
    def __init__(
        self,
        num_units: int,
        use_peepholes: bool = False,
        cell_clip: float | None = None,
        initializer: Initializer = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        num_unit_shards: int | None = None,
        num_proj_shards: int | None = None,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: Any = None,
        dtype: Any = None,
    ) -> None:
        options = {"num_units": num_units, "use_peepholes": use_peepholes, "cell_clip": cell_clip, "num_proj": num_proj}
        options |= {"proj_clip": proj_clip, "forget_bias": forget_bias, "activation": activation}
        super().__init__("lstm", options, dtype, {"kernel": initializer})
        self._sizes = LSTMStateTuple(int(num_units), self.output_size)
        self.state_size = self._sizes if state_is_tuple else sum(self._sizes)

    def run(self, x: Tensor, state: Any, along: Pass) -> Run:
        if isinstance(self.state_size, tuple):
            y, final = yield self._request(x, list(state), along)
            return y, LSTMStateTuple(*final)
        y, final = yield self._request(x, split_state(state, self._sizes), flattened(along))
        return y, torch.cat(final, 1)


class BasicLSTMCell(LSTMCell):
    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            num_units, forget_bias=forget_bias, state_is_tuple=state_is_tuple, activation=activation, dtype=dtype
        )


def split_state(state: Tensor | None, sizes: Any) -> list[Tensor | None]:
    return [None] * len(sizes) if state is None else [*state.split(list(sizes), 1)]


def flattened(along: Pass) -> Pass:
    """TensorFlow spares c from dropout only where it can see an LSTMStateTuple."""
    return replace(along, state_dropouts=tuple((p, variational, False) for p, variational, _ in along.state_dropouts))
