"""The command line that the timing benchmarks share."""

import argparse
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from primserve.bench.compare import Entry, Result, compare_engines
from primserve.native import Array, Engine


class Timing(NamedTuple):
    names: list[str]  # of the cases to run
    turns: int
    seconds: float  # of each turn
    threads: int

    def entries(self, *engines: str) -> list[Entry]:
        return [Entry(engine, self.threads) for engine in engines]

    def compare(
        self, path: Path, inputs: Mapping[str, Array], entries: Sequence[Entry]
    ) -> list[Result]:
        return compare_engines(path, inputs, entries, self.turns, self.seconds)


def parser(description: str | None, seconds: float) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("words", nargs="*", help="run the cases whose names contain one of these")
    result.add_argument("--turns", type=int, default=7)
    result.add_argument("--seconds", type=float, default=seconds, help="the length of a turn")
    result.add_argument("--threads", type=int, default=Engine().threads)
    return result


def parse(parser: argparse.ArgumentParser, names: Collection[str]) -> Timing:
    given = parser.parse_args()
    picked = [name for name in names if any(word in name for word in given.words or [""])]
    if not picked:
        parser.error(f"the cases are: {'; '.join(names)}")
    return Timing(picked, given.turns, given.seconds, given.threads)
