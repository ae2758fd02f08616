"""The native sampler, against the definitions written out with a full sort in float64."""

from collections import Counter

import numpy as np
import pytest

from primserve.native.sampler import Picker, TokenSampler
from tests.support import normal

PLAIN = {"repetition_penalty": 1, "temperature": 1, "top_p": 1}


def bitmask(tokens, words):
    bits = np.zeros(words * 32, np.uint8)
    bits[tokens] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def draw(logits, seeds, history=(0,), biases=None, allowed=None, threads=2, **settings):
    tokens = np.array(history, np.int32)
    pickers = [Picker(tokens, biases or {}, **PLAIN | settings, seed=seed) for seed in seeds]
    for picker in pickers:
        picker.prepare(len(history), allowed)
    return TokenSampler(logits.size, threads).pick(logits, [0] * len(pickers), pickers)


def distribution(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    before = (np.cumsum(weights) - weights) / weights.sum()
    weights *= ((before < top_p) | (weights == 1)) & (weights >= min_p)
    probabilities = np.zeros(logits.size)
    probabilities[order] = weights / weights.sum()
    return probabilities


@pytest.mark.parametrize("size", [5, 1300])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3},
        {"top_k": 1},
        {"top_k": 3, "temperature": 4},
        {"top_k": 40, "temperature": 9},
        {"top_k": 40, "temperature": 0.001},
        {"top_p": 0},
        {"top_p": 0.5},
        {"top_p": 0.05, "temperature": 50},
        {"top_p": 0.999999},
        {"min_p": 0.1},
        {"top_k": 30, "top_p": 0.6, "min_p": 0.3, "temperature": 5},
    ],
    ids=str,
)
def test_tokens_come_as_often_as_they_should(size, settings):
    logits, count = normal(size) * 3, 2000
    expected = distribution(logits, **settings)
    found = np.bincount(draw(logits, range(count), **settings), minlength=size) / count
    assert not found[expected == 0].any()
    assert found[expected > 12 / count].all()
    # Kolmogorov's bound for one chance in a million, over tokens in the order of their logits.
    assert np.abs(np.cumsum((found - expected)[np.argsort(logits)])).max() < 2.7 / count**0.5


def test_a_draw_depends_on_the_seed_the_stream_and_the_position_alone():
    logits = np.zeros(5000, np.float32)
    first = draw(logits, range(50), threads=1)
    assert draw(logits, range(49, -1, -1), threads=8) == first[::-1]
    for other in draw(logits, range(50), stream=1), draw(logits, range(50), history=(0, 0)):
        assert len({*first} & {*other}) < 5


@pytest.mark.parametrize("temperature", [0, 1e-30])
def test_greedy_takes_the_first_of_the_best(temperature):
    logits = normal(1000)
    logits[[700, 701, 999]] = 9
    assert draw(logits, [0], temperature=temperature) == [700]


@pytest.mark.parametrize("seed", range(20))
def test_penalties_biases_and_masks_apply_in_order(seed):
    random, logits = np.random.default_rng(seed), normal(70, seed=seed) - seed % 3
    history, given = random.integers(70, size=90).tolist(), logits.copy()
    biases = dict(zip(random.permutation(70)[:9].tolist(), random.normal(size=9), strict=True))
    expected, seen = logits.astype(np.float64), [*{*history}]
    expected[seen] *= np.where(expected[seen] > 0, 1 / 1.7, 1.7)
    for token, count in Counter(history[30:]).items():
        expected[token] -= 0.4 + 0.3 * count
    expected[[*biases]] += [*biases.values()]
    penalties = {"repetition_penalty": 1.7, "presence_penalty": 0.4, "frequency_penalty": 0.3}
    # The mask is too short for the last six. Taking the best away each time gives the whole order.
    order = np.argsort(-expected[:64]).tolist()
    for index, best in enumerate(order):
        allowed = bitmask(order[index:], 2)
        settings = {"prompt_length": 30, "temperature": 0, **penalties}
        assert draw(logits, [0], history, biases, allowed, **settings) == [best]
    np.testing.assert_array_equal(logits, given)


def test_masked_tokens_are_never_drawn():
    found = draw(normal(1000), range(500), allowed=bitmask([3, 300, 999, 1001], 40), top_k=10)
    assert {*found} == {3, 300, 999}


@pytest.mark.parametrize("temperature", [0, 1])
def test_there_may_be_no_token_to_pick(temperature):
    assert draw(normal(300), [0], allowed=bitmask([], 10), temperature=temperature) == [-1]
    for bad in np.nan, np.inf:
        logits = normal(300)
        logits[280] = bad
        assert draw(logits, [0], temperature=temperature) == [-1]


@pytest.mark.parametrize(("size", "alternatives"), [(3, 20), (1000, 0), (1000, 5), (4099, 20)])
def test_scores_are_log_probabilities(size, alternatives):
    logits = normal(4, size) * 5
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    rows, tokens = [3, 0, 3], [2, 1, 0]
    found = TokenSampler(size, 2).score(logits, rows, tokens, alternatives)
    for row, token, ids, logprobs in zip(rows, tokens, *found, strict=True):
        assert ids == [token, *np.argsort(-logits[row])[:alternatives]]
        np.testing.assert_allclose(logprobs, expected[row, ids], atol=1e-5)
