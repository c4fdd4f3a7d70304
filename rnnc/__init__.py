"""rnnc: a compiler for recurrent networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rnnc.errors import BackendError, Error, FileError, InputError, InputTypeError, SpecError
from rnnc.runtime.state import LSTMStateTuple, map_state

if TYPE_CHECKING:
    from rnnc import nn, tf1
    from rnnc.interop.importing import import_model
    from rnnc.interop.onnx_export import export_onnx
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
    "export_onnx",
    "import_model",
    "load",
    "map_state",
    "nn",
    "tf1",
]


_HOMES = {
    **dict.fromkeys(["Model", "compile", "load"], "rnnc.runtime.loading"),
    "export_onnx": "rnnc.interop.onnx_export",
    "import_model": "rnnc.interop.importing",
}


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `rnnc check` answers at once."""
    if name in ("nn", "tf1"):
        return import_module(f"rnnc.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'rnnc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
