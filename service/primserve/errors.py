"""The ways in which primserve fails."""

import difflib
from collections.abc import Iterable

# Comparing takes time and memory by the letter, and a caller chooses the word.
_LONGEST_WORD = 256


class Error(Exception):
    """The base of every failure."""


class ModelError(Error):
    """A model is missing, unreadable or inconsistent."""


class UnsupportedError(ModelError):
    """A model may be valid, but needs something that primserve lacks."""


class InputError(Error):
    """The inputs of a run do not suit the model."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, if any is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word[:_LONGEST_WORD].lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
