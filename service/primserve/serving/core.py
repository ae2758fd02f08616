"""All that the server does, apart from how it is spoken to."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from primserve.errors import Error
from primserve.ledger import ledger
from primserve.native import Engine
from primserve.runtime import StepProfile
from primserve.serving import memory
from primserve.serving.admission import Budget
from primserve.serving.errors import RequestError, status_of
from primserve.serving.inference import Inference
from primserve.serving.repository import Entry, Repository
from primserve.serving.scheduler import Scheduler
from primserve.serving.served import ServedModel
from primserve.serving.settings import Settings
from primserve.tasks import TaskRequest, WrongTaskError


class Core:
    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self.settings = settings
        budget = settings.memory_budget
        ledger.budget = budget = memory.default_budget() if budget is None else budget
        memory.configure_malloc()
        self.engine = Engine(settings.threads)
        self.repository = Repository(paths, settings)
        self.scheduler = Scheduler(settings)
        self.queued_requests = Budget(settings.max_queue_requests, "requests")
        # Waiting requests must leave room for the loads and the runs that they wait for.
        self.queued_bytes = Budget(min(settings.max_queue_size, budget // 2), "bytes")
        # The statuses of inference requests that reached no model.
        self.unrouted: Counter[int] = Counter()
        self.stopping = False
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Begins to load the models, and returns at once."""
        work = [self.repository.load_all(), memory.sweep(lambda: not self.queued_requests.used)]
        if self.settings.poll:
            work.append(self.repository.poll(self.settings.poll))
        self._tasks = [*map(asyncio.create_task, work)]

    async def started(self) -> None:
        """Returns once each model that the server started with has loaded or failed."""
        await asyncio.shield(self._tasks[0])

    async def close(self) -> None:
        """Stops the runs that are under way, and frees the models."""
        self.stopping = True
        self.scheduler.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.repository.close()

    def unready_models(self) -> list[str]:
        return [entry.name for entry in self._unready()]

    def why_not_ready(self) -> str | None:
        """The reason may hold paths of the server's machine."""
        if self.stopping:
            return "the server is shutting down"
        return "; ".join(entry.describe_state() for entry in self._unready()) or None

    def _unready(self) -> list[Entry]:
        return [e for e in self.repository.entries.values() if e.required and not e.versions]

    def find_for(self, request: type[TaskRequest[Any]], name: str | None) -> ServedModel:
        """The model of that name or, with none, the one model of texts that can do the task."""
        try:
            served = self.repository.find(name) if name else self._only_model_for(request)
            served.description.check(request, f"model {served.name!r}")
        except Error as error:
            self.unrouted[status_of(error)] += 1
            raise
        return served

    def _only_model_for(self, request: type[TaskRequest[Any]]) -> ServedModel:
        entries = self.repository.entries.values()
        # One that is yet to load may fit too, and the answer must not depend on who is first.
        if loading := next((e for e in entries if e.required and e.state == "loading"), None):
            raise RequestError(503, loading.describe_state())
        latest = [entry.latest for entry in entries if entry.latest]
        able = [
            served
            for served in latest
            if (info := served.task_info) and info.answers(request) and not info.takes_images
        ]
        # A model that generates only embeds unasked if no other is there for that.
        fitting = [served for served in able if not served.generates] or able
        if len(fitting) > 1:
            names = ", ".join(served.name for served in fitting)
            raise RequestError(400, f"several models can {request.verb}, so name one: {names}")
        if fitting:
            return fitting[0]
        if unready := self._unready():
            raise RequestError(503, unready[0].describe_state())
        if len(latest) == 1:
            latest[0].description.check(request, f"model {latest[0].name!r}")
        raise WrongTaskError(f"none of the server's models can {request.verb} texts")

    def begin(self, name: str, version: str) -> Inference:
        try:
            return Inference(self, self.repository.find(name, version), version)
        except RequestError as error:
            self.unrouted[error.status] += 1
            raise

    async def profile(
        self, name: str, sizes: Mapping[str, int]
    ) -> tuple[dict[str, list[int]], list[StepProfile]]:
        """The shapes of a sample, and the time of each primitive on it. It waits like a request."""
        inference = Inference(self, self.repository.find(name), "")
        inference.admit()
        try:
            return await inference.profile(sizes)
        finally:
            inference.leave()
