"""Positions in a spec, which IR nodes keep so that kernels and warnings can quote their origin."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath


def printable(text: str) -> str:
    """`text` with nothing left that could end a line or steer a terminal."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


@dataclass(frozen=True, eq=False)
class Source:
    """A spec's text, with `\\n` line ends."""

    name: str
    text: str

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]


@dataclass(frozen=True)
class Span:
    source: Source
    start: int
    stop: int

    @property
    def line(self) -> int:
        return bisect_right(self.source.line_starts, self.start)

    @property
    def column(self) -> int:
        return self.start - self.source.line_starts[self.line - 1] + 1

    @property
    def text(self) -> str:
        """What the span covers, on one line, without comments and cut to a readable length."""
        text = self.source.text[self.start : min(self.stop, self.start + 1000)]
        text = printable(" ".join(re.sub("#.*", "", text).split()))
        return text if len(text) <= 100 else text[:97] + "..."

    def quote(self) -> str:
        """`file.rnn:7  h' = tanh(z)`, with no directory, so that generated code is the same on every machine."""
        return f"{printable(PurePath(self.source.name).name)}:{self.line}  {self.text}"
