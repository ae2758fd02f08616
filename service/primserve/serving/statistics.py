"""Counters for one version of a model. Only the event loop touches them, so they need no locks."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

_SECONDS = (1e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
_TOKENS_PER_SECOND = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)

# Callers choose the batch size, so the table of sizes needs an end.
MAX_BATCH_SIZE = 1024


@dataclass(slots=True)
class Tally:
    count: int = 0
    total: float = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value


class Histogram(Tally):
    def __init__(self, bounds: Sequence[float]) -> None:
        super().__init__()
        self.bounds = bounds
        self.buckets = [0] * (len(bounds) + 1)

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.buckets[bisect_left(self.bounds, value)] += 1


class Statistics:
    """Times are in seconds."""

    def __init__(self) -> None:
        # For each request.
        self.statuses: Counter[int] = Counter()
        self.success, self.failure = Histogram(_SECONDS), Tally()
        self.queue, self.compute = Histogram(_SECONDS), Histogram(_SECONDS)
        self.decode, self.encode = Tally(), Tally()
        self.last_request = 0.0
        # For each run of the model.
        self.batch_size = Histogram(_ROWS)
        self.runs_by_size: defaultdict[int, Tally] = defaultdict(Tally)
        # Of a decoder: for each request, and then over all of them, whatever their outcome.
        self.first_token, self.token_rate = Histogram(_SECONDS), Histogram(_TOKENS_PER_SECOND)
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0

    def add_stages(self, decode: float, queue: float, compute: float, encode: float) -> None:
        """All at once, since perf_analyzer aborts if it ever sees their counts differ."""
        self.decode.add(decode)
        self.queue.add(queue)
        self.compute.add(compute)
        self.encode.add(encode)

    def add_run(self, rows: int, seconds: float) -> None:
        self.batch_size.add(rows)
        if rows <= MAX_BATCH_SIZE:
            self.runs_by_size[rows].add(seconds)
