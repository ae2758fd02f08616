"""The decoder's steps. Most tests take them by hand, so the order of events is sure."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import primserve
from primserve.ledger import Charge, OverBudgetError, ledger
from primserve.runtime.plan import Plan
from primserve.tasks import TooLongError
from primserve.tasks.generation import capacity
from primserve.tasks.generation import scheduler as scheduling
from primserve.tasks.generation.capacity import Capacity
from primserve.tasks.generation.chunks import Chunker
from primserve.tasks.generation.decoding import Decode, Sampling
from tests.decoders import CONFIG, CONTEXT, logits_of, write_decoder, write_gguf

VOCABULARY = CONFIG["vocab_size"]
GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # Wide heads make the pages outweigh the answers, as they do in a real model.
    return write_decoder(tmp_path_factory.mktemp("decoder"), head_dim=128)


@pytest.fixture(scope="module")
def loaded(folder):
    return primserve.load(folder, threads=2)


@pytest.fixture
def model(loaded, monkeypatch):
    monkeypatch.setattr(capacity, "_busy", set())
    loaded.decoder.cache.evict()
    loaded.decoder.scheduler._chunker = Chunker()
    loaded.decoder.scheduler.most_ahead = 0
    yield loaded
    loaded.decoder.join()
    assert not loaded.decoder.scheduler.jobs
    assert loaded.decoder.cache.pages_used == 0


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()


def sampled(length, seed, max_tokens=40, **fields):
    how = Sampling(seed=seed, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2)
    return Decode([ids(length, seed)], how, max_tokens, logprobs=2, **fields)


class Hand:
    """Drives a model's scheduler, and notes the lengths in each step."""

    def __init__(self, model):
        self.model, self.scheduler, self.steps = model, model.decoder.scheduler, []

    def add(self, decode):
        self.scheduler.add(job := self.model.decoder.capacity.make_job(decode))
        return job

    def step(self):
        return self.scheduler.advance(self._run)

    def until(self, condition):
        while not condition():
            self.step()

    def finish(self, *decodes):
        jobs = [*map(self.add, decodes)]
        self.until(lambda: not self.scheduler.jobs)
        return jobs

    def _run(self, inputs, **options):
        outputs = self.model.run(inputs, **options)
        self.steps.append(inputs["lengths"].tolist())
        return outputs


def answer(job, choice=0):
    """With the log-probabilities, which show a change in the last bit of any logit."""
    assert job.has_ended
    assert job.error is None
    return [(d.token, d.scored, d.finish_reason) for d in job.deltas if d.choice == choice]


def alone(model, decode, choice=0):
    model.decoder.cache.evict()
    (job,) = Hand(model).finish(decode)
    model.decoder.cache.evict()
    return answer(job, choice)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


