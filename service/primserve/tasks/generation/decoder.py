"""A model's one stream of steps, which all of its callers share."""

import atexit
import threading
import weakref
from collections.abc import Generator

from primserve import runtime
from primserve.graph.ops.paged_attention import PAGE_TOKENS
from primserve.ledger import Charge
from primserve.native import DTYPES
from primserve.native.sampler import TokenSampler
from primserve.runtime.decoder_inputs import KV_CACHE, LOGITS
from primserve.runtime.kv_cache import KvCache
from primserve.tasks.generation.capacity import Capacity
from primserve.tasks.generation.decoding import Decode, Delta
from primserve.tasks.generation.scheduler import MOST_RUNNING, Scheduler
from primserve.tasks.generation.sequences import Job
from primserve.tasks.generation.step import Runner

# Unless told otherwise, the cache grows to a quarter of the weights for the sake of idle prefixes,
# and at least to this. That is some thousands of tokens, and little beside the model.
_LEAST_KEPT_BYTES = 16 * 2**20

# How often a decoder that waits for memory asks again.
_WAIT_SECONDS = 0.02

_decoders = weakref.WeakSet["Decoder"]()


class Decoder:
    """Any number of threads may use it at once.

    It has a thread while it has jobs. Only that thread refers to the model, which owns the decoder,
    so an idle model is freed the moment that it is dropped.
    """

    def __init__(
        self,
        model: runtime.Model,
        context: int,
        vocabulary: int,
        tables: Charge,
        kept_bytes: int | None = None,
    ) -> None:
        """`tables` pays for what the model holds beside its weights, such as its tokenizer."""
        weights = model.memory["weights"]
        info = next(each for each in model.inputs if each.name == KV_CACHE)
        self.cache = KvCache(
            [int(size) for size in info.shape[1:]],
            DTYPES[info.dtype],
            MOST_RUNNING * -(-context // PAGE_TOKENS),
            max(weights // 4, _LEAST_KEPT_BYTES) if kept_bytes is None else kept_bytes,
        )
        sampler = TokenSampler(vocabulary, model.threads)
        self.capacity = Capacity(model, self.cache, context, vocabulary, sampler.size, tables)
        # To run ahead, the library writes to the very arrays that the plan reads.
        is_usual = all(each.dtype == "s32" for each in model.inputs if each is not info)
        is_usual &= model.outputs[0].name == LOGITS
        self.scheduler = Scheduler(self.cache, sampler, self.capacity, runs_ahead=is_usual)
        self._changed = threading.Condition()
        self._accepted: list[Job] = []
        self._arrivals: list[Job] = []
        # The last that it had, which may have found no more jobs.
        self._thread: threading.Thread | None = None
        self._is_working = False
        _decoders.add(self)

    def submit(self, job: Job, runner: Runner) -> None:
        """`job` is from `capacity.make_job`, and `runner` runs the model."""
        with self._changed:
            accepted = [*(each for each in self._accepted if not each.has_ended), job]
            self.capacity.check_waiting(accepted)
            if not (self._is_working and self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(None, self._work, "decoder", [runner], daemon=True)
                self._thread.start()
                self._is_working = True
                self.capacity.set_busy(True)
            self._accepted = accepted
            self._arrivals.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """Its pages are free once the step that is under way has ended."""
        job.is_cancelled = True
        with self._changed:
            self._changed.notify()

    def stream(
        self, decode: Decode, runner: Runner, is_streamed: bool = True
    ) -> Generator[Delta, None, None]:
        """For a caller with no event loop. It begins at the first `next`, and ends when closed."""

        def deltas() -> Generator[Delta, None, None]:
            self.submit(job, runner)
            try:
                has_ended = False
                while not has_ended:
                    news.wait()
                    news.clear()
                    has_ended = job.has_ended
                    yield from job.take_deltas()
            finally:
                self.cancel(job)
            if job.error:
                raise job.error

        job, news = self.capacity.make_job(decode), threading.Event()
        job.notify, job.is_streamed = news.set, is_streamed
        return deltas()

    def join(self) -> None:
        """Returns once it has no jobs."""
        while (thread := self._thread) and thread.is_alive():
            thread.join()

    def _work(self, runner: Runner) -> None:
        scheduler, has_advanced = self.scheduler, True
        while True:
            with self._changed:
                if not has_advanced:
                    self._changed.wait(_WAIT_SECONDS)
                while self._arrivals:
                    scheduler.add(self._arrivals.pop(0))
                self._accepted = [*scheduler.jobs]
                if not scheduler.jobs:
                    self._is_working = False
                    self.capacity.set_busy(False)
                    return
            try:
                has_advanced = scheduler.advance(runner)
            except Exception as error:  # no caller may be left waiting
                for job in [*scheduler.jobs]:
                    scheduler.end(job, error)


@atexit.register
def _stop_all() -> None:
    """A step must not be running while the library is torn down."""
    for decoder in [*_decoders]:
        for job in decoder._accepted:
            decoder.cancel(job)
        decoder.join()
