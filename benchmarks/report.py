"""The Markdown tables that the benchmarks print, as docs/performance.md holds them."""

from collections.abc import Iterable, Sequence


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*titles: str) -> str:
    return f"{row(*titles)}\n{row(*['---'] * len(titles))}"


def ratio(times: Sequence[float]) -> float:
    """The fastest peer's time over ours, which comes first."""
    return min(times[1:]) / times[0]


def median_turn(turns: Iterable[Sequence[float]]) -> Sequence[float]:
    """The times of the turn with the median ratio, or the lower of the two middle ones.

    A machine's speed drifts, so only times from one turn can be compared, or shown side by side.
    """
    ordered = sorted(turns, key=ratio)
    return ordered[(len(ordered) - 1) // 2]