@pytest.mark.parametrize("length", [1, 31, 32, 33, 200])
def test_greedy_tokens_are_the_best_of_a_run_on_the_whole_text(model, length):
    prompt = ids(length)
    tokens, scored, reasons = zip(
        *alone(model, Decode([prompt], GREEDY, 40, logprobs=3)), strict=True
    )
    expected = log_softmax(logits_of(model, [*prompt, *tokens]))[length - 1 : -1]
    assert [*tokens] == expected.argmax(1).tolist()
    assert reasons == (*[None] * 39, "length")
    for each, row in zip(scored, expected, strict=True):
        assert [token for token, _ in each.alternatives] == np.argsort(-row)[:3].tolist()
        assert each.logprob == pytest.approx(row.max(), abs=1e-5)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompts_are_scored_even_if_they_are_cached(model, max_tokens):
    prompts = [ids(150), ids(1), ids(20, 1), ids(150)[:90]]
    decode = Decode(prompts, GREEDY, max_tokens, n=2, logprobs=1, scores_prompt=True)
    Hand(model).finish(Decode(prompts, GREEDY, 1))
    (job,) = Hand(model).finish(decode)
    assert len(job.deltas) == 8 * max(max_tokens, 1)
    for choice in range(8):
        first, prompt = next(d for d in job.deltas if d.choice == choice), prompts[choice // 2]
        expected = log_softmax(logits_of(model, prompt))[range(len(prompt) - 1), prompt[1:]]
        assert [each.token for each in first.prompt_scores] == prompt[1:]
        np.testing.assert_allclose([s.logprob for s in first.prompt_scores], expected, atol=1e-5)
        assert (first.token is None) == (max_tokens == 0)


def test_a_seed_gives_the_same_answer_under_load(model):
    decodes = [sampled(length, seed) for seed, length in enumerate([3, 300, 64, 17, 129, 1, 90])]
    expected, hand, jobs = [alone(model, each) for each in decodes], Hand(model), []
    for decode in decodes:
        jobs.append(hand.add(decode))
        hand.step()
        hand.step()
    hand.finish()
    assert [*map(answer, jobs)] == expected
    assert max(map(len, hand.steps)) > 3


@pytest.mark.parametrize("threads", [1, 3])
def test_a_seed_gives_the_same_answer_on_any_number_of_threads(model, folder, threads):
    other, decodes = primserve.load(folder, threads), [sampled(200, 1), sampled(5, 2)]
    assert [*map(answer, Hand(other).finish(*decodes))] == [alone(model, d) for d in decodes]


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "Q5_0", "window"])
def test_a_seed_gives_the_same_answer_whatever_the_weights(tmp_path, kind):
    """Matmuls and attention have other paths for one row, for a few and for many."""
    if kind == "window":
        path = write_decoder(tmp_path, "Mistral", sliding_window=40)
    else:
        path = write_gguf(tmp_path / "m.gguf", write_decoder(tmp_path / "m", "Qwen3"), kind)
    one, three = primserve.load(path, 1), primserve.load(path, 3)
    one.decoder.scheduler._chunker._size = lambda _: 1
    decodes = [sampled(length, seed, 4 + 3 * seed) for seed, length in enumerate([90, 2, 45] * 3)]
    assert [*map(answer, Hand(three).finish(*decodes))] == [alone(one, each) for each in decodes]


@pytest.mark.parametrize("size", [1, 7, 48])
def test_a_seed_gives_the_same_answer_in_chunks_of_any_size(model, monkeypatch, size):
    expected = alone(model, sampled(100, 3))
    monkeypatch.setattr(Chunker, "_size", lambda *_: size)
    assert alone(model, sampled(100, 3)) == expected


def test_a_seed_gives_the_same_answer_with_a_cached_prefix(model):
    first = sampled(100, 4)
    (turn,) = Hand(model).finish(first)
    prompt = first.prompts[0] + [each.token for each in turn.deltas] + ids(9)
    hand, second = Hand(model), replace(first, prompts=[prompt])
    (job,) = hand.finish(second)
    assert job.deltas[0].cached_tokens == 128  # of the first prompt and its answer
    assert sum(map(sum, hand.steps)) == len(prompt) - 128 + 39
    assert answer(job) == alone(model, second)


def test_a_seed_gives_the_same_answer_after_recomputation(model, monkeypatch):
    decodes = [sampled(40 + seed, seed, 100) for seed in range(5)]
    expected = [alone(model, each) for each in decodes]
    monkeypatch.setattr(Capacity, "pages", 7)
    hand = Hand(model)
    jobs = [*map(hand.add, decodes)]
    while hand.scheduler.jobs:
        hand.step()
        assert model.decoder.cache.size <= 7 * model.decoder.cache.page_bytes
    assert [*map(answer, jobs)] == expected
    assert jobs[0].pauses == 0 < sum(job.pauses for job in jobs)


def test_callers_on_threads_get_their_own_answers(model):
    def tokens(decode):
        return [each.token for each in model.decoder.stream(decode, model.run)]

    decodes = [sampled(10 * seed + 1, seed) for seed in range(8)]
    expected = [[token for token, *_ in alone(model, each)] for each in decodes]
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(tokens, decodes)] == expected


