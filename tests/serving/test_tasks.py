"""Tasks in the core. A gate in front of the model makes the order of events sure."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

import primserve
from primserve.ledger import Charge, OverBudgetError, Tier, ledger
from primserve.serving.core import Core
from primserve.serving.errors import RequestError
from primserve.serving.layout import HUB_ID_FILE, find_models
from primserve.serving.settings import Settings
from primserve.tasks import Classify, Embed, Rerank, Tokenize, TooLongError, WrongTaskError
from primserve.tasks.text import TextPreparer
from tests import harness
from tests.checkpoints import edit_json, write_checkpoint
from tests.serving.test_scheduler import in_a_loop
from tests.tasks.support import noise, saved, words, write_export


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_checkpoint(folder / "embedder")
    write_checkpoint(folder / "reranker" / "2", "BertForSequenceClassification", labels=["x"])
    write_checkpoint(folder / "images", "ViTForImageClassification")
    harness.save(folder / "double", harness.times(2))
    return folder


@pytest.fixture(scope="module")
def alone(models):
    return primserve.load(models / "embedder")


async def start(*paths, **settings):
    core = Core(paths, Settings(**settings))
    await core.repository.load_all()
    return core


async def ask(core, request, name=None):
    with core.begin(core.find_for(type(request), name).name, "") as inference:
        result = await inference.perform(request)
        inference.record(0, 0)
        return result


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


class Gate:
    """Holds the embedder's runs until it opens, and notes the lengths of the texts in each."""

    def __init__(self, core):
        self.core, self.served = core, core.repository.find("embedder")
        core.scheduler.cores = 1  # or the order of runs would depend on the machine
        self.runs, self.open, run = [], threading.Event(), self.served.model.run

        def gated(inputs, **options):
            self.runs.append(inputs["lengths"].tolist())
            assert self.open.wait(30)
            return run(inputs, **options)

        self.served.model.run = gated

    def waiting(self):
        return len(self.runs) + len(self.core.scheduler._slow.get(self.served, ()))

    async def submit(self, texts):
        before, task = self.waiting(), asyncio.create_task(ask(self.core, Embed(texts)))
        await until(lambda: self.waiting() > before)
        if not before:
            await until(lambda: self.runs)
        return task


@in_a_loop
async def test_texts_of_any_lengths_share_a_run_within_the_budget(models, alone):
    gate = Gate(await start(models / "embedder", max_batch_tokens=60))
    requests = [[words(n) for n in counts] for counts in ([1], [30], [9, 2], [20], [3], [62])]
    tasks = [await gate.submit(texts) for texts in requests]
    gate.open.set()
    for texts, found in zip(requests, await asyncio.gather(*tasks), strict=True):
        assert np.array_equal(found.vectors, alone.embed(texts))
    assert gate.runs == [[3], [32, 4, 11, 5], [22], [64]]
    statistics = gate.served.statistics
    assert (statistics.batch_size.count, statistics.batch_size.total) == (4, 7)
    assert statistics.statuses == {200: 6}
    assert min(statistics.queue.total, statistics.decode.total, statistics.encode.total) > 0


@in_a_loop
async def test_a_long_request_lets_others_run_between_its_parts(models, alone):
    gate = Gate(await start(models / "embedder", max_batch_tokens=100))
    texts = [words(8, seed) for seed in range(500)]
    bulk, short = await gate.submit(texts), await gate.submit(["cat"])
    gate.open.set()
    await short
    assert np.array_equal((await bulk).vectors, alone.embed(texts))
    assert gate.runs[1] == [3]
    assert max(map(sum, gate.runs)) == 100


@in_a_loop
async def test_a_request_that_is_dropped_runs_no_further_and_gives_back_its_memory(models):
    gate = Gate(await start(models / "embedder", max_batch_tokens=100))
    bulk = await gate.submit([words(8)] * 5000)
    held = ledger.used
    bulk.cancel()
    await asyncio.gather(bulk, return_exceptions=True)
    assert held - ledger.used > 5000 * 10 * 8
    gate.open.set()
    await ask(gate.core, Embed(["cat"]))
    assert len(gate.runs) == 2
    assert (gate.served.leases, gate.core.queued_requests.used) == (0, 0)


@in_a_loop
async def test_only_a_short_text_is_tokenised_on_the_event_loop(models, monkeypatch):
    def noting(*arguments):
        threads.add(threading.current_thread())
        return original(*arguments)

    core, threads, original = await start(models / "embedder"), set(), TextPreparer.example
    monkeypatch.setattr(TextPreparer, "example", noting)
    for texts in ([words(999)], ["a"] * 99):
        await ask(core, Embed(texts, truncate=True))
    assert threads
    assert threading.main_thread() not in threads
    await ask(core, Embed(["a cat"]))
    assert threading.main_thread() in threads


@in_a_loop
async def test_a_request_times_out_in_the_queue(models):
    gate = Gate(await start(models / "embedder", request_timeout=0.3))
    with pytest.raises(RequestError, match="timeout expired"):
        await ask(gate.core, Embed(["cat"]))
    gate.open.set()


