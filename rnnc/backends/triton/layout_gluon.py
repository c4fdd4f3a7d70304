"""Where a Gluon loop keeps what its threads pass to each other. kernels/gluon_memory.py says how they wait for it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from rnnc.backends.triton.layout import LINE, Layout, Region
from rnnc.ir.graph import Node, locate
from rnnc.passes.plan import OWN_SLOTS, TAGGED_SLOTS, power_of_two, round_up


@dataclass(frozen=True)
class Ring:
    start: int
    slots: int
    slot_bytes: int

    @property
    def end(self) -> int:
        return self.start + self.slots * self.slot_bytes


@dataclass(frozen=True)
class RingRegion(Region):
    """At `offset` in each slot of a ring: `wiped` or `tagged` for other programs' 16 bits or float32, or `own`."""

    ring: str
    size: int


class GluonLayout(Layout):
    @cached_property
    def regions(self) -> dict[Node, RingRegion]:  # type: ignore[override]
        """For operands, and for sums that exchange. Products over the same operands share one."""
        found: dict[object, RingRegion] = {}
        regions = {}
        for node, ring, depth, size in self._needs():
            if (key := (node.op, node.args, ring, depth)) not in found:
                found[key] = _after(found.values(), ring, depth, self.plan.rows * depth * size)
            regions[node] = found[key]
        return regions

    def _needs(self) -> Iterator[tuple[Node, str, int, int]]:
        plan, size = self.plan, self.arithmetic.bytes
        for node in (node for phase in self.loop.phases for node in phase):
            if product := self.products.get(node):
                skew = (product.own or plan.cluster) * LINE // 2 // size  # so that two rows are in different banks
                ring = "own" if product.own else "tagged" if size == 4 else "wiped"
                yield node, ring, product.depth + skew, size
            elif plan.exchanges:
                yield node, "tagged", power_of_two(plan.parts) * (2 if node.op == "variance" else 1), 4

    @cached_property
    def shares(self) -> dict[Node, RingRegion]:
        """Where the programs that split a product's inner dimension trade their results."""
        plan, shares = self.plan, dict[Node, RingRegion]()
        for node, product in self.products.items():
            if product.group > 1:
                depth = (1 if plan.cluster else plan.parts) * product.group * plan.columns(node)
                shares[node] = _after(
                    [*self.regions.values(), *shares.values()], "tagged", depth, 4 * plan.rows * depth
                )
        return shares

    @cached_property
    def rings(self) -> dict[str, Ring]:
        """Those in one memory lie end to end."""
        regions = [*self.regions.values(), *self.shares.values()]
        wiped = Ring(0, self.plan.slots, _filled(regions, "wiped"))
        tagged = Ring(wiped.end, TAGGED_SLOTS, _filled(regions, "tagged"))
        own = Ring(tagged.end if self.plan.cluster else 0, OWN_SLOTS, _filled(regions, "own"))
        return {"wiped": wiped, "tagged": tagged, "own": own}

    @property
    def tile_bytes(self) -> int:
        """What other programs write to, for one tile of rows and one head. It starts as all ones."""
        return self.rings["tagged"].end

    @property
    def spare_bytes(self) -> int:
        return self.rings["own"].end

    def strides(self, product: Node) -> tuple[int, int]:
        """Of the matrix, which the kernel reads in place: a weight is contiguous, or else its transpose is."""
        matrix = self.loop.source.reads[product.attrs[0].read]
        rows, columns = matrix.type.shape
        return (1, rows) if locate(matrix, 0, 0, rows, columns)[3] else (columns, 1)


def _filled(regions: Iterable[RingRegion], ring: str) -> int:
    """The bytes that these take in a slot of `ring`."""
    return sum(region.size for region in set(regions) if region.ring == ring)


def _after(others: Iterable[RingRegion], ring: str, depth: int, size: int) -> RingRegion:
    return RingRegion(_filled(others, ring), depth, ring, round_up(size, LINE))
