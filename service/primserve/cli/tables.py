"""Tables for the terminal."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from primserve.native import Array


def describe_shapes(arrays: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} {list(np.shape(array))}" for name, array in arrays.items())


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that begins with `>` is aligned right. Cells stay text, whatever they hold."""
    # Here, so that a server does not keep their 2 MB.
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(header.lstrip(">"), justify="right" if header[0] == ">" else "left", overflow="fold")
        for header in headers
    ]
    table = Table(*columns, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    # A pipe has no width to fit.
    (console if console.is_terminal else Console(width=240)).print(table)
