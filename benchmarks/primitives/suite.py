"""What a benchmark of one primitive consists of."""

from typing import NamedTuple


class Suite(NamedTuple):
    name: str
    program: str  # the C++ file beside this one, without its suffix
    cases: list[str]  # the words that the program reads
