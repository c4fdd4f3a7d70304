"""`rnnc run` and `bench`."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rnnc.cli.options import Batch, Dtype, ModelName, Settings, Spec, Steps, Weights, parse_settings
from rnnc.errors import BackendError, FileError, InputError, SpecError
from rnnc.runtime import artifact

if TYPE_CHECKING:
    from torch import Tensor

    from rnnc.runtime.model import Model

Backend = Annotated[str, typer.Option(help="Force a backend. By default it follows the device.")]
DeviceName = Annotated[str | None, typer.Option("--device", help="Default: cuda if there is a GPU, else cpu.")]
ModelDtype = Annotated[Dtype | None, typer.Option("--dtype", help="Default: that of the weights.")]
Precision = Annotated[str, typer.Option(help="`ieee` rules out TF32 on a GPU.")]


def run(
    spec: Spec,
    inputs: Annotated[Path | None, typer.Option("--input", help="A .npy file. Default: random data.")] = None,
    lengths: Annotated[str | None, typer.Option(help="Sequence lengths, as 5,3,0 or in a .npy file.")] = None,
    state: Annotated[
        Path | None, typer.Option(help="A .npz file with the initial state, as --output writes it.")
    ] = None,
    weights: Weights = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .npz file for outputs and state.")] = None,
    model: ModelName = None,
    settings: Settings = None,
    backend: Backend = "auto",
    device: DeviceName = None,
    dtype: ModelDtype = None,
    precision: Precision = "auto",
    batch: Batch = 2,
    steps: Steps = 10,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For random data and weights.")] = 0,
) -> None:
    """Run a model on a batch of sequences."""
    import torch

    from rnnc.bench.compare import random_input

    if output and output.suffix != ".npz":
        raise FileError(f"--output writes several arrays, so it takes a .npz file, but it got {output}")
    torch.manual_seed(seed)
    module, is_trained = load_model(spec, model, settings, weights, backend, precision, device, dtype)
    sequence_length = _read_lengths(lengths) if lengths is not None else None
    if inputs is None and sequence_length is not None and sequence_length.size and sequence_length.dtype.kind in "iu":
        batch, steps = sequence_length.size, max(steps, int(sequence_length.max()))
    x = _read_array(inputs) if inputs else random_input(module, batch, steps)
    layout = module._flow.state
    keys = [f"state{path}" for path in layout.paths]
    initial = layout.nest(iter(_read_arrays(state, keys))) if state else None
    with torch.no_grad():
        outputs, final = module.eval()(x, sequence_length, initial)
        print(module.explain(x, sequence_length))
    results = (
        {"outputs": outputs}
        if isinstance(outputs, torch.Tensor)
        else {f"outputs[{n}]": y for n, y in enumerate(outputs)}
    )
    results |= dict(zip(keys, layout.flatten(final, "state"), strict=True))
    for what in [*["weights"] * (not is_trained), *["input"] * (not inputs)]:
        print(f"{what}: random, from seed {seed}")
    for name, value in results.items():
        first = " ".join(f"{number:.4g}" for number in value.flatten()[:4].tolist())
        print(f"{name}: {list(value.shape)}  {first}{' ...' * (value.numel() > 4)}")
    if output:
        _write_arrays(output, results)


def bench(
    spec: Spec,
    model: ModelName = None,
    settings: Settings = None,
    backend: Backend = "auto",
    device: DeviceName = None,
    dtype: ModelDtype = None,
    batch: Batch = 32,
    steps: Steps = 100,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="Time to spend on each figure.")] = 0.5,
) -> None:
    """Time inference and training beside torch.nn (cuDNN on a GPU) and an eager loop."""
    from rnnc.bench.compare import compare

    module, _ = load_model(spec, model, settings, None, backend, "auto", device, dtype)
    if not any(scan.weights for scan in module._flow.network.scans):
        raise SpecError(f"{spec} has no recurrent layer with weights, so there is nothing to compare")
    for line in compare(module, batch, steps, seconds):
        print(line, flush=True)


def load_model(
    spec: Path,
    model: str | None,
    settings: list[str] | None,
    weights: Path | None,
    backend: str,
    precision: str,
    device: str | None,
    dtype: Dtype | None,
) -> tuple[Model, bool]:
    """The model on its device, and whether its weights came from a file."""
    import torch

    from rnnc.interop.weights import weights_for
    from rnnc.runtime.model import Model

    def read(stored: artifact.Stored) -> tuple[Model, bool]:
        network, file = stored.check(model, parse_settings(settings)), weights or stored.weights
        return Model(network, weights_for(network, file) if file else None, backend, precision), file is not None

    module, has_weights = artifact.read_path(spec, read)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return module.to(device, getattr(torch, dtype) if dtype else None), has_weights
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise BackendError(f"cannot use the device {device!r}: {error}") from None


def _read_lengths(text: str) -> Any:
    import numpy as np

    if text.endswith(".npy"):
        return _read_array(Path(text))
    if not re.fullmatch(r"\s*-?\d{1,9}([\s,]+-?\d{1,9})*[\s,]*", text):
        raise InputError(f"--lengths takes whole numbers such as 5,3,0, or a .npy file, but it got {text!r}")
    return np.array([int(number) for number in re.findall(r"-?\d+", text)])


def _read_array(path: Path) -> Any:
    import numpy as np

    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise FileError(f"cannot read {path} as a .npy file: {error}") from None


def _read_arrays(path: Path, keys: list[str]) -> list[Any]:
    from zipfile import BadZipFile

    from numpy.lib.npyio import NpzFile

    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
            if missing := [key for key in keys if key not in arrays]:
                raise ValueError(f"it has {', '.join(arrays)}, but not {', '.join(missing)}")
            return [arrays[key] for key in keys]
    except (OSError, ValueError, BadZipFile) as error:
        raise FileError(f"cannot read the state from {path}: {error}") from None


def _write_arrays(path: Path, results: dict[str, Tensor]) -> None:
    import numpy as np

    from rnnc.backends.torch.support import widen

    arrays: dict[str, Any] = {name: widen(value).cpu().numpy() for name, value in results.items()}
    np.savez(content := io.BytesIO(), **arrays)
    try:
        artifact.write_whole(path, content.getvalue())  # it may be the only copy of the state that this run began with
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
    print(f"wrote {path}")
