"""The server's memory: how much it may use, and how it goes back to the system."""

import asyncio
import gc
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import cast

from primserve.heap import glibc, trim
from primserve.ledger import Tier, ledger
from primserve.runtime.kv_cache import KvCache
from primserve.runtime.workspaces import workspaces
from primserve.serving.settings import MIB

# The interpreter and its libraries take this much before the ledger is charged anything.
_BASELINE = 128 * MIB

# Of the rest, a quarter is left for what no one allocates by name: the kernel's socket buffers,
# threads' stacks and the gaps in the heap.
_SHARE = 0.75

# Enough for a small model, in a container that is nearly too small for Python.
_SMALLEST_BUDGET = 16 * MIB

_SWEEP_SECONDS = 1

# An idle prefix of a KV cache outlasts the pauses of a conversation.
_PREFIX_SECONDS = 300

# A full collection stops every thread, so it waits until it could free at least this much.
_WORTH_COLLECTING = 8 * MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Any ancestor may set a limit, and a container sees its own group as the root."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for file in (mount / each / name for each in (group, *group.parents)):
            if file.exists() and (text := file.read_text().strip()).isdecimal():
                yield int(text)


def default_budget(root: Path = Path("/")) -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = min([machine, *_cgroup_limits(root)])
    return max(int(_SHARE * (available - _BASELINE)), _SMALLEST_BUDGET)


def configure_malloc() -> None:
    """Left alone, glibc keeps up to 64 MiB of freed memory for each thread, beyond any trimming.

    Our threads allocate under the interpreter's lock, so sharing one heap does not slow them.
    Blocks of an image's size stay in that heap, since mapping them for each request would.
    """
    if glibc:
        glibc.mallopt(_M_ARENA_MAX, 1)
        glibc.mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
        glibc.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)


def give_back() -> None:
    gc.collect()
    trim()


async def sweep(is_idle: Callable[[], bool]) -> None:
    """Returns what a burst of requests has left behind."""
    least = ledger.used
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        workspaces.evict(unused_since=time.monotonic() - _SWEEP_SECONDS)
        for cache in ledger.holders(Tier.PREFIXES):
            cast(KvCache, cache).evict(unused_since=time.monotonic() - _PREFIX_SECONDS)
        least = min(least, ledger.used)
        if is_idle() and ledger.used > least + _WORTH_COLLECTING:
            gc.collect()
            least = ledger.used
        trim()
