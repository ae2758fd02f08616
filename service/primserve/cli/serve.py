"""The command that starts the server. Its flags are made from the fields of `Settings`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import Field, fields
from inspect import Parameter, signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from primserve.cli import hub
from primserve.serving.settings import MIB, Settings


def serve(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH",
            help="A repository, a model, or hf://OWNER/NAME.",
            show_default="./models",
        ),
    ] = None,
    **flags: Any,
) -> None:
    """Serve models over HTTP and gRPC."""
    from primserve.api import process  # takes a while, which the other commands are spared

    given = {name: value for name, value in flags.items() if value is not None}
    with ExitStack() as stack:

        def local(path: str) -> Path:
            if not path.startswith(hub.SCHEME):
                return Path(path)
            return hub.download(path).link(Path(stack.enter_context(TemporaryDirectory())))

        process.serve([*map(local, paths or ["models"])], Settings(**given))


def _parse_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"expected a size such as 64MiB or 2GB, got {text!r}") from None


def _flag(setting: Field[Any]) -> Parameter:
    options, kind, default = dict(setting.metadata), setting.type, setting.default
    if options.get("metavar") == "SIZE":
        options["parser"] = _parse_size
        default = f"{default // MIB}MiB" if isinstance(default, int) else None
    if kind == Sequence[str]:
        kind, default = list[str] | None, None
    option = typer.Option(
        f"--{setting.name.replace('_', '-')}", envvar=f"PRIMSERVE_{setting.name.upper()}", **options
    )
    return Parameter(
        setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


_parameters = [signature(serve).parameters["paths"], *map(_flag, fields(Settings))]
serve.__signature__ = signature(serve).replace(parameters=_parameters)  # type: ignore[attr-defined]
