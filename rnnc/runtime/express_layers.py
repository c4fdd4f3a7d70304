"""The short cuts that call each recurrent layer with tensors: its runner on a GPU, or autograd on any device."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

from rnnc.backends.runner import Packed, Runner
from rnnc.backends.select import Runners, choose
from rnnc.backends.source import tuple_of
from rnnc.runtime import autograd
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.express import ExpressWriter, Kind, recurrence_for
from rnnc.runtime.stages import Scans, zero_padding


class _LayerWriter(ExpressWriter):
    """For weights with the device and dtype of `like`."""

    absent, present = "None", "{}"

    def __init__(self, flow: Dataflow, kind: Kind, like: Tensor, backend: str, precision: str, packed: Packed):
        super().__init__(flow, kind, like.dtype)
        self.device, self.backend, self.precision, self.packed = like.device, backend, precision, packed
        self.elsewhere, self.dtype = f"{{}}.device != {self._object(like.device)}", like.dtype

    def _live(self) -> Iterator[str]:
        yield from super()._live()
        yield from ["flags = live.unsqueeze(2)"] * (self.kind == "ragged")

    def _marker(self) -> str:
        if choose(self.backend, self.device, self.dtype)[0] not in ("triton", "gluon"):
            return super()._marker()
        from rnnc.backends.triton.lengths import step_marker

        return self._object(step_marker(self.device, self.flow.time_axis))

    def _scans(self, stage: Scans, sources: list[int], targets: list[int]) -> Iterator[str]:
        inputs, outputs = [], []
        for source, target, states, weights in zip(sources, targets, stage.states, stage.weights, strict=True):
            if self.one_step:
                yield f"x{source} = v{source}.unsqueeze({stage.time_axis})"
            inputs += [f"{'x' if self.one_step else 'v'}{source}", *["flags"] * (self.kind == "ragged")]
            inputs += [*(f"initial{n}" for n in states), *(f"weights[{position}]" for position in weights)]
            outputs += [f"v{target}", *(f"final{n}" for n in states)]
        yield from self._call(stage, inputs, tuple_of(outputs))
        yield from (f"v{target} = v{target}.squeeze({stage.time_axis})" for target in targets if self.one_step)

    @abstractmethod
    def _call(self, stage: Scans, inputs: list[str], outputs: str) -> Iterator[str]:
        """Statements that assign a Recurrence's public outputs."""


class GpuWriter(_LayerWriter):
    imports = "from rnnc.backends.select import uses_tf32"

    def _check_input(self) -> Iterator[str]:
        yield from super()._check_input()
        yield f"tf32 = uses_tf32({self.precision!r}, dtype)"

    def _runner(self, runners: Runners, batch: int, tf32: bool) -> Runner:
        like = torch.empty((batch, 1) if self.flow.time_axis else (1, batch), dtype=self.dtype, device=self.device)
        return runners.get(self.backend, self.precision, like)[0]

    def _call(self, stage: Scans, inputs: list[str], outputs: str) -> Iterator[str]:
        wired = recurrence_for(stage, self.kind, self.backend, self.precision).forward
        runner = self._object(cache(partial(self._runner, wired.runners)))
        packed = self._object(None if self.packed is None else self.packed.setdefault(stage, {}))
        taken = ", ".join([*inputs, "None"][n] for n in wired.takes)
        yield f"results = {runner}(batch, tf32)({inputs[0]}, {packed}, {taken})"
        yield f"{outputs} = {tuple_of(f'results[{n}]' for n in wired.gives)}"
        yield "del results"


class AutogradWriter(_LayerWriter):
    imports, differentiates = "", True

    def _live(self) -> Iterator[str]:
        yield from super()._live()
        if self.kind == "ragged" and self.flow.hides_padding:
            yield f"v0 = {self._object(zero_padding)}(v0, live)"

    def _call(self, stage: Scans, inputs: list[str], outputs: str) -> Iterator[str]:
        flags = [self.kind == "ragged", False, False, False]
        run = partial(autograd.run, stage.digest, self.backend, self.precision, flags)
        yield f"{outputs} = {self._object(run)}([{', '.join(inputs)}], None)"
