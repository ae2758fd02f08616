"""Runs a chat template as transformers does, within bounds on its time and on what it makes.

A template comes with a model, which anyone may have written. Jinja's sandbox keeps it from Python's
internals, but not from looping or allocating. So each value is measured as it is made, and the few
operations that can make a huge value of small ones are measured before they run.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ClassVar, NoReturn, cast

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from primserve.ledger import Charge
from primserve.tasks.generation.escaping import MARK, OWN_ESCAPE

# Real templates take about 10 ms for a hundred messages, and the longest has 20,000 characters.
_MOST_SECONDS, _LONGEST_SOURCE = 5.0, 2**18
# No value may be larger than this, and this many times the template's variables.
_LEAST_ROOM, _ROOM_PER_INPUT = 2**18, 4
# All values together may be this many times as large, as some templates copy the prompt for each
# message. What is copied is soon freed, so the ledger is charged for only a few of the largest.
_VALUES_MADE, _VALUES_CHARGED = 512, 8
# What an item counts for beside its characters.
_ITEM_SIZE = 8
_MOST_INTEGER_BITS, _MOST_INDENT, _LONGEST_FORMAT = 256, 16, 4096

# These take a size as an argument, and no chat template has a use for them.
_REMOVED_FILTERS = ("batch", "center", "pprint", "round", "slice", "urlize", "wordwrap")
_METHODS = re.compile(
    r"(is|remove)\w+|[lr]?(strip|split|find|index|partition)|(starts|ends)with|splitlines|count"
    r"|lower|upper|title|capitalize|casefold|replace|join|get|items|keys|values|copy"
)
# A width of a thousand or more, or one that an argument gives.
_WIDE_FIELD = re.compile(r"%[^a-zA-Z]*(\d{4}|[*(])|\{[^{}:]*:[^{}]*(\d{4}|\{)")
# The marks in escaped text must reach the tokenizer as they are.
_BEYOND_ASCII = re.compile(f"{OWN_ESCAPE}|(?!{MARK})[^\0-~]")


class RefusalError(TemplateError):
    """The template called `raise_exception`: it does not take this conversation."""


def _size(value: object, most: float = float("inf")) -> int:
    """About the length of its text. Counting stops once that is beyond `most`."""
    size, depth, level = 0, 0, [value]
    while level and size <= most:
        inner: list[object] = []
        for each in level:
            if isinstance(each, str):
                size += len(each)
            elif isinstance(each, dict | list | tuple | MappingView | range):
                size += len(each) * (_ITEM_SIZE + depth)
                if size > most:
                    break
                inner += [*each, *each.values()] if isinstance(each, dict) else each  # type: ignore[arg-type]
        depth, level = depth + 1, inner
    return size


class _Budget:
    def __init__(self, input_size: int) -> None:
        self.largest = _LEAST_ROOM + _ROOM_PER_INPUT * input_size
        self._left = _VALUES_MADE * self.largest
        # Only this thread's own time counts, so a busy server refuses nothing.
        self._deadline = time.thread_time() + _MOST_SECONDS

    def check(self, size: int) -> None:
        if size > self.largest or size > self._left:
            raise TemplateError("it makes too much text")
        self._left -= size

    def tick(self) -> None:
        if time.thread_time() > self._deadline:
            raise TemplateError(f"it takes more than {_MOST_SECONDS:g} seconds")


_budget: ContextVar[_Budget] = ContextVar("budget")


@contextmanager
def _bounded(input_size: int) -> Iterator[_Budget]:
    token = _budget.set(budget := _Budget(input_size))
    try:
        with Charge(_VALUES_CHARGED * budget.largest):
            yield budget
    finally:
        _budget.reset(token)


def _measured(value: Any) -> Any:
    budget = _budget.get()
    if isinstance(value, str):
        budget.check(len(value))
    elif isinstance(value, int) and value.bit_length() > _MOST_INTEGER_BITS:
        raise TemplateError("it makes too large a number")
    else:
        budget.check(_size(value, budget.largest))
        budget.tick()
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    tick = _budget.get().tick
    for item in items:
        tick()
        yield item


def _replaced_size(text: object, old: object, new: object, count: object = None) -> int:
    return str(text).count(str(old)) * len(str(new))


def _indented_size(text: object, width: int | str = 4, *_: object, **__: object) -> int:
    return (len(str(text).splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _formatted_size(form: object, *values: object, **named: object) -> int:
    if len(form := str(form)) > _LONGEST_FORMAT or _WIDE_FIELD.search(form):
        raise TemplateError("it has too wide a format")
    return (form.count("%") + form.count("{")) * _size([values, named])


def _product_size(left: object, right: object) -> int:
    count, other = (left, right) if isinstance(left, int) else (right, left)
    return max(count, 0) * _size(other) if isinstance(count, int) else 0


def _guarded(function: Callable[..., Any], foresee: Callable[..., int] | None = None) -> Any:
    """`foresee` gives the size of the result from the template's own arguments."""

    @functools.wraps(function)  # which keeps Jinja's note of a context that it must pass first
    def guarded(*arguments: Any, **named: Any) -> Any:
        if foresee:
            _budget.get().check(foresee(*arguments[hasattr(function, "jinja_pass_arg") :], **named))
        return _measured(function(*arguments, **named))

    return guarded


