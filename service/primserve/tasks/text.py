"""Turns texts into a model's tokens, within its length limit."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from tokenizers import Encoding, Tokenizer, models

from primserve.errors import InputError, ModelError
from primserve.ledger import Charge
from primserve.tasks.batches import Example
from primserve.tasks.requests import Direction, Token, TooLongError
from primserve.tasks.tokenizer_files import (
    explaining,
    load_tokenizer,
    read_tokenizer_settings,
    special_token,
)

# Tokenising takes time and memory by the character, so only a window of a huge text is looked at.
# Real text has some 4 characters a token, and no text that fits a model comes near this window.
_WINDOW_PER_TOKEN, _SMALLEST_WINDOW = 64, 2**16
# A text that is to be cut tries a narrow window first. That is enough if it has spare tokens,
# since those next to the window's edge may differ from the whole text's.
_NARROW_WINDOW_PER_TOKEN, _SPARE_TOKENS = 8, 128
# The longest text that is tokenised for its own sake. It takes about half a second.
_LONGEST_LISTED = 2**20

# What the library takes for each byte of UTF-8 while it works. Prose takes a sixth of this, which
# was measured on punctuation and on characters that normalise to many.
_WORKING_BYTES = 700
# A token's place, as a tuple of Python's integers, and a token's description.
_SPAN_BYTES, _TOKEN_BYTES = 160, 400


class Span(NamedTuple):
    """Where a token lies in its text, and the number of its word."""

    start: int
    end: int
    word: int | None


class Tokens(NamedTuple):
    """A text's tokens without special ones. If only a window was read, `length` is an estimate."""

    ids: list[int]
    length: int
    spans: list[Span]


class _Piece(NamedTuple):
    """A part of an input: its first text (0), its second (1), or else special tokens."""

    text: int | None
    type_id: int
    ids: list[int]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. An odd token goes to the longer one."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


