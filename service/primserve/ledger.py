"""The process's account of memory: charged before it is allocated, and credited when it is freed.

Only a server sets a budget. Without one nothing is ever refused.
"""

import gc
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from enum import IntEnum
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from primserve.errors import Error

# How long a charge that may wait does so. Most runs end sooner, and give their memory back.
PATIENCE_SECONDS = 5.0
_RETRY_SECONDS = 0.005

# Tracking an array takes 3 us. Smaller ones are covered by the charge for their op or request.
SMALLEST_TRACKED = 4096

# A string's object without its characters, and the pointer to it.
_STRING_BYTES = 88


def string_bytes(count: int, characters: int) -> int:
    """The most that some strings can take: Python stores a character in up to four bytes."""
    return count * _STRING_BYTES + 4 * characters


def bytes_held(array: NDArray[Any]) -> int:
    """An array of strings holds their objects too."""
    return array.nbytes + (sum(map(sys.getsizeof, array.flat)) if array.dtype.hasobject else 0)


class OverBudgetError(Error):
    """There is no room. It is `permanent` if no amount of waiting could make any."""

    def __init__(self, message: str, permanent: bool) -> None:
        super().__init__(message)
        self.permanent = permanent


class Tier(IntEnum):
    """What can be dropped and made again, cheapest first."""

    # The pages of a KV cache that no sequence holds. They may well never be asked for again.
    PREFIXES = 0
    WORKSPACES = 1
    PLANS = 2
    MODELS = 3
    # Requests whose clients have stalled, which fail.
    CLIENTS = 4


class Evictable(Protocol):
    last_used: float

    def evict(self) -> None:
        """Frees what is not in use. Any thread may call it."""


class _Terms(NamedTuple):
    patience: float = 0
    on_stall: Callable[[], None] | None = None
    check_array: Callable[[int], None] | None = None


_terms = ContextVar("terms", default=_Terms())  # noqa: B039


@contextmanager
def _under(terms: _Terms) -> Iterator[None]:
    token = _terms.set(terms)
    try:
        yield
    finally:
        _terms.reset(token)


class Ledger:
    def __init__(self) -> None:
        self.budget: float = math.inf
        self.used = 0
        # Reentrant, since the garbage collector may release a charge while this is held.
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._renew_lock)
        self._evictable = {tier: weakref.WeakSet[Evictable]() for tier in Tier}
        self._arrays: dict[int, Charge] = {}

    def register(self, tier: Tier, holder: Evictable) -> None:
        with self._lock:
            self._evictable[tier].add(holder)

    def holders(self, tier: Tier) -> list[Evictable]:
        """Least recently used first."""
        with self._lock:
            return sorted(self._evictable[tier], key=attrgetter("last_used"))

    def check(self, size: int, what: str = "the request") -> None:
        """Refuses a size that even an empty ledger could not take."""
        if size > self.budget:
            limit = f"the limit of {self.budget} bytes (--memory-budget)"
            raise OverBudgetError(f"{what} needs {size} bytes, more than {limit}", permanent=True)

    def array(self, size: int, make: Callable[..., NDArray[Any]], *arguments: Any) -> NDArray[Any]:
        """Makes an array of `size` bytes, which stays charged until its last view is gone."""
        if size < SMALLEST_TRACKED:
            return make(*arguments)
        if check_array := _terms.get().check_array:
            check_array(size)
        with Charge(size) as charge:
            array = make(*arguments)
            self.attach(charge, array)
        return array

    def attach(self, charge: "Charge", array: NDArray[Any]) -> None:
        """Moves a charge to the memory behind an array, unless that is paid for already."""
        while isinstance(array.base, np.ndarray):
            array = array.base
        if id(array) not in self._arrays:
            kept = self._arrays[id(array)] = Charge()
            kept.size, charge.size = charge.size, 0
            weakref.finalize(array, self._arrays.pop, id(array))

    def waiting(
        self,
        on_stall: Callable[[], None] | None = None,
        check_array: Callable[[int], None] | None = None,
    ) -> AbstractContextManager[None]:
        """Lets this thread's charges wait for room. Never use it on the event loop.

        `on_stall` is called now and then during a wait, and `check_array` with each array's size.
        Either may raise.
        """
        return _under(_Terms(PATIENCE_SECONDS, on_stall, check_array))

    def not_waiting(self) -> AbstractContextManager[None]:
        """Within `waiting`, for work that can be done in smaller pieces if it is refused."""
        return _under(_terms.get()._replace(patience=0))

    def _renew_lock(self) -> None:
        """A forked child lacks the thread that may have held the old one."""
        self._lock = threading.RLock()

    def _add(self, amount: int) -> bool:
        with self._lock:
            if fits := amount <= 0 or self.used + amount <= self.budget:
                self.used += amount
        return fits

    def _add_evicting(self, amount: int) -> bool:
        for tier in Tier:
            for holder in self.holders(tier):
                holder.evict()
                if self._add(amount):
                    return True
        return self._add(amount)

    def _add_under_pressure(self, amount: int) -> None:
        patience, on_stall, _ = _terms.get()
        deadline, rounds = time.monotonic() + patience, 0
        while not self._add_evicting(amount):
            if time.monotonic() >= deadline:
                held = f"{self.used} of {self.budget} bytes are in use (--memory-budget)"
                raise OverBudgetError(f"no room for {amount} bytes: {held}", permanent=False)
            time.sleep(_RETRY_SECONDS)
            if (rounds := rounds + 1) % 100 == 50:
                gc.collect()  # a reference cycle may be all that keeps some memory
                if on_stall:
                    on_stall()


ledger = Ledger()


class Charge:
    """Some bytes of the budget, until it is released or collected. Growing it may be refused."""

    __slots__ = ("size",)

    def __init__(self, size: int = 0) -> None:
        self.size = 0
        self.resize(size)

    def resize(self, size: int) -> None:
        if amount := size - self.size:
            if not ledger._add(amount):
                ledger.check(size)
                ledger._add_under_pressure(amount)
            self.size = size

    def grow(self, amount: int) -> None:
        self.resize(self.size + amount)

    def release(self) -> None:
        self.resize(0)

    async def reserve(self, size: int) -> None:
        """Like `resize`, but waits a while for room."""
        import asyncio  # takes a while, which a program without a server is spared

        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return self.resize(size)
            except OverBudgetError as error:
                if error.permanent or time.monotonic() >= deadline:
                    raise
            # Longer than a thread's pause, since hundreds of requests may be waiting at once.
            await asyncio.sleep(10 * _RETRY_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def __del__(self) -> None:
        if self.size:
            self.resize(0)