def test_choices_differ_and_share_their_prompt(model):
    hand, decode = Hand(model), sampled(200, 5, 10, n=4)
    (job,) = hand.finish(decode)
    assert len({str(answer(job, choice)) for choice in range(4)}) == 4
    assert sum(map(sum, hand.steps)) == 192 + 4 * (8 + 9)
    assert answer(job) == alone(model, replace(decode, n=1))


def test_without_a_seed_answers_differ(model):
    decode = Decode([ids(5)], max_tokens=20)
    assert alone(model, decode) != alone(model, decode)


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt(model, monkeypatch):
    monkeypatch.setattr(Chunker, "_size", lambda *_: 32)
    hand = Hand(model)
    stream = hand.add(sampled(3, 0, 100))
    hand.step()
    long = hand.add(sampled(400, 1))
    hand.step()
    short = hand.add(sampled(10, 2))
    hand.step()
    assert (stream.generated, long.generated, short.generated) == (3, 0, 1)
    assert hand.steps == [[3], [1, 32], [1, 22, 10]]
    hand.finish()


def test_chunks_are_sized_by_time():
    chunker = Chunker()
    for tokens, seconds, size in (100, 0.1, 48), (100, 100, 16), (100, 1e-6, 256):
        chunker.record(tokens, seconds)
        assert chunker._size(0.05) == size


def test_a_token_needs_no_new_plan_and_no_copy_of_the_cache(model, monkeypatch):
    def run(_, inputs, *arguments):
        caches.append(next(each for each in inputs if each.ndim > 2))
        plans.add(_)
        return original(_, inputs, *arguments)

    hand, caches, plans, original = Hand(model), [], set(), Plan.run
    job = hand.add(sampled(20, 0, 200))
    hand.until(lambda: job.generated)
    monkeypatch.setattr(Plan, "run", run)
    hand.finish()
    assert len(plans) == 1
    assert [each is model.decoder.cache.array for each in caches] == [True] * 199


def test_a_choice_ends_at_a_stop_token_or_the_end_of_the_context(model):
    tokens = [token for token, *_ in alone(model, sampled(5, 0))]
    stopped = alone(model, sampled(5, 0, stop_tokens={tokens[9]}))
    assert (len(stopped), stopped[-1][2]) == (tokens.index(tokens[9]) + 1, "stop")
    for max_tokens in None, 10**30:
        full = alone(model, sampled(CONTEXT - 3, 0, max_tokens))
        assert [reason for *_, reason in full] == [None, None, "length"]


class Letters:
    """Allows tokens 64 to 95, and ends with the third."""

    def __init__(self, fault=None):
        self.fault, self.count = fault, 0

    def allowed(self):
        return np.int32([0, 0, 0 if self.fault == "mask" and self.count else -1])

    def read(self, token):
        self.count += 1
        if self.fault == "read" and self.count == 2:
            raise primserve.InputError("unreadable")
        return chr(token), self.count == 3

    def flush(self):
        return "."


