"""How many of the waiting prompt tokens a step takes, and whose."""

from collections.abc import Hashable, Sequence

from primserve.tasks.generation.capacity import Capacity
from primserve.tasks.generation.sequences import Choice

# How long a step with prompts may take. Streams pause for that long, which at the first is hardly
# seen. With no stream under way, only newcomers and those who leave are kept waiting.
_BESIDE_STREAMS_SECONDS, _ALONE_SECONDS = 0.05, 0.5

# Fewer tokens are bound by reading the weights, and take about as long. More run no faster, and
# need a larger workspace. Sizes are multiples of the first, so their plans are used again.
_FEWEST_TOKENS, _MOST_TOKENS = 16, 256

# The size of a model's first chunk, before anything has been timed.
_FIRST_TOKENS = 64

# Scoring a prompt needs logits for each of its tokens, which are large. This many rows of them
# already make good use of the head's weights.
_MOST_SCORED_ROWS = 32


def _pending(choice: Choice) -> int:
    return choice.length - choice.computed


class Chunker:
    """The size of a chunk changes when the answer comes, and never what it is."""

    def __init__(self) -> None:
        self._tokens_per_second = _FIRST_TOKENS / _ALONE_SECONDS
        # The largest chunk that there seems to be memory for.
        self._affordable = _MOST_TOKENS

    def share_out(self, running: Sequence[Choice], capacity: Capacity) -> dict[Choice, int]:
        """The tokens of each choice in the next step. `running` has the oldest first."""
        counts: dict[Choice, int] = {}
        prompts: dict[Hashable, Choice] = {}
        for choice in running:
            if _pending(choice) > 1:
                choice.reuse_prefix()
            if _pending(choice) == 1:
                counts[choice] = 1
            else:  # of those that need the same page next, one computes it for all
                prompts.setdefault(choice.next_key() or choice, choice)
        if not prompts:
            return counts
        in_time = self._size(_BESIDE_STREAMS_SECONDS if counts else _ALONE_SECONDS)
        size = room = min(in_time, capacity.step_tokens)
        most_rows = rows = min(_MOST_SCORED_ROWS, capacity.step_rows)
        oldest = next(iter(prompts.values()))
        # Short prompts go first, so a long one does not hold them up, but the oldest keeps a half.
        for choice in sorted(prompts.values(), key=_pending):
            spares_oldest = choice is not oldest and oldest not in counts
            count = min(_pending(choice), room - size // 2 * spares_oldest)
            if choice.unscored:
                count = min(count, rows - most_rows // 2 * spares_oldest)
                rows -= count
            counts[choice], room = count, room - count
        return counts

    def record(self, tokens: int, seconds: float) -> None:
        """Of a step that had prompts. Only the last counts, as longer contexts are slower."""
        self._affordable = min(self._affordable + _FEWEST_TOKENS // 4, _MOST_TOKENS)
        if tokens >= _FEWEST_TOKENS:
            self._tokens_per_second = tokens / seconds

    def shrink(self, tokens: int) -> None:
        """There was no memory for a step with so many tokens of prompts."""
        self._affordable = max(tokens // 2, 1)

    def _size(self, seconds: float) -> int:
        size = min(max(int(self._tokens_per_second * seconds), _FEWEST_TOKENS), self._affordable)
        return size // _FEWEST_TOKENS * _FEWEST_TOKENS or size
