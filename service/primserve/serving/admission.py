"""The bound on the requests that are in the server, from their headers to their answer."""

from primserve.serving.errors import QueueFullError

# Where models share the queue, one model may fill at most 75% of what the others leave, so a slow
# model cannot shut them out. 75% held and 25% free is a ratio of 3.
_HELD_PER_FREE = 3


class Budget:
    """One resource of the queue, and how much of it each model holds."""

    def __init__(self, limit: int, unit: str) -> None:
        self.limit, self.used = limit, 0
        self.held: dict[str, int] = {}
        self._unit = unit

    def take(self, model: str, amount: int, shared: bool, mine: int = 0) -> None:
        """`mine` is what this request holds already. A request that is alone is never refused."""
        left, held = self.limit - self.used - amount, self.held.get(model, 0)
        over_share = shared and held > mine and held + amount > _HELD_PER_FREE * left
        if over_share or (left < 0 and self.used > mine):
            raise QueueFullError(
                f"the queue is full: it holds {self.used} of {self.limit} {self._unit}"
            )
        self.add(model, amount)

    def add(self, model: str, amount: int) -> None:
        self.used += amount
        if held := self.held.get(model, 0) + amount:
            self.held[model] = held
        else:
            self.held.pop(model, None)
