"""Sizes that depend on a model's free dimensions.

A `Dim` is an integer, or a polynomial over atoms: free dimensions, and the few functions that
polynomials cannot express. Its form is canonical, so `==` means "equal for every input".
"""

import ast
import itertools
import keyword
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from threading import Lock
from typing import ClassVar
from weakref import WeakValueDictionary

from primserve.errors import ModelError, UnsupportedError, suggestion

# Limits the length of an expression, and so the work that it can cause. Real ones are short.
_LONGEST_TEXT = 4000

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


@dataclass(frozen=True, order=True, repr=False)
class _Atom:
    text: str
    function: str | None = field(default=None, compare=False)
    arguments: tuple["Dim", ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        """Distinguishes a free dimension named "min(a, b)" from a call of that function."""
        return f"{self.function}{self.text!r}"

    @property
    def names(self) -> frozenset[str]:
        if self.function is None:
            return frozenset([self.text])
        return frozenset().union(*map(free_dimensions, self.arguments))

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        if self.function is None:
            return sizes[self.text]
        return reduce(_FUNCTIONS[self.function], [evaluate(a, sizes) for a in self.arguments])

    def is_nonnegative(self) -> bool:
        return (any if self.function == "max" else all)(map(is_nonnegative, self.arguments))


_Monomial = tuple[_Atom, ...]


class Expr:
    """A `Dim` that is not a plain integer. Equal expressions are interned, so they compare fast."""

    __slots__ = ("__weakref__", "names", "terms", "text")
    terms: dict[_Monomial, int]
    text: str
    # The free dimensions that it depends on.
    names: frozenset[str]

    _existing: ClassVar[WeakValueDictionary[str, "Expr"]] = WeakValueDictionary()
    _lock: ClassVar[Lock] = Lock()

    def __new__(cls, terms: dict[_Monomial, int]) -> "Expr":
        new = super().__new__(cls)
        new.terms = dict(sorted(terms.items(), key=lambda t: (len(t[0]), t[0]), reverse=True))
        new.text = " + ".join(
            "*".join([str(factor)] * (factor != 1 or not atoms) + [a.text for a in atoms])
            for atoms, factor in new.terms.items()
        ).replace("+ -", "- ")
        if len(new.text) > _LONGEST_TEXT:
            raise UnsupportedError("a size depends on the free dimensions in too complex a way")
        new.names = frozenset().union(*(atom.names for atoms in terms for atom in atoms))
        with cls._lock:
            return cls._existing.setdefault(repr(new.terms), new)

    @property
    def is_name(self) -> bool:
        """Whether it is a free dimension itself."""
        return self.terms == {(_Atom(self.text),): 1} and self.names == {self.text}

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: "Dim") -> "Dim":
        return _add(self, other)

    def __mul__(self, other: "Dim") -> "Dim":
        return _multiply(self, other)

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __floordiv__(self, other: "Dim") -> "Dim":
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return _floor_divide(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Dim = int | Expr
Shape = tuple[Dim, ...]


def _terms(dim: Dim) -> dict[_Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): operator.index(dim)} if dim else {}


