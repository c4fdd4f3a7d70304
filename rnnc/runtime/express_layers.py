"""The short cuts that call each recurrent layer with tensors: its runner on a GPU, or autograd on any device."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from rnnc.backends.runner import Packed, Runner, kept
from rnnc.backends.select import Runners, choose
from rnnc.backends.source import tuple_of
from rnnc.runtime import autograd
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.express import ExpressWriter, Kind
from rnnc.runtime.stages import Scans, autocast, keep_mask, zero_padding


class _LayerWriter(ExpressWriter):
    """For weights with the device and dtype of `like`."""

    absent, present = "None", "{}"

    def __init__(self, flow: Dataflow, kind: Kind, like: Tensor, packed: Packed):
        super().__init__(flow, kind, like.dtype)
        self.device, self.dtype, self.packed = like.device, kind.autocast or like.dtype, packed
        self.elsewhere = f"{{}}.device != {self._object(like.device)}"

    def _flags(self) -> Iterator[str]:
        yield from super()._flags()
        yield from ["flags = live.unsqueeze(2)"] * self.kind.masked
        yield from [f"reset = reset.unsqueeze({self.flow.time_axis})"] * (self.kind.resets and self.one_step)

    def _marker(self) -> str:
        if choose(self.kind.backend, self.device, self.dtype)[0] not in ("triton", "gluon"):
            return super()._marker()
        from rnnc.backends.triton.lengths import step_marker

        return self._object(step_marker(self.device, self.flow.time_axis))

    def _scans(self, stage: Scans, sources: list[int], targets: list[int]) -> Iterator[str]:
        kind, axis, inputs, outputs = self.kind, stage.time_axis, [], []
        for index, (source, target, states) in enumerate(zip(sources, targets, stage.states, strict=True)):
            yield f"x{index} = {self._cast(f'v{source}')}" + f".unsqueeze({axis})" * self.one_step
            inputs += [f"x{index}", *["flags"] * kind.masked]
            inputs += [f"{self._starts(stage, index)}.unsqueeze(2)"] if kind.resets else []
            # Masks are drawn in the general path's order, since a recomputation may take either path.
            for noise in stage.noises[index] * kind.noisy:
                yield f"keep{len(inputs)} = {self._object(keep_mask)}(x{index}, {axis}, *{noise})"
                inputs.append(f"keep{len(inputs)}")
            inputs += [self._cast(f"initial{n}") for n in states]
            inputs += [self._weight(position) for position in stage.weights[index]]
            outputs += [f"v{target}", *(f"final{n}" for n in states)]
        yield from self._call(stage, inputs, tuple_of(outputs))
        yield f"del {', '.join(name for name in inputs if name.startswith(('x', 'keep')))}"
        yield from (f"v{target} = v{target}.squeeze({axis})" for target in targets if self.one_step)

    def _cast(self, value: str, cast: Callable[..., Tensor | None] = autocast) -> str:
        return f"{self._object(cast)}({value}, {self._object(self.dtype)})" if self.kind.autocast else value

    def _weight(self, position: int) -> str:
        once = partial(kept, self.packed, (position, self.dtype), autocast)
        return self._cast(f"weights[{position}]", once)

    @abstractmethod
    def _call(self, stage: Scans, inputs: list[str], outputs: str) -> Iterator[str]:
        """Statements that assign a Recurrence's public outputs."""


class GpuWriter(_LayerWriter):
    imports = "from torch._C import _DisableAutocast\nfrom rnnc.backends.select import uses_tf32"

    def _check_input(self) -> Iterator[str]:
        yield from super()._check_input()
        yield f"tf32 = uses_tf32({self.kind.precision!r}, {self._object(self.dtype)})"

    def _runner(self, runners: Runners, batch: int, tf32: bool) -> Runner:
        like = torch.empty((batch, 1) if self.flow.time_axis else (1, batch), dtype=self.dtype, device=self.device)
        return runners.get(self.kind.backend, self.kind.precision, like)[0]

    def _call(self, stage: Scans, inputs: list[str], outputs: str) -> Iterator[str]:
        wired = self.kind.recurrence(stage).forward
        runner = self._object(cache(partial(self._runner, wired.runners)))
        packed = self._object(None if self.packed is None else self.packed.setdefault(stage, {}))
        taken = ", ".join([*inputs, "None"][n] for n in wired.takes)
        call = f"results = {runner}(batch, tf32)({inputs[0]}, {packed}, {taken})"
        yield f"with _DisableAutocast(): {call}" if self.kind.autocast else call
        yield f"{outputs} = {tuple_of(f'results[{n}]' for n in wired.gives)}"
        yield "del results"


class AutogradWriter(_LayerWriter):
    imports, differentiates = "", True

    def _flags(self) -> Iterator[str]:
        yield from super()._flags()
        if self.kind.masked and self.flow.hides_padding:
            yield f"v0 = {self._object(zero_padding)}(v0, live)"

    def _call(self, stage: Scans, inputs: list[str], outputs: str) -> Iterator[str]:
        run = partial(autograd.run, stage.digest, self.kind.backend, self.kind.precision, [*self.kind.flags(stage)])
        yield f"{outputs} = {self._object(run)}([{', '.join(inputs)}], None)"
