"""Groups a token classifier's labels into entities."""

import unicodedata
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from primserve.native import Array
from primserve.tasks.requests import Label

if TYPE_CHECKING:
    from primserve.tasks.text import Span

_OUTSIDE = "O"
# The prefixes of BIO, BIOES and BILOU: all of them, those that open an entity, and those that end.
_PREFIXES, _OPENING, _CLOSING = {*"BIESLU"}, {*"BSU"}, {*"ESLU"}
_SCRIPTS_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def _is_inside_a_word(character: str) -> bool:
    is_letter = unicodedata.category(character)[0] in "LMN"
    return is_letter and not unicodedata.name(character, "").startswith(_SCRIPTS_WITHOUT_SPACES)


def _words(text: str, spans: Sequence["Span"], knows_words: bool) -> Iterator[tuple[int, int, int]]:
    """Each word's first token, start and end."""
    first = 0
    for index, (start, _, word) in enumerate(spans[1:], 1):
        before = spans[index - 1]
        goes_on = (
            word == before.word
            and (
                knows_words
                or start < before.end  # two tokens share a character
                or text[before.start : before.end].isspace()
                or all(map(_is_inside_a_word, text[start - 1 : start + 1]))
            )
        )
        if not goes_on:
            yield first, spans[first].start, before.end
            first = index
    if spans:
        yield first, spans[first].start, spans[-1].end


def find_entities(
    text: str, spans: Sequence["Span"], scores: Array, labels: Sequence[str], knows_words: bool
) -> list[Label]:
    """`scores` has a row for each span. A word has its first token's label, as in training."""
    best, best_scores = scores.argmax(axis=1).tolist(), scores.max(axis=1).tolist()
    groups: list[tuple[str, list[tuple[float, int, int]]]] = []
    is_open = False
    for token, start, end in _words(text, spans, knows_words):
        prefix, dash, name = labels[best[token]].partition("-")
        if not dash or prefix not in _PREFIXES:
            prefix, name = "I", labels[best[token]]
        if not is_open or prefix in _OPENING or name != groups[-1][0]:
            groups.append((name, []))
        groups[-1][1].append((best_scores[token], start, end))
        is_open = prefix not in _CLOSING
    entities = []
    for name, words in groups:
        end = words[-1][2]
        # Some tokenizers count the space before a word as part of it.
        if name != _OUTSIDE and (found := text[words[0][1] : end].lstrip()):
            score = fmean(score for score, *_ in words)
            entities.append(
                Label(label=name, score=score, start=end - len(found), end=end, text=found)
            )
    return entities
