"""The ways to get a Model."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rnnc.errors import FileError, InputTypeError
from rnnc.ir.network import Network
from rnnc.language import check, source_of
from rnnc.runtime.artifact import Stored, read_path
from rnnc.runtime.model import Model

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def load(
    path: str | os.PathLike[str],
    /,
    *,
    model: str | None = None,
    backend: str = "auto",
    precision: str = "auto",
    **options: object,
) -> Model:
    """Load a `.rnn` spec with fresh weights, or a `.rnnc` folder with the weights that it holds.

    `model` picks one where the spec has several, and `options` replace the model's defaults.

    >>> tagger = rnnc.load("tagger.rnn", vocab=5000)
    """

    def read(stored: Stored) -> Model:
        network = stored.check(model, options)
        weights = fitted(read_weights(stored.weights), network, stored.weights) if stored.weights else None
        return Model(network, weights, backend, precision)

    return read_path(path, read)


def compile(
    text: str, /, *, model: str | None = None, backend: str = "auto", precision: str = "auto", **options: object
) -> Model:
    """As `load`, from the text of a spec.

    >>> rnnc.compile("model Main { input 8  gru(64) }")
    """
    if not isinstance(text, str) or (text.endswith((".rnn", ".rnnc")) and "{" not in text):
        raise InputTypeError(f"rnnc.compile takes the text of a spec, but it got {text!r}: rnnc.load takes a path")
    return Model(check(source_of(text), model, options), None, backend, precision)


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        # Copies, so that the model does not depend on a file that a later save removes.
        return {name: value.clone() for name, value in load_file(path).items()}
    except (OSError, SafetensorError, RuntimeError) as error:  # torch opens the file too, and raises the last
        raise FileError(f"cannot read {path} as safetensors: {error}") from None


def fitted(weights: Mapping[str, Tensor], network: Network, origin: Path) -> Mapping[str, Tensor]:
    """`weights`, once it is sure that they are exactly the network's."""
    wanted = network.weights
    problems = [f"{name} is missing" for name in wanted if name not in weights]
    for name, value in weights.items():
        if name not in wanted:
            problems.append(f"the model has no {name}")
        elif value.shape != wanted[name].shape:
            problems.append(f"{name} must be {list(wanted[name].shape)}, but it is {list(value.shape)}")
        elif value.dtype not in _DTYPES:
            problems.append(f"{name} is {value.dtype}")
    if problems:
        more = f"; and {len(problems) - 6} more" if len(problems) > 6 else ""
        raise FileError(f"the weights in {origin} do not fit `{network.name}`: {'; '.join(problems[:6])}{more}")
    return weights
