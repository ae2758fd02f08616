"""The pages of a KV cache: who holds them, when they are found again, and what they cost."""

import gc
import mmap

import numpy as np
import pytest

from primserve.ledger import Charge, ledger
from primserve.runtime.kv_cache import KvCache

MOST = 16


@pytest.fixture
def cache():
    gc.collect()
    return KvCache([mmap.PAGESIZE], np.dtype(np.float32), MOST, kept_bytes=21 * mmap.PAGESIZE)


def chain(cache, text):
    """The pages of a sequence with a letter in each."""
    pages = []
    for letter in text.encode():
        key = pages[-1] if pages else None, bytes([letter])
        if not (page := cache.find(key)):
            page = cache.take(MOST)
            cache.array[page.index] = letter
            page = cache.publish(page, key)
        pages.append(page)
    return pages


def test_a_page_is_charged_and_resident_only_while_it_is_held(cache):
    before, page = ledger.used, cache.take(MOST)
    cache.array[page.index] = 1
    assert ledger.used - before == cache.size == cache.page_bytes
    cache.release([page])
    assert (ledger.used, cache.size) == (before, 0)
    assert not cache.array[page.index].any()  # so the system has taken it back


def test_only_the_same_prefix_shares_pages(cache):
    first, second, third = chain(cache, "abc"), chain(cache, "abd"), chain(cache, "bbc")
    assert first[:2] == second[:2]
    assert cache.pages_used == len({*first, *second, *third}) == 7


def test_a_page_that_was_computed_twice_is_kept_once(cache):
    one, other = cache.take(MOST), cache.take(MOST)
    assert cache.publish(one, (None, b"a")) is cache.publish(other, (None, b"a")) is one
    assert cache.pages_used == 1


def test_idle_pages_go_from_the_end_of_the_oldest_sequence(cache):
    cache.release(old := chain(cache, "abc"))
    cache.release(new := chain(cache, "wxyz"))
    assert (cache.pages_used, cache.pages_idle) == (0, 5)
    assert cache.find((None, b"a")) is old[0]
    assert cache.find((old[0], b"b")) is None
    assert chain(cache, "wxyz") == new


def test_pages_that_were_needed_at_once_stay_however_many(cache):
    cache.release(pages := chain(cache, "abcdefghij"))
    cache.release(chain(cache, "x"))
    assert (cache.pages_idle, chain(cache, "abcdefghi")) == (10, pages[:9])


def test_idle_pages_are_the_first_to_go_and_held_ones_never(cache):
    held = chain(cache, "ab")
    cache.release(chain(cache, "abcd"))
    ledger.budget = ledger.used
    with Charge(2 * cache.page_bytes):
        assert (cache.pages_used, cache.pages_idle) == (2, 0)
    assert [cache.array[page.index, -1] for page in held] == [*b"ab"]


def test_a_new_page_leaves_its_headroom_free(cache):
    ledger.budget = ledger.used
    ledger._add_evicting(2**40)  # whatever earlier tests have left
    ledger.budget = ledger.used + 2 * cache.page_bytes
    assert cache.take(MOST, headroom=cache.page_bytes + 1) is None
    assert cache.take(MOST, headroom=cache.page_bytes).charge.size == cache.page_bytes


def test_any_order_of_use_keeps_each_page_right(cache):
    random, held, before = np.random.default_rng(0), [], ledger.used
    for _ in range(1000):
        if len(held) == 4 or (held and random.random() < 0.4):
            text, pages = held.pop(random.integers(len(held)))
            assert bytes(int(cache.array[page.index, 7]) for page in pages) == text.encode()
            cache.release(pages)
        else:
            text = "".join(random.choice([*"abc"], random.integers(1, 5)))
            held.append((text, chain(cache, text)))
        assert cache.pages_used == len({page for _, pages in held for page in pages})
        assert ledger.used - before == cache.size <= MOST * cache.page_bytes
