"""Writing and loading generated Python, for the backends that emit it."""

import hashlib
import linecache
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import cache
from types import ModuleType
from typing import Any

from rnnc.ir.graph import Node
from rnnc.ir.names import Names
from rnnc.ir.ops import OPS
from rnnc.ir.source import Span

_ATOM = 9
_LONGEST_INLINED = 70


@cache
def load(source: str) -> dict[str, Any]:
    """Run generated source and return its globals. It is never read from disk, so no file can stand in for it."""
    name = f"rnnc_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"<{name}>.py"
    # Triton and tracebacks both find source through linecache.
    linecache.cache[filename] = (len(source), None, [f"{line}\n" for line in source.split("\n")], filename)
    module = sys.modules[name] = ModuleType(name)  # torch.compile looks a function's module up by name
    exec(compile(source, filename, "exec"), vars(module))
    return vars(module)


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def wrapped(opening: str, items: Iterable[str], closing: str) -> list[str]:
    """A bracketed list, on as many lines as it needs."""
    items = list(items)
    if len(line := f"{opening}{', '.join(items)}{closing}") <= 108:
        return [line]
    rows = [""]
    for item in items:
        if rows[-1] and len(rows[-1]) + len(item) > 100:
            rows.append("")
        rows[-1] += f"{item}, "
    return [opening, *indent(row.rstrip() for row in rows), closing]


def tuple_of(items: Iterable[str]) -> str:
    items = list(items)
    return f"{items[0]}," if len(items) == 1 else ", ".join(items)


class Writer:
    """Spells nodes as statements. A value with no name and one use is written into that use."""

    def __init__(self, names: Names, spelling: Callable[[Node], str], nodes: Iterable[Node], roots: Iterable[Node]):
        self.names, self._spelling = names, spelling
        self._uses = Counter(arg for node in nodes for arg in node.args)
        self._uses.update(2 * list(roots))
        self._text: dict[Node, tuple[str, int]] = {}
        self._quoted: Span | None = None

    def __contains__(self, node: Node) -> bool:
        return node in self._text

    def __getitem__(self, node: Node) -> str:
        return self._text[node][0]

    def bind(self, node: Node, hint: str = "") -> str:
        """Give the node a variable, which the caller assigns."""
        self._text[node] = self.names.fresh(hint or node.name), _ATOM
        return self[node]

    def fork(self) -> "Writer":
        """One that knows the same values so far, and binds others on its own."""
        other = copy(self)
        other._text = dict(self._text)
        return other

    def quote(self, span: Span | None) -> list[str]:
        """A comment with the line of the spec, unless the last one already said it."""
        if span is None or span == self._quoted:
            return []
        self._quoted = span
        return [f"# {span.quote()}"]

    def statements(self, nodes: Iterable[Node]) -> Iterator[str]:
        for node in nodes:
            if node in self:
                continue
            if node.op == "constant":
                self._text[node] = repr(node.attrs[0]), _ATOM if node.attrs[0] > 0 else OPS["neg"].precedence
                continue
            precedence = OPS[node.op].precedence
            # Floating-point sums do not associate, so a right operand keeps its brackets even at equal precedence.
            least = [precedence + (precedence and position == len(node.args) - 1) for position in range(len(node.args))]
            if node.op == "slice":
                least = [_ATOM]
            args = [self._operand(arg, at_least) for arg, at_least in zip(node.args, least, strict=True)]
            text = self._spelling(node).format(*args)
            if not node.name and self._uses[node] == 1 and len(text) <= _LONGEST_INLINED:
                self._text[node] = text, precedence or _ATOM
            else:
                yield from self.quote(node.span)
                yield f"{self.bind(node)} = {text}"

    def _operand(self, node: Node, least: int) -> str:
        text, precedence = self._text[node]
        return text if precedence >= least else f"({text})"