class TextPreparer:
    """Any number of threads may use it at once."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: dict[str, Any],
        limit: int,
        charge: Charge,
        quote: Callable[[str], str] = str,
    ) -> None:
        """`charge` pays for the tokenizer. `quote` is applied to each text that it is given."""
        self._tokenizer, self.limit, self._charge, self._quote = tokenizer, limit, charge, quote
        self._window = max(_SMALLEST_WINDOW, _WINDOW_PER_TOKEN * limit)
        self._vocabulary = self._tokenizer.get_vocab_size()
        self.direction: Direction = "left" if settings.get("truncation_side") == "left" else "right"
        # WordPiece marks the inner pieces of a word. Other tokenizers only know of spaces.
        self.knows_words = isinstance(self._tokenizer.model, models.WordPiece)
        with explaining(ModelError, "the tokenizer does not work"):
            self.pad_id = self._special_id(settings, "pad")
            # By the number of texts in an input.
            self._templates = {count: self._find_template(count, settings) for count in (1, 2)}
        self._room = {
            count: limit - sum(len(piece.ids) for piece in template)
            for count, template in self._templates.items()
        }
        if self._room[1] < 1:
            raise ModelError(f"a limit of {limit} tokens leaves no room beside the special tokens")

    @classmethod
    def load(cls, folder: Path, limit: int, lower_case: bool) -> Self:
        settings, charge = read_tokenizer_settings(folder), Charge()
        return cls(load_tokenizer(folder, settings, lower_case, charge), settings, limit, charge)

    @property
    def leading_tokens(self) -> int:
        """The special tokens before a single text."""
        pieces = self._templates[1]
        return sum(len(each.ids) for each in pieces[: [p.text for p in pieces].index(0)])

    def prompt_length(self, prompt: str) -> int:
        """The leading tokens of an input that its prompt accounts for."""
        return self.leading_tokens + self.encode([prompt], None)[0].length if prompt else 0

    def encode(
        self, texts: Sequence[str], cut: Direction | None, spans: Charge | None = None
    ) -> list[Tokens]:
        """`cut` is the end that may be left unread. Given `spans` to pay, it locates the tokens."""
        narrow = _NARROW_WINDOW_PER_TOKEN * (self.limit + _SPARE_TOKENS)
        found = self._encode_windows(texts, narrow if cut else self._window, cut, spans)
        for index, (text, tokens) in enumerate(zip(texts, found, strict=True)):
            if cut and len(text) > narrow and len(tokens.ids) < self.limit + _SPARE_TOKENS:
                (found[index],) = self._encode_windows([text], self._window, cut, spans)
        return found

    def check_size(self, text: str, what: str) -> None:
        """Refuses a text that is beyond all hope, without reading all of it."""
        if len(text) > self._window:
            (tokens,) = self.encode([text], None)
            raise TooLongError(
                f"{what} has {len(text)} characters, and {len(tokens.ids)} tokens in the first "
                f"{self._window}; the limit is {self.limit} tokens and {self._window} characters. "
                "Shorten it, or set truncate"
            )

    def example(self, texts: Sequence[Tokens], cut: Direction | None, what: str) -> Example:
        """One text or a pair, with the special tokens."""
        lengths, room = [each.length for each in texts], self._room[len(texts)]
        if sum(lengths) > room:
            self._check_cut(sum(lengths) + self.limit - room, cut if room > 0 else None, what)
            kept = [room] if len(texts) == 1 else _longest_first(lengths[0], lengths[1], room)
            texts = [shorten(each, most, cut) for each, most in zip(texts, kept, strict=True)]
        ids: list[int] = []
        types: list[int] = []
        for piece in self._templates[len(texts)]:
            more = piece.ids if piece.text is None else texts[piece.text].ids
            ids += more
            types += [piece.type_id] * len(more)
        if not ids:
            raise InputError(f"{what} has no tokens")
        return Example(np.array([ids, types], np.int32), len(ids), spans=texts[0].spans)

    def example_of_ids(self, ids: Any, cut: Direction | None, what: str) -> Example:
        """The ids are taken as they are. Cutting them keeps any special tokens at their ends."""
        if not len(ids):
            raise InputError(f"{what} is empty")
        if len(ids) > self.limit:
            self._check_cut(len(ids), cut, what)
            pieces = self._templates[1]
            end = pieces[0 if cut == "left" else -1].ids
            if cut == "left":
                end = end if list(ids[: len(end)]) == end else []
                ids = [*end, *ids[len(ids) - self.limit + len(end) :]]
            else:
                end = end if list(ids[len(ids) - len(end) :]) == end else []
                ids = [*ids[: self.limit - len(end)], *end]
        for id_ in ids:
            if not isinstance(id_, Integral) or isinstance(id_, bool):
                raise InputError(f"{what}: expected a text or token ids, got {type(id_).__name__}s")
            if not 0 <= int(id_) < self._vocabulary:
                raise InputError(f"{what}: expected ids in 0..{self._vocabulary - 1}, got {id_}")
        return Example(np.array([ids, [0] * len(ids)], np.int32), len(ids))

    def tokenize(self, text: str, add_special: bool, what: str, charge: Charge) -> list[Token]:
        if len(text) > _LONGEST_LISTED:
            raise TooLongError(f"{what} has {len(text)} characters; the limit is {_LONGEST_LISTED}")
        tokens: list[Token] = []
        for each in self._encodings([text], add_special, with_offsets=True):
            charge.grow(len(each) * _TOKEN_BYTES)
            byte_at = [*accumulate((len(character.encode()) for character in text), initial=0)]
            described = zip(each.ids, each.tokens, each.sequence_ids, each.offsets, strict=True)
            tokens += [
                Token(id=id_, text=name, special=True, start=None, stop=None)
                if source is None
                else Token(id=id_, text=text[a:b], special=False, start=byte_at[a], stop=byte_at[b])
                for id_, name, source, (a, b) in described
            ]
        return tokens

    def _check_cut(self, length: int, cut: Direction | None, what: str) -> None:
        if not cut:
            raise TooLongError(
                f"{what} has {length} tokens, more than the model's limit of {self.limit}. "
                "Shorten it, or set truncate"
            )

    def _encodings(
        self, texts: list[str], add_special: bool, with_offsets: bool
    ) -> Iterator[Encoding]:
        try:
            size = sum([len(text.encode()) for text in texts])
        except UnicodeEncodeError:
            raise InputError("a text is not valid Unicode: it has half a surrogate pair") from None
        # Unlike `encode`, these let other threads run meanwhile.
        encode = self._tokenizer.encode_batch if with_offsets else self._tokenizer.encode_batch_fast
        with Charge(size * _WORKING_BYTES):
            with explaining(InputError, "cannot tokenise the text"):
                encodings = encode([*map(self._quote, texts)], add_special_tokens=add_special)
            yield from encodings

    def _encode_windows(
        self, texts: Sequence[str], width: int, cut: Direction | None, spans: Charge | None
    ) -> list[Tokens]:
        windows = [text[-width:] if cut == "left" else text[:width] for text in texts]
        found, encodings = [], self._encodings(windows, False, spans is not None)
        for text, window, each in zip(texts, windows, encodings, strict=True):
            located, shift = [], len(text) - len(window) if cut == "left" else 0
            if spans is not None:
                spans.grow(min(len(each), self.limit) * _SPAN_BYTES)
                places = zip(each.offsets, each.word_ids, strict=True)
                located = [Span(start + shift, end + shift, word) for (start, end), word in places]
            length = len(each) * len(text) // len(window) if len(each) > self.limit else len(each)
            found.append(Tokens(each.ids, length, located))
        return found

    def _special_id(self, settings: dict[str, Any], role: str) -> int | None:
        token = special_token(settings, role)
        return None if token is None else self._tokenizer.token_to_id(token)

    def _find_template(self, count: int, settings: dict[str, Any]) -> list[_Piece]:
        """Learns from a sample where the special tokens go, so a query is tokenised only once."""
        sample = self._tokenizer.encode("a 0", "a 0" if count == 2 else None)
        if set(sample.sequence_ids) - {None} != set(range(count)):
            raise ModelError("the tokenizer gives no tokens for plain text")
        # Llama's kind of tokenizer asks for these in its settings, and its file may lack them.
        first, last = (
            self._special_id(settings, role) if settings.get(f"add_{role}_token") else None
            for role in ("bos", "eos")
        )
        names = settings.get("model_input_names")
        has_types = names is None or "token_type_ids" in names
        pieces: list[_Piece] = []
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        for (text, type_id), group in groupby(tokens, lambda token: token[:2]):
            ids = [id_ for *_, id_ in group] if text is None else []
            type_id *= has_types
            if text is not None and first is not None and first not in sample.ids:
                pieces.append(_Piece(None, type_id, [first]))
            pieces.append(_Piece(text, type_id, ids))
            if text is not None and last is not None and last != sample.ids[-1]:
                pieces.append(_Piece(None, type_id, [last]))
        return pieces


def shorten(tokens: Tokens, most: int, cut: Direction | None) -> Tokens:
    kept = slice(max(len(tokens.ids) - most, 0), None) if cut == "left" else slice(most)
    ids = tokens.ids[kept]
    return Tokens(ids, len(ids), tokens.spans[kept])
