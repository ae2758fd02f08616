"""The core in this process, with a gate in front of each model to make the order of events sure."""

import asyncio
import functools
import threading

import numpy as np
import pytest

from primserve import InputError
from primserve.native.thread_usage import Usage
from primserve.runtime.plan import Plan
from primserve.serving import scheduler
from primserve.serving.core import Core
from primserve.serving.errors import RequestError
from primserve.serving.scheduler import Request
from primserve.serving.settings import Settings


class Bench:
    def __init__(self, repository):
        self._repository = repository
        self.gate, self.runs, self.threads = threading.Event(), [], set()

    async def start(self, *names, cores=1, **settings):
        """The first model waits at the gate, and the shape of each of its runs is noted."""
        self.core = Core([self._repository / name for name in names], Settings(**settings))
        self.core.scheduler.cores = cores
        await self.core.repository.load_all()
        self.served = self.core.repository.find(names[0])
        run = self.served.model.run

        def gated(inputs, **options):
            self.runs.append(next(iter(inputs.values())).shape)
            self.threads.add(threading.current_thread())
            assert self.gate.wait(30)
            return run(inputs, **options)

        self.served.model.run = gated

    async def infer(self, name, inputs, size=0, **options):
        with self.core.begin(name, "") as inference:
            inference.hold(size)
            await inference.lease()
            return await inference.run(Request(inputs, **options))

    async def submit(self, x, **options):
        inputs = dict.fromkeys(self.served.inputs, x)
        # Planning would take a trip to a thread, and the order of arrival would be left to chance.
        self.served.price(self.served.model, (x.shape,) * len(inputs))
        task = asyncio.create_task(self.infer(self.served.name, inputs, **options))
        await asyncio.sleep(0)
        return task

    async def occupy(self, dtype=np.float32):
        self._first = await self.submit(np.ones((1, 1), dtype))
        while not self.runs:
            await asyncio.sleep(0.001)
        self.runs.clear()

    async def finish(self, tasks):
        self.gate.set()
        await self._first
        return await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def bench(repository):
    yield (bench := Bench(repository))
    bench.gate.set()


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        asyncio.run(asyncio.wait_for(test(*arguments, **named), 30))

    return run


def rows(count, length=2, start=0):
    return np.arange(start, start + count * length, dtype=np.float32).reshape(count, length)


@in_a_loop
async def test_what_waits_is_merged_and_each_gets_its_own_rows(bench):
    await bench.start("pair")
    await bench.occupy()
    inputs = [rows(count, start=100 * count) for count in (1, 3, 0, 2)]
    results = await bench.finish([await bench.submit(x) for x in inputs])
    assert bench.runs == [(6, 2)]
    for x, outputs in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(outputs["sum"], 2 * x, strict=True)
        np.testing.assert_array_equal(outputs["difference"], 0 * x, strict=True)
    assert bench.served.statistics.runs_by_size.keys() == {1, 6}


@in_a_loop
async def test_unequal_lengths_are_grouped_and_never_padded(bench):
    await bench.start("double")
    await bench.occupy()
    inputs = [rows(1, length) for length in (17, 18, 400, 17, 400)]
    results = await bench.finish([await bench.submit(x) for x in inputs])
    assert bench.runs == [(2, 17), (1, 18), (2, 400)]
    for x, outputs in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(outputs["y"], 2 * x)


@in_a_loop
async def test_a_model_that_mixes_rows_is_never_merged(bench):
    await bench.start("mixing")
    await bench.occupy()
    x = rows(2)
    small, _ = await bench.finish([await bench.submit(x), await bench.submit(1000 * x)])
    assert bench.runs == [(2, 2), (2, 2)]
    np.testing.assert_array_equal(small["y"], x - x.max(axis=0))


@in_a_loop
async def test_an_output_whose_first_axis_is_not_the_batch_is_never_split(bench):
    await bench.start("transpose")
    await bench.occupy()
    results = await bench.finish([await bench.submit(rows(count, 0)) for count in (1, 2)])
    assert [outputs["y"].shape for outputs in results] == [(0, 1), (0, 2)]


