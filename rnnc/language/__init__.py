"""The spec language: from text to a checked Network. Imports no torch."""

import numbers
import re
from collections.abc import Mapping
from pathlib import Path

from rnnc.errors import FileError, SpecError, suggest
from rnnc.ir.network import Network, OptionValue
from rnnc.ir.ops import FUNCTIONS
from rnnc.ir.source import Source
from rnnc.language.builtins import builtin_cells
from rnnc.language.expressions import LITERALS
from rnnc.language.limits import MAX_CHARACTERS, MAX_NUMBER
from rnnc.language.models import check_model
from rnnc.language.parse import parse


def source_of(text: str, name: str = "<spec>") -> Source:
    return Source(name, re.sub("\r\n?", "\n", text.removeprefix("\ufeff")))


def read_source(path: Path) -> Source:
    """Bytes that are not UTF-8 become U+FFFD, which is harmless in a comment and reported anywhere else."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    if "\0" in text:
        raise FileError(f"{path} is not UTF-8 text: save the spec as UTF-8")
    return Source(str(path), text)


def declared_options(source: Source) -> dict[str, set[str]]:
    """The models of a spec, each with the names of its options."""
    return {name: {option.text for option, _ in model.options} for name, model in parse(source).models.items()}


def check(source: Source, model: str | None = None, options: Mapping[str, object] | None = None) -> Network:
    """Check one model of a spec, with `options` in place of its defaults."""
    file = parse(source)
    if not file.models:
        raise SpecError(f"{source.name} defines no model: add one, such as `model Main {{ input 8  gru(64) }}`")
    if model is None and len(file.models) > 1:
        raise SpecError(f"{source.name} defines {', '.join(file.models)}: choose one with `--model` or `model=`")
    if model is not None and model not in file.models:
        raise SpecError(f"{source.name} has no model `{model}`: {suggest(str(model), file.models)}")
    definition = file.models[model or next(iter(file.models))]
    known = [name.text for name, _ in definition.options]
    for name in options or {}:
        if name not in known:
            raise SpecError(f"`{definition.name.text}` has no option `{name}`: {suggest(name, known)}")
    given = {name: option_value(name, value) for name, value in (options or {}).items()}
    return check_model(definition, builtin_cells() | file.cells, given)


def option_value(name: str, value: object) -> OptionValue:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) and value in FUNCTIONS:
        return value
    if isinstance(value, numbers.Real) and -MAX_NUMBER <= value <= MAX_NUMBER:  # type: ignore[operator]
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise SpecError(
        f"the option `{name}` must be a finite number, true, false, none or a function's name, but it is {value!r}"
    )


def parse_option(text: str) -> object:
    """An option's value as the command line gives it."""
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return LITERALS.get(text.lower(), text)
