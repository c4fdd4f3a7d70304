"""A network's weights as a tree of torch modules."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rnnc.errors import InputError, InputTypeError
from rnnc.ir.network import Weight
from rnnc.runtime.arguments import autocast_dtype


def attributes(module: nn.Module, names: list[str]) -> list[Tensor]:
    own = module._parameters  # getattr finds these too, but slowly. Parametrizations and pruning take them away.
    return [own[name] if name in own else getattr(module, name) for name in names]  # type: ignore[misc]


class Weights(nn.Module):
    """Holds parameters. Calling it returns them, so that hooks such as pruning's run as on any other module."""

    def __init__(self) -> None:
        super().__init__()
        self._names: list[str] = []

    def forward(self) -> list[Tensor]:
        return attributes(self, self._names)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(value.shape)}" for name, value in self._parameters.items() if value is not None)


def initial_value(weight: Weight) -> Tensor:
    value = torch.empty(weight.shape)
    match weight.initializer:
        case "constant":
            return value.fill_(weight.scale)
        case "orthogonal":
            return nn.init.orthogonal_(value)
        case "uniform":
            return value.uniform_(-weight.scale, weight.scale)
        case _:  # TensorFlow counts a vector's length as both its fan-in and its fan-out
            limit = math.sqrt(6 / (weight.shape[0] + weight.shape[-1]))
            return value.uniform_(-limit, limit)


class WeightTree:
    """Knows where in a module each of a network's weights lives."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._holders: dict[tuple[str, ...], list[str]] = {}
        for name in weights:
            self._holders.setdefault(tuple(name.split(".")[:-1]), []).append(name)
        self.names = [name for names in self._holders.values() for name in names]
        """In the order that `fetch` gives them."""
        self._shapes = [weights[name].shape for name in self.names]

    def install(self, root: nn.Module, values: Mapping[str, Tensor] | None) -> None:
        for name, weight in self._weights.items():
            *path, last = name.split(".")
            holder = root
            for part in path:
                if part not in holder._modules:
                    holder.add_module(part, Weights())
                holder = holder.get_submodule(part)
            assert isinstance(holder, Weights)
            holder.register_parameter(last, nn.Parameter(initial_value(weight) if values is None else values[name]))
            holder._names.append(last)

    def fetch(self, root: nn.Module) -> list[Tensor]:
        """The current values, parametrizations applied."""
        values: list[Tensor] = []
        for path in self._holders:
            holder = root
            for part in path:
                holder = holder._modules[part]  # type: ignore[assignment]
            # A call takes a microsecond more than `forward`, even with no hooks.
            values += holder() if holder._forward_pre_hooks or holder._forward_hooks else holder.forward()
        return self.checked(values)

    def checked(self, values: list[Tensor]) -> list[Tensor]:
        """Kernels trust the shapes, dtypes and devices of weights, so no call may go round this."""
        if [value.shape for value in values] == self._shapes and len({(v.dtype, v.device) for v in values}) <= 1:
            return values
        for name, shape, value in zip(self.names, self._shapes, values, strict=True):
            if value.shape != shape:
                raise InputError(f"the weight {name} must have shape {list(shape)}, but it has {list(value.shape)}")
            same_dtype = value.dtype is values[0].dtype or None not in (
                autocast_dtype(value),
                autocast_dtype(values[0]),
            )
            if not same_dtype or value.device != values[0].device:
                first = f"{self.names[0]} is {values[0].dtype} on {values[0].device}"
                raise InputTypeError(f"the weight {name} is {value.dtype} on {value.device}, but {first}")
        return values
