"""A decoder's keys and values, in pages that sequences with a common prefix share."""

import math
import mmap
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from primserve.ledger import Charge, OverBudgetError, Tier, ledger
from primserve.native import Array

# What a full page holds follows from the page before it and its own tokens. The key has those
# themselves and no hash of them, so two prefixes can never be taken for each other.
Key = tuple["Page | None", bytes]

# A page's object, charge and key, and its entries in the tables.
_RECORD_BYTES = 768


@dataclass(eq=False, slots=True)
class Page:
    index: int
    charge: Charge
    users: int = 1
    # Set once it is full, and can be found.
    key: Key | None = None


def _reserve(pages: int, page_bytes: int) -> mmap.mmap:
    """Address space for as many of the pages as the system grants. None of it is memory yet."""
    while True:
        try:
            return mmap.mmap(-1, pages * page_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError:
            if not (pages := pages // 2):
                raise MemoryError from None


class KvCache:
    """One thread takes and releases pages, and any may evict the idle ones.

    A page is memory, and is charged, from when it is taken until it is dropped. A full page stays
    idle when its last user has gone, for the next sequence that begins in the same way.
    """

    def __init__(
        self, page_shape: Sequence[int], dtype: np.dtype[Any], most_pages: int, kept_bytes: int
    ) -> None:
        """Beyond `kept_bytes` it grows only if no page is idle."""
        self._stride = math.prod(page_shape) * dtype.itemsize
        self.page_bytes = self._stride + _RECORD_BYTES
        self._kept_pages = kept_bytes // self.page_bytes
        # Half of the machine leaves room for the weights, even where no budget is set.
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        most_pages = max(min(max(most_pages, self._kept_pages), machine // 2 // self._stride), 1)
        self._region = _reserve(most_pages, self._stride)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # a huge page would be memory that no one is charged
            self._region.madvise(mmap.MADV_NOHUGEPAGE)
        self.array: Array = np.frombuffer(self._region, dtype).reshape(-1, *page_shape)
        self.pages_used, self.last_used = 0, 0.0
        # The indices of dropped pages, and the first that was never taken.
        self._free: list[int] = []
        self._untouched = 0
        self._found: dict[Key, Page] = {}
        # With the time of each one's release, oldest first. A page comes before its parent, since
        # whoever held it held the parent too.
        self._idle: OrderedDict[Page, float] = OrderedDict()
        # Never held while charging, which may evict from another cache.
        self._lock = threading.RLock()
        ledger.register(Tier.PREFIXES, self)

    @property
    def pages_idle(self) -> int:
        return len(self._idle)

    @property
    def size(self) -> int:
        return (self.pages_used + self.pages_idle) * self.page_bytes

    def take(self, most_pages: int, headroom: int = 0) -> Page | None:
        """A page with any contents. None if `most_pages` are in use, or the ledger has no room.

        A new one must leave `headroom` bytes of the budget free.
        """
        if self.pages_used >= most_pages:
            return None
        with self._lock:
            is_tight = ledger.used + self.page_bytes + headroom > ledger.budget
            is_full = self.pages_used + self.pages_idle >= min(self._kept_pages, most_pages)
            if self._idle and (is_tight or is_full):
                page = self._forget_oldest()
                self.pages_used += 1
                return Page(page.index, page.charge)
        try:
            charge = Charge(self.page_bytes + headroom)
        except OverBudgetError:
            return None
        charge.resize(self.page_bytes)
        with self._lock:
            if not self._free:
                self._free.append(self._untouched)
                self._untouched += 1
            self.pages_used += 1
            return Page(self._free.pop(), charge)

    def find(self, key: Key) -> Page | None:
        """The caller becomes a user of the page, which it may only read."""
        with self._lock:
            if page := self._found.get(key):
                page.users += 1
                if page.users == 1:
                    del self._idle[page]
                    self.pages_used += 1
            return page

    def publish(self, page: Page, key: Key) -> Page:
        """Lets others find a page that is now full. The caller goes on with the one returned."""
        with self._lock:
            if twin := self.find(key):
                self._release(page, 0)
                return twin
            self._found[key], page.key = page, key
            return page

    def release(self, pages: Sequence[Page]) -> None:
        """`pages` are one sequence's, in order."""
        with self._lock:
            now = self.last_used = time.monotonic()
            for page in reversed(pages):
                self._release(page, now)

    def evict(self, unused_since: float = math.inf) -> None:
        with self._lock:
            while self._idle and next(iter(self._idle.values())) < unused_since:
                self._drop(self._forget_oldest())

    def _release(self, page: Page, now: float) -> None:
        page.users -= 1
        if not page.users:
            self.pages_used -= 1
            if page.key:
                self._idle[page] = now
            else:
                self._drop(page)

    def _forget_oldest(self) -> Page:
        page, _ = self._idle.popitem(last=False)
        assert page.key
        del self._found[page.key]
        return page

    def _drop(self, page: Page) -> None:
        # Only whole pages of the system's can be given back. Ours are multiples of those, unless
        # the model is a toy.
        start = -(-page.index * self._stride // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (page.index + 1) * self._stride // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start:
            self._region.madvise(mmap.MADV_DONTNEED, start, end - start)
        self._free.append(page.index)
        page.charge.release()
