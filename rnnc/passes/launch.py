"""What a backend is given: the programs of scans that run side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rnnc.ir.network import Scan
from rnnc.ir.step import Program
from rnnc.passes import Variant, lower
from rnnc.passes.split_gates import GateLoop, split_gates

Slot = tuple[int, str]
"""The index of a program in its launch, and a key of that program."""


@dataclass(frozen=True, eq=False)
class Launch:
    names: tuple[str, ...]
    programs: tuple[Program, ...]
    reverse: tuple[bool, ...]
    """For each program, whether it runs from the last step to the first."""
    time_major: bool

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else 1

    @cached_property
    def inputs(self) -> list[Slot]:
        return [(index, key) for index, program in enumerate(self.programs) for key in program.inputs]

    @cached_property
    def outputs(self) -> list[Slot]:
        """Each program's results, then its final states."""
        return [
            (index, key)
            for index, program in enumerate(self.programs)
            for key in (*program.results, *(state.key for state in program.loop.states))
        ]

    @cached_property
    def gate_loops(self) -> tuple[GateLoop, ...]:
        return tuple(split_gates(program.loop) for program in self.programs)


def launches(scans: Sequence[Scan], variants: Sequence[Variant], time_major: bool) -> tuple[Launch, Launch | None]:
    """The forward launch, and the backward one if the variants have gradients."""
    forward, backward = zip(*(lower(s.cell.step, v) for s, v in zip(scans, variants, strict=True)), strict=True)
    names, reverse = [scan.cell.name for scan in scans], tuple(scan.backward for scan in scans)
    first = Launch(tuple(f"{name}_forward" for name in names), forward, reverse, time_major)
    if backward[0] is None:
        return first, None
    return first, Launch(
        tuple(f"{name}_backward" for name in names), backward, tuple(not r for r in reverse), time_major
    )
