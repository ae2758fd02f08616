"""Keeps users' text apart from control tokens.

Such text is escaped before it joins a prompt: a mark goes inside whatever would spell a control
token. The tokenizer looks for those tokens first, and drops the marks only when it normalises what
lies between them. So every other text is tokenised just as if nothing had been done.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence

# It is printable, so a template that writes a dict with `repr` leaves it as it is.
ESCAPE = "\N{SYMBOL FOR ESCAPE}"
MARK, OWN_ESCAPE = f"{ESCAPE}0", f"{ESCAPE}1"

_BRACKETS = "<>[]|/ \t\r\n"


def unescape(text: str) -> str:
    return text.replace(MARK, "").replace(OWN_ESCAPE, ESCAPE)


def quote_escapes(text: str) -> str:
    """For a text that may spell control tokens: the prompt of a completion, or a template."""
    return text.replace(ESCAPE, OWN_ESCAPE)


def keywords_of(template: str) -> set[str]:
    """The words that a template may look for in its variables, and so must find as they are."""
    return set(re.findall(r"(?<![\w<|/\[])\w+", template))


def _any_of(tokens: Iterable[str]) -> str:
    """A pattern in the shape of a trie. It ends with the shortest token that matches."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        if not token:
            return ""
        rests.setdefault(token[0], []).append(token[1:])
    branches = [
        re.escape(first) + (re.escape(rest[0]) if len(rest) == 1 else _any_of(rest))
        for first, rest in rests.items()
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _ends_in_a_beginning(text: str, ordered: Sequence[str]) -> bool:
    """Whether one of the sorted words begins with some ending of the text."""
    for ending in (text[at:] for at in range(len(text))):
        index = bisect_left(ordered, ending)
        if index < len(ordered) and ordered[index].startswith(ending):
            return True
    return False


class Escaper:
    """Its time hardly grows with the number of control tokens, which may be thousands."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._forwards, self._backwards = sorted(tokens), sorted(token[::-1] for token in tokens)
        self._longest = max(map(len, tokens), default=1)
        self._names = {token.strip(_BRACKETS) for token in tokens} - {""}
        self._pattern = re.compile(f"(?={_any_of(tokens)})." if tokens else "(?!)", re.DOTALL)

    def escape(self, text: str, keywords: Collection[str] = ()) -> str:
        """No part of the result becomes a control token, or finishes or begins one."""
        text = self._pattern.sub(rf"\g<0>{MARK}", quote_escapes(text))
        if text in keywords:
            return text
        # A template may trim the text, and put brackets or another text right beside it.
        core = text.strip()
        start = len(text) - len(text.lstrip())
        is_name = core.strip(_BRACKETS) in self._names
        finishes = is_name or _ends_in_a_beginning(core[: self._longest][::-1], self._backwards)
        begins = _ends_in_a_beginning(core[-self._longest :], self._forwards)
        return text[:start] + MARK * finishes + core + MARK * begins + text[start + len(core) :]
