"""The same loop in Gluon, for plans that hold their weights in registers. kernels/gluon.py has what differs."""

from collections.abc import Iterable, Iterator

from rnnc.backends.source import tuple_of
from rnnc.backends.triton.emit_loop import LoopEmitter
from rnnc.ir.graph import Node


class GluonEmitter(LoopEmitter):
    decorator = "gluon.jit"

    def _setup(self) -> Iterator[str]:
        plan = self.plan
        units = max(block for _, block in plan.blocks)
        yield f"CELL: gl.constexpr = cell_layout({plan.rows}, {units}, gl.num_warps(), {plan.exchanges > 0})"
        yield from super()._setup()

    def _along(self, axis: int, size: int) -> str:
        return f"along({axis}, {size}, CELL)"

    def _zeros(self, shape: tuple[int, int]) -> str:
        return f"gl.zeros({shape}, tl.float32, CELL)"

    def _hold(self, node: Node) -> Iterator[str]:
        product, width = self.layout.products[node], node.type.width
        block = self.plan.block(width)
        sizes = f"GATES={product.gates}, BLOCK={block}, UNITS={self.layout.units(width)}, DEPTH={product.depth}"
        for name, (start, size) in zip(self.held[node], self._chunks(node), strict=True):
            corner = f"{self.packed[node]} + part * {block * product.depth} + {start}"
            yield f"{name} = hold_weights({corner}, {size}, {sizes}, SPLIT={product.split})"

    def _scratch(self) -> Iterator[str]:
        yield from ()

    def _slot(self) -> str:
        return f"slot = scratch + (tile.to(tl.int64) * length + step) * {self.layout.tile_bytes // 2}"

    def _exchange(self, phase: Iterable[Node], meanwhile: Iterable[str]) -> Iterator[str]:
        for region, node in {self.layout.regions[node]: node for node in phase}.items():
            for index, gate in enumerate(node.args):
                start = region.offset // 2 + index * self.layout.products[node].pitch
                places = f"slot + {start} + (lane * {region.depth} + {self.units[gate.type.width]})"
                yield f"publish({places}, {self._narrowed(gate)})"
        yield from meanwhile

    def _product(self, node: Node) -> Iterator[str]:
        product, shares = self.layout.products[node], self.writer.bind(node, f"{node.name or 'product'}_shares")
        if self.plan.exchanges:
            region, form = (
                self.layout.regions[node],
                f"ROWS={self.plan.rows}, DEPTH={product.depth}, SPLIT={product.split}",
            )
            operands = [
                f"collect(slot + {region.offset // 2 + start}, {size}, {form}, DELAY={0 if start else self.plan.delay})"
                for start, size in self._chunks(node)
            ]
        else:
            padding = [f"{self._zeros((self.plan.rows, product.pitch))}.to({self.dtype})"] * (
                product.split - len(node.args)
            )
            operands = [f"from_registers(({tuple_of([*map(self._narrowed, node.args), *padding])}))"]
        yield f"{shares} = no_shares({product.split}, {self.plan.columns(node)}, {self.plan.rows})"
        for operand, weights in zip(operands, self.held[node], strict=True):
            yield f"{shares} = add_product({shares}, {weights}, {operand})"
        yield f"{self._gate_names(node)} = to_gates({shares}, {product.gates}, CELL)"