@in_a_loop
async def test_a_bad_text_is_found_before_any_runs_and_the_operator_may_choose_cutting(
    models, alone
):
    gate = Gate(await start(models / "embedder", truncate=True))
    gate.open.set()
    texts = ["cat"] * 999 + [words(63)]
    with pytest.raises(TooLongError, match="input 999 has 65 tokens"):
        await ask(gate.core, Embed(texts, truncate=False))
    assert gate.runs == []
    found = await ask(gate.core, Embed(texts[-1:]))
    assert np.array_equal(found.vectors, alone.embed(texts[-1:], truncate=True))


@in_a_loop
async def test_a_part_is_halved_until_it_fits_the_limit_on_a_runs_memory(models, alone):
    shapes = {"input_ids": [200], "token_type_ids": [200], "lengths": [4]}
    limit = alone.memory_needed(shapes)
    gate = Gate(await start(models / "embedder", max_request_memory=limit))
    gate.open.set()
    texts = [words(48, seed) for seed in range(16)]
    assert np.array_equal((await ask(gate.core, Embed(texts))).vectors, alone.embed(texts))
    assert gate.runs == [[50, 50]] * 8
    with pytest.raises(RequestError, match="max-request-memory"):
        await ask(await start(models / "embedder", max_request_memory=999), Embed(texts))


@in_a_loop
async def test_a_part_that_finds_no_room_is_halved_without_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr("primserve.ledger.PATIENCE_SECONDS", 600)
    folder = write_checkpoint(tmp_path / "embedder", intermediate_size=2048)
    texts = [words(62, seed) for seed in range(16)]
    expected, core = primserve.load(folder).embed(texts), await start(folder)
    gc.collect()
    for tier in (Tier.WORKSPACES, Tier.PLANS):
        for holder in ledger.holders(tier):
            holder.evict()
    with Charge(2**26):  # another request's, so that there would be room if it ended
        ledger.budget = ledger.used + 2**22
        assert np.array_equal((await ask(core, Embed(texts))).vectors, expected)


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("embedder", Embed(["a"] * 400_000)),
        ("embedder", Tokenize(["a " * 200_000])),
        ("reranker", Classify(["a"] * 200_000)),
        ("images", Classify([saved(noise(2, 2).resize((2000, 2000), 0), compress_level=1)])),
    ],
    ids=["vectors", "tokens", "labels", "pixels"],
)
@in_a_loop
async def test_what_grows_with_a_request_is_charged(models, monkeypatch, name, asked):
    monkeypatch.setattr("primserve.ledger.PATIENCE_SECONDS", 0)
    core = await start(models / name)
    ledger.budget = ledger.used + 2**22
    with pytest.raises(OverBudgetError, match="memory-budget"):
        await ask(core, asked, name)


@in_a_loop
async def test_a_model_is_found_by_its_task_or_by_its_name_on_the_hub(models, tmp_path):
    (write_checkpoint(tmp_path / "renamed") / HUB_ID_FILE).write_text("org/original")
    core = await start(models)
    assert [core.find_for(each, None).name for each in (Embed, Rerank, Classify)] == [
        "embedder",
        "reranker",
        "reranker",
    ]
    assert core.find_for(Embed, "anyone/embedder").name == "embedder"
    [[label, _]] = (await ask(core, Classify([saved(noise(9, 9))]), "images")).results
    assert label["score"] > 0.5
    with pytest.raises(WrongTaskError, match="'double' takes only tensors"):
        core.find_for(Embed, "double")
    core = await start(models / "embedder", tmp_path)
    assert core.find_for(Embed, "org/original").name == "renamed"
    with pytest.raises(RequestError, match="unknown model 'other/renamed'"):
        core.find_for(Embed, "other/renamed")
    with pytest.raises(RequestError, match="name one: embedder, renamed"):
        core.find_for(Embed, None)
    with pytest.raises(WrongTaskError, match="none of the server's models can rerank"):
        core.find_for(Rerank, None)


@in_a_loop
async def test_an_evicted_model_keeps_its_task_and_frees_its_tokenizer(models, alone):
    served = (core := await start(models / "embedder")).repository.find("embedder")
    tokenizer = weakref.ref(served.model._task)
    served.evict()
    assert tokenizer() is None
    assert served.task_info == alone.task
    assert np.array_equal((await ask(core, Embed(["cat"]))).vectors, alone.embed(["cat"]))


@in_a_loop
async def test_polling_notices_a_change_in_a_modules_folder(tmp_path):
    core = await start(write_checkpoint(tmp_path / "m").parent)
    polling = asyncio.create_task(core.repository.poll(0.02))
    edit_json(tmp_path / "m" / "1_Pooling" / "config.json", pooling_mode="cls")
    await until(lambda: core.repository.find("m").task_info.pooling == ("cls",))
    polling.cancel()


def test_a_checkpoint_is_one_model_whatever_else_its_folder_holds(tmp_path):
    clone = write_checkpoint(tmp_path / "clone")
    write_export(clone / "onnx")
    write_export(tmp_path / "export" / "onnx")
    (tmp_path / "export" / "config.json").write_text("{}")
    write_checkpoint(tmp_path / "versioned" / "3")
    (tmp_path / "config.json").write_text("{}")
    names = ["clone", "export", "versioned"]
    assert list(find_models([tmp_path])) == names
    assert list(find_models([tmp_path / name for name in names])) == names
    assert list(find_models([clone / "config.json"])) == ["clone"]