@in_a_loop
async def test_one_bad_request_fails_alone(bench):
    await bench.start("lookup")
    await bench.occupy(np.int64)
    tokens = [0, 1, 2, 0, 1, 99, 2, 0]
    results = await bench.finish([await bench.submit(np.int64([[t, t]])) for t in tokens])
    assert bench.runs[0] == (8, 2)
    assert isinstance(results.pop(5), InputError)
    assert [outputs["y"][0, 0] for outputs in results] == [10, 20, 30, 10, 20, 30, 10]
    assert bench.served.statistics.statuses == {200: 8, 400: 1}


@in_a_loop
async def test_a_batch_keeps_to_the_memory_limit(bench):
    await bench.start("double", max_request_memory=100_000)
    await bench.occupy()
    await bench.finish([await bench.submit(rows(1, 5000)) for _ in range(4)])
    assert bench.runs == [(2, 5000), (2, 5000)]  # 40,000 bytes a row, in and out


@in_a_loop
async def test_priority_one_goes_first_and_the_default_last(bench):
    await bench.start("mixing")
    await bench.occupy()
    options = {2: {}, 3: {"priority": 2}, 4: {"priority": 1}, 5: {"priority": 2}}
    await bench.finish([await bench.submit(rows(count), **each) for count, each in options.items()])
    assert [count for count, _ in bench.runs] == [4, 3, 5, 2]


@in_a_loop
async def test_abandoned_and_expired_work_is_dropped_while_the_model_is_busy(bench):
    await bench.start("double")
    await bench.occupy()
    abandoned, kept = await bench.submit(rows(10)), await bench.submit(rows(1))
    abandoned.cancel()
    with pytest.raises(RequestError, match="timeout expired"):
        await (await bench.submit(rows(100), timeout=0.02))
    assert bench.core.queued_requests.used == 2
    await bench.finish([kept])
    assert bench.runs == [(1, 2)]
    assert (bench.core.queued_requests.used, bench.core.queued_bytes.used) == (0, 0)


@pytest.mark.parametrize(
    ("limit", "unit"),
    [({"max_queue_requests": 4}, "requests"), ({"max_queue_size": 3500}, "bytes")],
)
@in_a_loop
async def test_the_queue_is_bounded(bench, limit, unit):
    await bench.start("double", **limit)
    await bench.occupy()
    *accepted, refused = [await bench.submit(rows(1), size=1000) for _ in range(4)]
    with pytest.raises(RequestError, match=f"the queue is full.*{unit}"):
        await refused
    assert all(isinstance(outputs, dict) for outputs in await bench.finish(accepted))
    assert await bench.infer("double", {"x": rows(1)}, size=5000), "an empty queue takes any size"


@in_a_loop
async def test_a_stuck_model_holds_up_no_other(bench):
    await bench.start("double", "log", max_queue_requests=8)
    await bench.occupy()
    tasks = [await bench.submit(rows(1)) for _ in range(20)]
    assert bench.core.queued_requests.used == 6
    outputs = await bench.infer("log", {"x": np.ones((300, 300), np.float32)})
    assert not outputs["y"].any()
    await bench.finish(tasks)


@pytest.mark.parametrize(
    ("cores", "width", "side_by_side"), [(3, 1, 3), (5, 2, 2), (4, 4, 1), (24, 24, 3)]
)
@in_a_loop
async def test_batches_of_one_model_run_side_by_side_on_free_cores(
    bench, monkeypatch, cores, width, side_by_side
):
    monkeypatch.setattr(scheduler, "_LEAST_MEASURED_SECONDS", 0)
    monkeypatch.setattr(scheduler, "_INLINE_SECONDS", -1)
    monkeypatch.setattr(scheduler, "take_usage", lambda: Usage(100, 100 * width))
    await bench.start("double", cores=cores)
    # Until a run has shown what it can use, it is taken to need all the cores.
    await bench.occupy()
    await bench.finish([await bench.submit(rows(1)), await bench.submit(rows(1))])
    assert bench.runs == [(2, 2)]

    bench.gate.clear(), bench.runs.clear()
    inputs, tasks = [rows(1, start=start) for start in range(5)], []
    for x in inputs:
        tasks.append(await bench.submit(x))
        while len(bench.runs) < min(len(tasks), side_by_side):
            await asyncio.sleep(0.001)
    for x, outputs in zip(inputs, await bench.finish(tasks), strict=True):
        np.testing.assert_array_equal(outputs["y"], 2 * x, strict=True)
    assert bench.runs == [(1, 2)] * side_by_side + [(5 - side_by_side, 2)]


