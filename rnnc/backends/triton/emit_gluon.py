"""The same loop in Gluon, for plans that hold their weights in registers. kernels/gluon_*.py have what differs."""

from collections.abc import Iterable, Iterator

from rnnc.backends.source import tuple_of
from rnnc.backends.triton.emit_loop import LoopEmitter
from rnnc.backends.triton.layout_gluon import GluonLayout, RingRegion
from rnnc.ir.graph import Node, walk
from rnnc.passes.early_work import early_work
from rnnc.passes.plan import TAGGED_SLOTS, power_of_two

_LOOKAHEAD = 4
"""How many steps ahead sequences are fetched into L2."""
_MEANWHILE = 200
"""About how many cycles of a delay are spent on the work that nobody waits for."""
_EARLY_EACH = 2
"""With more values of a gate in each thread, there are no registers for work done a step early."""


class GluonEmitter(LoopEmitter):
    decorator = "gluon.jit"
    layout: GluonLayout

    def _setup(self) -> Iterator[str]:
        plan, layout = self.plan, self.layout
        units, run = max(block for _, block in plan.blocks), plan.run(self.loop.has_sums)
        least = plan.warps if plan.stays(self.loop.has_sums) else 1
        yield f"CELL: gl.constexpr = cell_layout({plan.rows}, {units}, gl.num_warps(), {run}, {least})"
        yield from [f"spare = spare_memory({layout.spare_bytes})"] if layout.spare_bytes else []
        if plan.cluster:
            yield from ["ring = spare", f"join_cluster(ring, {layout.tile_bytes}, {plan.peers})"]
        elif plan.exchanges:
            yield f"ring = scratch + program // {plan.parts} * {layout.tile_bytes}"
        yield from super()._setup()
        self.totals: dict[Node, str] = {}
        self.sent: list[Node] = []
        self.parts: dict[Node, list[str]] = {}
        self.routes: dict[tuple[int, str], str] = {}
        for node, region in layout.regions.items():
            if region.ring != "own" and (key := self._published(node)) not in self.routes:
                self.routes[key] = self.names.fresh("way")
                yield f"{self.routes[key]} = route(part, {plan.rows}, {key[0]}, {key[1]}, CELL, {plan.peers})"
        yield from ["await_cluster()"] if plan.cluster else []
        yield "turn = gl.to_tensor(0).to(gl.uint32)"

    def _along(self, axis: int, size: int) -> str:
        return f"along({axis}, {size}, CELL)"

    def _zeros(self, shape: tuple[int, int]) -> str:
        return f"gl.zeros({shape}, tl.float32, CELL)"

    def _hold(self, node: Node) -> Iterator[str]:
        plan, product, block = self.plan, self.layout.products[node], node.attrs[0]
        width, depth, (down, across) = node.type.width, node.args[0].type.width, self.layout.strides(node)
        made = plan.block(width) * power_of_two(product.group)
        column = f"part // {product.group} * {made}" if product.group > 1 else f"part * {plan.block(width)}"
        row = f"part * {plan.block(depth)}" if product.own else "0"
        corner = f"{self.packed[node]} + ({block.row} + {row}) * {down} + ({block.column} + {column}) * {across}"
        corner += self._from_head(0, depth * down + width * across)
        sizes = f"{width} - {column}, {depth} - {row}"
        form = f"BLOCK={made}, GATES={block.gates, product.gates, plan.heads * width}, "
        form += f"OPERANDS={len(node.args), product.pitch, plan.heads * depth}, STRIDES={down, across}"
        for index, (name, (start, size)) in enumerate(zip(self.held[node], self._chunks(node), strict=True)):
            yield f"{name} = read_weights({corner}, {sizes}, {self._start(node)} + {start}, {size}, {form})"
            if not plan.wide:
                yield f"{name} = hold({name}, {product.split})"
            elif index < product.staged:
                yield f"{name} = stage({name})"
            else:
                yield f"{name} = hold_wide({name}, {plan.rows})"

    def _start(self, node: Node) -> str:
        """Where this program's share of the inner dimension begins, in the operand as it finds it."""
        product = self.layout.products[node]
        return f"part % {product.group} * {sum(product.held)}" if product.group > 1 and not product.own else "0"

    def _scratch(self) -> Iterator[str]:
        yield from ()

    def _slot_of(self, region: RingRegion) -> str:
        ring = self.layout.rings[region.ring]
        return f"{'spare' if region.ring == 'own' else 'ring'}, turn % {ring.slots} * {ring.slot_bytes} + {ring.start}"

    def _slot(self) -> Iterator[str]:
        yield f"tag = turn // {TAGGED_SLOTS} % 2"
        yield from self._regions(self._slot_of)
        for node, region in self.layout.shares.items():
            name = self.shared[region] = self.names.fresh(f"{node.name or 'product'}_shares")
            yield f"{name} = region({self._slot_of(region)} + {region.offset}, tl.float32)"

    def _load(self, node: Node, at: str, condition: str = "") -> str:
        return f"load_words({self._read_address(node, at)}, {self._mask(node)}{condition})"

    def _widened(self, node: Node, loaded: str) -> str:
        return f"from_words({loaded}, {'tl.int1' if node.type.boolean else self.dtype})"

    def _advanced(self) -> str:
        return "opaque(at + hop)"

    def _first_loads(self) -> Iterator[str]:
        yield from super()._first_loads()
        self.early = early_work(self.loop) if self.plan.each <= _EARLY_EACH else []
        self.urgent, writer = set(walk(self.loop.phases[0])), self.writer.fork()
        loads = [node for node in self.early if node.op == "load"]
        self.early_lines = [*self._take(writer, loads), *writer.statements(self.early)]
        wanted = {*self._roots(), *(arg for node in self.nodes if node not in self.early for arg in node.args)}
        self.carried = {node: self.names.fresh(f"{node.name or 'v'}_early") for node in self.early if node in wanted}
        self.early_lines += [f"{name} = {writer[node]}" for node, name in self.carried.items()]
        self.nodes = [node for node in self.nodes if node not in self.early or node in self.carried]
        yield from self.early_lines
        yield from (f"{self.ahead[node]} = {self._load(node, '(at + hop)', ' & (first + 1 < last)')}" for node in loads)

    def _step_inputs(self) -> Iterator[str]:
        yield from self._take(
            self.writer, [node for node in self.ahead if node in self.urgent and node not in self.early]
        )
        yield from (f"{self.writer.bind(node)} = {name}" for node, name in self.carried.items())

    def _prefetch(self) -> Iterator[str]:
        """What came is used just before it is loaded again, which gives each load a whole step."""
        yield from self._take(self.writer, [node for node in self.ahead if node not in self.urgent])
        yield from self.early_lines
        for node, name in self.ahead.items():
            steps = 2 if node in self.early else 1
            yield f"{name} = {self._load(node, f'(at + {steps} * hop)', f' & (step + {steps} < last)')}"

    def _look_ahead(self) -> Iterator[str]:
        for node in self.ahead:
            address = self._read_address(node, f"(at + {_LOOKAHEAD} * hop)")
            yield f"prefetch({address}, {self._mask(node)} & (step + {_LOOKAHEAD} < last))"

    def _shared_rows(self, node: Node, lanes: str = "lane") -> str:
        region = self.layout.regions[node]
        return f"{self.shared[region]} + {lanes} * {region.depth}"

    def _exchange(self, phase: list[Node], meanwhile: Iterable[str]) -> Iterator[str]:
        """Everything that others wait for comes first, and products of the program's own units are part of that."""
        plan, products, wiped = self.plan, self.layout.products, self.layout.rings["wiped"]
        own = [node for node in phase if node in products and products[node].own]
        yield from self._publish([node for node in phase if node not in own and plan.exchanges])
        for node in {self.layout.regions[node]: node for node in own}.values():
            for index, gate in enumerate(node.args):
                places = f"{index * products[node].pitch} + {self._along(1, products[node].pitch)}"
                yield f"keep({self._shared_rows(node)} + {places}, {self._narrowed(gate)})"
        yield from ["meet()"] if own else []
        for node in own:
            yield from self._multiply(node)
        yield from meanwhile
        yield from self._look_ahead() if phase is self.loop.phases[-1] else []
        if phase is self.loop.phases[0]:
            if wiped.slot_bytes:
                yield f"recycle(ring, turn, part, {wiped.slots}, {wiped.slot_bytes}, {plan.parts}, {plan.peers})"
            yield from ["meet()"] if plan.exchanges and (wiped.slot_bytes or not own) else []
            yield "turn += 1"

    def _published(self, node: Node) -> tuple[int, str]:
        """The units and the type of the tiles that a part shares for a product or a sum."""
        return (self.plan.block(node.args[0].type.width), self.dtype) if node.op == "product" else (1, "tl.float32")

    def _share(self, node: Node, places: str, value: str, mask: str = "") -> str:
        way = self.routes[self._published(node)]
        return f"publish({self._shared_rows(node)} + {places}, {value}, {way}, tag, {self.plan.peers}{mask})"

    def _share_gate(self, node: Node, places: str, gate: Node) -> str:
        width, pitch = gate.type.width, self.layout.products[node].pitch
        mask = f", {self.units[width]} < {pitch}" if self.layout.units(width) > pitch else ""
        return self._share(node, places, self._narrowed(gate), mask)

    def _results(self, phase: list[Node]) -> Iterator[str]:
        """A poll is a round trip, so sums are collected together, and only once one of them is needed."""
        if not self.plan.exchanges:
            yield from super()._results(phase)
            return
        yield from super()._results([node for node in phase if node.op == "product"])
        self.sent += [node for node in phase if node.op != "product"]
        later = self.loop.phases[self.loop.phases.index(phase) + 1 :]
        if self.sent and not (later and set(walk(later[0])).isdisjoint(self.sent)):
            starts, parts = dict[str, str](), power_of_two(self.plan.parts)
            for node in self.sent:
                self.parts[node] = [self.names.fresh(f"{node.op}_parts") for _ in range(1 + (node.op == "variance"))]
                starts |= {name: f"{self._shared_rows(node)} + {n * parts}" for n, name in enumerate(self.parts[node])}
            sizes = f"{parts}, {self.plan.parts}, {self.plan.peers}"
            yield f"{tuple_of(starts)} = collect_parts(({tuple_of(starts.values())}), tag, {sizes})"
            yield from super()._results(self.sent)
            self.sent = []

    def _parts(self, node: Node, kinds: int) -> str:
        return f"({tuple_of(self.parts[node])})"

    def _delay(self, node: Node) -> int:
        return max(0, self.plan.delay - _MEANWHILE * (node in self.loop.phases[0]))

    def _multiply(self, node: Node) -> Iterator[str]:
        plan, product, region, held = self.plan, self.layout.products[node], self.layout.regions[node], self.held[node]
        total = self.totals[node] = self.names.fresh(f"{node.name or 'product'}_total")
        sizes = f"tag, {len(node.args) * product.pitch}, {plan.rows}, {region.depth}"
        if plan.wide:
            count = product.polled
            rounds = tuple_of(f"({tuple_of(held[n : n + count])})" for n in range(0, len(held), count))
            sizes += f", LAST={product.depth - sum(product.held)}, DELAY={self._delay(node)}"
            yield f"{total} = wide_product({self.shared[region]}, {self._start(node)}, ({rounds}), step, {sizes})"
        else:
            weights, operand = f"({tuple_of(held)})", self.names.fresh(f"{node.name or 'product'}_operand")
            sizes += ", DELAY=0, PEERS=1" if product.own else f", DELAY={self._delay(node)}, PEERS={plan.peers}"
            yield f"{operand} = collect({self.shared[region]}, {weights}, {sizes})"
            yield f"{total} = narrow_product({weights}, {operand}, CHAINS={product.chains})"
        if product.group > 1:
            form = f"{power_of_two(product.group)}, {product.group}, {product.gates}, CELL, {plan.peers}"
            yield f"send_shares({total}, {self.shared[self.layout.shares[node]]}, part, tag, {form})"

    def _product(self, node: Node) -> Iterator[str]:
        plan, product = self.plan, self.layout.products[node]
        if not product.own:
            yield from self._multiply(node)
        if product.group > 1:
            shape = power_of_two(product.group), plan.rows, plan.block(node.type.width), product.gates
            delay = self._delay(node) if product.own else plan.delay
            form = f"{shape}, {product.group}, CELL, DELAY={delay}, PEERS={plan.peers}"
            gates = f"collect_shares({self.shared[self.layout.shares[node]]}, part, tag, {form})"
        else:
            gates = f"own_gates({self.totals[node]}, {product.gates}, CELL)"
        yield f"{self._gate_names(node)} = {gates}"
