"""rnnc: a compiler for recurrent networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rnnc.errors import BackendError, Error, FileError, InputError, InputTypeError, SpecError
from rnnc.runtime.state import LSTMStateTuple, map_state

if TYPE_CHECKING:
    from rnnc.runtime.loading import compile, load
    from rnnc.runtime.model import Model

__all__ = [
    "BackendError",
    "Error",
    "FileError",
    "InputError",
    "InputTypeError",
    "LSTMStateTuple",
    "Model",
    "SpecError",
    "compile",
    "load",
    "map_state",
]


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `rnnc check` answers at once."""
    if name in ("Model", "compile", "load"):
        return getattr(import_module("rnnc.runtime.loading"), name)
    raise AttributeError(f"module 'rnnc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
