"""Turns a choice's tokens into text as they come, and holds back what may still change."""

import codecs
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from primserve.native import Array
from primserve.tasks.generation.answers import held_back
from primserve.tasks.generation.vocabulary import Vocabulary

if TYPE_CHECKING:
    from primserve.tasks.generation.grammar import Constraint

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextReader:
    """The decoder's `Reader`. Neither half a character nor part of a stop string gets out."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        begins_text: bool = True,
        markers: Mapping[int, str] | None = None,
        constraint: "Constraint | None" = None,
    ) -> None:
        """`markers` are the texts of those special tokens that are not to be left out."""
        self._vocabulary, self._stops, self._markers = vocabulary, stops, markers or {}
        self._constraint, self._is_at_start = constraint, begins_text
        self._utf8, self._held = _Utf8Decoder("replace"), ""

    def allowed(self) -> Array | None:
        return self._constraint.allowed() if self._constraint else None

    def read(self, token: int) -> tuple[str, bool]:
        is_last = self._constraint is not None and self._constraint.advance(token)
        if token in self._markers:
            text = self._utf8.decode(b"", final=True) + self._markers[token]
        elif token in self._vocabulary.special:
            return "", is_last
        elif self._is_at_start:
            text = self._utf8.decode(self._vocabulary.first_piece(token))
        else:
            text = self._utf8.decode(self._vocabulary.piece(token))
        self._is_at_start = False
        if not self._stops:
            return text, is_last
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held = ""
            self._utf8.reset()
            return text[: min(found)], True
        end = held_back(text, self._stops)
        self._held = text[end:]
        return text[:end], is_last

    def flush(self) -> str:
        text, self._held = self._held + self._utf8.decode(b"", final=True), ""
        return text
