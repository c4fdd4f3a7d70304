"""A compiled spec as a torch.nn.Module."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rnnc.backends.select import BACKENDS, PRECISIONS, check_choice
from rnnc.errors import InputError
from rnnc.ir.network import Network
from rnnc.runtime import artifact
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.engine import Bound, Engine
from rnnc.runtime.frozen import REFUSAL, Frozen
from rnnc.summary import summarize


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
        self._engine = Engine(network)
        self._flow.weights.install(self, weights)
        self._frozen: Frozen | None = None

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
        return self._engine.sequence(self._bound(), inputs, sequence_length, initial_state, mask, reset, all_states)

    def step(self, inputs: Any, state: Any = None, *, reset: Any = None) -> tuple[Tensor, Any]:
        """Run one step, as TensorFlow's `cell(x, state)` does. `inputs` is [B, D] or [B] ids, and `reset` is [B]."""
        return self._engine.step(self._bound(), inputs, state, reset)

    def explain(self, inputs: Any, sequence_length: Any = None, *, mask: Any = None, reset: Any = None) -> str:
        """Which kernels run for this input, and why. Nothing is run."""
        return self._engine.explain(self._bound(), inputs, sequence_length, mask, reset)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the spec, its options and the weights as a folder that `rnnc.load` reads."""
        artifact.save(path, self._flow.network, self._named_weights())

    def freeze(self) -> Model:
        """For serving: switch to eval mode and pack the weights once. After this they may not change or move."""
        self.eval().requires_grad_(False)
        self._frozen = Frozen(self, self._flow.weights)
        return self

    def __repr__(self) -> str:
        return summarize(self._flow.network)

    @property
    def _flow(self) -> Dataflow:
        return self._engine.flow

    def _named_weights(self) -> dict[str, Tensor]:
        """The values that a call would use, parametrizations applied."""
        with torch.no_grad():
            return dict(zip(self._flow.weights.names, self._bound().weights, strict=True))

    def _bound(self) -> Bound:
        if self._frozen is None:
            return Bound(self._engine.flow.weights.fetch(self), self.training, self._backend, self._precision)
        if not torch.compiler.is_compiling():
            self._frozen.check()
        return Bound(self._frozen.weights, self.training, self._backend, self._precision, self._frozen.packed)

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
        return {**super().__getstate__(), "_frozen": self._frozen is not None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_frozen": None})  # type: ignore[no-untyped-call]
        if state["_frozen"]:
            self.freeze()
