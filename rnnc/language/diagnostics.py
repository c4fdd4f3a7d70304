"""Mistakes in a spec, as data with one renderer."""

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rnnc.errors import SpecError
from rnnc.ir.source import Span, printable

MAX_REPORTED = 20
_CONTEXT = 100


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    span: Span
    help: str

    def __str__(self) -> str:
        span, number = self.span, str(self.span.line)
        line = printable(span.source.text[span.start - span.column + 1 :].partition("\n")[0])
        start = span.column - 1
        lead, rest = line[max(0, start - _CONTEXT) : start], line[start : start + _CONTEXT]
        carets = "^" * max(1, _columns(rest[: span.stop - span.start]))
        margin = " " * len(number)
        return (
            f"error[{self.code}]: {self.message}\n"
            f"{margin}--> {printable(span.source.name)}:{number}:{span.column}\n"
            f"{number} | {lead}{rest.rstrip()}\n"
            f"{margin} | {' ' * _columns(lead)}{carets}\n"
            f"{margin} = help: {self.help}"
        )


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


class Mistakes(SpecError):
    """A SpecError that points into the spec. With no diagnostics, it follows from one that was already reported."""

    def __init__(self, diagnostics: Iterable[Diagnostic] = ()) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


def mistake(code: str, message: str, span: Span, help: str) -> Mistakes:
    return Mistakes([Diagnostic(code, message, span, help)])


class Report:
    """Gathers independent mistakes, so that one run shows them all."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, Span], Diagnostic] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except Mistakes as error:
            for diagnostic in error.diagnostics:
                self._found.setdefault((diagnostic.code, diagnostic.span), diagnostic)
            if len(self._found) >= MAX_REPORTED or any(d.code == "limit" for d in error.diagnostics):
                self.finish()

    def finish(self) -> None:
        if self._found:
            raise Mistakes(sorted(self._found.values(), key=lambda diagnostic: diagnostic.span.start)) from None
