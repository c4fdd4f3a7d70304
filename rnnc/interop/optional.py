"""Libraries that only importing and exporting need."""

from importlib import import_module
from typing import Any

from rnnc.errors import FileError


def require(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0].replace("_", "-")
        raise FileError(f"{purpose} needs the package {package}: pip install {package}") from None
