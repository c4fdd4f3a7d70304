"""The short cut on a CPU, which calls the native loops with addresses. Weights have to be contiguous float32."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from rnnc.backends.cpu.run import CpuRunner, NativeLoop
from rnnc.backends.torch.run import evaluate
from rnnc.ir.ops import SUMS
from rnnc.ir.step import INPUT, LIVE, OUTPUT, RESET, weight_key
from rnnc.passes import Variant
from rnnc.passes.launch import launches
from rnnc.passes.split_gates import Unplannable
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.express import Express, ExpressWriter, Kind
from rnnc.runtime.stages import Scans


def cpu_express(flow: Dataflow, kind: Kind, frozen: list[Tensor] | None) -> Express | None:
    """With `frozen` weights, they are packed now. None if some layer needs PyTorch around its loop."""
    if kind.all_states or kind.noisy:
        return None
    loops = {}
    for stage in flow.stages:
        if isinstance(stage, Scans):
            native = (runner for runner in _runners(stage, kind) if _is_all_native(runner, frozen is not None))
            if (runner := next(native, None)) is None:
                return None
            loops[stage] = runner.loops
    return _Writer(flow, loops, kind, frozen).function()


def _runners(stage: Scans, kind: Kind) -> Iterator[CpuRunner]:
    """The one that other calls use too, and one that keeps norms in the loop, and for a single step products too."""
    runners = kind.recurrence(stage).forward.runners
    runner, _ = runners.get(kind.backend, kind.precision, torch.empty((1, 1), dtype=torch.float32, device="cpu"))
    if isinstance(runner, CpuRunner):
        yield runner
    variant = Variant(kind.masked, kind.resets, stays=SUMS | {"matmul"} if kind.one_step else SUMS)
    with suppress(Unplannable):
        yield CpuRunner(launches(stage.scans, [variant] * len(stage.scans), not stage.time_axis)[0])


def _is_all_native(runner: CpuRunner, frozen: bool) -> bool:
    return all(
        not any(node.args and (node.type.per_row or not frozen) for node in program.before)
        and [write.value for write in program.loop.writes] == [program.results[OUTPUT]]
        for program in (loop.host_program for loop in runner.loops)
    )


def _pack(loop: NativeLoop, weights: Mapping[str, Tensor]) -> Tensor:
    values = evaluate([node for node in loop.layout.inputs if not node.type.per_row], weights)
    return loop.pack([values.get(node) for node in loop.layout.inputs])


class _Writer(ExpressWriter):
    imports = "from torch import get_num_threads\nfrom rnnc.backends.cpu.buffers import empty_strided as empty, fresh"
    elsewhere, absent, present = "not {}.is_cpu", "0", "{}.data_ptr()"

    def __init__(self, flow: Dataflow, loops: dict[Scans, list[NativeLoop]], kind: Kind, frozen: list[Tensor] | None):
        super().__init__(flow, kind, torch.float32)
        self.loops, self.frozen = loops, frozen

    def _scans(self, stage: Scans, sources: list[int], targets: list[int]) -> Iterator[str]:
        for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
            yield from self._scan(stage, index, source, target)

    def _scan(self, stage: Scans, index: int, source: int, target: int) -> Iterator[str]:
        loop, states = self.loops[stage][index], stage.states[index]
        positions = {weight_key(n): position for n, position in enumerate(stage.weights[index])}
        width = loop.write_widths[0]
        if self.one_step:
            yield f"v{target} = empty((batch, {width}), ({width}, 1), dtype)"
        else:
            yield f"v{target} = fresh(shape[0], shape[1], {width})"
        for n, size in zip(states, loop.state_widths, strict=True):
            yield f"final{n} = empty((batch, {size}), ({size}, 1), dtype)"
        if self.kind.resets:
            yield f"starts = {self._starts(stage, index)}"
        tensors, packed = {INPUT: f"v{source}", LIVE: "live", RESET: "starts"}, "0"
        if self.frozen is None:
            tensors |= {key: f"weights[{position}]" for key, position in positions.items()}
        else:
            packed = f"{self._object(_pack(loop, {key: self.frozen[n] for key, n in positions.items()}))}.data_ptr()"
        names = (None if node.args else tensors.get(node.attrs[0]) for node in loop.layout.inputs)
        pointers = [f"{name}.data_ptr()" if name else "0" for name in names]
        pointers += [
            *(f"initial{n}" for n in states),
            f"v{target}.data_ptr()",
            *(f"final{n}.data_ptr()" for n in states),
        ]
        length = 1 if self.one_step else "length"
        yield f"schedule = {self._object(loop.schedule)}(batch, {length}, get_num_threads(), {self.frozen is not None})"
        yield f"if schedule.native({self._object(loop.words)}({', '.join(pointers)}, {packed}) + schedule.sizes):"
        yield "    raise MemoryError('rnnc could not allocate scratch memory')"
