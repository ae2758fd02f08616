"""The process's one pool of workspaces, which all models share."""

import math
import time
from dataclasses import dataclass

from primserve import native
from primserve.ledger import Tier, ledger
from primserve.native import Array
from primserve.native.plan import Pointer, pointer_to

# Further runs at the same moment get a workspace that is freed after them.
_MOST_IDLE = 8

# A run takes no workspace of more than this many times its need, or small runs would keep a large
# one alive for ever. Below `_SMALLEST` the waste does not matter.
_MOST_OVERSIZE = 4
_SMALLEST = 256 * 1024


@dataclass(eq=False, slots=True)
class Workspace:
    memory: Array
    # The same, as a run needs it.
    pointer: Pointer
    size: int
    # Stands for the model that used it last.
    user: object = None
    last_used: float = 0


class WorkspacePool:
    """It needs no lock: whichever thread removes a workspace from the list has it."""

    last_used = 0.0

    def __init__(self) -> None:
        self._idle: list[Workspace] = []
        ledger.register(Tier.WORKSPACES, self)

    def take(self, size: int, user: object) -> Workspace:
        size = size if size > _SMALLEST else _SMALLEST
        for workspace in self._idle[::-1]:  # the last to be used may still be in the cache
            if size <= workspace.size <= _MOST_OVERSIZE * size and self._remove(workspace):
                workspace.user = user
                return workspace
        self.drop(user, smaller_than=size)
        memory = ledger.array(size, native.allocate, size)
        return Workspace(memory, pointer_to(memory), size, user)

    def give_back(self, workspace: Workspace) -> None:
        workspace.last_used = time.monotonic()
        self._idle.append(workspace)
        del self._idle[:-_MOST_IDLE]

    def held_for(self, user: object) -> int:
        return sum(each.size for each in self._idle.copy() if each.user is user)

    def drop(self, user: object, smaller_than: float = math.inf) -> None:
        for workspace in self._idle.copy():
            if workspace.user is user and workspace.size < smaller_than:
                self._remove(workspace)

    def evict(self, unused_since: float = math.inf) -> None:
        for workspace in self._idle.copy():
            if workspace.last_used < unused_since:
                self._remove(workspace)

    def _remove(self, workspace: Workspace) -> bool:
        try:
            self._idle.remove(workspace)
        except ValueError:
            return False
        return True


workspaces = WorkspacePool()
