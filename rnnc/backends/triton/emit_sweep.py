"""A loop without state. Its `batch` counts the rows of all steps, and it has no steps of its own."""

from collections.abc import Iterator

from rnnc.backends.triton.emit_loop import LoopEmitter


class SweepEmitter(LoopEmitter):
    def _tile(self) -> Iterator[str]:
        yield from self._rows()
        yield "origin, at = rows, 0"
        yield from self._loads()
        for phase in self.loop.phases:
            yield from self._operands(phase)
            yield from self._results(phase)
        yield from self._whatever_is_ready()
