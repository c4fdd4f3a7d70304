"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rnnc.errors import SpecError
from rnnc.language import parse_option


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


Spec = Annotated[Path, typer.Argument(metavar="SPEC", help="A .rnn spec or a compiled .rnnc folder.")]
ModelName = Annotated[str | None, typer.Option("--model", help="Which model, where the spec has several.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Set an option of the model.")]
Weights = Annotated[Path | None, typer.Option(help="A safetensors file, with the model's names or TensorFlow's.")]
Batch = Annotated[int, typer.Option(min=1, max=2**31 - 1, help="The batch size.")]
Steps = Annotated[int, typer.Option(min=1, max=2**31 - 1, help="The sequence length.")]


def parse_settings(settings: list[str] | None) -> dict[str, object]:
    options = {}
    for setting in settings or []:
        name, equals, value = setting.partition("=")
        if not equals:
            raise SpecError(f"--set takes NAME=VALUE, but it got {setting!r}")
        options[name.strip()] = parse_option(value.strip())
    return options
