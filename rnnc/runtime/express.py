"""A short cut past the general path, whose Python takes longer than a short call's kernels.

It is one generated function for the whole model. It takes only arguments that need no conversion, and returns None
for any others, which the general path then handles or explains.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnc.backends.runner import is_plain
from rnnc.backends.source import indent, load, tuple_of
from rnnc.ir import network as ir
from rnnc.runtime.arguments import flags, live_steps
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.recurrence import Call, Recurrence, compiled
from rnnc.runtime.stages import Context, Scans
from rnnc.runtime.state import StateLayout

Express = Callable[[Any, Any, list[Tensor], Any, Any, Any], tuple[Any, Any] | None]
"""(input, state, weights, sequence_length, mask, reset) -> (outputs, state)"""

MAX_STAGES = 200
"""Python takes quadratic time to compile a much longer function."""


class Kind(NamedTuple):
    """The calls that one generated function takes."""

    one_step: bool
    masked: bool
    resets: bool
    all_states: bool
    noisy: bool
    autocast: torch.dtype | None
    backend: str
    precision: str

    def flags(self, stage: Scans) -> tuple[bool, bool, bool, bool]:
        """Those of a Call."""
        return self.masked, self.resets, self.all_states, self.noisy and stage.is_noisy

    def recurrence(self, stage: Scans) -> Recurrence:
        return compiled(Call(stage.digest, self.backend, self.precision, *self.flags(stage), ()))


class ExpressWriter(ABC):
    """All but the recurrent layers, which each kind of device runs in its own way."""

    imports: str
    elsewhere: str
    """The test that a tensor is on another device."""
    absent: str
    present: str
    """How `initial{n}` holds a state."""
    differentiates = False

    def __init__(self, flow: Dataflow, kind: Kind, dtype: torch.dtype) -> None:
        self.flow, self.kind, self.one_step = flow, kind, kind.one_step
        self.objects: list[object] = [dtype]

    def function(self) -> Express:
        body = [*self._check_input(), *self._check_state(), "v0 = v0.contiguous()", *self._flags(), *self._stages()]
        outputs = ", ".join(f"v{slot}" for slot in self.flow.outputs)
        finals = (f"final{n}" for n in range(len(self.flow.state.widths)))
        body.append(f"return ({outputs}), {self._nested(self.flow.state, finals)}")
        names = ", ".join(["dtype", *(f"object{n}" for n in range(1, len(self.objects)))])
        inner = ["def run(v0, state, weights, lengths, mask, reset):", *indent(body), "return run"]
        lines = [f"def make({names}):", *indent(inner)]
        source = "\n".join(["from torch import Tensor, int64, strided", self.imports, *lines])
        run: Express = load(source)["make"](*self.objects)
        return run

    def _object(self, value: object) -> str:
        self.objects.append(value)
        return f"object{len(self.objects) - 1}"

    def _unfit(self, name: str, dtype: str = "dtype") -> str:
        """torch's TensorGuards would be faster, but it aborts the process on a nested tensor."""
        differs = f"{name}.dtype is not {dtype}"
        if self.kind.autocast and dtype == "dtype":
            differs += f" and {name}.dtype is not {self._object(self.kind.autocast)}"
        is_other = f"type({name}) is not Tensor or {differs} or {self.elsewhere.format(name)}"
        is_odd = f"{name}.layout is not strided or {name}.is_nested or {name}.is_neg() or {name}._is_zerotensor()"
        return f"{is_other} or {is_odd}" + f" or {name}.requires_grad" * (not self.differentiates)

    def _check_input(self) -> Iterator[str]:
        flow = self.flow
        axes = ["batch"] if self.one_step else ["batch", "length"] if flow.time_axis else ["length", "batch"]
        yield f"if {self._unfit('v0', 'int64' if flow.ids else 'dtype')}: return None"
        yield "shape = v0.shape"
        yield f"if len(shape) != {len(axes) + (not flow.ids)} or 0 in shape: return None"
        if not flow.ids:
            yield f"if shape[-1] != {flow.input_width}: return None"
        yield from (f"{axis} = shape[{n}]" for n, axis in enumerate(axes))

    def _check_state(self) -> Iterator[str]:
        count = len(self.flow.state.widths)
        yield "if state is None:"
        yield f"    {''.join(f'initial{n} = ' for n in range(count))}{self.absent}"
        yield "else:"
        yield from indent(self._unpack(self.flow.state, "state", iter(range(count))))

    def _flags(self) -> Iterator[str]:
        yield "live = None"
        if self.kind.masked:
            yield f"live = {self._object(live_steps)}(lengths, mask, v0, {self.flow.time_axis}, {self._marker()})"
            yield f"if not {self._object(is_plain)}(live): return None"
            yield "live = live.contiguous()"
        if self.kind.resets:
            lead = "(batch,)" if self.one_step else "(shape[0], shape[1])"
            yield f"reset = {self._object(flags)}(reset, 'reset', {lead}, v0.device)"
            yield f"if not {self._object(is_plain)}(reset): return None"

    def _starts(self, stage: Scans, index: int) -> str:
        """An expression for where a scan starts from zeros."""
        return f"{self._object(stage.starts)}({index}, reset, live).contiguous()"

    def _marker(self) -> str:
        return "None"

    def _unpack(self, layout: StateLayout, name: str, numbers: Iterator[int]) -> Iterator[str]:
        if layout.children is None:
            yield f"if {self._unfit(name)} or {name}.shape != (batch, {layout.tree}): return None"
            yield f"{name} = {name}.contiguous()"
            yield f"initial{next(numbers)} = {self.present.format(name)}"
            return
        parts = [f"{name}_{n}" for n in range(len(layout.children))]
        yield f"if type({name}) is not {self._object(layout.make or tuple)} or len({name}) != {len(parts)}: return None"
        yield f"({tuple_of(parts)}) = {name}"
        for child, part in zip(layout.children, parts, strict=True):
            yield from self._unpack(child, part, numbers)

    def _nested(self, layout: StateLayout, leaves: Iterator[str]) -> str:
        if layout.children is None:
            return next(leaves)
        items = f"({tuple_of(self._nested(child, leaves) for child in layout.children)})"
        return f"tuple.__new__({self._object(layout.make)}, {items})" if layout.make else items

    def _stages(self) -> Iterator[str]:
        if not all(isinstance(stage, Scans) for stage in self.flow.stages):
            context = self._object(Context)
            yield f"context = {context}(weights, [], live, None, False, {self.kind.noisy}, 'auto', 'auto')"
        for stage, (sources, targets, spent) in zip(self.flow.stages, self.flow.wiring, strict=True):
            if isinstance(stage, Scans):
                yield from self._scans(stage, sources, targets)
            elif self.one_step and isinstance(self.flow.layers[targets[0]], ir.Last):
                yield f"v{targets[0]} = v{sources[0]}"
            else:
                values = ", ".join(f"v{slot}" for slot in sources)
                yield f"v{targets[0]} = {self._object(stage)}(context, [{values}])[0].contiguous()"
            yield from (f"del v{slot}" for slot in spent if not self.one_step)

    @abstractmethod
    def _scans(self, stage: Scans, sources: list[int], targets: list[int]) -> Iterator[str]:
        """Statements that read `v{source}`, `initial{n}` and any `live`, and make `v{target}` and `final{n}`."""
