"""The `primserve` command."""

from typing import Annotated

import typer

import primserve
from primserve.cli.bench import bench
from primserve.cli.check import check
from primserve.cli.models import import_model, inspect
from primserve.cli.quantize import quantize
from primserve.cli.run import run
from primserve.cli.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(run)
app.command("import")(import_model)
app.command()(inspect)
app.command()(check)
app.command()(bench)
app.command()(quantize)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"primserve {primserve.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A CPU inference server on its own library of deep-learning primitives."""


def main() -> None:
    try:
        app()
    except (primserve.Error, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise SystemExit(1) from None
