"""The short cut on a CPU, which calls the native loops with addresses. Weights have to be contiguous float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rnnc.backends.cpu.run import CpuRunner, NativeLoop
from rnnc.ir.step import INPUT, LIVE, OUTPUT, weight_key
from rnnc.runtime.dataflow import Dataflow
from rnnc.runtime.express import Express, ExpressWriter, Kind, recurrence_for
from rnnc.runtime.stages import Scans


def cpu_express(flow: Dataflow, kind: Kind, frozen: list[Tensor] | None) -> Express | None:
    """With `frozen` weights, they are packed now. None if some layer needs PyTorch around its loop."""
    loops = {}
    for stage in flow.stages:
        if isinstance(stage, Scans):
            runners = recurrence_for(stage, kind, "cpu", "auto").forward.runners
            runner, _ = runners.get("cpu", "auto", torch.empty((1, 1), dtype=torch.float32, device="cpu"))
            if not isinstance(runner, CpuRunner) or not all(map(_is_all_native, runner.loops)):
                return None
            loops[stage] = runner.loops
    return _Writer(flow, loops, kind, frozen).function()


def _is_all_native(loop: NativeLoop) -> bool:
    program = loop.host_program
    return not any(node.args for node in program.before) and [w.value for w in program.loop.writes] == [
        program.results[OUTPUT]
    ]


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
        keys, width = [node.attrs[0] for node in loop.layout.inputs], loop.write_widths[0]
        if self.one_step:
            yield f"v{target} = empty((batch, {width}), ({width}, 1), dtype)"
        else:
            yield f"v{target} = fresh(shape[0], shape[1], {width})"
        for n, size in zip(states, loop.state_widths, strict=True):
            yield f"final{n} = empty((batch, {size}), ({size}, 1), dtype)"
        sequences = {INPUT: f"v{source}.data_ptr()", LIVE: "live.data_ptr()"}
        weight, packed = "weights[{}].data_ptr()", 0
        if self.frozen is not None:
            tensor = loop.pack([None if key in sequences else self.frozen[positions[key]] for key in keys])
            weight, packed = "0", f"{self._object(tensor)}.data_ptr()"  # type: ignore[assignment]
        pointers = [sequences.get(key) or weight.format(positions[key]) for key in keys]
        pointers += [
            *(f"initial{n}" for n in states),
            f"v{target}.data_ptr()",
            *(f"final{n}.data_ptr()" for n in states),
        ]
        length = 1 if self.one_step else "length"
        yield f"schedule = {self._object(loop.schedule)}(batch, {length}, get_num_threads(), {self.frozen is not None})"
        yield f"if schedule.native({self._object(loop.words)}({', '.join(pointers)}, {packed}) + schedule.sizes):"
        yield "    raise MemoryError('rnnc could not allocate scratch memory')"
