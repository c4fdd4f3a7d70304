"""What the compiler makes of a network for a given GPU, without running anything. Imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rnnc.backends.source import indent
from rnnc.backends.triton.emit import Choice, Kernel, kernel_for, sweep_kernels
from rnnc.backends.triton.emit_bundle import BundleKernel, bundled
from rnnc.ir.network import Network, Scan
from rnnc.ir.printer import format_program
from rnnc.ir.step import INPUT, weight_key
from rnnc.passes import Variant
from rnnc.passes.launch import Launch, launches
from rnnc.passes.pair_directions import scan_groups
from rnnc.passes.plan import TARGETS, Arithmetic, Device
from rnnc.passes.split_gates import Unplannable
from rnnc.passes.split_loops import split_loops
from rnnc.summary import launch_title


@dataclass(frozen=True)
class Setting:
    """The kind of call to plan for."""

    device: Device = TARGETS["cuda:90"]
    batch: int = 32
    arithmetic: Arithmetic = field(default_factory=lambda: Arithmetic("float32"))
    masked: bool = False
    training: bool = False
    gluon: bool | None = None
    """None does as `backend="auto"`."""

    def takes_gluon(self, device: Device) -> bool:
        return device.is_hopper if self.gluon is None else self.gluon

    def variant(self, scan: Scan) -> Variant:
        gradients = frozenset([INPUT, *map(weight_key, range(len(scan.weights)))])
        return Variant(masked=self.masked, noisy=self.training, gradients=gradients if self.training else None)


@dataclass(frozen=True)
class Entry:
    title: str
    launch: Launch
    kernel: Kernel | Unplannable


class Listing:
    def __init__(self, network: Network, setting: Setting) -> None:
        self.setting = setting
        self.entries: list[Entry] = []
        planned: dict[tuple[object, ...], list[tuple[Launch, Kernel | Unplannable]]] = {}
        for scans in scan_groups(split_loops(network)[0]):
            if (key := tuple((scan.cell, scan.backward) for scan in scans)) not in planned:
                pair = launches(scans, [setting.variant(scan) for scan in scans], network.time_major)
                planned[key] = [(launch, self._plan(launch)) for launch in pair if launch]
            self.entries += [Entry(launch_title(scans), *pair) for pair in planned[key]]

    def _plan(self, launch: Launch) -> Kernel | Unplannable:
        setting, device = self.setting, self.setting.device
        try:
            return kernel_for(launch, setting.batch, device, setting.arithmetic, Choice(setting.takes_gluon(device)))
        except Unplannable as error:
            return error

    def kernels(self) -> dict[str, Kernel | BundleKernel]:
        """The distinct kernels, by file name: the loops, and then the sweeps and bundles around them."""
        loops = {entry.launch: entry.kernel for entry in self.entries if isinstance(entry.kernel, Kernel)}
        ways = [way for launch in loops for way in bundled(launch, self.setting.arithmetic)]
        sweeps = [kernel for launch in loops for kernel in sweep_kernels(launch, self.setting.arithmetic)]
        kernels: list[Kernel | BundleKernel] = [
            *loops.values(),
            *sweeps,
            *(kernel for way in ways for kernel in way.kernels),
        ]
        distinct = {kernel.source: kernel for kernel in kernels}
        return {f"{number}_{kernel.name}.py": kernel for number, kernel in enumerate(distinct.values())}

    def plan(self) -> str:
        return "\n".join(self._plan_lines())

    def _plan_lines(self) -> Iterator[str]:
        setting = self.setting
        device = setting.device
        yield f"plan for cuda:{device.capability} ({device.name}), batch {setting.batch}, {setting.arithmetic.dtype}:"
        for entry in self.entries:
            if isinstance(entry.kernel, Kernel):
                lines = entry.kernel.describe(setting.batch, device)
            else:
                lines = [f"runs on the PyTorch backend, because {entry.kernel}"]
            yield from indent([entry.title, *indent(lines)])

    def ir(self) -> str:
        return "\n\n".join(
            f"# {entry.title}: {name}\n{format_program(program)}"
            for entry in self.entries
            for name, program in zip(entry.launch.names, entry.launch.programs, strict=True)
        )
