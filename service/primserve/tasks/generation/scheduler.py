"""Continuous batching: which choices run, which wait, and which give way when memory is short.

The oldest running choice takes what it needs from the youngest, which is paused and computed again
later. That holds between decoders too. So the oldest always advances, and every request that has
begun comes to its end.
"""

import math
import time
from collections import deque
from collections.abc import Callable

from primserve.errors import Error
from primserve.graph.ops.paged_attention import PAGE_TOKENS
from primserve.ledger import PATIENCE_SECONDS, OverBudgetError
from primserve.native.sampler import TokenSampler
from primserve.runtime.kv_cache import KvCache
from primserve.tasks.generation.capacity import Capacity
from primserve.tasks.generation.chunks import Chunker
from primserve.tasks.generation.sequences import Choice, Job, fixed_bytes, token_bytes
from primserve.tasks.generation.step import Batch, Runner, Step

# From some tens of rows on a step is bound by arithmetic, so more would only slow each stream.
MOST_RUNNING = 64

# After a choice has found no room, none starts for this long, unless another ends. Asking the
# ledger evicts what other models have cached, so it must not happen at every step.
_RETRY_SECONDS = 0.25

# After a minute with no room even alone, the memory is not coming back: a model that cannot be
# evicted has been uploaded, say. Waiting on would hold up every later request too.
_MOST_STALLS = 12

# Tokens that come faster than the frames of a film are passed on together, and the library runs for
# that long by itself. Each return to Python, and each delivery, costs a fraction of a millisecond.
_DELIVERY_SECONDS = 0.03


