"""Plans: how a loop is laid over a GPU. plan_tiles.py and plan_registers.py make them."""

from dataclasses import dataclass

from rnnc.ir.graph import Node

KB = 1024
TAGGED_SLOTS = 3
"""In a Gluon loop's ring of float32. A part that is two steps on has passed a block barrier since it read a slot."""
OWN_SLOTS = 2
"""In the ring that a program keeps to itself, which then needs one block barrier a step."""


@dataclass(frozen=True)
class Device:
    name: str
    capability: int
    processors: int
    shared_bytes: int
    """The most shared memory that one program may use."""

    @property
    def is_hopper(self) -> bool:
        """It has clusters and wgmma. The Gluon loop has been tested on it, and is the default there."""
        return self.capability == 90


TARGETS = {
    f"cuda:{device.capability}": device
    for device in (
        Device("A100", 80, 108, 163 * KB),
        Device("A10", 86, 72, 99 * KB),
        Device("L40S", 89, 142, 99 * KB),
        Device("H100", 90, 132, 227 * KB),
    )
}
"""What to plan for when there is no GPU to ask."""


@dataclass(frozen=True)
class Arithmetic:
    """How products are computed."""

    dtype: str
    ieee: bool = False
    """Exact float32 products, which rules out the tensor cores."""

    @property
    def bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class ProductPlan:
    gates: int
    """Rounded up to a power of two."""
    pitch: int
    """The room that each operand takes in the inner dimension, where they lie end to end."""
    depth: int
    """The inner dimension, with its padding."""
    held: tuple[int, ...]
    """The chunks of the inner dimension whose weights stay on chip. The rest is streamed at every step."""
    stream: int
    """The size of a streamed chunk."""
    flip: bool
    """Whether the weights are the left operand."""
    split: int
    """How many warps share the inner dimension."""
    group: int = 1
    """How many programs share the inner dimension. `held` then covers one's share, for the columns of all."""
    staged: int = 0
    """In a wide plan: how many of the held chunks are in shared memory, since the registers are full."""
    polled: int = 0
    """In a wide plan: how many chunks of the operand are waited for at once."""
    own: bool = False
    """With weights in registers: whether a program's share of the inner dimension is its own units."""
    chains: int = 1
    """How many sums the held chunks are dealt to."""


@dataclass(frozen=True)
class LoopPlan:
    rows: int
    parts: int
    """How many programs work together on a tile of rows. Each owns a block of units in every width."""
    blocks: tuple[tuple[int, int], ...]
    """(width, the size of a program's tile of units)"""
    warps: int
    exchanges: int
    """How often in a step the parts wait for each other."""
    products: tuple[ProductPlan, ...] = ()
    heads: int = 1
    """How many ranges of units run apart, each on `parts` programs. All else is planned for one, as in `by_heads`."""
    scan: int = 0
    """How many steps are taken at once by a parallel scan, if any."""
    in_registers: bool = False
    """Whether weights are held in registers, and parts poll on the data after `delay` cycles."""
    delay: int = 0
    cluster: bool = False
    """Whether the parts are a thread-block cluster, and write to each other's shared memory."""
    wide: bool = False
    """Whether products with weights in registers use wgmma, for 8 rows and more."""
    slots: int = 0
    """The steps that the ring of 16-bit values has room for, where parts poll."""

    @property
    def programs(self) -> int:
        """For one tile of rows."""
        return self.heads * self.parts

    @property
    def peers(self) -> int:
        """The size of the cluster, or 0."""
        return self.parts * self.cluster

    @property
    def form(self) -> str:
        """How parts with weights in registers exchange, in the words of docs/kernels.md."""
        way = "cluster" if self.cluster else "wide" if self.wide else "global" if self.exchanges else "alone"
        return way + " shares" * any(product.group > 1 for product in self.products)

    @property
    def each(self) -> int:
        """How many values of the widest gate a thread has."""
        return max(1, self.rows * self.blocks[0][1] // (32 * self.warps))

    def run(self, has_sums: bool) -> int:
        """The fewest neighbouring units that a thread has. A row that stays in one warp is summed without barriers."""
        return max(1, self.blocks[0][1] // 32 * has_sums)

    def stays(self, has_sums: bool) -> bool:
        """Whether each unit stays in the warp that made its products, which then need no barrier."""
        return not (self.exchanges or has_sums) and all(product.split == 1 for product in self.products)

    def _teams(self, processors: int) -> int:
        """How many sets of parts run at once. A cluster has to fit one group of processors, and the groups differ."""
        return max(1, processors * 7 // 8 // power_of_two(self.parts) if self.cluster else processors // self.parts)

    def resident(self, processors: int) -> int:
        """How many tiles of rows run at once."""
        return max(1, self._teams(processors) // self.heads)

    def block(self, width: int) -> int:
        return dict(self.blocks)[width]

    def columns(self, product: Node) -> int:
        """How many of a product's columns a part owns."""
        return power_of_two(product.attrs[0].gates) * self.block(product.type.width)

    def made(self, node: Node, product: ProductPlan) -> int:
        """How many columns a part makes a share of."""
        return power_of_two(product.group) * self.columns(node)

    def row_tiles(self, batch: int) -> int:
        return ceil_div(batch, self.rows)

    def waves(self, batch: int, processors: int) -> int:
        """How many tiles of rows a processor runs, one after another."""
        tiles = ceil_div(self.row_tiles(batch), self.resident(processors))
        return tiles * ceil_div(self.heads, self._teams(processors))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(a: int) -> int:
    """The least that is at least `a`."""
    return 1 << max(a - 1, 0).bit_length()


def chunks(total: int, largest: int) -> tuple[int, ...]:
    """`total` as a sum of powers of two, since Triton's tiles have no other sizes."""
    rest = total % largest
    return (largest,) * (total // largest) + tuple(1 << n for n in reversed(range(rest.bit_length())) if rest >> n & 1)
