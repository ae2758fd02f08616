"""Takes an answer's text apart, as it comes, into its reasoning, its content and its tool calls."""

import re
import secrets
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from primserve.tasks.generation.tool_syntax import CALL_OPENINGS, END_THINK, THINK, ToolSyntax

# Decoding UTF-8 never gives a surrogate, so no text can pass for a marker that is one.
_FIRST_STAND_IN = 0xD800

# The one length of id that every template takes.
_ID_LENGTH, _ID_LETTERS = 9, string.ascii_letters + string.digits
_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


def held_back(text: str, endings: Iterable[str]) -> int:
    """The index from which the rest of a text could be the beginning of one of the endings."""
    found = len(text)
    for ending in endings:
        at = text.find(ending[0], max(len(text) - len(ending) + 1, 0), found)
        while at >= 0 and not ending.startswith(text[at:]):
            at = text.find(ending[0], at + 1, found)
        found = found if at < 0 else at
    return found


@dataclass(frozen=True)
class Shape:
    """What an answer may hold besides its content."""

    # Whether reasoning may come first, or has been begun by the prompt.
    reasoning: Literal["optional", "begun"] | None = None
    syntax: ToolSyntax | None = None
    names: Sequence[str] = ()
    must_call: bool = False
    is_parallel: bool = True

    def stand_ins(self, control: Mapping[str, int]) -> dict[str, str]:
        """The character that stands in the text for each marker that is a control token."""
        markers = [THINK, END_THINK] * bool(self.reasoning)
        markers += self.syntax.markers if self.syntax and self.syntax.trigger else ()
        return {m: chr(_FIRST_STAND_IN + i) for i, m in enumerate(markers) if m in control}


class CallPart(NamedTuple):
    """A piece of a call's arguments. Only the first has the call's id and name."""

    number: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Part:
    """What some text adds to an answer."""

    content: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None


def whole(parts: Sequence[Part]) -> Part:
    pieces: dict[int, list[CallPart]] = {}
    for part in parts:
        for call in part.calls:
            pieces.setdefault(call.number, []).append(call)
    return Part(
        "".join(part.content for part in parts),
        "".join(part.reasoning for part in parts),
        [
            each[0]._replace(arguments="".join(c.arguments for c in each))
            for each in pieces.values()
        ],
        parts[-1].finish_reason,
    )


class AnswerParser:
    """For one choice. How its text is cut into pieces makes no difference to their sum.

    A grammar has made the calls well formed, so it is enough to find each one's name and arguments.
    Each state takes what it can from the held text, and says whether the next is to go on at once.
    """

    def __init__(self, shape: Shape, stand_ins: Mapping[str, str]) -> None:
        self._shape, self._stand_ins = shape, stand_ins
        self._spellings = {ord(stand_in): marker for marker, stand_in in stand_ins.items()}
        self._is_plain = not (shape.reasoning or shape.syntax)
        self._held, self._has_ended = "", False
        self._calls, self._depth, self._is_in_string = 0, 0, False
        # White space next to a marker only lays the answer out.
        self._skips_space = shape.reasoning == "begun"
        # Not a bound method, which would make a reference cycle.
        self._state: Callable[[AnswerParser, Part], bool] = AnswerParser._answer
        if shape.reasoning:
            self._state = AnswerParser._reasoning if self._skips_space else AnswerParser._start

    def feed(self, text: str, finish_reason: Literal["stop", "length"] | None = None) -> Part:
        if self._is_plain:
            return Part(text, finish_reason=finish_reason)
        part = Part(finish_reason=finish_reason)
        self._held += text
        self._has_ended = finish_reason is not None
        while self._state(self, part):
            pass
        if finish_reason == "stop" and self._calls and not self._depth:
            part.finish_reason = "tool_calls"
        return part

    def _written(self, marker: str) -> str:
        return self._stand_ins.get(marker, marker)

    def _take_until(self, marker: str | None) -> tuple[str, bool]:
        """The text that surely comes before the marker, and whether that has come too."""
        if self._skips_space:
            self._held = self._held.lstrip()
            self._skips_space = not self._held
        text, found, rest = self._held, "", ""
        if marker:
            text, found, rest = text.partition(written := self._written(marker))
            if found:
                text = text.rstrip()
            elif not self._has_ended:
                end = len(text[: held_back(text, [written])].rstrip())
                text, rest = text[:end], text[end:]
        self._held = rest
        return text.translate(self._spellings), bool(found)

    def _start(self, part: Part) -> bool:
        text, marker = self._held.lstrip(), self._written(THINK)
        if text.startswith(marker):
            self._held, self._skips_space = text.removeprefix(marker), True
            self._state = AnswerParser._reasoning
        elif marker.startswith(text) and not self._has_ended:
            return False
        else:
            self._state = AnswerParser._answer
        return True

    def _reasoning(self, part: Part) -> bool:
        part.reasoning, is_over = self._take_until(END_THINK)
        if is_over:
            self._state, self._skips_space = AnswerParser._answer, True
        return is_over

    def _answer(self, part: Part) -> bool:
        """Without a trigger, only an answer's first words tell a call from content."""
        self._state = AnswerParser._content
        if self._shape.syntax and not self._shape.syntax.trigger:
            text = re.sub(r"\s*([{:,])\s*", r"\1", self._held.strip())
            openings = [o.replace("NAME", n) for o in CALL_OPENINGS for n in self._shape.names]
            if text.startswith(tuple(openings)):
                self._state = AnswerParser._header
            elif not self._has_ended and any(each.startswith(text) for each in openings):
                self._state = AnswerParser._answer
                return False
        return True

    def _content(self, part: Part) -> bool:
        syntax = self._shape.syntax
        part.content, is_over = self._take_until(syntax.trigger if syntax else None)
        if is_over:
            self._state = AnswerParser._header
        return is_over

    def _header(self, part: Part) -> bool:
        assert self._shape.syntax is not None
        pattern = self._shape.syntax.header
        for marker in self._shape.syntax.markers:
            pattern = pattern.replace(marker, re.escape(self._written(marker)))
        if not (match := re.search(pattern, self._held)):
            if self._has_ended and not (self._shape.syntax.trigger or self._calls):
                part.content = self._held  # which only began like a call
            return False
        id_ = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH))
        part.calls.append(CallPart(self._calls, "", id_, match[1]))
        self._calls += 1
        self._held, self._state = self._held[match.end() :], AnswerParser._arguments
        return True

    def _arguments(self, part: Part) -> bool:
        end = len(self._held)
        for match in _JSON_STRUCTURE.finditer(self._held):
            if match[0] == "\\" and not self._has_ended:
                end = match.start()  # what it escapes is yet to come
            elif match[0] == '"':
                self._is_in_string = not self._is_in_string
            elif match[0] in "{}" and not self._is_in_string:
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    end, self._state = match.end(), AnswerParser._header
                    break
        if end:
            part.calls.append(CallPart(self._calls - 1, self._held[:end]))
        self._held = self._held[end:]
        return not self._depth
