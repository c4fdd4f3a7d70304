"""The `.rnnc` folder: a manifest, the spec, any weights, and kernel source for people to read.

Stored files are named after their content and the manifest is replaced last, in one step. So whenever a save is
interrupted, the manifest still describes a complete model. Loading never runs anything from the folder.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rnnc.errors import FileError
from rnnc.ir.network import Network
from rnnc.ir.source import Source
from rnnc.language import check, read_source
from rnnc.listing import Listing, Setting

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
MANIFEST, _LOCK = "manifest.json", ".lock"
_OURS = re.compile(r"(spec|weights)-[0-9a-f]{16}\.(rnn|safetensors)|\.partial-[0-9a-f]{32}")
_Read = TypeVar("_Read")


@dataclass(frozen=True)
class Stored:
    """A spec file or an artifact, opened."""

    source: Source
    model: str | None = None
    options: Mapping[str, object] | None = None
    weights: Path | None = None

    def check(self, model: str | None, options: Mapping[str, object]) -> Network:
        if self.weights and model not in (None, self.model):
            raise FileError(f"{self.weights.parent} holds the weights of `{self.model}`, not of `{model}`")
        stored = self.options if self.options and model in (None, self.model) else {}
        return check(self.source, model or self.model, {**stored, **options})


def read_path(path: str | os.PathLike[str], read: Callable[[Stored], _Read]) -> _Read:
    """What `read` makes of the opened path. It starts over if a save clears the files away meanwhile.

    Readers take no lock, since they may have no right to write to the folder.
    """
    path = Path(path)
    while True:
        before = _last_saved(path)
        try:
            return read(_open(path))
        except FileError:
            if _last_saved(path) == before:
                raise


def open_path(path: str | os.PathLike[str]) -> Stored:
    return read_path(path, lambda stored: stored)


def _last_saved(folder: Path) -> tuple[int, int] | None:
    try:
        status = (folder / MANIFEST).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _open(path: Path) -> Stored:
    if not os.path.isdir(path):
        return Stored(read_source(path))
    manifest = _read_manifest(path)
    weights = _verified(path, manifest["weights"]) if manifest["weights"] else None
    text = read_source(_verified(path, manifest["spec"])).text
    return Stored(Source(manifest["name"], text), manifest["model"], manifest["options"], weights)


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileError(f"{folder} is not a compiled model: it has no {MANIFEST}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise FileError(f"cannot read {path}: {error}") from None
    match manifest:
        case {"rnnc_format": int(version)} if version > FORMAT:
            raise FileError(f"{folder} has format {version}, and this rnnc reads up to {FORMAT}: upgrade rnnc")
        case {"rnnc_format": 1, "name": str(), "model": str(), "options": dict(), "spec": _, "weights": _}:
            return dict(manifest)
    raise FileError(f"{path} is not the manifest of a compiled model")


def _verified(folder: Path, entry: object) -> Path:
    match entry:
        case {"file": str(name), "sha256": str(expected)} if _OURS.fullmatch(name):
            path = folder / name
        case _:
            raise FileError(f"{folder / MANIFEST} is damaged: it lists {entry!r} as a file")
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    if digest != expected:
        raise FileError(f"{path} was edited or cut short: it does not match its checksum in {MANIFEST}")
    return path


def stored_weights(folder: Path) -> Path | None:
    """The weights that saving to `folder` would replace."""
    if not (folder / MANIFEST).is_file():
        return None
    entry = _read_manifest(folder)["weights"]
    return _verified(folder, entry) if entry else None


def save(
    path: str | os.PathLike[str], network: Network, weights: Mapping[str, Tensor] | None, listing: Listing | None = None
) -> None:
    from filelock import FileLock

    folder = Path(path)
    try:
        _check_destination(folder)
        (folder / "kernels").mkdir(parents=True, exist_ok=True)
        with FileLock(folder / _LOCK):  # or each of two saves would clear away the other's files
            spec = _store(folder, "spec", "rnn", network.source.text.encode(errors="replace"))
            stored = _store(folder, "weights", "safetensors", _serialized(weights)) if weights else None
            manifest = {"rnnc_format": FORMAT, "name": Path(network.source.name).name, "model": network.name}
            manifest |= {"options": network.options, "spec": spec, "weights": stored}
            write_whole(folder / MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")
            for file in folder.iterdir():
                if _OURS.fullmatch(file.name) and file.name not in (spec["file"], stored and stored["file"]):
                    file.unlink()
            _write_kernels(folder / "kernels", listing or Listing(network, Setting()))
    except OSError as error:
        raise FileError(f"cannot write {folder}: {error.strerror}") from None


def _check_destination(folder: Path) -> None:
    def is_leftover(file: Path) -> bool:
        if file.name == "kernels":
            return not any(file.iterdir())
        return file.name == _LOCK or bool(_OURS.fullmatch(file.name))

    if not folder.exists() or (folder.is_dir() and all(map(is_leftover, folder.iterdir()))):
        return
    if not (folder / MANIFEST).is_file():
        raise FileError(f"{folder} exists and is not a compiled model, so it is left alone: choose another path")
    _read_manifest(folder)


def _serialized(weights: Mapping[str, Tensor]) -> bytes:
    from safetensors.torch import save as serialize

    # Copies, because safetensors refuses tied weights.
    return serialize({name: value.detach().to("cpu", copy=True).contiguous() for name, value in weights.items()})


def _store(folder: Path, stem: str, extension: str, content: bytes) -> dict[str, str]:
    digest = hashlib.sha256(content).hexdigest()
    name = f"{stem}-{digest[:16]}.{extension}"
    write_whole(folder / name, content)
    return {"file": name, "sha256": digest}


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` in one step, or not at all."""
    with _temporary(path.with_name(f".partial-{uuid.uuid4().hex}")) as partial:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def _temporary(path: Path) -> Iterator[Path]:
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _write_kernels(folder: Path, listing: Listing) -> None:
    for file in folder.iterdir():
        if re.fullmatch(r"\d+_\w+\.py", file.name):
            file.unlink()
    for name, kernel in listing.kernels().items():
        write_whole(folder / name, kernel.source.encode())
