"""Holds an answer to a JSON schema or to well-formed tool calls, with llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from primserve.errors import InputError, ModelError
from primserve.ledger import Charge
from primserve.native import Array
from primserve.tasks.generation.answers import Shape
from primserve.tasks.generation.messages import Function, map_strings
from primserve.tasks.generation.tool_syntax import CALL_OPENINGS, END_THINK, THINK, ToolSyntax
from primserve.tasks.generation.vocabulary import Vocabulary
from primserve.tasks.tokenizer_files import explaining

# Enough to indent, and too little for a model to spend all of its tokens on.
_SPACE = r"[ \t\r\n]{1,40}"
_JSON_OPTIONS = {"whitespace_pattern": _SPACE, "json_allow_general_unicode_escapes": True}
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}

# OpenAI's limit is 120,000 characters of names and values in a schema.
_LONGEST_GRAMMAR = 2**20
# A text that leaves no choice is tokenised again at each of its tokens, while other requests wait.
_LONGEST_DICTATED = 4096
# A state takes 1 to 2 kB. Real schemas need a few thousand.
_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
# What a matcher usually takes, and more for each character of its grammar.
_MATCHER_BYTES, _BYTES_PER_CHARACTER = 2**20, 250
# A token's text, and its places in our tables and in the library's tries.
_BYTES_PER_TOKEN = 600


def _json(schema: Mapping[str, Any], is_strict: bool) -> str:
    """A schema that is not strict may have keywords that no grammar can enforce."""
    options = _JSON_OPTIONS | {"lenient": not is_strict}
    return f"%json {json.dumps({**map_strings(schema, str), 'x-guidance': options})}"


def _arguments(function: Function, is_forced: bool) -> str:
    """A grammar fixes the order of properties, which could cost a model an optional argument. So
    one that chooses for itself is held to the schema only if the tool is strict."""
    is_strict = bool(function.get("strict"))
    if not (is_strict or is_forced):
        return "object"
    return _json({**(function.get("parameters") or _NO_ARGUMENTS), **_ANY_OBJECT}, is_strict)


class _Writer:
    """Writes one request's grammar, in llguidance's dialect of Lark."""

    def __init__(self, control: Mapping[str, int], shape: Shape) -> None:
        self._control, self._shape = control, shape
        self._rules = {"TEXT": "/(?s:.*)/", "SPACE": f"/{_SPACE}/"}

    def write(self, schema: Mapping[str, Any] | None, functions: Sequence[Function]) -> str:
        shape, syntax, answers = self._shape, self._shape.syntax, []
        if syntax and functions:
            answers.append(self._calls(syntax, functions, after_text=schema is None))
        if not shape.must_call:
            answers.append(self._text(functions) if schema is None else "document")
        if schema is not None:
            self._rules["document"] = _json(schema, is_strict=True)
        self._rules["start"] = f"{self._reasoning()} ({' | '.join(answers)})"
        return "\n".join(f"{name}: {rule}" for name, rule in self._rules.items())

    def _marker(self, text: str) -> str:
        return f"<[{self._control[text]}]>" if text in self._control else json.dumps(text)

    def _text_until(self, marker: str, name: str) -> str:
        if marker in self._control:
            return f"TEXT {self._marker(marker)}"
        self._rules[f"{name}[lazy]"] = f"TEXT {self._marker(marker)}"
        return name

    def _reasoning(self) -> str:
        if self._shape.reasoning is None:
            return ""
        # A model may think aloud about the markers of a call.
        markers = self._shape.syntax.markers if self._shape.syntax else ()
        mentions = " | ".join(self._marker(each) for each in markers if each in self._control)
        mentions = f"(TEXT ({mentions}))*" if mentions and END_THINK in self._control else ""
        rest = f"{mentions} {self._text_until(END_THINK, 'thought')} SPACE?"
        return rest if self._shape.reasoning == "begun" else f"({self._marker(THINK)} {rest})?"

    def _text(self, functions: Sequence[Function]) -> str:
        """Any text that the parser will not take for a call."""
        if not (self._shape.syntax and not self._shape.syntax.trigger and functions):
            return "TEXT"
        openings = (r"\s*".join(re.findall(r'"\w+"|.', each)) for each in CALL_OPENINGS)
        names = "|".join(re.escape(function["name"]) for function in functions)
        opening = "|".join(openings).replace("{", r"\{").replace("NAME", f"({names})")
        self._rules["NO_CALL"] = rf"TEXT & ~/\s*({opening})(?s:.*)/"
        return "NO_CALL"

    def _spaced(self, syntax: ToolSyntax, symbols: str) -> str:
        symbols = " SPACE? ".join(symbols.split())
        for marker in syntax.markers:
            symbols = symbols.replace(marker, self._marker(marker))
        return symbols

    def _calls(self, syntax: ToolSyntax, functions: Sequence[Function], after_text: bool) -> str:
        shape, calls = self._shape, []
        self._rules["object"] = _json(_ANY_OBJECT, is_strict=True)
        # The lexer never goes back, so a head that text could also begin with must be one lexeme.
        rivals_text = after_text and not (syntax.trigger or shape.must_call)
        head, tail = self._spaced(syntax, syntax.head), self._spaced(syntax, syntax.tail)
        for index, function in enumerate(functions):
            name = f"HEAD{index}" if rivals_text else f"head{index}"
            self._rules[name] = "SPACE? " * rivals_text + head.replace("NAME", function["name"])
            self._rules[f"arguments{index}"] = _arguments(function, shape.must_call)
            calls.append(f"{name} SPACE? {tail.replace('ARGUMENTS', f'arguments{index}')}")
        self._rules["call"] = " | ".join(calls)
        more = f"(SPACE? {self._spaced(syntax, syntax.more)})*"
        rest = self._spaced(syntax, syntax.calls).replace("SPACE? MORE", more * shape.is_parallel)
        if not syntax.trigger:
            return rest
        if after_text and not shape.must_call:
            return f"{self._text_until(syntax.trigger, 'preamble')} SPACE? {rest}"
        return f"{self._marker(syntax.trigger)} SPACE? {rest}"


class Constraint:
    """Where one choice stands in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self) -> Array:
        if len(self._matcher.compute_ff_bytes()) > _LONGEST_DICTATED:
            raise InputError(f"the schema dictates more than {_LONGEST_DICTATED} bytes in a row")
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)

    def advance(self, token: int) -> bool:
        """Whether nothing may follow the token."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().strip().partition("\n")[0]
            raise InputError(f"the schema cannot be enforced: {reason}")


class _Tokens:
    """The vocabulary, as llguidance asks for it."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int, end_token: int) -> None:
        self._vocabulary, self.eos_token_id = vocabulary, end_token
        self.tokens = [*map(vocabulary.piece, range(size))]
        control = set(vocabulary.control.values())
        self.special_token_ids = [id_ for id_ in control if id_ < size]
        # Of two tokens with one text the later wins, which is not SentencePiece's spare for a byte.
        self._ids = {piece: id_ for id_, piece in enumerate(self.tokens) if id_ not in control}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Cuts a text that the grammar dictates as the model is used to, if that keeps its bytes.

        A tokenizer may also normalise it, or put a space before it.
        """
        escaped = self._vocabulary.escaper.escape(text.decode(errors="replace"))
        ids: list[int] = self._vocabulary.tokenizer.encode(escaped, add_special_tokens=False).ids
        pieces = [*map(self._vocabulary.piece, ids)]
        if b"".join(pieces) == text and all(piece in self._ids for piece in pieces):
            return ids
        ids, at = [], 0
        while at < len(text):
            ends = range(min(at + self._longest, len(text)), at, -1)
            end = next((end for end in ends if text[at:end] in self._ids), at + 1)
            ids.append(self._ids[text[at:end]])
            at = end
        return ids


class Grammars:
    """Makes the constraints for one model."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, end_tokens: Sequence[int], charge: Charge
    ) -> None:
        self._control = vocabulary.control
        with (
            Charge(size * _BYTES_PER_TOKEN) as tables,
            explaining(ModelError, "the model's tokenizer cannot follow a schema"),
        ):
            if not end_tokens:
                raise ValueError("it has no token that ends a text")
            self._tokenizer = LLTokenizer(
                TokenizerWrapper(_Tokens(vocabulary, size, end_tokens[0])), size, list(end_tokens)
            )
            charge.size, tables.size = charge.size + tables.size, 0

    def constraint(
        self,
        shape: Shape,
        schema: Mapping[str, Any] | None,
        functions: Sequence[Function],
        choices: int,
        charge: Charge,
    ) -> Constraint:
        """`functions` are those that may be called. `charge` pays for a copy for each choice."""
        grammar = _Writer(self._control, shape).write(schema, functions)
        if len(grammar) > _LONGEST_GRAMMAR:
            raise InputError(f"the schemas come to more than {_LONGEST_GRAMMAR} characters")
        charge.grow(choices * (_MATCHER_BYTES + _BYTES_PER_CHARACTER * len(grammar)))
        with explaining(InputError, "the schema cannot be enforced"):
            constraint = Constraint(
                LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
            )
            constraint.allowed()  # so that a fault shows before the request is accepted
        return constraint
