"""Calling a network with weights that someone else holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rnnc.backends.runner import is_plain
from rnnc.backends.select import choose
from rnnc.errors import InputError, InputTypeError
from rnnc.ir.network import Network, OptionValue
from rnnc.ir.source import Source
from rnnc.language import check
from rnnc.runtime import arguments
from rnnc.runtime.autograd import is_transformed
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.explain import explain_call
from rnnc.runtime.express import MAX_STAGES, Express, Kind
from rnnc.runtime.express_layers import AutogradWriter, GpuWriter
from rnnc.runtime.stages import Context


@dataclass(slots=True)
class Bound:
    """What the holder of the weights brings to a call."""

    weights: list[Tensor]
    training: bool
    backend: str = "auto"
    precision: str = "auto"
    packed: dict[Any, Any] | None = None
    """For frozen weights: whatever has been made of them."""

    def context(self, states: list[Tensor | None], live: Any, reset: Any, all_states: bool = False) -> Context:
        packed = None if torch.compiler.is_compiling() else self.packed
        return Context(
            self.weights, states, live, reset, all_states, self.training, self.backend, self.precision, packed
        )


class Engine:
    """Holds nothing of any one model, so copies of a model share it. It pickles as its spec."""

    def __init__(self, network: Network) -> None:
        self.flow = Dataflow(network)
        is_split = len(self.flow.layers) > 1 + len(network.layers)
        self._step_flow = Dataflow(network, as_written=True) if is_split else self.flow  # one step gains nothing
        self._axes = ("T", "B") if network.time_major else ("B", "T")
        self._express: dict[Any, Any] = {}

    def sequence(
        self, bound: Bound, inputs: Any, sequence_length: Any, state: Any, mask: Any, reset: Any, all_states: bool
    ) -> tuple[Any, Any]:
        flow = self.flow
        if state is None and sequence_length is not None and _looks_like_state(sequence_length):
            raise InputTypeError("the second argument is sequence_length: pass a state as `initial_state=...`")
        if results := self._short_cut(bound, False, inputs, state, sequence_length, mask, reset, bool(all_states)):
            return results
        x = self._input(inputs, bound.weights, self._axes)
        live = arguments.live_steps(sequence_length, mask, x, flow.time_axis)
        reset = None if reset is None else arguments.flags(reset, "reset", tuple(x.shape[:2]), x.device)
        context = bound.context(self._states(state, "initial_state", x, bound.weights), live, reset, bool(all_states))
        outputs = flow.run(x, context)
        return outputs[0] if len(outputs) == 1 else tuple(outputs), flow.state.nest(iter(context.states))

    def step(self, bound: Bound, inputs: Any, state: Any, reset: Any) -> tuple[Tensor, Any]:
        flow = self._step_flow
        if flow.backward_paths:
            raise InputError(f"step() cannot run {flow.backward_paths[0]}, which reads the sequence backward")
        if results := self._short_cut(bound, True, inputs, state, None, None, reset, False):
            return results
        x = self._input(inputs, bound.weights, ("B",))
        if reset is not None:
            reset = arguments.flags(reset, "reset", (x.shape[0],), x.device).unsqueeze(flow.time_axis)
        x = x.unsqueeze(flow.time_axis)
        context = bound.context(self._states(state, "state", x, bound.weights), None, reset)
        (output,) = flow.run(x, context)
        return output.squeeze(flow.time_axis) if flow.per_step else output, flow.state.nest(iter(context.states))

    def explain(self, bound: Bound, inputs: Any, sequence_length: Any, mask: Any, reset: Any) -> str:
        x = self._input(inputs, bound.weights, self._axes)
        live = arguments.live_steps(sequence_length, mask, x, self.flow.time_axis)
        return explain_call(self.flow, x, bound.context([], live, reset))

    def _short_cut(
        self,
        bound: Bound,
        one_step: bool,
        inputs: Any,
        state: Any,
        lengths: Any,
        mask: Any,
        reset: Any,
        all_states: bool,
    ) -> tuple[Any, Any] | None:
        weights, packed = bound.weights, bound.packed
        if not weights or torch.compiler.is_compiling() or is_transformed():
            return None
        differentiates = packed is None and torch.is_grad_enabled()
        masked, noisy = lengths is not None or mask is not None, bound.training and self.flow.is_noisy
        autocast = arguments.autocast_dtype(weights[0]) if torch._C._is_any_autocast_enabled() else None
        kind = one_step, masked, reset is not None, all_states, noisy, autocast, bound.backend, bound.precision
        key = kind if packed is not None else (kind, differentiates, weights[0].device, weights[0].dtype)
        if packed is None and not differentiates:
            if not all(map(is_plain, weights)):
                return None
            weights = [weight.contiguous() for weight in weights]
        built = self._express if packed is None else packed
        if (express := built.get(key, False)) is False:
            express = built[key] = self._build_short_cut(bound, Kind(*kind), differentiates)
        return express(inputs, state, weights, lengths, mask, reset) if express else None

    def _build_short_cut(self, bound: Bound, kind: Kind, differentiates: bool) -> Express | None:
        like, flow = bound.weights[0], self._step_flow if kind.one_step else self.flow
        if len(flow.stages) > MAX_STAGES or not like.is_floating_point() or not all(map(is_plain, bound.weights)):
            return None
        if not kind.autocast and any(w.dtype is not like.dtype for w in bound.weights):  # frozen under autocast
            return None
        settings = flow, kind, like, bound.packed
        if differentiates:  # on other devices, the test for autocast may miss it
            return AutogradWriter(*settings).function() if like.is_cpu or like.is_cuda else None
        backend, _ = choose(bound.backend, like.device, kind.autocast or like.dtype)
        if backend == "cpu":
            from rnnc.runtime.express_cpu import cpu_express

            return cpu_express(flow, kind, None if bound.packed is None else bound.weights)
        return None if backend == "torch" else GpuWriter(*settings).function()

    def _input(self, inputs: Any, weights: list[Tensor], axes: tuple[str, ...]) -> Tensor:
        like = weights[0] if weights else arguments.as_tensor(inputs, "the input")
        if not like.is_floating_point() and (weights or not self.flow.ids):
            raise InputTypeError(f"{'the weights' if weights else 'the input'} must be real floats, not {like.dtype}")
        if self.flow.ids:
            return arguments.token_ids(inputs, axes, like.device)
        return arguments.features(inputs, axes, self.flow.input_width, like)

    def _states(self, state: Any, name: str, x: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        batch = x.shape[1 - self.flow.time_axis]
        return arguments.state_leaves(state, name, self.flow.state, batch, weights[0] if weights else x)

    def __deepcopy__(self, memo: dict[int, Any]) -> Engine:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        network = self.flow.network
        return _from_spec, (network.source.name, network.source.text, network.name, network.options)


def _from_spec(name: str, text: str, model: str, options: dict[str, OptionValue]) -> Engine:
    return Engine(check(Source(name, text), model, options))


def _looks_like_state(value: Any) -> bool:
    """PyTorch's RNNs take the state second, so this slip is common."""
    if isinstance(value, Tensor):
        return value.dim() > 1 and value.is_floating_point()
    items = value if isinstance(value, tuple) else ()
    return any(isinstance(item, tuple) or (isinstance(item, Tensor) and item.dim() > 0) for item in items)
