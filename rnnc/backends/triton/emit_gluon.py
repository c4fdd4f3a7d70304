"""The same loop in Gluon, for plans that hold their weights in registers. kernels/gluon_*.py have what differs."""

from collections.abc import Iterable, Iterator

from rnnc.backends.source import tuple_of
from rnnc.backends.triton.emit_loop import LoopEmitter
from rnnc.ir.graph import Node
from rnnc.passes.plan import power_of_two

_LOOKAHEAD = 4
"""How many steps ahead sequences are fetched into L2."""


class GluonEmitter(LoopEmitter):
    decorator = "gluon.jit"

    def _setup(self) -> Iterator[str]:
        plan, layout = self.plan, self.layout
        units = max(block for _, block in plan.blocks)
        run = units // 32 if self.loop.has_sums else 1  # a row that stays in one warp is summed without barriers
        yield f"CELL: gl.constexpr = cell_layout({plan.rows}, {units}, gl.num_warps(), {max(1, run)})"
        if plan.cluster:
            yield f"ring = cluster_ring({layout.tile_bytes})"
        elif plan.exchanges:
            yield f"ring = scratch + program // {plan.parts} * {layout.tile_bytes}"
        yield from super()._setup()
        self.routes: dict[tuple[int, str], str] = {}
        for node in layout.regions:
            if (key := self._published(node)) not in self.routes:
                self.routes[key] = self.names.fresh("way")
                yield f"{self.routes[key]} = route(part, {plan.rows}, {key[0]}, {key[1]}, CELL, {plan.peers})"
        yield from ["await_cluster()"] if plan.cluster else []
        yield from ["turn = gl.to_tensor(0).to(gl.uint32)"] if plan.exchanges else []

    def _along(self, axis: int, size: int) -> str:
        return f"along({axis}, {size}, CELL)"

    def _zeros(self, shape: tuple[int, int]) -> str:
        return f"gl.zeros({shape}, tl.float32, CELL)"

    def _hold(self, node: Node) -> Iterator[str]:
        plan, product, block = self.plan, self.layout.products[node], node.attrs[0]
        width, depth, (down, across) = node.type.width, node.args[0].type.width, self.layout.strides(node)
        owner, matters = f"part // {product.group}" if product.group > 1 else "part", depth
        hop = plan.owned(width) * product.group * across
        units = f"{width} - {owner} * {plan.block(width) * product.group}"
        if plan.by_heads:
            hop, units, matters = hop + plan.owned(depth) * down, str(plan.owned(width)), plan.owned(depth)
        corner = f"{self.packed[node]} + {block.row * down + block.column * across} + {owner} * {hop}"
        form = f"BLOCK={plan.block(width) * product.group}, GATES={block.gates, product.gates, width}, "
        form += f"OPERANDS={len(node.args), product.pitch, depth, matters}, STRIDES={down, across}"
        for index, (name, (start, size)) in enumerate(zip(self.held[node], self._chunks(node), strict=True)):
            yield f"{name} = read_weights({corner}, {units}, {self._start(node)} + {start}, {size}, {form})"
            if not plan.wide:
                yield f"{name} = hold({name}, {product.split}, POLLED={plan.exchanges > 0})"
            elif index < product.staged:
                yield f"{name} = stage({name})"
            else:
                yield f"{name} = hold_wide({name}, {plan.rows})"

    def _start(self, node: Node) -> str:
        """Where this program's share of the inner dimension begins."""
        product = self.layout.products[node]
        return f"part % {product.group} * {sum(product.held)}" if product.group > 1 else "0"

    def _scratch(self) -> Iterator[str]:
        yield from ()

    def _slot(self) -> Iterator[str]:
        yield f"slot = turn % {self.plan.slots} * {self.layout.slot_bytes}"
        yield from self._regions("ring", "slot")

    def _load(self, node: Node, at: str, condition: str = "") -> str:
        loaded = super()._load(node, at, condition)
        return loaded if node.type.boolean else f"as_words({loaded})"

    def _widened(self, node: Node, loaded: str) -> str:
        return loaded if node.type.boolean else f"from_words({loaded}, {self.dtype})"

    def _advanced(self) -> str:
        return "opaque(at + hop)"

    def _prefetch(self) -> Iterator[str]:
        yield from super()._prefetch()
        for node in self.ahead:
            address = self._read_address(node, f"(at + {_LOOKAHEAD} * hop)")
            yield f"prefetch({address}, {self._mask(node)} & (step + {_LOOKAHEAD} < last))"

    def _shared_rows(self, node: Node, lanes: str = "lane") -> str:
        region = self.layout.regions[node]
        return f"{self.shared[region.offset]} + {lanes} * {region.depth}"

    def _exchange(self, phase: list[Node], meanwhile: Iterable[str]) -> Iterator[str]:
        yield from self._publish(phase)
        yield from meanwhile
        if phase is self.loop.phases[0]:
            plan = self.plan
            yield f"recycle(ring, turn, part, {plan.slots}, {self.layout.slot_bytes}, {plan.parts}, {plan.peers})"
            yield "turn += 1"

    def _published(self, node: Node) -> tuple[int, str]:
        """The units and the type of the tiles that a part shares for a product or a sum."""
        return (self.plan.block(node.args[0].type.width), self.dtype) if node.op == "product" else (1, "tl.float32")

    def _share(self, node: Node, places: str, value: str, mask: str = "") -> str:
        way = self.routes[self._published(node)]
        return f"publish({self._shared_rows(node)} + {places}, {value}, {way}, {self.plan.peers}{mask})"

    def _share_gate(self, node: Node, places: str, gate: Node) -> str:
        width, pitch = gate.type.width, self.layout.products[node].pitch
        mask = f", {self.units[width]} < {pitch}" if self.layout.units(width) > pitch else ""
        return self._share(node, places, self._narrowed(gate), mask)

    def _parts(self, node: Node, kinds: int) -> str:
        sizes = f"{power_of_two(self.plan.parts)}, {kinds}, {self.plan.parts}"
        return f"collect_parts({self._shared_rows(node)}, {sizes}, {self.plan.peers})"

    def _product(self, node: Node) -> Iterator[str]:
        plan, product, weights = self.plan, self.layout.products[node], f"({tuple_of(self.held[node])})"
        name = self.writer.bind(node, f"{node.name or 'product'}_{'total' if plan.wide else 'operand'}")
        if plan.exchanges:
            region = self.layout.regions[node]
            sizes = f"{len(node.args) * product.pitch}, {plan.rows}, {region.depth}, DELAY={plan.delay}"
        if plan.wide:
            shares = f"region(ring, slot + {self.layout.shares[node]}, tl.float32)"
            held, count = self.held[node], product.polled
            rounds = tuple_of(f"({tuple_of(held[n : n + count])})" for n in range(0, len(held), count))
            sizes += f", LAST={product.depth - sum(product.held)}"
            yield f"{name} = wide_product({self.shared[region.offset]}, {self._start(node)}, ({rounds}), step, {sizes})"
            form = f"{product.group}, {product.gates}, CELL, DELAY={plan.delay}"
            yield f"{self._gate_names(node)} = wide_gates({name}, {shares}, part, {form})"
            return
        if plan.exchanges:
            yield f"{name} = collect({self.shared[region.offset]}, {weights}, {sizes}, PEERS={plan.peers})"
        else:
            zeros = f"{self._zeros((plan.rows, product.pitch))}.to({self.dtype})"
            operands = [*map(self._narrowed, node.args), *[zeros] * (product.split - len(node.args))]
            yield f"{name} = from_registers(({tuple_of(operands)}))"
        yield f"{self._gate_names(node)} = narrow_product({weights}, {name}, {product.gates}, CELL)"