def _joining(join: Callable[..., str]) -> Callable[..., str]:
    """For the filter, whose items may come from a generator that can be read only once."""

    @functools.wraps(join)
    def guarded(context: Any, items: Iterable[Any], d: str = "", attribute: Any = None) -> str:
        items = _measured(list(items))
        _budget.get().check(len(items) * len(str(d)))
        return join(context, items, d, attribute)

    return guarded


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own sorts keys, and escapes HTML."""
    if (indent or 0) > _MOST_INDENT or sum(map(len, separators or ())) > _MOST_INDENT:
        raise TemplateError("it asks tojson for too much space")
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _BEYOND_ASCII.sub(lambda m: json.dumps(m[0][0])[1:-1], text) if ensure_ascii else text


def _raise_exception(message: object) -> NoReturn:
    raise RefusalError(str(message))


def _strftime_now(form: str) -> str:
    _formatted_size(form)
    return datetime.now().strftime(form)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # without its values, which have not been measured together


class _GenerationTag(Extension):
    """It marks the assistant's turns for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Metering(NodeTransformer):
    """Puts a filter round the loops and expressions that Jinja has no hook for."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **named: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._filter(cast(nodes.Expr, node.iter), "_timed")
        elif isinstance(node, nodes.Output):
            node.nodes = [self._filter(each, "_measured") for each in node.nodes]
        elif isinstance(node, nodes.Concat):
            # A list is measured before its items are joined.
            return self._filter(nodes.List(node.nodes, lineno=node.lineno), "join")
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple | nodes.Getitem):
            is_new = not isinstance(node, nodes.Getitem) or isinstance(node.arg, nodes.Slice)
            if is_new and getattr(node, "ctx", "load") == "load":
                return self._filter(node, "_measured")
        return node

    def _filter(self, node: nodes.Expr, name: str) -> nodes.Expr:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "%", "**"])

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions
        )
        filters: dict[str, Any] = self.filters
        filters |= {"tojson": _tojson, "join": _joining(filters["join"])}
        sizes: dict[str, Callable[..., int]] = {
            "replace": _replaced_size,
            "indent": _indented_size,
            "format": _formatted_size,
        }
        self.filters = {
            name: _guarded(function, sizes.get(name))
            for name, function in filters.items()
            if name not in _REMOVED_FILTERS
        }
        # Jinja runs no filter that takes a context while it compiles.
        self.filters["_measured"] = pass_context(lambda _, value: _measured(value))
        self.filters["_timed"] = pass_context(lambda _, items: _timed(items))
        # Jinja's own use %, which would format a string.
        self.tests["divisibleby"] = lambda value, by: +value % by == 0
        self.tests["even"] = lambda value: +value % 2 == 0
        self.tests["odd"] = lambda value: +value % 2 == 1
        self.globals = {
            "range": self.globals["range"],
            "dict": lambda *pairs, **named: dict(*pairs, **named),
            "namespace": lambda *pairs, **named: _Namespace(*pairs, **named),
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
        }

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float) and not _METHODS.fullmatch(attr):
            return False
        return attr != "fromkeys" and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (wrapped := super().wrap_str_format(value)) is None:
            return None
        guarded: Callable[..., str] = _guarded(
            wrapped, functools.partial(_formatted_size, value.__self__)
        )
        return guarded

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        budget = _budget.get()
        budget.tick()
        if isinstance(text := getattr(function, "__self__", None), str):
            if function.__name__ == "replace":
                budget.check(_replaced_size(text, *arguments))
            elif function.__name__ == "join":
                arguments = (_measured(list(*arguments)),)
                budget.check(len(text) * len(arguments[0]))
        return _measured(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            _budget.get().check(_product_size(left, right))
        elif operator == "%" and isinstance(left, str):
            _budget.get().check(_formatted_size(left, right))
        elif operator == "**" and right > _MOST_INTEGER_BITS:
            raise TemplateError("it makes too large a number")
        return _measured(super().call_binop(context, operator, left, right))


class SandboxedTemplate:
    """Compiling and rendering may raise whatever the template's expressions do."""

    def __init__(self, source: str) -> None:
        if len(source) > _LONGEST_SOURCE:
            raise TemplateError(f"it has more than {_LONGEST_SOURCE} characters")
        environment = _Environment()
        with _bounded(len(source)):
            tree = _Metering().visit(environment.parse(source)).set_environment(environment)
            self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        with _bounded(_size(variables)) as budget:
            pieces, length = [], 0
            for piece in self._template.generate(variables):
                if (length := length + len(piece)) > budget.largest:
                    budget.check(length)
                pieces.append(piece)
            return "".join(pieces)
