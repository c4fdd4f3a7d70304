"""The built-in cells, which builtins.rnn defines."""

from functools import cache
from importlib.resources import files

from rnnc.ir.source import Source
from rnnc.language import syntax
from rnnc.language.parse import parse


@cache
def builtin_source() -> Source:
    return Source("builtins.rnn", (files("rnnc.language") / "builtins.rnn").read_text(encoding="utf-8"))


@cache
def builtin_cells() -> dict[str, syntax.CellDefinition]:
    return parse(builtin_source()).cells
