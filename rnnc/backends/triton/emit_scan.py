"""A loop that is linear in its states, as a parallel scan. A tile is then many steps of one row."""

from collections.abc import Iterator

from rnnc.backends.source import indent
from rnnc.backends.triton.emit_loop import LoopEmitter
from rnnc.ir.graph import Node, walk
from rnnc.passes.linearize import Line, linearize


class ScanEmitter(LoopEmitter):
    def _lines(self) -> dict[Node, Line]:
        lines = linearize(self.loop)
        assert lines is not None
        return lines

    def _roots(self) -> list[Node]:
        return [*(node for line in self._lines().values() for node in line), *(node for _, node in self.loop.stores)]

    def _tile(self) -> Iterator[str]:
        yield "rows = tile.to(tl.int64)"
        starts = {carry: self.names.fresh(f"{carry.name}_start") for carry in self.loop.carries}
        for carry, start in starts.items():
            yield f"{start} = {self._initial_state(carry, self._exists(carry))}"
        yield f"for step in range(first, last, {self.plan.scan}):"
        yield from indent(self._steps(starts))
        for carry, start in starts.items():
            yield f"tl.store({self._state_address(self.final, carry)}, {start}, {self._exists(carry)})"

    def _exists(self, carry: Node) -> str:
        return f"({self.units[carry.type.width]} < {carry.type.width})"

    def _steps(self, starts: dict[Node, str]) -> Iterator[str]:
        yield f"lane = step + tl.arange(0, {self.plan.scan})[:, None]"
        yield "real = lane < last"
        yield from self._masks()
        yield self._position("lane")
        yield from self._loads()
        for carry, line in self._lines().items():
            yield from self.writer.statements(walk(line, self.writer.__contains__))
            arguments = ", ".join(self.writer[node] for node in line)
            yield f"{self.writer.bind(carry)}, {starts[carry]} = scan_states({arguments}, real, {starts[carry]})"
        yield from self._whatever_is_ready()
