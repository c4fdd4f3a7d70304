"""`rnnc check`, `explain` and `compile`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rnnc.cli.options import Batch, Dtype, ModelName, Settings, Spec, Steps, Weights, parse_settings
from rnnc.errors import BackendError, FileError
from rnnc.ir.network import Network
from rnnc.language import declared_options
from rnnc.listing import Listing, Setting
from rnnc.passes.plan import TARGETS, Arithmetic
from rnnc.picture import draw
from rnnc.runtime import artifact
from rnnc.summary import summarize

if TYPE_CHECKING:
    from torch import Tensor

    from rnnc.backends.triton.build import Binary


class Emit(StrEnum):
    ir = "ir"
    triton = "triton"
    ptx = "ptx"
    llvm = "llvm"


Target = Annotated[str | None, typer.Option(help=f"The GPU to plan for: {', '.join(TARGETS)}.")]
Masked = Annotated[bool, typer.Option("--masked", help="Plan for calls with sequence lengths or a mask.")]
Gluon = Annotated[bool | None, typer.Option(help="Plan as backend=gluon or triton does. Default: gluon for cuda:90.")]
Training = Annotated[bool, typer.Option("--training", help="Plan the backward pass too.")]


def check_specs(
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...")], model: ModelName = None, settings: Settings = None
) -> None:
    """Report the mistakes in specs, and do nothing else."""
    options = parse_settings(settings)
    for path in specs:
        stored = artifact.open_path(path)
        declared = {} if model or stored.model else declared_options(stored.source)
        if not declared:
            stored.check(model, options)
        for name, own in declared.items():
            # Each model takes the options that it has. One that no model has is still an error.
            others = set().union(*declared.values()) - own
            stored.check(name, {option: value for option, value in options.items() if option not in others})
        print(f"{path}: ok")


def explain(
    spec: Spec,
    model: ModelName = None,
    settings: Settings = None,
    target: Target = None,
    batch: Batch = 32,
    dtype: Dtype = Dtype.float32,
    masked: Masked = False,
    training: Training = False,
    gluon: Gluon = None,
    svg: Annotated[Path | None, typer.Option(help="Also draw the model and its cells' phases in this file.")] = None,
) -> None:
    """Show a model's shapes, and how its time loops would run on a GPU."""
    network = artifact.open_path(spec).check(model, parse_settings(settings))
    print(summarize(network))
    print(Listing(network, _setting(target, batch, dtype, masked, training, gluon)).plan())
    if svg:
        if svg.suffix != ".svg":
            raise FileError(f"--svg takes a .svg file, but it got {svg}")
        try:
            artifact.write_whole(svg, draw(network).encode())
        except OSError as error:
            raise FileError(f"cannot write {svg}: {error.strerror}") from None


def compile_spec(
    spec: Spec,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: the spec's name with .rnnc.")] = None,
    model: ModelName = None,
    settings: Settings = None,
    weights: Weights = None,
    target: Target = None,
    batch: Batch = 32,
    dtype: Dtype = Dtype.float32,
    masked: Masked = False,
    training: Training = False,
    gluon: Gluon = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time the best few plans on this GPU, and keep the fastest.")
    ] = False,
    steps: Steps = 256,
    emit: Annotated[Emit | None, typer.Option(help="Print this stage and write nothing.")] = None,
) -> None:
    """Check and plan a spec, and write a .rnnc folder. With --target, also build the GPU binaries. Needs no GPU."""
    stored = artifact.open_path(spec)
    network = stored.check(model, parse_settings(settings))
    listing = Listing(network, _setting(target, batch, dtype, masked, training, gluon))
    if emit is Emit.ir:
        print(listing.ir())
    elif emit is Emit.triton:
        print("\n\n".join(kernel.source for kernel in listing.kernels().values()), end="")
    elif emit is Emit.llvm:
        from rnnc.backends.cpu.run import llvm_source

        print("\n".join(llvm_source(launch) for launch in dict.fromkeys(entry.launch for entry in listing.entries)))
    elif emit is Emit.ptx:
        print("\n".join(binary.ptx for binary in _build(listing).values()))
    else:
        output = output or (spec if stored.model else spec.with_suffix(".rnnc"))
        values = _weights_to_store(network, weights or stored.weights, output)
        binaries = _build(listing) if target else {}
        artifact.save(output, network, values, listing)
        print(summarize(network))
        print(listing.plan())
        for name, binary in binaries.items():
            print(f"built {name}: {binary}")
        if tune:
            from rnnc.bench.tune import tune as search

            for line in search(listing, steps):
                print(line, flush=True)
        print(f"wrote {output}, {'with' if values else 'without'} weights")


def _setting(target: str | None, batch: int, dtype: Dtype, masked: bool, training: bool, gluon: bool | None) -> Setting:
    if target is not None and target not in TARGETS:
        raise BackendError(f"there is no target {target!r}: choose from {', '.join(TARGETS)}")
    return Setting(
        TARGETS[target] if target else Setting.device, batch, Arithmetic(dtype.value), masked, training, gluon
    )


def _build(listing: Listing) -> dict[str, Binary]:
    if find_spec("triton") is None:
        raise BackendError("building GPU binaries needs Triton, which exists for Linux only: leave out --target")
    os.environ.pop("TRITON_INTERPRET", None)
    from rnnc.backends.triton.build import build

    return {name: build(kernel, listing.setting.device) for name, kernel in listing.kernels().items()}


def _weights_to_store(network: Network, given: Path | None, output: Path) -> Mapping[str, Tensor] | None:
    """Weights that are already in the output folder may be the only copy, so they stay or nothing is written."""
    existing = artifact.stored_weights(output)
    if given is None and existing is None:
        return None
    from rnnc.interop.weights import weights_for

    values = weights_for(network, given) if given else None
    if existing is None:
        return values
    advice = f"compiling would discard the weights in {output}: choose another folder with -o, or delete that one"
    try:
        kept = weights_for(network, existing)
    except FileError as error:
        raise FileError(f"{advice} ({error})") from None
    if values and not all(
        value.dtype is kept[name].dtype and value.equal(kept[name]) for name, value in values.items()
    ):
        raise FileError(advice)
    return kept
