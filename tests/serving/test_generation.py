"""Generation in the core. A gate in front of the model makes the order of events sure."""

import asyncio
import threading
import weakref

import pytest

import primserve
from primserve.ledger import OverBudgetError, ledger
from primserve.serving.errors import RequestError
from primserve.serving.metrics import make_registry
from primserve.tasks import Embed, TooLongError, WrongTaskError
from primserve.tasks.generation import scheduler
from primserve.tasks.generation.decoder import Decoder
from primserve.tasks.generation.requests import Generate
from tests.checkpoints import write_checkpoint
from tests.decoders import CONTEXT, write_decoder
from tests.serving.test_scheduler import in_a_loop
from tests.serving.test_tasks import ask, start, until


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    write_decoder(folder / "llama")
    write_checkpoint(folder / "embedder")
    return folder


@pytest.fixture(scope="module")
def alone(models):
    model = primserve.load(models / "llama")
    return lambda seed: model.generate(PROMPT, seed=seed, max_tokens=40, ignore_eos=True).tokens


PROMPT = [*range(3, 73)]


def request(seed):
    return Generate(prompt=PROMPT, seed=seed, max_tokens=40, ignore_eos=True)


async def generate(core, seed, is_streamed=False):
    with core.begin(core.find_for(Generate, None).name, "") as inference:
        stream = await inference.generate(request(seed))
        deltas = (
            [d async for some in stream for d in some] if is_streamed else await stream.collect()
        )
        inference.record(0, 0)
        return [each.token for each in deltas]


class Gate:
    """Holds the steps after a prompt until it opens."""

    def __init__(self, monkeypatch):
        def run(model, inputs, **options):
            if "kv_cache" in inputs and inputs["past_lengths"].max() >= len(PROMPT):
                self.is_reached = True
                self._opened.wait(60)
            return original(model, inputs, **options)

        original, self._opened, self.is_reached = primserve.Model.run, threading.Event(), False
        self.open = self._opened.set
        monkeypatch.setattr(primserve.Model, "run", run)


def metric(core, name, **labels):
    labels |= {"model": "llama", "version": "1"}
    return make_registry(core).get_sample_value(f"primserve_{name}", labels)


@in_a_loop
async def test_answers_are_the_same_beside_other_requests_and_are_counted(models, alone):
    core = await start(models)
    assert await generate(core, 0) == alone(0)
    answers = [generate(core, seed, is_streamed=seed % 2) for seed in range(6)]
    *found, embedded = await asyncio.gather(*answers, ask(core, Embed(["a"]), "embedder"))
    assert found == [*map(alone, range(6))]
    assert len(embedded.vectors) == 1
    for name, expected in {
        "prompt_tokens_total": 7 * 70,
        "cached_tokens_total": 6 * 64,
        "generated_tokens_total": 7 * 40,
        "time_to_first_token_seconds_count": 7,
        "generation_tokens_per_second_count": 7,
        "requests_total": 7,
    }.items():
        assert metric(core, name) == expected, name
    assert metric(core, "kv_pages", state="used") == 0
    assert metric(core, "kv_pages", state="idle") == 2 + 6
    assert metric(core, "model_memory_bytes", kind="kv_cache") > 0


@in_a_loop
async def test_a_reader_that_stalls_holds_up_no_one(models, alone):
    core = await start(models)
    with core.begin("llama", "") as inference:
        stream = await inference.generate(request(0))
        assert await generate(core, 1) == alone(1)
        await until(lambda: metric(core, "kv_pages", state="used") == 0)
        assert [each.token for each in await anext(stream)] == alone(0)


@in_a_loop
async def test_a_client_that_leaves_frees_its_pages(models, monkeypatch):
    core, gate = await start(models), Gate(monkeypatch)
    task, served = asyncio.create_task(generate(core, 0)), core.repository.find("llama")
    await until(lambda: gate.is_reached)
    assert metric(core, "kv_pages", state="used") == 3
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    gate.open()
    served.model.decoder.join()
    assert metric(core, "kv_pages", state="used") == 0
    assert (served.leases, core.queued_requests.used, served.statistics.statuses) == (
        0,
        0,
        {499: 1},
    )
    assert served.statistics.batch_size.count <= 4


@in_a_loop
async def test_only_a_request_that_has_not_begun_times_out(models, alone, monkeypatch):
    expected = alone(0)
    monkeypatch.setattr(scheduler, "MOST_RUNNING", 1)
    core, gate = await start(models), Gate(monkeypatch)
    with core.begin("llama", "") as first:
        stream = await first.generate(request(0))
        await until(lambda: gate.is_reached)
        with core.begin("llama", "") as second:

            def submit_and_expire(decoder, *arguments):
                submit(decoder, *arguments)
                first._deadline = second._deadline = 0

            submit = Decoder.submit
            monkeypatch.setattr(Decoder, "submit", submit_and_expire)
            with pytest.raises(RequestError, match="timeout"):
                await second.generate(request(1))
        gate.open()
        assert [each.token for each in await stream.collect()] == expected


@in_a_loop
async def test_waiting_requests_leave_room_for_the_pages(models, monkeypatch):
    core, gate = await start(models / "llama"), Gate(monkeypatch)
    core.queued_bytes.limit = ledger.budget
    running = asyncio.create_task(generate(core, 0))
    await until(lambda: gate.is_reached)
    with core.begin("llama", "") as inference:
        inference.hold(ledger.budget * 85 // 100)
        with pytest.raises(OverBudgetError, match="requests would hold") as caught:
            await inference.generate(request(1))
    assert not caught.value.permanent
    gate.open()
    await running


@in_a_loop
async def test_an_unloaded_model_finishes_its_answers_and_is_freed(models, alone, monkeypatch):
    expected = alone(0)
    core, gate = await start(models), Gate(monkeypatch)
    model = weakref.ref(core.repository.find("llama").model)
    task = asyncio.create_task(generate(core, 0))
    await until(lambda: gate.is_reached)
    await core.repository.unload("llama")
    gate.open()
    assert await task == expected
    model() and model().decoder.join()
    await until(lambda: model() is None)


@in_a_loop
async def test_an_evicted_model_comes_back_with_the_same_answers(models, alone):
    core = await start(models)
    served = core.repository.find("llama")
    assert await generate(core, 0) == alone(0)
    served.model.decoder.join()
    cache = weakref.ref(served.model.decoder.cache)
    served.evict()
    await until(lambda: cache() is None)
    assert metric(core, "kv_pages", state="idle") == 0
    assert await generate(core, 0) == alone(0)


@in_a_loop
async def test_refusals_come_before_any_token(models):
    core = await start(models)
    for name, prompt, kind in (
        ("llama", [5] * CONTEXT, TooLongError),
        ("embedder", "a", WrongTaskError),
    ):
        with pytest.raises(kind), core.begin(name, "") as inference:
            await inference.generate(Generate(prompt=prompt))
    with pytest.raises(WrongTaskError, match="/v1/chat/completions"):
        core.repository.find("llama").check_takes_tensors()


@in_a_loop
async def test_a_decoder_can_be_profiled(models):
    core = await start(models)
    for sizes, tokens in ({}, 1), ({"tokens": 50, "sequences": 3}, 50):
        shapes, steps = await core.profile("llama", sizes)
        assert shapes["input_ids"] == [tokens]
        assert "attention" in {step.primitive for step in steps}