def _sum(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    total: dict[_Monomial, int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    return Expr(total) if any(total) else total.get((), 0)


# Layers repeat the same few sums and products.
@lru_cache(1024)
def _add(a: Dim, b: Dim) -> Dim:
    return _sum([*_terms(a).items(), *_terms(b).items()])


@lru_cache(1024)
def _multiply(a: Dim, b: Dim) -> Dim:
    pairs = itertools.product(_terms(a).items(), _terms(b).items())
    return _sum((tuple(sorted(left + right)), x * y) for (left, x), (right, y) in pairs)


def _arguments(dim: Dim, *functions: str) -> tuple[Dim, ...]:
    """Returns the arguments if `dim` is a call of one of these functions, or else `(dim,)`."""
    match list(_terms(dim).items()):
        case [((atom,), 1)] if atom.function in functions:
            return atom.arguments
    return (dim,)


def _call(function: str, a: Dim, b: Dim) -> Dim:
    """Builds a call of a commutative, idempotent function, with its arguments sorted."""
    arguments = tuple(sorted({*_arguments(a, function), *_arguments(b, function)}, key=str))
    text = f"{function}({', '.join(map(str, arguments))})"
    return Expr({(_Atom(text, function, arguments),): 1})


def _exact_quotient(dividend: Dim, divisor: Expr) -> Dim | None:
    quotient: Dim = 0
    lead_atoms, lead_factor = next(iter(divisor.terms.items()))
    while dividend != 0:
        atoms, factor = next(iter(_terms(dividend).items()))
        if factor % lead_factor or Counter(lead_atoms) - Counter(atoms):
            return None
        rest = tuple((Counter(atoms) - Counter(lead_atoms)).elements())
        term = _sum([(rest, factor // lead_factor)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    whole: Dim = 0
    if isinstance(divisor, Expr):
        if (exact := _exact_quotient(dividend, divisor)) is not None:
            return exact
    else:
        whole = _sum((atoms, factor // divisor) for atoms, factor in _terms(dividend).items())
        dividend -= whole * divisor
        if isinstance(dividend, int):
            return whole
    top, bottom = (
        f"({dim})" if " " in str(dim) or "*" in str(dim) else dim for dim in (dividend, divisor)
    )
    return whole + Expr({(_Atom(f"({top} // {bottom})", "//", (dividend, divisor)),): 1})


def symbol(name: str) -> Expr:
    return Expr({(_Atom(name),): 1})


def product(dims: Iterable[Dim]) -> Dim:
    start: Dim = 1
    return math.prod(dims, start=start)


def ceil_divide(dividend: Dim, divisor: int) -> Dim:
    return (dividend + (divisor - 1)) // divisor


def is_nonnegative(dim: Dim) -> bool:
    """Whether that is certain."""
    if isinstance(dim, int):
        return dim >= 0
    return all(
        factor > 0 and all(atom.is_nonnegative() for atom in atoms)
        for atoms, factor in dim.terms.items()
    )


def is_at_least(a: Dim, b: Dim) -> bool:
    """Whether `a >= b` is proved for all sizes. False means unknown."""
    return is_nonnegative(a - b) or a in _arguments(b, "min") or b in _arguments(a, "max")


def minimum(a: Dim, b: Dim) -> Dim:
    return b if is_at_least(a, b) else a if is_at_least(b, a) else _call("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return a if is_at_least(a, b) else b if is_at_least(b, a) else _call("max", a, b)


def is_positive(dim: Dim) -> Dim:
    """1 if it is, and else 0."""
    return minimum(maximum(dim, 0), 1)


def is_zero(dim: Dim) -> Dim:
    """1 if it is, and else 0."""
    return 1 - is_positive(dim) - is_positive(-dim)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    """`a` where the condition is 1, and `b` where it is 0."""
    return b + (a - b) * condition


def divide_toward_zero(a: Dim, b: Dim) -> Dim:
    """Divides as integer tensors do. Unlike `//`, it rounds a negative quotient up."""
    if b == 0:
        return 0
    if a // b * b == a:
        return a // b
    if is_nonnegative(b):
        return maximum(a, 0) // b - maximum(-a, 0) // b
    return divide_toward_zero(a, maximum(b, 0)) - divide_toward_zero(a, maximum(-b, 0))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that two broadcast to, provided that they do."""
    if a == b or b == 1:
        return a
    if a == 1 or isinstance(b, int):
        return b
    # `min(sequence, 512)` comes from a slice that is meant to have the length `sequence`. The
    # caller checks on each run that it does.
    if isinstance(a, int) or a in _arguments(b, "min", "max"):
        return a
    return b if b in _arguments(a, "min", "max") else _call("broadcast", a, b)


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    if isinstance(dim, int):
        return dim
    total = 0
    for atoms, factor in dim.terms.items():
        for atom in atoms:
            factor *= atom.evaluate(sizes)
        total += factor
    return total


def free_dimensions(value: object) -> frozenset[str]:
    """The names that appear in a `Dim`. Any other value has none."""
    return value.names if isinstance(value, Expr) else frozenset()


def static(shape: Iterable[Dim]) -> tuple[int, ...]:
    """Returns the sizes as integers, and refuses any that depends on the free dimensions."""
    sizes = tuple(shape)
    fixed = tuple(size for size in sizes if isinstance(size, int))
    if fixed != sizes:
        raise UnsupportedError(f"expected fixed sizes, got {list(sizes)}")
    return fixed


@lru_cache(1024)
def estimate(dim: Dim, size: int = 1 << 20) -> int:
    """Evaluates `dim` with every free dimension set to `size`.

    Use it only to choose between alternatives that are all correct, and never as a proof.
    """
    return evaluate(dim, defaultdict(lambda: size))


_SYMBOLIC: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": operator.floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def is_plain_name(name: str) -> bool:
    """Whether `parse` can read it without quotes."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Puts these values in place of free dimensions, and simplifies."""

    def factor_of(atom: _Atom) -> Dim:
        if atom.function:
            arguments = [substitute(each, values) for each in atom.arguments]
            is_undefined = atom.function == "//" and arguments[1] == 0
            return 0 if is_undefined else reduce(_SYMBOLIC[atom.function], arguments)
        return values[atom.text] if atom.text in values else symbol(atom.text)

    if free_dimensions(dim).isdisjoint(values):
        return dim
    return sum(product([factor, *map(factor_of, atoms)]) for atoms, factor in _terms(dim).items())


def quoted(dim: Dim) -> Dim:
    """Returns the expression with quotes around each name that is not plain."""
    odd = (name for name in free_dimensions(dim) if not is_plain_name(name))
    return substitute(dim, {name: symbol(repr(name)) for name in odd})


def parse(text: str, names: Collection[str]) -> Dim:
    """Reads the text of a `quoted` size: integers, `names`, + - * //, min, max and broadcast."""
    operators = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}

    def read(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(int(value)):
                return int(value)
            case ast.Name(name) | ast.Constant(str(name)) if name in names:
                return symbol(name)
            case ast.Name(name) | ast.Constant(str(name)):
                raise ModelError(f"no input has a free dimension {name!r}{suggestion(name, names)}")
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, ast.FloorDiv(), right):
                return read(left) // read(right)
            case ast.BinOp(left, op, right) if type(op) in operators:
                result: Dim = operators[type(op)](read(left), read(right))
                return result
            case ast.Call(ast.Name(name), [_, *_] as arguments, []) if name in _SYMBOLIC:
                return reduce(_SYMBOLIC[name], map(read, arguments))
        raise ValueError

    if text in names:
        return symbol(text)
    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError) as error:
        raise ModelError(f"{text!r} is not an expression of free dimensions") from error
