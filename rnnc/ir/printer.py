"""The IR as text, for `--emit ir` and for the spec tests."""

from collections.abc import Iterable

from rnnc.ir.graph import ROWS, Node, walk
from rnnc.ir.names import Names
from rnnc.ir.step import Program, State, Step


class Printer:
    def __init__(self) -> None:
        self._names = Names()
        self._known: dict[Node, str] = {}

    def name(self, node: Node) -> str:
        if node.op == "constant":
            return repr(node.attrs[0])
        if node not in self._known:
            self._known[node] = self._names.fresh(node.name)
        return self._known[node]

    def nodes(self, nodes: Iterable[Node]) -> list[str]:
        return [f"{self.name(node)}: {node.type} = {self._value(node)}" for node in nodes if node.op != "constant"]

    def states(self, states: Iterable[State]) -> list[str]:
        return [f"next {self.name(state.value)} = {self.name(state.next)}" for state in states]

    def results(self, results: dict[str, Node]) -> list[str]:
        return [f"result {key} = {self.name(node)}" for key, node in results.items()]

    def _value(self, node: Node) -> str:
        args = ", ".join(map(self.name, node.args))
        if not node.args:
            return node.op
        if node.op == "slice":
            axis, start, stop = node.attrs
            return f"slice {args}, {'rows ' if axis == ROWS else ''}{start}:{stop}"
        if node.op == "concat":
            return f"concat {'rows ' if node.attrs[0] == ROWS else ''}{args}"
        return f"{node.op} {args}"


def format_step(step: Step) -> str:
    printer = Printer()
    nodes = walk([*(state.value for state in step.states), *step.roots])
    return "\n".join([*printer.nodes(nodes), *printer.states(step.states), *printer.results(step.results)])


def format_program(program: Program) -> str:
    printer, loop = Printer(), program.loop
    before = printer.nodes(program.before)
    body = [
        *printer.nodes([*(state.value for state in loop.states), *loop.body]),
        *printer.states(loop.states),
        *(f"write {printer.name(write.value)}" for write in loop.writes),
    ]
    after = [*printer.nodes(program.after), *printer.results(program.results)]
    return "\n".join([*before, "loop {", *(f"  {line}" for line in body), "}", *after])