@pytest.mark.parametrize(
    ("fault", "message"), [("mask", "no finite logit"), ("read", "unreadable")]
)
def test_a_reader_steers_its_choice_and_fails_alone(model, fault, message):
    bad, good = Hand(model).finish(
        sampled(5, 0, n=2, reader=lambda _: Letters(fault)),
        sampled(5, 1, reader=lambda _: Letters()),
    )
    assert message in str(bad.error)
    tokens = bytes(token for token, *_ in answer(good))
    assert [token // 32 for token in tokens] == [2] * 3
    assert "".join(each.text for each in good.deltas) == tokens.decode() + "."


class Fickle:
    """Masks two tokens in every nine, and ends at a length of its own."""

    def __init__(self, length):
        self.length, self.count = length, 0

    def allowed(self):
        return np.int32([0, -1]) if self.count % 9 > 6 else None

    def read(self, token):
        self.count += 1
        return str(token), self.count == self.length

    def flush(self):
        return ""


@pytest.mark.parametrize("pages", [1000, 7])
def test_running_ahead_changes_no_answer(model, monkeypatch, pages):
    def deltas(jobs):
        return [sorted((each[:4] for each in job.deltas), key=lambda d: d[0]) for job in jobs]

    decodes = [
        sampled(30, 0, 150),
        sampled(64, 1, 150, stop_tokens=range(0, VOCABULARY, 50)),
        sampled(7, 2, 150, n=2, reader=lambda choice: Fickle(40 + choice)),
        sampled(1, 3, 33),
    ]
    decodes = [replace(each, logprobs=None) for each in decodes]
    expected, hand = deltas(Hand(model).finish(*decodes)), Hand(model)
    monkeypatch.setattr(scheduling, "_DELIVERY_SECONDS", 1e6)
    monkeypatch.setattr(Capacity, "pages", pages)
    hand.scheduler.most_ahead = 31
    model.decoder.cache.evict()
    assert deltas(hand.finish(*decodes)) == expected
    # The pages that it has left behind are right too.
    prompt = decodes[0].prompts[0] + [token for _, token, *_ in expected[0]]
    hand = Hand(model)
    hand.finish(decodes[0])
    assert len(hand.steps) < 10
    (job,) = hand.finish(following := Decode([prompt], GREEDY, 3, logprobs=1))
    assert job.cached_tokens == 160
    assert answer(job) == alone(model, following)


def test_a_cancelled_job_frees_its_pages_before_the_next_step(model):
    hand = Hand(model)
    leaving, staying = hand.add(sampled(100, 0, n=3)), hand.add(sampled(5, 1, 100))
    hand.until(lambda: leaving.generated > 3)
    assert model.decoder.cache.pages_used > 4
    model.decoder.cancel(leaving)
    hand.step()
    assert leaving.has_ended
    assert (hand.steps[-1], model.decoder.cache.pages_used) == ([1], 1)
    hand.finish()
    assert answer(staying) == alone(model, sampled(5, 1, 100))


def test_a_large_job_takes_turns_with_others(model, monkeypatch):
    monkeypatch.setattr(scheduling, "MOST_RUNNING", 2)
    hand = Hand(model)
    large, small = hand.add(sampled(5, 0, 5, n=20)), hand.add(sampled(5, 1, 5))
    hand.until(lambda: small.has_ended)
    assert large.begun == 1
    hand.finish()


def fill_ledger():
    """All that can be evicted goes, and then all the room."""
    gc.collect()
    ledger.budget = ledger.used + 2**26
    ledger._add_evicting(2**27)
    return Charge(ledger.budget - ledger.used)


def test_a_job_waits_for_memory_that_others_hold(model):
    expected, hand = alone(model, sampled(70, 0, 100)), Hand(model)
    job = hand.add(sampled(70, 0, 100))
    hand.until(lambda: job.generated == 10)
    with fill_ledger():
        assert not any(hand.step() for _ in range(5))
    hand.finish()
    assert (answer(job), job.pauses) == (expected, 0)


def test_the_younger_of_two_decoders_gives_way(model, folder, monkeypatch):
    other, decode = primserve.load(folder), sampled(400, 0, 20)
    expected, old, young = alone(model, decode), Hand(model), Hand(other)
    monkeypatch.setattr(capacity, "_busy", {model.decoder.capacity, other.decoder.capacity})
    jobs = old.add(decode), young.add(decode)
    old.until(lambda: jobs[0].generated)
    young.until(lambda: jobs[1].generated)
    with fill_ledger():
        assert not young.step()
        assert not old.step()
        assert not young.step()
        assert [job.pauses for job in jobs] == [0, 1]
        old.finish()
    young.finish()
    assert [*map(answer, jobs)] == [expected] * 2


def test_a_busy_decoder_counts_against_another(model, folder, monkeypatch):
    other = primserve.load(folder).decoder.capacity
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "budget", 2 * other._resident + 2**18)
        assert len(model.decoder.capacity.make_job(sampled(100, 0, 5)).limits) == 1
        patch.setattr(capacity, "_busy", {other})
        with pytest.raises(OverBudgetError, match="while other models") as caught:
            model.decoder.capacity.make_job(sampled(100, 0, 5))
        assert not caught.value.permanent
        other.is_crowded_out = True
        with pytest.raises(OverBudgetError, match="another model's answer"):
            model.decoder.capacity.check_waiting([])


