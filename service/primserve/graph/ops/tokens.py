"""Ops that cut strings into tokens, and count those. They run on the host."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from primserve.graph.checks import Checks
from primserve.graph.op import InputAxes, TensorType, register
from primserve.graph.ops.host import Frame, HostOp, SizingOp
from primserve.graph.ops.strings import Table, array_of, compiled
from primserve.graph.tensor import Tensor, check_dtype
from primserve.ledger import Charge, ledger, string_bytes
from primserve.native import Array

Split = Callable[[str], list[str]]

# What a mark puts around the tokens: start of text, and end of text.
_START, _END = "\x02", "\x03"

# A run of plain ASCII characters, such as scikit-learn's `[a-zA-Z0-9_]+`. Python's own matcher
# reads it as RE2 does, cannot backtrack on it, and returns its matches 30 times as fast.
_SIMPLE_PATTERN = re.compile(r"\[\w(?:-\w)?(?:\w(?:-\w)?)*\]\+", re.ASCII)


def _most_bytes(text: str) -> int:
    """What the tokens of a text take if each character is one."""
    return string_bytes(len(text) + 2, len(text))


def _padded(x: Array, split: Split, pad: str) -> list[Array]:
    """The tokens of each string along a new last axis, and how many there are."""
    rows = []
    with Charge() as charge:
        for text in x.flat:
            before = charge.size
            charge.grow(_most_bytes(text))
            rows.append(split(text))
            charge.resize(before + string_bytes(len(rows[-1]) + 1, len(text)))
        width = max(map(len, rows), default=0)
        charge.grow(len(rows) * width * x.itemsize)
        tokens = np.empty((len(rows), width), object)
        tokens.fill(pad)
        for index, row in enumerate(rows):
            tokens[index, : len(row)] = np.array(row, object)
        ledger.attach(charge, tokens)
    return [tokens.reshape(*x.shape, width), array_of(map(len, rows), "s64", x.shape)]


@register
@dataclass(frozen=True)
class SplitStrings(SizingOp):
    """The parts of each string along a new last axis, padded with empty strings, and their count

    Without a delimiter it splits at runs of white space. A negative most_splits sets no limit.
    """

    delimiter: str = ""
    most_splits: int = -1

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        check_dtype("string", *inputs)
        shape = inputs[0].shape
        return [TensorType("string", (*shape, self.size(0))), TensorType("s64", shape)]

    def compute(self, *values: Array) -> Sequence[Array]:
        return _padded(
            values[0], lambda text: text.split(self.delimiter or None, self.most_splits), ""
        )


def _matches(expression: Any, shortest: int, text: str) -> list[str]:
    data, tokens, at = text.encode(), [], 0
    while at < len(data) and (match := expression.search(data, at)):
        start, at = match.span()
        if len(token := data[start:at].decode(errors="replace")) >= shortest:
            tokens.append(token)
        else:  # a longer match may begin at the next character
            at = start + 1
            while at < len(data) and data[at] & 0xC0 == 0x80:
                at += 1
    return tokens


def _between(separators: Sequence[Any], shortest: int, text: str) -> list[str]:
    parts = [text.encode()]
    for separator in separators:
        parts = [piece for part in parts for piece in separator.split(part) if piece]
    return [token for part in parts if len(token := part.decode(errors="replace")) >= shortest]


@dataclass(frozen=True, kw_only=True)
class Tokenizer(HostOp):
    """The attributes that say how a text is cut."""

    pattern: str = ""
    separators: tuple[str, ...] = ()
    shortest: int = 1
    mark: bool = False

    @cached_property
    def _split(self) -> Split:
        if self.separators:
            expressions = [compiled(each, longest=True) for each in self.separators]
            return partial(_between, expressions, self.shortest)
        if not self.pattern:
            return list
        expression = compiled(self.pattern, longest=True)
        if _SIMPLE_PATTERN.fullmatch(self.pattern) and self.shortest == 1:
            return re.compile(self.pattern).findall
        return partial(_matches, expression, self.shortest)

    def check_texts(self, check: Checks, x: Tensor) -> None:
        check_dtype("string", x)
        check.that(not (self.pattern and self.separators), "expected a pattern or separators")
        check.at_least("the length of the shortest token", self.shortest, 1)
        self._split("")  # so that loading refuses a bad pattern

    def tokens(self, text: str) -> list[str]:
        return [_START, *self._split(text), _END] if self.mark else self._split(text)


@register
@dataclass(frozen=True)
class Tokenize(Tokenizer, SizingOp):
    """The tokens of each string along a new last axis, padded with pad

    They are the longest matches of the pattern, or what lies between the matches of each separator
    in turn, or else the characters. Both have RE2's syntax. Tokens of fewer than `shortest`
    characters are dropped. With mark, the characters 2 and 3 come first and last.
    """

    pad: str = ""

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        self.check_texts(check, *inputs)
        return [TensorType("string", (*inputs[0].shape, self.size(0)))]

    def compute(self, *values: Array) -> Sequence[Array]:
        return _padded(values[0], self.tokens, self.pad)[:1]


@register
@dataclass(frozen=True)
class CountNGrams(HostOp):
    """For each row of strings or integers, `width` f32 counts: each n-gram counts in its column

    An n-gram's tokens may lie up to most_skipped others apart, if they do so evenly.
    """

    ngrams: tuple[tuple[int | str, ...], ...]
    columns: tuple[int, ...]
    width: int
    most_skipped: int = 0

    @cached_property
    def _table(self) -> Table:
        return Table(self.ngrams, self.columns)

    @cached_property
    def _lengths(self) -> set[int]:
        return set(map(len, self._table))

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        (x,) = inputs
        is_fit = x.rank == 2 and x.dtype in ("string", "s32", "s64")
        check.that(is_fit, f"expected rows of strings or integers, got {x}")
        return [self.counts_for(check, x)]

    def counts_for(self, check: Checks, x: Tensor) -> TensorType:
        check.equal("the number of columns", len(self.columns), len(self.ngrams))
        check.that(0 not in self._lengths, "an n-gram is empty")
        check.at_least("each column", min(self.columns, default=0), 0)
        check.at_least("the width", self.width, max(self.columns, default=0) + 1)
        check.at_least("most_skipped", self.most_skipped, 0)
        return TensorType("f32", (x.shape[0], self.width))

    def follow_result(self, index: int, result: Tensor, axis: int) -> InputAxes | None:
        return [0] if axis == 0 else None

    def rows(self, x: Array) -> Iterator[list[Any]]:
        return (row.tolist() for row in x)

    def _ngrams(self, tokens: list[Any]) -> Iterator[Iterable[tuple[Any, ...]]]:
        for length in self._lengths:
            widest = min(self.most_skipped + 1, len(tokens) // (length - 1)) if length > 1 else 1
            for step in range(1, widest + 1):
                starts = range(0, length * step, step)
                yield zip(*(islice(tokens, start, None) for start in starts), strict=False)

    def run(self, frame: Frame, results: Sequence[TensorType], *values: Array) -> Sequence[Array]:
        (x,), find = values, self._table.get
        counts = ledger.array(len(x) * self.width * 4, np.zeros, (len(x), self.width), np.float32)
        for row, tokens in zip(counts, self.rows(x), strict=True):
            found = Counter(map(find, chain.from_iterable(self._ngrams(tokens))))
            del found[None]
            row[[*found]] = [*found.values()]
            frame.checkpoint()
        return [counts]


@register
@dataclass(frozen=True)
class CountTextNGrams(CountNGrams, Tokenizer):
    """CountNGrams of what Tokenize gives for each of a list of texts, but without its padding"""

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        (x,) = inputs
        self.check_texts(check, x)
        check.that(x.rank == 1, f"expected a list of texts, got {x}")
        return [self.counts_for(check, x)]

    def rows(self, x: Array) -> Iterator[list[Any]]:
        with Charge(max(map(_most_bytes, x), default=0)):
            yield from map(self.tokens, x)