class Scheduler:
    """Only the decoder's thread uses it."""

    def __init__(
        self, cache: KvCache, sampler: TokenSampler, capacity: Capacity, runs_ahead: bool
    ) -> None:
        self._cache, self._sampler, self._capacity = cache, sampler, capacity
        self._chunker = Chunker()
        # The tokens that a choice may run ahead by, which need at most one more page; and the time
        # of the last run that had no prompt.
        self.most_ahead = PAGE_TOKENS - 1 if runs_ahead else 0
        self._run_seconds = _DELIVERY_SECONDS
        # Told of each step's choices and seconds; and when one choice alone has long had no room.
        self.on_step: Callable[[int, float], None] = lambda choices, seconds: None
        self.on_stall: Callable[[], None] = lambda: None
        # All that have not ended, and those of them with choices that are yet to begin.
        self.jobs: dict[Job, None] = {}
        self._waiting: dict[Job, None] = {}
        # Oldest first. A paused choice is younger than any that runs.
        self._running: list[Choice] = []
        self._paused: deque[Choice] = deque()
        self._answer_bytes = 0
        # The jobs with deltas that they have not been told of, and the time to tell them.
        self._news: set[Job] = set()
        self._deliver_at = self._retry_at = 0.0
        # Since when a lone choice has waited for room, and how often it has lost patience.
        self._stalled_at, self._stalls = 0.0, 0

    def add(self, job: Job) -> None:
        self.jobs[job] = self._waiting[job] = None

    def advance(self, runner: Runner) -> bool:
        """Takes a step, or gives False if that must wait for memory."""
        for job in [each for each in self.jobs if each.is_cancelled]:
            self.end(job)
        self._give_way_to_rivals()
        if (self._paused or self._waiting) and time.perf_counter() >= self._retry_at:
            self._admit()
        batch = self._choose_batch()
        prompt_tokens = sum([n for choice, n in batch if choice.length - choice.computed > 1])
        ahead, started = self._reserve_ahead(batch), time.perf_counter()
        # Just before the run releases the interpreter, so the readers' work overlaps with it.
        if prompt_tokens or ahead or not batch or started >= self._deliver_at:
            self._deliver(started)
        if not batch:
            return not self.jobs
        step = Step(batch)
        try:
            endings = step.run(runner, self._cache.array, self._sampler, ahead)
        except OverBudgetError:
            if prompt_tokens > 1:
                self._chunker.shrink(prompt_tokens)
                return True
            return self._give_way()
        except Exception as error:
            endings = [(choice, error) for choice, _ in batch]
        seconds = (time.perf_counter() - started) / step.runs
        self._end_stall()
        for _ in range(step.runs):
            self.on_step(len(batch), seconds)
        if prompt_tokens:
            self._chunker.record(sum([count for _, count in batch]), seconds)
        else:
            self._run_seconds = seconds
        self._note_news(batch)
        for choice, failure in endings:
            self._end_choice(choice, failure)
        return True

    def end(self, job: Job, error: Exception | None = None) -> None:
        """Frees its pages, and tells it."""
        if job not in self.jobs:
            return
        for choice in self._running:
            if choice.job is job:
                choice.release_pages()
                self._end_stall()
        self._running = [each for each in self._running if each.job is not job]
        self._paused = deque(each for each in self._paused if each.job is not job)
        del self.jobs[job]
        self._waiting.pop(job, None)
        self._news.discard(job)
        if job.started_at:
            self._answer_bytes -= job.answer_bytes
            job.charge.resize(fixed_bytes(job.decode) + job.generated * token_bytes(job.decode))
        if isinstance(error, Error):  # its frames hold the model, and explain nothing
            error.__traceback__ = error.__context__ = None
        self._retry_at = 0
        job.error, job.ended_at, job.has_ended = error, time.perf_counter(), True
        job.notify()

    def _admit(self) -> None:
        """Paused choices come first. Jobs then take turns, so a large one holds up no other."""
        most = min(MOST_RUNNING, self._capacity.step_rows)
        while len(self._running) < most and (self._paused or self._begin_choice()):
            choice = self._paused[0]
            choice.reuse_prefix()
            wanted = sum([each.missing_pages for each in (*self._running, choice)])
            if self._running and self._cache.pages_used + wanted > self._capacity.pages:
                choice.release_pages()
                self._retry_at = time.perf_counter() + _RETRY_SECONDS
                return
            self._running.append(self._paused.popleft())

    def _begin_choice(self) -> bool:
        """Puts the next choice among the paused, if any can begin."""
        may_start = True
        for job in [*self._waiting]:
            # A job that cannot start keeps later ones waiting, but not those that have started.
            if not job.started_at and not (may_start := may_start and self._start(job)):
                continue
            del self._waiting[job]
            try:
                self._paused.append(Choice(job, job.begun, self._cache))
            except Exception as error:
                self.end(job, error)
                continue
            job.begun += 1
            if job.begun < job.choices:
                self._waiting[job] = None
            return True
        if self._waiting:
            self._retry_at = time.perf_counter() + _RETRY_SECONDS
        return False

    def _start(self, job: Job) -> bool:
        if self._answer_bytes and self._answer_bytes + job.answer_bytes > self._capacity.answers:
            return False
        try:
            job.charge.resize(job.answer_bytes)
        except OverBudgetError:
            return False
        self._answer_bytes += job.answer_bytes
        job.started_at = time.perf_counter()
        self._news.add(job)
        self._deliver_at = 0
        return True

    def _choose_batch(self) -> Batch:
        counts, batch = self._chunker.share_out(self._running, self._capacity), []
        for choice in self._running:  # which may lose its last ones meanwhile
            while count := counts.get(choice):
                if count := self._make_room(choice, count):
                    batch.append((choice, count))
                    break
                is_youngest = choice is self._running[-1]
                self._give_way()
                if is_youngest:
                    break
        return batch

    def _reserve_ahead(self, batch: Batch) -> int:
        """How many tokens the batch may run ahead by. No one gives way for their pages."""
        in_time = int(_DELIVERY_SECONDS / self._run_seconds) - 1
        ahead = min(self.most_ahead, in_time, *[choice.most_ahead for choice, _ in batch])
        for choice, _ in batch if ahead > 0 else ():
            ahead = self._make_room(choice, 1 + ahead) - 1
        return max(ahead, 0)

    def _make_room(self, choice: Choice, count: int) -> int:
        """Takes pages for `count` more tokens, and gives how many of them there is room for."""
        while choice.room < count:
            most_pages, headroom = self._capacity.pages, self._capacity.headroom
            if len(self._running) == 1:  # it was promised its pages, even if their share has shrunk
                most_pages, headroom = max(most_pages, len(choice.pages) + 1), 0
            if not (page := self._cache.take(most_pages, headroom)):
                return choice.room
            choice.add_page(page)
        return count

    def _give_way(self) -> bool:
        """Pauses the youngest choice, and gives whether it did. One that is alone waits."""
        if len(self._running) > 1:
            self._pause_youngest()
            return True
        job, capacity, now = self._running[0].job, self._capacity, time.perf_counter()
        capacity.is_crowded_out = self._cache.pages_used >= capacity.pages
        capacity.claim = math.inf if capacity.is_crowded_out else job.started_at
        self._retry_at, self._stalled_at = now + _RETRY_SECONDS, self._stalled_at or now
        if now >= self._stalled_at + PATIENCE_SECONDS:
            self._stalled_at, self._stalls = now, self._stalls + 1
            self.on_stall()
        if self._stalls >= _MOST_STALLS:
            message = "something else has taken the memory that the answer needs (--memory-budget)"
            self.end(job, OverBudgetError(message, permanent=False))
        return False

    def _give_way_to_rivals(self) -> None:
        if (claim := self._capacity.rival_claim) < math.inf:
            self._retry_at = time.perf_counter() + _RETRY_SECONDS
            while self._running and (
                self._running[-1].job.started_at > claim
                or self._cache.pages_used > self._capacity.pages
                or self._capacity.is_crowded_out
            ):
                self._pause_youngest()

    def _pause_youngest(self) -> None:
        choice = self._running.pop()
        choice.release_pages()
        choice.job.pauses += 1
        self._paused.appendleft(choice)
        self._retry_at = time.perf_counter() + _RETRY_SECONDS
        self._end_stall()

    def _end_stall(self) -> None:
        self._stalled_at, self._stalls = 0.0, 0
        self._capacity.claim, self._capacity.is_crowded_out = math.inf, False

    def _end_choice(self, choice: Choice, error: Exception | None) -> None:
        job = choice.job
        job.unfinished -= 1
        if error or not job.unfinished:
            self.end(job, error)
        elif job in self.jobs:
            choice.release_pages()
            self._running.remove(choice)
            self._retry_at = 0

    def _note_news(self, batch: Batch) -> None:
        for choice, _ in batch:
            if choice.job.is_streamed and choice.job.deltas:
                self._news.add(choice.job)
                if choice.length == choice.prompt_length + 1:
                    self._deliver_at = 0

    def _deliver(self, now: float) -> None:
        if self._news:
            self._deliver_at = now + _DELIVERY_SECONDS
        while self._news:
            self._news.pop().notify()