def test_a_job_outlasts_a_share_that_shrinks_but_not_memory_that_never_comes_back(
    model, monkeypatch
):
    def refuse(inputs, **options):
        raise OverBudgetError("no room", permanent=False)

    expected, hand = alone(model, sampled(70, 0)), Hand(model)
    job = hand.add(sampled(70, 0))
    monkeypatch.setattr(Capacity, "pages", 2)
    hand.finish()
    assert answer(job) == expected
    monkeypatch.setattr(scheduling, "PATIENCE_SECONDS", 0)
    with pytest.raises(OverBudgetError, match="has taken the memory"):
        [*model.decoder.stream(sampled(5, 0), refuse)]


def test_a_chunk_shrinks_to_the_memory_that_there_is(model):
    def run(inputs, **options):
        if len(inputs["input_ids"]) > 5:
            raise OverBudgetError("no room", permanent=False)
        return model.run(inputs, **options)

    expected = [token for token, *_ in alone(model, sampled(100, 0))]
    assert [each.token for each in model.decoder.stream(sampled(100, 0), run)] == expected


def test_what_could_never_fit_is_refused_at_once(model, monkeypatch):
    monkeypatch.setattr(Capacity, "pages", 2)
    for decode, message in [
        (sampled(65, 0, 1), "the prompt has 65 tokens"),
        (sampled(60, 0, 6), "max_tokens asks for 6 tokens, but .* room for 5"),
    ]:
        with pytest.raises(OverBudgetError, match=message) as caught:
            Hand(model).add(decode)
        assert caught.value.permanent
    assert len(alone(model, sampled(60, 0, None))) == 5
    monkeypatch.setattr(Capacity, "answers", 10**6)
    with pytest.raises(OverBudgetError, match="for each of 128 choices"):
        Hand(model).add(sampled(5, 0, 50, n=128))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompts": []}, "no prompt"),
        ({"prompts": [[]]}, "no tokens"),
        *(
            ({"prompts": [[1, bad]]}, "token ids from 0 to 319")
            for bad in (-1, VOCABULARY, 2**32, 2**70, 1.5, "a", None, [1])
        ),
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": 0}, "n: expected"),
        ({"logprobs": 21}, "logprobs"),
        ({"sampling": Sampling(logit_bias={VOCABULARY: 1})}, "logit_bias"),
    ],
    ids=str,
)
def test_bad_requests_are_refused(model, fields, message):
    with pytest.raises(primserve.InputError, match=message):
        Hand(model).add(replace(Decode([[1]]), **fields))


def test_a_prompt_is_never_cut(model):
    with pytest.raises(TooLongError, match=f"has {CONTEXT} tokens"):
        Hand(model).add(Decode([ids(CONTEXT)]))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -3, "1", None, True])
@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p", "presence_penalty"])
def test_bad_sampling_is_refused(name, value):
    with pytest.raises(primserve.InputError, match=name):
        Sampling(**{name: value})


def test_closing_a_stream_stops_its_job(model):
    def run(inputs, **options):
        if steps:
            closed.wait()
        steps.append(1)
        return model.run(inputs, **options)

    steps, closed = [], threading.Event()
    stream = model.decoder.stream(sampled(5, 0, 400), run)
    next(stream)
    stream.close()
    closed.set()
    model.decoder.join()
    assert len(steps) <= 2


def test_a_dropped_model_is_freed_at_once_with_its_pages(folder):
    gc.collect()
    gc.disable()
    try:
        model = primserve.load(folder)
        model.generate(ids(100), max_tokens=5)
        model.decoder.join()
        references = weakref.ref(model), weakref.ref(model.decoder.cache)
        del model
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_the_cache_is_never_converted_or_written_against_its_flags(model):
    inputs = model.sample_inputs()
    read_only = inputs["kv_cache"].copy()
    read_only.flags.writeable = False
    for cache in read_only, read_only.astype(np.float64), read_only.tolist():
        with pytest.raises(primserve.InputError, match="written in place"):
            model.run(inputs | {"kv_cache": cache})