@in_a_loop
async def test_models_take_turns_when_too_many_are_busy(bench, monkeypatch):
    monkeypatch.setattr(scheduler, "_RUNNING_MODELS", 1)
    await bench.start("mixing", "log")
    await bench.occupy()
    order, other = [], bench.core.repository.find("log")
    other.price(other.model, ((1, 2),))
    tasks = [await bench.submit(rows(1)), await bench.submit(rows(2))]
    tasks.append(asyncio.create_task(bench.infer("log", {"x": rows(1, start=1)})))
    await asyncio.sleep(0)
    for task in tasks:
        task.add_done_callback(order.append)
    await bench.finish(tasks)
    assert order == [tasks[2], tasks[0], tasks[1]]


@in_a_loop
async def test_accepted_requests_outlive_an_unload(bench):
    await bench.start("double")
    await bench.occupy()
    waiting = await bench.submit(rows(1))
    await bench.core.repository.unload("double")
    (outputs,) = await bench.finish([waiting])
    np.testing.assert_array_equal(outputs["y"], 2 * rows(1))


@in_a_loop
async def test_quick_requests_that_come_together_share_a_run_on_the_event_loop(bench):
    await bench.start("double")
    bench.gate.set()
    bench.served.price(bench.served.model, ((1, 2),)).seconds = 0
    inputs = [rows(1, start=start) for start in range(4)]
    for on_the_loop in (False, True):  # the first batch of a size needs a plan
        bench.runs.clear(), bench.threads.clear()
        results = await asyncio.gather(*[bench.infer("double", {"x": x}) for x in inputs])
        assert bench.runs == [(4, 2)]
        assert (bench.threads == {threading.current_thread()}) == on_the_loop
        for x, outputs in zip(inputs, results, strict=True):
            np.testing.assert_array_equal(outputs["y"], 2 * x, strict=True)


@in_a_loop
async def test_one_bad_quick_request_fails_alone(bench):
    await bench.start("lookup")
    bench.gate.set()
    for count in (1, 3):
        bench.served.price(bench.served.model, ((count, 1),)).seconds = 0
    calls = [bench.infer("lookup", {"x": np.int64([[token]])}) for token in (0, 99, 2)]
    first, bad, last = await asyncio.gather(*calls, return_exceptions=True)
    assert (first["y"].item(), type(bad), last["y"].item()) == (10, InputError, 30)


@in_a_loop
async def test_no_plan_is_made_on_the_event_loop(bench, monkeypatch):
    await bench.start("double")
    bench.gate.set()
    planners, make = set(), Plan.__init__

    def noting(*arguments):
        planners.add(threading.current_thread())
        make(*arguments)

    monkeypatch.setattr(Plan, "__init__", noting)
    for length in [*range(1, 100), 1]:  # more than the model keeps plans for
        for _ in range(2):
            await asyncio.gather(*[bench.infer("double", {"x": rows(1, length)}) for _ in range(3)])
    await bench.core.profile("double", {"n": 1000})
    assert planners
    assert threading.current_thread() not in planners


@in_a_loop
async def test_a_profile_waits_its_turn_and_holds_up_no_load(bench):
    await bench.start("double", "log")
    await bench.occupy()
    profile = asyncio.create_task(bench.core.profile("double", {"batch": 1, "n": 1}))
    await bench.core.repository.load("log")
    assert (profile.done(), bench.core.queued_requests.used) == (False, 2)
    ((shapes, steps),) = await bench.finish([profile])
    assert (shapes, [step.op for step in steps]) == ({"x": [1, 1]}, ["Multiply"])
    assert bench.served.statistics.statuses == {200: 1}
