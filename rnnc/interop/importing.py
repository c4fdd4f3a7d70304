"""`rnnc import`: a file from another framework becomes a spec and weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from rnnc.errors import Error, FileError
from rnnc.interop.draft import Draft
from rnnc.interop.from_keras import draft_from_keras
from rnnc.interop.from_onnx import draft_from_onnx
from rnnc.interop.from_tf import draft_from_tf, find_prefix, read_variables
from rnnc.interop.from_torch import draft_from_torch, read_state_dict
from rnnc.interop.keras_files import read_keras
from rnnc.interop.tf_names import rename
from rnnc.ir.network import Network
from rnnc.ir.source import printable
from rnnc.language import check, source_of
from rnnc.runtime.artifact import open_path
from rnnc.runtime.loading import fitted, read_weights
from rnnc.runtime.model import Model


@dataclass(frozen=True)
class Imported:
    model: Model
    spec: str
    notes: list[str]
    """What was assumed, and where the model is called differently than before."""
    skipped: list[str]


def import_model(
    path: str | os.PathLike[str],
    /,
    *,
    scope: str | None = None,
    spec: str | os.PathLike[str] | None = None,
    model: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Imported:
    """Import a TensorFlow 1 checkpoint, a Keras or ONNX model, or a PyTorch state dict. No code in it is run.

    `scope` names the part to take, where a file has several recurrent networks. With `spec` (and its `model` and
    `options`), a checkpoint's variables go into that spec, which can say what a checkpoint does not record.
    """
    path, network = Path(path), open_path(spec).check(model, options or {}) if spec else None
    try:
        if network:
            draft, weights = _into_spec(path, scope, network)
        else:
            draft = _draft(path, scope)
            network, weights = check(source_of(draft.spec(path.name), "imported.rnn")), draft.weights
        weights = {name: value.contiguous().clone() for name, value in fitted(weights, network, path).items()}
    except Error as error:
        raise FileError(f"cannot import {path}: {error}") from None
    except Exception as error:  # each format's library fails in its own ways on a damaged file
        raise FileError(f"cannot import {path}: it is damaged or not what it seems ({error!r})") from error
    notes, skipped = ([*map(printable, dict.fromkeys(lines))] for lines in (draft.notes, draft.skipped))
    return Imported(Model(network, weights).eval(), network.source.text, notes, skipped)


def _draft(path: Path, scope: str | None) -> Draft:
    if prefix := find_prefix(path):
        return draft_from_tf(prefix, scope)
    if not path.is_file():
        raise FileError("it holds no checkpoint" if path.is_dir() else "there is no such file or checkpoint")
    match path.suffix.lower():
        case ".h5" | ".hdf5" | ".keras":
            return draft_from_keras(read_keras(path), scope)
        case ".onnx":
            return draft_from_onnx(path, scope)
        case ".safetensors":
            return draft_from_torch(read_weights(path), scope)
        case ".pt" | ".pth" | ".bin" | ".ckpt" | ".tar":
            return draft_from_torch(read_state_dict(path), scope)
    raise FileError("rnnc reads TensorFlow checkpoints, .h5, .keras, .onnx, .safetensors, .pt and .pth")


def _into_spec(path: Path, scope: str | None, network: Network) -> tuple[Draft, dict[str, Tensor]]:
    if (prefix := find_prefix(path)) is None:
        raise FileError("--spec is for TensorFlow checkpoints. Import it without, then edit and compile the spec")
    draft = Draft()
    variables = read_variables(prefix, scope, draft.skipped)
    names = rename({name: tuple(value.shape) for name, value in variables.items()}, network)
    draft.skipped += [f"{name} (the spec has no place for it)" for name in variables if name not in names]
    return draft, {names[name]: value for name, value in variables.items() if name in names}
