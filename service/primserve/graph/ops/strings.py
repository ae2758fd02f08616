"""Ops that take or give strings one by one. They run on the host."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, Literal

import numpy as np

from primserve.errors import InputError, ModelError
from primserve.graph.checks import Checks
from primserve.graph.op import InputAxes, TensorType, register
from primserve.graph.ops.host import HostOp, SizingOp
from primserve.graph.ops.layout import follow_broadcast
from primserve.graph.tensor import Tensor, check_dtype, numpy_type
from primserve.ledger import Charge, ledger, string_bytes
from primserve.native import DTYPES, Array

# A dict's entry with its value, and the tuple that may be its key.
_ENTRY_BYTES = 160

# No number takes more characters than this.
_LONGEST_NUMBER = 24


class Table(dict[Any, int]):
    """Numbers by strings, or by tuples of them. It stays charged while it lives."""

    def __init__(self, keys: Sequence[Hashable], values: Iterable[int]) -> None:
        parts = [part for key in keys for part in (key if isinstance(key, tuple) else [key])]
        size = string_bytes(len(parts), sum(len(str(part)) for part in parts))
        self._charge = Charge(size + len(keys) * _ENTRY_BYTES)
        super().__init__(zip(keys, values, strict=True))
        if len(self) < len(keys):
            ((repeated, _),) = Counter(keys).most_common(1)
            raise ModelError(f"{repeated!r:.80} is listed twice")


def compiled(pattern: str, *, longest: bool = False) -> Any:
    """The pattern for RE2, to match UTF-8 bytes. No text can make its matcher backtrack."""
    import re2  # few models need it

    options = re2.Options()
    options.longest_match, options.log_errors, options.never_capture = longest, False, True
    try:
        return re2.compile(pattern.encode(), options)
    except (re2.error, UnicodeError) as error:
        cause = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else error
        raise ModelError(f"the pattern {pattern!r:.200} is not valid: {cause}") from None


def characters(x: Array) -> int:
    return sum(map(len, x.flat))


def array_of(values: Iterable[Any], dtype: str, shape: Sequence[int], text: int = 0) -> Array:
    """`text` is the number of characters, if the values are new strings."""
    count, kind = math.prod(shape), DTYPES[dtype]
    size = string_bytes(count, text) if text else count * kind.itemsize
    return ledger.array(size, lambda: np.fromiter(values, kind, count).reshape(shape))


class _EachString(HostOp):
    def result_type(self) -> str:
        return "string"

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        check_dtype("string", *inputs)
        return [TensorType(self.result_type(), check.broadcast(*(x.shape for x in inputs)))]

    def follow_result(self, index: int, result: Tensor, axis: int) -> InputAxes | None:
        return follow_broadcast(result, axis, result.inputs)


@register
@dataclass(frozen=True)
class StringLookup(_EachString):
    """The s32 index of each string among the keys, or else their count

    With required, a string that is absent fails the run.
    """

    keys: tuple[str, ...]
    required: bool = False

    @cached_property
    def _indices(self) -> Table:
        return Table(self.keys, range(len(self.keys)))

    def result_type(self) -> str:
        self._indices  # noqa: B018  (so that loading refuses a repeated key, and pays for the rest)
        return "s32"

    def compute(self, *values: Array) -> Sequence[Array]:
        (x,), table = values, self._indices
        found = map(table.get, x.flat, repeat(len(table)))
        try:
            return [
                array_of(map(table.__getitem__, x.flat) if self.required else found, "s32", x.shape)
            ]
        except KeyError as error:
            absent = error.args[0][:80]
            raise InputError(f"{absent!r} is not among the {len(table)} known values") from None


@register
@dataclass(frozen=True)
class ChangeCase(_EachString):
    """Each string in lower or upper case, by Unicode's rules"""

    case: Literal["lower", "upper"] = "lower"

    def compute(self, *values: Array) -> Sequence[Array]:
        (x,) = values
        return [array_of(map(getattr(str, self.case), x.flat), "string", x.shape, characters(x))]


@register
class ConcatStrings(_EachString):
    """Each string of a, followed by that of b. They broadcast"""

    arity = (2, 2)

    def compute(self, *values: Array) -> Sequence[Array]:
        a, b = np.broadcast_arrays(*values)
        text = sum(characters(x) * (a.size // max(x.size, 1)) for x in values)
        return [array_of(map(str.__add__, a.flat, b.flat), "string", a.shape, text)]


@register
@dataclass(frozen=True)
class MatchPattern(_EachString):
    """Whether the whole of each string matches a regular expression in RE2's syntax"""

    pattern: str

    @cached_property
    def _expression(self) -> Any:
        return compiled(self.pattern)

    def result_type(self) -> str:
        self._expression  # noqa: B018  (so that loading refuses a bad pattern)
        return "boolean"

    def compute(self, *values: Array) -> Sequence[Array]:
        matches = map(self._expression.fullmatch, map(str.encode, values[0].flat))
        return [array_of((each is not None for each in matches), "boolean", values[0].shape)]


def _parse_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


@register
@dataclass(frozen=True)
class ParseNumbers(_EachString):
    """The number that each string spells, as f64, s64 or u64. An integer drops any fraction"""

    to: Literal["f64", "s64", "u64"] = "f64"

    def result_type(self) -> str:
        return self.to

    def compute(self, *values: Array) -> Sequence[Array]:
        convert: Callable[[str], Any] = float if self.to == "f64" else _parse_integer

        def parse(text: str) -> Any:
            try:
                return DTYPES[self.to].type(convert(text))
            except (ValueError, OverflowError):
                raise InputError(
                    f"expected a number that fits {self.to}, got {text[:80]!r}"
                ) from None

        return [array_of(map(parse, values[0].flat), self.to, values[0].shape)]


def _format_float(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value:.8g}".replace("inf", "INF")


@register
class FormatNumbers(_EachString):
    """Each number as a string. A float gets 8 digits, or is NaN, INF or -INF"""

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        check.that(numpy_type(inputs[0].dtype).kind in "fiub", f"expected numbers, got {inputs[0]}")
        return [TensorType("string", inputs[0].shape)]

    def compute(self, *values: Array) -> Sequence[Array]:
        (x,) = values
        is_float = x.dtype.kind == "f"
        texts = map(_format_float, map(float, x.flat)) if is_float else map(str, map(int, x.flat))
        return [array_of(texts, "string", x.shape, x.size * _LONGEST_NUMBER)]


@register
@dataclass(frozen=True)
class DropStopWords(SizingOp):
    """A list of strings without those that are stop words, or else one empty string"""

    stop_words: tuple[str, ...]
    ignore_case: bool = False

    @cached_property
    def _words(self) -> Table:
        words = [*{word.lower() if self.ignore_case else word for word in self.stop_words}]
        return Table(words, range(len(words)))

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        check_dtype("string", *inputs)
        check.that(inputs[0].rank == 1, f"expected a list of strings, got {inputs[0]}")
        return [TensorType("string", (self.size(0),))]

    def compute(self, *values: Array) -> Sequence[Array]:
        key, words = str.lower if self.ignore_case else str, self._words
        kept = [text for text in values[0] if key(text) not in words] or [""]
        return [array_of(kept, "string", [len(kept)])]
