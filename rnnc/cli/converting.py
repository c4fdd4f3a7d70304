"""`rnnc import` and `export`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from rnnc.cli.options import ModelName, Settings, Spec, Weights, parse_settings
from rnnc.cli.running import load_model
from rnnc.errors import FileError
from rnnc.runtime import artifact


def import_file(
    path: Annotated[Path, typer.Argument(help="A TensorFlow 1 checkpoint, .h5, .keras, .onnx, .pt or .safetensors.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .rnnc folder to write.")],
    scope: Annotated[str | None, typer.Option(help="The part to take, where the file has several RNNs.")] = None,
    spec: Annotated[Path | None, typer.Option(help="Load a checkpoint into this spec, not an inferred one.")] = None,
    model: ModelName = None,
    settings: Settings = None,
) -> None:
    """Turn another framework's model into a spec and weights."""
    from rnnc.interop.importing import import_model

    if artifact.stored_weights(output):
        raise FileError(f"importing would discard the weights in {output}: choose another folder, or delete that one")
    imported = import_model(path, scope=scope, spec=spec, model=model, options=parse_settings(settings))
    imported.model.save(output)
    print(imported.spec if spec is None else "", imported.model, sep="\n")
    by_reason = defaultdict(list)
    for entry in imported.skipped:
        name, _, reason = entry.rpartition(" (")
        by_reason[reason.removesuffix(")")].append(name)
    for reason, names in by_reason.items():
        print(f"skipped ({reason}): {', '.join(names)}")
    print(f"wrote {output}")


def export(
    spec: Spec,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: the model's name with .onnx.")] = None,
    lengths: Annotated[bool, typer.Option("--lengths", help="Add the input sequence_length.")] = False,
    state: Annotated[bool, typer.Option("--state", help="Add an input for each leaf of the initial state.")] = False,
    weights: Weights = None,
    model: ModelName = None,
    settings: Settings = None,
) -> None:
    """Write a model as ONNX, for any batch size and length."""
    from rnnc.interop.onnx_export import export_onnx

    module, is_trained = load_model(spec, model, settings, weights, "auto", "auto", "cpu", None)
    output = output or spec.absolute().with_suffix(".onnx")
    if output.suffix != ".onnx":
        raise FileError(f"--output takes a .onnx file, but it got {output}")
    if output.exists() and not is_trained:
        raise FileError(f"{spec} has no weights, and random ones would replace {output}: give --weights, or delete it")
    export_onnx(module, output, lengths=lengths, state=state)
    print(f"wrote {output}{'' if is_trained else ', with random weights'}")
