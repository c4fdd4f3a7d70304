"""Where a planned loop keeps things: its kernel's parameters and its scratch memory."""

from dataclasses import dataclass
from functools import cached_property

from rnnc.ir.graph import Node
from rnnc.passes.plan import Arithmetic, LoopPlan, ProductPlan, power_of_two, round_up
from rnnc.passes.split_gates import GateLoop

LINE = 128
"""Bytes. The counter and each region start a cache line of their own."""


@dataclass(frozen=True)
class Region:
    """Scratch through which a value is exchanged: two slots of [rows, depth]."""

    offset: int
    depth: int


@dataclass(frozen=True, eq=False)
class Layout:
    """A kernel takes, in order: `vectors`, a matrix for each product, initial states, writes, final states."""

    loop: GateLoop
    plan: LoopPlan
    arithmetic: Arithmetic

    @cached_property
    def vectors(self) -> list[int]:
        """The indices of the reads that are passed as they are."""
        return [index for index, read in enumerate(self.loop.source.reads) if not read.type.is_matrix]

    @cached_property
    def products(self) -> dict[Node, ProductPlan]:
        return dict(zip(self.loop.products, self.plan.products, strict=True))

    def units(self, width: int) -> int:
        """A width, padded to what the parts own together."""
        return self.plan.parts * self.plan.block(width)

    @cached_property
    def regions(self) -> dict[Node, Region]:
        """For each product and sum that exchanges. Products over the same operands share one."""
        shared: dict[tuple[object, ...], Region] = {}
        regions, end = {}, LINE
        for node in (node for phase in self.loop.phases for node in phase if self.plan.exchanges):
            partials = power_of_two(self.plan.parts) * (2 if node.op == "variance" else 1)
            depth = self.products[node].depth if node.op == "product" else partials
            if (key := (node.op, node.args, depth)) not in shared:
                shared[key] = Region(end, depth)
                end += self._bytes(node, depth)
            regions[node] = shared[key]
        return regions

    @property
    def tile_bytes(self) -> int:
        """Scratch for one tile of rows and one head. At launch it has to be zero."""
        return max((region.offset + self._bytes(n, region.depth) for n, region in self.regions.items()), default=0)

    @property
    def spare_bytes(self) -> int:
        """The shared memory that the loop takes beyond what Triton allocates."""
        return 0

    @property
    def takes_scratch(self) -> bool:
        return self.plan.exchanges > 0 and not self.plan.cluster

    def _bytes(self, node: Node, depth: int) -> int:
        return round_up(2 * self.plan.rows * depth * (self.arithmetic.bytes if node.op == "product" else 4), LINE)

    def describe(self) -> list[str]:
        plan, widest = self.plan, self.loop.widths[0]
        owns = f"{plan.rows} row{'s' * (plan.rows > 1)} by {min(widest, plan.block(widest))} of {widest} units"
        if plan.exchanges:
            where = " in a cluster" * plan.cluster
            lines = [f"a program owns {owns}; {plan.parts} programs{where} exchange {_times(plan.exchanges)} a step"]
        else:
            lines = [f"a program owns {owns}; no exchange"]
        if plan.heads > 1:
            lines.insert(0, f"whole heads run apart, as {plan.heads} loops of {widest} units")
        if plan.scan:
            lines.append(f"the update is linear in the state: a parallel scan takes {plan.scan} steps at once")
        for node, product in self.products.items():
            held = sum(product.held)
            place = (
                f"in registers{' and shared memory' * (product.staged > 0)}"
                if plan.in_registers
                else "on chip"
                if held == product.depth
                else f"{held / product.depth:.0%} on chip, the rest streamed"
            )
            form = (
                "transposed" if product.flip else f"split over {product.split} warps" if product.split > 1 else "plain"
            )
            form = ("wgmma" if plan.wide else form) + f", split over {product.group} programs" * (product.group > 1)
            shape = f"{len(node.args) * node.args[0].type.width} -> {node.attrs[0].gates} x {node.type.width}"
            lines.append(f"product {shape}: {form}, weights {place if held else 'streamed'}")
        return lines


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
