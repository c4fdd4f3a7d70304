"""One planned loop as a Triton function. Imports no Triton."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain
from typing import Any

from rnnc.backends.source import Writer, indent, tuple_of
from rnnc.backends.triton.layout import Layout, Region
from rnnc.ir.graph import Node, walk
from rnnc.ir.names import Names
from rnnc.ir.ops import OPS
from rnnc.passes.plan import ProductPlan, power_of_two
from rnnc.passes.split_gates import COLLECTIVES, Port

HELPERS = {
    "activations": ("expm1", "maximum", "minimum", "relu", "sigmoid", "softplus", "tanh"),
    "exchange": ("arrive", "load_parts", "region", "variance_of_parts", "wait"),
    "gluon_exchange": (
        *("await_cluster", "collect_parts", "join_cluster", "meet", "publish", "recycle", "route", "spare_memory"),
    ),
    "gluon_memory": ("keep",),
    "gluon_product": ("collect", "hold", "narrow_product", "own_gates", "read_weights"),
    "gluon_shares": ("collect_shares", "send_shares"),
    "gluon_tiles": ("along", "cell_layout", "from_words", "load_words", "opaque", "prefetch"),
    "gluon_wide": ("hold_wide", "stage", "wide_product"),
    "scan": ("scan_states",),
    "product": ("gates", "load_operand", "load_weights", "multiply", "stream", "weight_columns"),
}
SCALARS = ("batch", "length", "first", "last")
"""Run-time sizes, and the range of steps that one launch runs."""
RESERVED = (
    *(name for names in HELPERS.values() for name in names),
    *SCALARS,
    *("triton", "tl", "gluon", "gl", "CELL", "program", "tiles", "scratch", "REVERSE", "TOGETHER", "ring", "turn"),
    *("spare", "tag"),
    *("part", "tile", "lane", "rows", "real", "origin", "at", "hop", "step", "more", "slot", "counter", "arrivals"),
)
TRITON_TYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def _plus(offset: int) -> str:
    return f" + {offset}" if offset else ""


class LoopEmitter:
    """`parameters` maps the names of a loop's own parameters to their Triton types, and `body` is its code."""

    decorator = "triton.jit"

    def __init__(self, layout: Layout, time_major: bool) -> None:
        self.layout, self.time_major = layout, time_major
        self.loop, self.plan = layout.loop, layout.plan
        self.names = Names(RESERVED)
        self.nodes = walk(self._roots())
        self.writer = Writer(self.names, self._spelling, self.nodes, self._roots())
        self.dtype = f"tl.{layout.arithmetic.dtype}"
        self.precision = repr("ieee" if layout.arithmetic.ieee else "tf32")
        self.suffix = {width: f"_{width}" if len(self.loop.widths) > 1 else "" for width in self.loop.widths}
        self.units = {width: self.names.fresh(f"units{suffix}") for width, suffix in self.suffix.items()}
        self.owned = {width: self.names.fresh(f"owned{suffix}") for width, suffix in self.suffix.items()}
        self.parameters: dict[str, str] = {}
        self._declare_parameters()
        self.columns: dict[Node, str] = {}
        self.held: dict[Node, list[str]] = {}
        self.shared: dict[Region, str] = {}
        self.ahead: dict[Node, str] = {}
        self.unstored = list(self.loop.stores)
        row_tiles = f"for tile in range(program // {self.plan.parts}, tl.cdiv(batch, {self.plan.rows}), tiles):"
        self.body = [*self._setup(), row_tiles, *indent(self._tile())]

    def _roots(self) -> list[Node]:
        """The values that need a variable."""
        operands = [arg for phase in self.loop.phases for node in phase for arg in node.args]
        return [*self.loop.carries.values(), *(node for _, node in self.loop.stores), *operands]

    def _declare_parameters(self) -> None:
        source, pointer = self.loop.source, f"*{TRITON_TYPES[self.layout.arithmetic.dtype]}"

        def declare(hint: str, type: str) -> str:
            self.parameters[name := self.names.fresh(hint)] = type
            return name

        self.reads = {}
        for index in self.layout.vectors:
            read = source.reads[index]
            type = "*u1" if read.type.boolean else "*fp32" if read in source.wide_reads else pointer
            self.reads[index] = declare(f"{read.name or 'read'}_ptr", type)
        self.packed = {node: declare(f"{node.name or 'product'}_matrix", pointer) for node in self.loop.products}
        self.initial = [declare(f"{state.value.name}_initial", pointer) for state in source.states]
        self.writes = [declare(f"{w.value.name or 'write'}_out", "*fp32" if w.wide else pointer) for w in source.writes]
        self.final = [declare(f"{state.value.name}_final", pointer) for state in source.states]
        self.given = [declare(f"{state.value.name}_given", "i32") for state in source.states]

    def _spelling(self, node: Node) -> str:
        if node.op != "spread":
            return OPS[node.op].triton
        shape = (
            (self.plan.scan or self.plan.rows) if node.type.per_row else 1,
            self.plan.block(node.type.width) if node.type.shape else 1,
        )
        return f"({self._zeros(shape)} + ({{0}}))"

    def _zeros(self, shape: tuple[int, int]) -> str:
        return f"tl.zeros({shape}, tl.float32)"

    def _along(self, axis: int, size: int) -> str:
        return f"tl.arange(0, {size}){'[None, :]' if axis else '[:, None]'}"

    def _in_width(self, width: int) -> str:
        """The test for units that exist, or nothing where all do."""
        end = f"(part + 1) * {self.plan.owned(width)}" if self.plan.by_heads else width
        return "" if self.layout.units(width) == width else f"({self.units[width]} < {end})"

    def _address(self, pointer: str, at: str | None, whole: Node, port: Port, gate: Node) -> str:
        """Of a gate in a sequence, or with no `at` in a state. The tile of offsets is the same at every step."""
        if not gate.type.shape:
            return f"{pointer} + {at} + origin"
        width, units = whole.type.width, self.units[gate.type.width]
        if at is None:
            return f"{pointer}{_plus(port.offset)} + (rows * {width} + {units})"
        return f"{pointer} + {at} * {width}{_plus(port.offset)} + (origin * {width} + {units})"

    def _mask(self, gate: Node) -> str:
        return self.owned[gate.type.width] if gate.type.shape else "real"

    def _setup(self) -> Iterator[str]:
        """What does not depend on the rows: the program's units and its weights."""
        yield f"part = program % {self.plan.parts}"
        for width, units in self.units.items():
            yield f"{units} = part * {self.plan.owned(width)} + {self._along(1, self.plan.block(width))}"
        for node in self.nodes:
            if node.op == "load" and not node.type.per_row:
                pointer = self.reads[node.attrs[0].index]
                if node.type.shape:
                    mask = self._in_width(node.type.width)
                    pointer += f"{_plus(node.attrs[0].offset)} + {self.units[node.type.width]}"
                    pointer += f", {mask[1:-1]}, 0.0" if mask else ""
                yield f"{self.writer.bind(node)} = tl.load({pointer}).to(tl.float32)"
        yield from self.writer.statements(node for node in self.nodes if not node.type.per_row)
        for node, product in self.layout.products.items():
            self.held[node] = [self.names.fresh(f"{node.name or 'product'}_weights") for _ in product.held]
            yield from self._hold(node)

    def _hold(self, node: Node) -> Iterator[str]:
        product, width = self.layout.products[node], node.type.width
        columns = self.columns[node] = self.names.fresh(f"{node.name or 'product'}_columns")
        sizes = f"GATES={product.gates}, BLOCK={self.plan.block(width)}, UNITS={self.layout.units(width)}"
        form = f"DEPTH={product.depth}, FLIP={product.flip}"
        yield f"{columns} = weight_columns({self.packed[node]}, part, {sizes}, {form})"
        for name, (start, size) in zip(self.held[node], self._chunks(node), strict=True):
            yield f"{name} = load_weights({columns}, {start}, {size}, {_form(product)})"

    def _chunks(self, node: Node) -> Iterator[tuple[int, int]]:
        """The start and size of each chunk whose weights are held."""
        held = self.layout.products[node].held
        return zip(accumulate(held, initial=0), held, strict=False)

    def _ready(self, node: Node) -> bool:
        return all(arg in self.writer for arg in node.args)

    def _tile(self) -> Iterator[str]:
        """The whole sequence, for one tile of rows."""
        yield f"lane = {self._along(0, self.plan.rows)}"
        yield f"rows = tile.to(tl.int64) * {self.plan.rows} + lane"
        yield "real = rows < batch"
        yield from self._masks()
        if self.plan.exchanges:
            yield from self._scratch()
        for carry in self.loop.carries:
            yield f"{self.writer.bind(carry)} = {self._initial_state(carry, self._mask(carry))}"
        yield "# A row's place in a sequence is `origin` plus `at`, which moves by `hop` at each step."
        yield self._position("first")
        yield f"hop = {'-batch if REVERSE else batch' if self.time_major else '-1 if REVERSE else 1'}"
        yield from self._first_loads()
        yield "for step in range(first, last):"
        yield from indent(self._step())
        for carry in self.loop.carries:
            yield f"tl.store({self._state_address(self.final, carry)}, {self.writer[carry]}, {self._mask(carry)})"

    def _first_loads(self) -> Iterator[str]:
        sequences = [node for node in self.nodes if node.op == "load" and node.type.per_row]
        self.ahead = {node: self.names.fresh(f"{node.name}_ahead") for node in sequences}
        yield from (f"{name} = {self._load(node, 'at')}" for node, name in self.ahead.items())

    def _masks(self) -> Iterator[str]:
        for width, owned in self.owned.items():
            yield f"{owned} = real & {self._in_width(width)}".removesuffix(" & ")

    def _position(self, step: str) -> str:
        time = f"(length - 1 - {step} if REVERSE else {step}).to(tl.int64)"
        return f"origin, at = rows, {time} * batch" if self.time_major else f"origin, at = rows * length, {time}"

    def _initial_state(self, carry: Node, mask: str) -> str:
        address, given = self._state_address(self.initial, carry), self.given[carry.attrs[0].index]
        return f"tl.load({address}, {mask} & ({given} != 0), 0.0).to(tl.float32)"

    def _state_address(self, pointers: list[str], carry: Node) -> str:
        port = carry.attrs[0]
        return self._address(pointers[port.index], None, self.loop.source.states[port.index].value, port, carry)

    def _scratch(self) -> Iterator[str]:
        base = f"tile.to(tl.int64) * {self.layout.tile_bytes}"
        yield f"counter = region(scratch, {base}, tl.int32)"
        yield "arrivals = 0"
        yield from self._regions(lambda region: f"scratch, {base}")

    def _regions(self, slot: Callable[[Any], str]) -> Iterator[str]:
        """`slot` gives a region's memory, and what its offset counts from."""
        for node, region in self.layout.regions.items():
            if region not in self.shared:
                name = self.shared[region] = self.names.fresh(f"{node.args[0].name or node.op}_shared")
                dtype = self.dtype if node.op == "product" else "tl.float32"
                yield f"{name} = region({slot(region)} + {region.offset}, {dtype})"

    def _read_address(self, node: Node, at: str) -> str:
        port = node.attrs[0]
        return self._address(self.reads[port.index], at, self.loop.source.reads[port.index], port, node)

    def _load(self, node: Node, at: str, condition: str = "") -> str:
        return f"tl.load({self._read_address(node, at)}, {self._mask(node)}{condition}, 0)"

    def _prefetch(self) -> Iterator[str]:
        yield from ["more = step + 1 < last"] if self.ahead else []
        yield from (f"{name} = {self._load(node, '(at + hop)', ' & more')}" for node, name in self.ahead.items())

    def _widened(self, node: Node, loaded: str) -> str:
        return loaded if node.type.boolean else f"{loaded}.to(tl.float32)"

    def _take(self, writer: Writer, loads: Iterable[Node]) -> Iterator[str]:
        yield from (f"{writer.bind(node)} = {self._widened(node, self.ahead[node])}" for node in loads)

    def _step_inputs(self) -> Iterator[str]:
        return self._take(self.writer, self.ahead)

    def _step(self) -> Iterator[str]:
        yield from self._step_inputs()
        prefetch, waits = list(self._prefetch()), self.plan.exchanges or self.plan.in_registers
        yield from self._slot() if waits else prefetch
        for number, phase in enumerate(self.loop.phases):
            yield ""
            yield from self.writer.statements(walk((a for node in phase for a in node.args), self.writer.__contains__))
            if waits:
                yield from self._exchange(phase, chain(prefetch if number == 0 else [], self._whatever_is_ready()))
            yield from self._results(phase)
        yield ""
        yield from self._whatever_is_ready()
        assert not self.unstored
        carries = self.loop.carries
        yield f"{', '.join(self.writer[c] for c in carries)} = {', '.join(self.writer[n] for n in carries.values())}"
        yield f"at = {self._advanced()}"

    def _results(self, phase: list[Node]) -> Iterator[str]:
        for node in phase:
            yield from self.writer.quote(node.span)
            yield from self._product(node) if node.op == "product" else self._reduction(node)

    def _advanced(self) -> str:
        return "at + hop"

    def _slot(self) -> Iterator[str]:
        yield f"slot = step % 2 * {self.plan.rows}"

    def _exchange(self, phase: list[Node], meanwhile: Iterable[str]) -> Iterator[str]:
        yield from self._publish(phase)
        yield "arrive(counter, TOGETHER)"
        yield "# Whatever nobody is waiting for overlaps with the wait."
        yield from meanwhile
        yield f"arrivals += {self.plan.parts}"
        yield "wait(counter, arrivals, TOGETHER)"

    def _whatever_is_ready(self) -> Iterator[str]:
        pointwise = (node for node in self.nodes if node.op not in COLLECTIVES and self._ready(node))
        yield from self.writer.statements(pointwise)
        for port, node in self.unstored:
            if node in self.writer:
                address = self._address(
                    self.writes[port.index], "at", self.loop.source.writes[port.index].value, port, node
                )
                mask = self._mask(node) if node.type.shape else "real & (part == 0)"
                yield f"tl.store({address}, {self.writer[node]}, {mask})"
        self.unstored = [(port, node) for port, node in self.unstored if node not in self.writer]

    def _zero_padded(self, value: str, width: int) -> str:
        """Units past the width hold anything, NaN included, and must not reach a product or a sum."""
        mask = self._in_width(width)
        return f"tl.where({mask[1:-1]}, {value}, 0.0)" if mask else value

    def _narrowed(self, gate: Node) -> str:
        return f"{self._zero_padded(self.writer[gate], gate.type.width)}.to({self.dtype})"

    def _shared_rows(self, node: Node, lanes: str = "lane") -> str:
        region = self.layout.regions[node]
        return f"{self.shared[region]} + slot * {region.depth} + {lanes} * {region.depth}"

    def _publish(self, phase: Iterable[Node]) -> Iterator[str]:
        """Operands go first. Sums are all made before any is stored, so that their shuffles overlap."""
        nodes, stores = {self.layout.regions[node]: node for node in phase}.values(), []
        for node in nodes:
            for index, gate in enumerate(node.args if node.op == "product" else ()):
                places = f"{self.units[gate.type.width]}{_plus(index * self.layout.products[node].pitch)}"
                yield self._share_gate(node, places, gate)
        for node in (node for node in nodes if node.op != "product"):
            own = self.names.fresh("own_sum" if node.op == "sum" else "own_mean")
            value = self._own_sum(node, self.writer[node.args[0]]) if node.op == "sum" else self._own_mean(node)
            yield f"{own} = {value}"
            stores.append(self._share(node, "part", own))
            if node.op == "variance":
                squares = self.names.fresh("own_squares")
                yield f"{squares} = {self._own_squares(node, own)}"
                stores.append(self._share(node, f"{power_of_two(self.plan.parts)} + part", squares))
        yield from stores

    def _share(self, node: Node, places: str, value: str) -> str:
        return f"tl.store({self._shared_rows(node)} + {places}, {value})"

    def _share_gate(self, node: Node, places: str, gate: Node) -> str:
        return self._share(node, places, f"{self.writer[gate]}, {self._mask(gate)}")

    def _parts(self, node: Node, kinds: int) -> str:
        """What all parts shared for a reduction: `kinds` tiles of [rows, parts]."""
        return f"load_parts({self._shared_rows(node)}, {power_of_two(self.plan.parts)}, {kinds})"

    def _own_sum(self, node: Node, value: str) -> str:
        return f"tl.sum({self._zero_padded(value, node.args[0].type.width)}, 1, keep_dims=True)"

    def _own_mean(self, node: Node) -> str:
        width, block = node.args[0].type.width, self.plan.block(node.args[0].type.width)
        count = f"tl.maximum(tl.minimum({width} - part * {block}, {block}), 1)" if self._in_width(width) else block
        return (
            f"{self._own_sum(node, ' + '.join(self.writer[gate] for gate in node.args))} / ({len(node.args)} * {count})"
        )

    def _own_squares(self, node: Node, mean: str) -> str:
        apart = [f"({self.writer[gate]} - {mean})" for gate in node.args]
        return self._own_sum(node, " + ".join(f"{value} * {value}" for value in apart))

    def _reduction(self, node: Node) -> Iterator[str]:
        width, gates = node.args[0].type.width, len(node.args)
        if self.plan.exchanges:
            sizes = f"{self._along(1, power_of_two(self.plan.parts))}, {self.plan.block(width)}, {width}, {gates}"
            value = (
                f"tl.sum({self._parts(node, 1)}[0], 1, keep_dims=True)"
                if node.op == "sum"
                else f"variance_of_parts({self._parts(node, 2)}, {sizes})"
            )
        elif node.op == "sum":
            value = self._own_sum(node, self.writer[node.args[0]])
        else:
            mean = self.names.fresh("mean")
            yield f"{mean} = {self._own_mean(node)}"
            value = f"{self._own_squares(node, mean)} / {gates * width}"
        yield f"{self.writer.bind(node, node.name or node.op)} = {value}"

    def _product(self, node: Node) -> Iterator[str]:
        product, total = self.layout.products[node], self.writer.bind(node, f"{node.name or 'product'}_total")
        if self.plan.exchanges:
            rows = self._shared_rows(node, f"tl.arange(0, {self.plan.rows})")
            operands = [
                f"load_operand({rows}, {start}, {size}, {_form(product)})" for start, size in self._chunks(node)
            ]
        else:
            operands = [self._narrowed(gate) for gate in node.args]
            operands = [f"tl.trans({operand})" if product.flip else operand for operand in operands]
        shape = [self.plan.rows, self.plan.columns(node)]
        shape = shape[::-1] if product.flip else [product.split, *shape] if product.split > 1 else shape
        yield f"{total} = tl.zeros({tuple(shape)}, tl.float32)"
        for operand, weights in zip(operands, self.held[node], strict=True):
            yield f"{total} = multiply({operand}, {weights}, {total}, {product.flip}, {self.precision})"
        if (held := sum(product.held)) < product.depth:
            span = f"{held}, {product.depth}, {product.stream}, {_form(product)}, PRECISION={self.precision}"
            yield f"{total} = stream({rows}, {self.columns[node]}, {total}, {span})"
        yield f"{self._gate_names(node)} = gates({total}, {product.gates}, {_form(product)})"

    def _gate_names(self, node: Node) -> str:
        used = {gate.attrs[0]: gate for gate in self.nodes if gate.op == "gate" and gate.args[0] is node}
        gates = range(self.layout.products[node].gates)
        return tuple_of(self.writer.bind(used[n]) if n in used else self.names.fresh("unused") for n in gates)


def _form(product: ProductPlan) -> str:
    return f"FLIP={product.flip}, SPLIT={product.split}"
