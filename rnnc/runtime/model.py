"""A compiled spec as a torch.nn.Module."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rnnc.backends.select import BACKENDS, PRECISIONS, check_choice, choose
from rnnc.errors import InputError, InputTypeError
from rnnc.ir.network import Network
from rnnc.runtime import arguments, artifact
from rnnc.runtime.autograd import is_transformed
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.explain import explain_call
from rnnc.runtime.frozen import REFUSAL, Frozen
from rnnc.runtime.stages import Context

if TYPE_CHECKING:
    from rnnc.runtime.express import Express


class Model(nn.Module):
    """What `rnnc.load` and `rnnc.compile` return. B is the batch, T the number of steps and D the input width."""

    def __init__(
        self,
        network: Network,
        weights: Mapping[str, Tensor] | None = None,
        backend: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__()
        self.backend, self.precision = backend, precision
        self._flow = Dataflow(network)
        self._flow.weights.install(self, weights)
        self._frozen: Frozen | None = None
        self._express: dict[bool, Express | None] = {}

    @property
    def backend(self) -> str:
        """`auto`, which follows the device and dtype, or the name of a backend."""
        return self._backend

    @backend.setter
    def backend(self, name: str) -> None:
        self._backend = check_choice("backend", name, BACKENDS)

    @property
    def precision(self) -> str:
        """`auto`, which allows TF32 where nn.LSTM would, or `ieee`."""
        return self._precision

    @precision.setter
    def precision(self, name: str) -> None:
        self._precision = check_choice("precision", name, PRECISIONS)

    @property
    def state_size(self) -> Any:
        """The state's nesting, with a width at each leaf."""
        return self._flow.state.nest(iter(self._flow.state.widths))

    @property
    def output_size(self) -> int | tuple[int, ...]:
        widths = tuple(layer.width for layer in self._flow.network.outputs)
        return widths[0] if len(widths) == 1 else widths

    def zero_state(self, batch_size: int, dtype: torch.dtype | None = None) -> Any:
        if batch_size < 0:
            raise InputError(f"batch_size must be at least 0, but it is {batch_size}")
        like = next(self.parameters(), torch.empty(0))
        return self._flow.state.nest(
            iter([like.new_zeros((batch_size, n), dtype=dtype) for n in self._flow.state.widths])
        )

    def forward(
        self,
        inputs: Any,
        sequence_length: Any = None,
        initial_state: Any = None,
        *,
        mask: Any = None,
        reset: Any = None,
        all_states: bool = False,
    ) -> tuple[Any, Any]:
        """Run whole sequences, and return `(outputs, state)` as TensorFlow's `dynamic_rnn` does.

        Args:
            inputs: [B, T, D], or [B, T] token ids. With `time_major`, T comes first here, in `mask` and in `reset`.
            sequence_length: [B]. Past its length a row's outputs are 0 and its state stays.
            initial_state: nested like `state_size`. None means zeros, at any level. A leaf is [B, n] or [n].
            mask: bool [B, T], true at the real steps. For any pattern, in place of `sequence_length`.
            reset: bool [B, T], true at the steps that start an episode from a zero state.
            all_states: return the state after every step, so that each leaf is [B, T, n].
        """
        flow = self._flow
        if sequence_length is not None and initial_state is None and _looks_like_state(sequence_length):
            raise InputTypeError("the second argument is sequence_length: pass a state as `initial_state=...`")
        weights = self._weights()
        is_plain = sequence_length is None and mask is None and reset is None and not all_states
        if is_plain and (results := self._short_cut(False, inputs, initial_state, weights)):
            return results
        x = self._input(inputs, weights, ("B", "T") if flow.time_axis else ("T", "B"))
        live = arguments.live_steps(sequence_length, mask, x, flow.time_axis)
        reset = None if reset is None else arguments.flags(reset, "reset", tuple(x.shape[:2]), x.device)
        states = self._states(initial_state, "initial_state", x, weights)
        context = self._context(weights, states, live, reset, bool(all_states))
        outputs = flow.run(x, context)
        return outputs[0] if len(outputs) == 1 else tuple(outputs), flow.state.nest(iter(context.states))

    def step(self, inputs: Any, state: Any = None, *, reset: Any = None) -> tuple[Tensor, Any]:
        """Run one step, as TensorFlow's `cell(x, state)` does. `inputs` is [B, D] or [B] ids, and `reset` is [B]."""
        flow = self._flow
        if flow.backward_paths:
            raise InputError(f"step() cannot run {flow.backward_paths[0]}, which reads the sequence backward")
        weights = self._weights()
        if reset is None and (results := self._short_cut(True, inputs, state, weights)):
            return results
        x = self._input(inputs, weights, ("B",))
        if reset is not None:
            reset = arguments.flags(reset, "reset", (x.shape[0],), x.device).unsqueeze(flow.time_axis)
        x = x.unsqueeze(flow.time_axis)
        context = self._context(weights, self._states(state, "state", x, weights), None, reset, False)
        (output,) = flow.run(x, context)
        return output.squeeze(flow.time_axis) if flow.per_step else output, flow.state.nest(iter(context.states))

    def explain(self, inputs: Any, sequence_length: Any = None, *, mask: Any = None, reset: Any = None) -> str:
        """Which kernels run for this input, and why. Nothing is run."""
        weights = self._weights()
        x = self._input(inputs, weights, ("B", "T") if self._flow.time_axis else ("T", "B"))
        live = arguments.live_steps(sequence_length, mask, x, self._flow.time_axis)
        return explain_call(self._flow, x, self._context(weights, [], live, reset, False))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the spec, its options and the weights as a folder that `rnnc.load` reads."""
        with torch.no_grad():
            weights = dict(zip(self._flow.weights.names, self._weights(), strict=True))
        artifact.save(path, self._flow.network, weights)

    def freeze(self) -> Model:
        """For serving: switch to eval mode and pack the weights once. After this they may not change or move."""
        self.eval().requires_grad_(False)
        self._frozen, self._express = Frozen(self, self._flow.weights), {}
        return self

    def extra_repr(self) -> str:
        return self._flow.network.name

    def _weights(self) -> list[Tensor]:
        if self._frozen is None:
            return self._flow.weights.fetch(self)
        if not torch.compiler.is_compiling():
            self._frozen.check()
        return self._frozen.weights

    def _context(
        self, weights: list[Tensor], states: list[Tensor | None], live: Any, reset: Any, all_states: bool
    ) -> Context:
        packed = self._frozen.packed if self._frozen and not torch.compiler.is_compiling() else None
        return Context(weights, states, live, reset, all_states, self.training, self._backend, self._precision, packed)

    def _short_cut(self, one_step: bool, inputs: Any, state: Any, weights: list[Tensor]) -> tuple[Any, Any] | None:
        if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled() or is_transformed():
            return None
        if self._backend not in ("auto", "cpu") or (self.training and self._flow.is_noisy):
            return None
        if self._frozen is None:
            if torch.is_grad_enabled() or not _are_native(weights):
                return None
            weights = [weight.contiguous() for weight in weights]
        if one_step not in self._express:
            self._express[one_step] = None
            if _are_native(weights):
                from rnnc.runtime.express import build_express

                self._express[one_step] = build_express(self._flow, one_step, weights if self._frozen else None)
        express = self._express[one_step]
        return express(inputs, state, weights) if express else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Model:
        if self._frozen and any(fn(weight) is not weight for weight in self._frozen.weights):
            raise InputError(REFUSAL)
        return self if self._frozen else super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        if self._frozen:
            raise InputError(REFUSAL)
        super()._load_from_state_dict(*args, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        """What is packed belongs to this process, so a copy is frozen anew."""
        return {**super().__getstate__(), "_frozen": self._frozen is not None, "_express": {}}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_frozen": None})  # type: ignore[no-untyped-call]
        if state["_frozen"]:
            self.freeze()

    def _input(self, inputs: Any, weights: list[Tensor], axes: tuple[str, ...]) -> Tensor:
        flow = self._flow
        like = weights[0] if weights else arguments.as_tensor(inputs, "the input")
        if flow.ids:
            x = arguments.integers(inputs, "the input (token ids)")
            if isinstance(inputs, Tensor) and x.device != like.device:
                raise InputTypeError(f"the input must be on {like.device} like the model, but it is on {x.device}")
            x, fits = x.to(like.device), x.dim() == len(axes)
        else:
            x = arguments.floats(inputs, "the input", like.device, like.dtype)
            fits = x.dim() == len(axes) + 1 and x.shape[-1] == flow.input_width
        if not fits:
            expected = ", ".join(axes if flow.ids else (*axes, str(flow.input_width)))
            raise InputError(f"the input must have shape [{expected}], but it has {list(x.shape)}")
        return x

    def _states(self, state: Any, name: str, x: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        layout, batch = self._flow.state, x.shape[1 - self._flow.time_axis]
        return [
            None
            if leaf is None
            else arguments.state_leaf(
                leaf, name + path, batch, width, x.device, weights[0].dtype if weights else x.dtype
            )
            for leaf, path, width in zip(layout.flatten(state, name), layout.paths, layout.widths, strict=True)
        ]


def _are_native(weights: list[Tensor]) -> bool:
    """Whether the native CPU backend would take these."""
    if not weights or type(weights[0]) not in (Tensor, nn.Parameter):
        return False
    return choose("auto", weights[0].device, weights[0].dtype)[0] == "cpu"


def _looks_like_state(value: Any) -> bool:
    """PyTorch's RNNs take the state second, so this slip is common."""
    if isinstance(value, Tensor):
        return value.dim() > 1 and value.is_floating_point()
    items = value if isinstance(value, tuple) else ()
    return any(isinstance(item, tuple) or (isinstance(item, Tensor) and item.dim() > 0) for item in items)
