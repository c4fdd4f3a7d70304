"""Every error that rnnc raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """Base class. The message is written for the user, and the command line prints it without a traceback."""


class SpecError(Error, ValueError):
    """A spec, or an option given for it, is wrong."""


class InputError(Error, ValueError):
    """An argument has the wrong shape or value."""


class InputTypeError(Error, TypeError):
    """An argument has the wrong type, dtype, device or structure."""


class FileError(Error, ValueError):
    """A file cannot be read or written, or does not hold what it should."""


class BackendError(Error, RuntimeError):
    """The backend that was asked for cannot run here."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The nearest of `known` as a question, or else all of them. Short words have to match more closely."""
    by_folded = {name.casefold(): name for name in sorted(known)}
    if close := get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.6 if len(word) > 3 else 0.66):
        return f"did you mean `{by_folded[close[0]]}`?"
    if not by_folded:
        return "there are none to choose from"
    names = [f"`{name}`" for name in by_folded.values()]
    return f"choose from {', '.join(names[:24])}{', ...' if len(names) > 24 else ''}"
