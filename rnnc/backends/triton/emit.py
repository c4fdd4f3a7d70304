"""A planned launch as a Triton source file. Imports no Triton."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from rnnc.backends.source import indent, wrapped
from rnnc.backends.triton.emit_gluon import GluonEmitter
from rnnc.backends.triton.emit_loop import HELPERS, PREAMBLE, RESERVED, SCALARS, LoopEmitter
from rnnc.backends.triton.emit_scan import ScanEmitter
from rnnc.backends.triton.emit_sweep import SweepEmitter
from rnnc.backends.triton.layout import Layout
from rnnc.backends.triton.layout_gluon import GluonLayout
from rnnc.ir.names import Names
from rnnc.passes.launch import Launch
from rnnc.passes.plan import Arithmetic, Device, LoopPlan
from rnnc.passes.plan_registers import plan_registers
from rnnc.passes.plan_tiles import plan_launch, plan_sweep
from rnnc.passes.sweep_rows import sweep_rows


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    source: str
    signature: dict[str, str]
    """Triton's type for each parameter: those of each loop and its `tiles`, then SCALARS, then TOGETHER."""
    layouts: tuple[Layout, ...]
    states: tuple[tuple[int, ...], ...]
    """For each state, the positions of its initial value, its final value, and the flag that the first is given."""

    @property
    def exchanges(self) -> int:
        return max(layout.plan.exchanges for layout in self.layouts)

    @property
    def warps(self) -> int:
        return max(layout.plan.warps for layout in self.layouts)

    @property
    def is_gluon(self) -> bool:
        return self.layouts[0].plan.in_registers

    @property
    def peers(self) -> int:
        """The size of a cluster, or 0."""
        return self.layouts[0].plan.peers

    @property
    def spare_bytes(self) -> int:
        return max(layout.spare_bytes for layout in self.layouts)

    def options(self, together: bool) -> dict[str, int]:
        # Where ptxas cannot avoid a spill, it may cut down to 32 registers, to fit in more programs than there are.
        registers = {"maxnreg": 255} if self.exchanges and not self.is_gluon else {}
        return {
            **registers,
            "num_warps": self.warps,
            "num_stages": 1,
            "launch_cooperative_grid": together and self.exchanges > 0 and not self.peers,
            # Triton 3.9 would otherwise make the addresses for all of a step's wgmma at once, and spill.
            "sched4reg": any(layout.plan.wide for layout in self.layouts),
        }

    def tiles(self, batch: int, processors: int | None) -> list[int]:
        """For each loop, how many tiles of rows get programs of their own. With no `processors`, all do."""
        share = processors // len(self.layouts) if processors and self.exchanges else None
        plans = [layout.plan for layout in self.layouts]
        return [min(p.row_tiles(batch), p.resident(share)) if share else p.row_tiles(batch) for p in plans]

    def programs(self, tiles: list[int]) -> int:
        return sum(count * layout.plan.programs for count, layout in zip(tiles, self.layouts, strict=True))

    def describe(self, batch: int, device: Device) -> list[str]:
        programs = self.programs(self.tiles(batch, device.processors))
        lines = [f"kernel {self.name}: one launch of {programs} program{'s' * (programs > 1)}, {self.warps} warps each"]
        descriptions = [layout.describe() for layout in self.layouts]
        if all(description == descriptions[0] for description in descriptions):
            return lines + descriptions[0]
        return lines + [f"loop {n}: {line}" for n, description in enumerate(descriptions) for line in description]


@dataclass(frozen=True)
class Choice:
    """What to take instead of the planner's cheapest plain plan."""

    gluon: bool = False
    """Weights in registers, where they fit."""
    rank: int = 0


def kernel_for(
    launch: Launch, batch: int, device: Device, arithmetic: Arithmetic, choice: Choice, interpreted: bool = False
) -> Kernel:
    plans = plan_registers(launch.gate_loops, batch, device, arithmetic, choice.rank) if choice.gluon else None
    plans = plans or plan_launch(launch.gate_loops, batch, device, arithmetic, choice.rank)
    return _emit(launch, plans, arithmetic, interpreted)


def sweep_kernels(launch: Launch, arithmetic: Arithmetic, interpreted: bool = False) -> list[Kernel]:
    """Those around the launch's loops. Each serves any batch and length."""
    return [_emit(own, (plan_sweep(*own.gate_loops),), arithmetic, interpreted) for own in sweep_rows(launch)[1]]


