"""The `rnnc` command. Commands import torch only when they need it."""

import sys

import typer

from rnnc.cli import compiling, converting, running
from rnnc.errors import Error
from rnnc.language.diagnostics import Mistakes

app = typer.Typer(
    help="A compiler for recurrent networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("compile")(compiling.compile_spec)
app.command("check")(compiling.check_specs)
app.command("explain")(compiling.explain)
app.command("run")(running.run)
app.command("bench")(running.bench)
app.command("import")(converting.import_file)
app.command("export")(converting.export)


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="rnnc")
    except Error as error:
        print(error if isinstance(error, Mistakes) else f"error: {error}", file=sys.stderr)
        sys.exit(1)