@lru_cache(maxsize=1024)
def _emit(launch: Launch, plans: tuple[LoopPlan, ...], arithmetic: Arithmetic, interpreted: bool) -> Kernel:
    layout_of = GluonLayout if plans[0].in_registers else Layout
    pairs = zip(launch.gate_loops, plans, strict=True)
    layouts = tuple(layout_of(loop.by_heads[plan.heads], plan, arithmetic) for loop, plan in pairs)
    names = Names(RESERVED)
    kernel_name = names.fresh(launch.names[0])
    defined: dict[tuple[str, ...], str] = {}
    functions: list[list[str]] = []
    signature: dict[str, str] = {}
    states: list[tuple[int, ...]] = []
    dispatch, start = ["program = tl.program_id(0)"], ""
    for index, (layout, reverse) in enumerate(zip(layouts, launch.reverse, strict=True)):
        kind = GluonEmitter if layout.plan.in_registers else ScanEmitter if layout.plan.scan else LoopEmitter
        emitter = (kind if layout.loop.carries else SweepEmitter)(layout, launch.time_major)
        own = emitter.parameters | ({"scratch": "*u8"} if layout.takes_scratch else {}) | {"tiles": "i32"}
        if (key := (*own, *emitter.body)) not in defined:
            defined[key] = names.fresh(f"{launch.names[index]}_loop")
            parameters = ["program", *own, *SCALARS, "REVERSE: tl.constexpr", "TOGETHER: tl.constexpr"]
            docstring = [f'"""Sequences are {"[T, B, n]" if launch.time_major else "[B, T, n]"}. The plan:', ""]
            docstring += [*layout.describe(), '"""']
            functions.append(
                [
                    f"@{emitter.decorator}",
                    *wrapped(f"def {defined[key]}(", parameters, "):"),
                    *indent(docstring + emitter.body),
                ]
            )
        prefix = f"loop{index}_" if len(layouts) > 1 else ""
        arguments = {prefix + name: type for name, type in own.items()}
        signature |= arguments
        for state in zip(emitter.initial, emitter.final, emitter.given, strict=True):
            states.append(tuple(list(signature).index(prefix + name) for name in state))
        program = f"program - ({start})" if start else "program"
        call = wrapped(f"{defined[key]}(", [program, *arguments, *SCALARS, str(reverse), "TOGETHER"], ")")
        start += f"{' + ' if start else ''}{prefix}tiles * {layout.plan.programs}"
        if len(layouts) == 1:
            dispatch += call
        else:
            branch = "else:" if index == len(layouts) - 1 else f"{'elif' if index else 'if'} program < {start}:"
            dispatch += [branch, *indent(call)]
    signature |= dict.fromkeys(SCALARS, "i32")
    numbers = [f'"{name}"' for name, type in signature.items() if type == "i32"]
    functions.append(
        [
            *wrapped(f"@{emitter.decorator}(do_not_specialize=[", numbers, "])"),
            *wrapped(f"def {kernel_name}(", [*signature, "TOGETHER: tl.constexpr"], "):"),
            *indent(dispatch),
        ]
    )
    code = "\n\n\n".join("\n".join(function) for function in functions)
    header = _header(code, arithmetic, interpreted)
    return Kernel(kernel_name, f"{header}\n\n\n{code}\n", signature | {"TOGETHER": "constexpr"}, layouts, tuple(states))


def _header(code: str, arithmetic: Arithmetic, interpreted: bool) -> str:
    fast = arithmetic.bytes == 2 and not interpreted  # the interpreter has no inline assembly
    statements = "\n".join(line for line in code.split("\n") if not line.lstrip().startswith("#"))
    lines = [*PREAMBLE]
    if "@gluon.jit" in statements:
        lines += ["from triton.experimental import gluon", "from triton.experimental.gluon import language as gl"]
    lines.append("")
    for module, helpers in HELPERS.items():
        used = [name for name in helpers if re.search(rf"(?<![\w.]){name}\(", statements)]
        used = [f"fast_{name} as {name}" if fast and name in ("sigmoid", "tanh") else name for name in used]
        lines += [f"from rnnc.kernels.{module} import {', '.join(used)}"] if used else []
    lines += ["from rnnc.kernels.interpreter import steps as range"] if interpreted else []
    return "\n".join(lines).rstrip()
