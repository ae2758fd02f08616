"""Writes the decoder's deltas as OpenAI's replies, whole or as a stream's events."""

import codecs
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import orjson
from pydantic import BaseModel, Field

from primserve.api.http.tasks.completion_bodies import CompletionRequest, GenerationBody
from primserve.tasks.generation.answers import CallPart, Part, whole
from primserve.tasks.generation.decoding import Delta, Scored
from primserve.tasks.generation.messages import ToolCall
from primserve.tasks.generation.requests import listed_prompts

# These import the tokenizers, which a server of tensors is spared.
if TYPE_CHECKING:
    from primserve.tasks.generation.prompts import Prepared
    from primserve.tasks.generation.vocabulary import Vocabulary

# JSON has no infinity, and OpenAI writes this for a token that is very unlikely.
_LEAST_LOGPROB = -9999.0

# About what a token comes to in a whole reply, and as an event; and one log-probability.
_TEXT_BYTES, _EVENT_BYTES, _SCORE_BYTES = 16, 256, 128

_Json = dict[str, Any]


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


class Writer(ABC):
    """For one request."""

    id_prefix: ClassVar[str]
    # What `object` says in a whole reply, and in an event.
    objects: ClassVar[tuple[str, str]]

    def __init__(
        self, body: GenerationBody, model: str, prepared: "Prepared", vocabulary: "Vocabulary"
    ) -> None:
        self._prepared, self._vocabulary = prepared, vocabulary
        self._has_usage = bool(body.stream_options.include_usage)
        self._score_bytes = (
            0 if prepared.logprobs is None else _SCORE_BYTES * (prepared.logprobs + 1)
        )
        self.token_size = self._score_bytes + (_EVENT_BYTES if body.stream else _TEXT_BYTES)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.objects[0],
            "created": int(time.time()),
            "model": model,
        }
        # All events begin alike.
        start = orjson.dumps(self._head | {"object": self.objects[1]})
        self._event_start = b'data: %b,"choices":[' % start[:-1]
        self._begun: set[int] = set()
        self._generated = self._cached = 0

    def size(self, deltas: Sequence[Delta]) -> int:
        """Roughly, to charge for their JSON and to choose the thread that writes it."""
        return len(deltas) * self.token_size

    def whole(self, deltas: Sequence[Delta]) -> _Json:
        """Its choices are an iterator."""
        choices: dict[int, list[Delta]] = {}
        for delta in deltas:
            self._count(delta)
            choices.setdefault(delta.choice, []).append(delta)
        written = (self._choice(choices[index]) for index in sorted(choices))
        return self._head | {"choices": written, "usage": self._usage()}

    def events(self, deltas: Sequence[Delta]) -> bytes:
        end, pieces = b'],"usage":null}\n\n' if self._has_usage else b"]}\n\n", []
        for delta in deltas:
            for chunk in self._chunks(delta, self._count(delta)):
                pieces += [self._event_start, orjson.dumps(chunk), end]
        return b"".join(pieces)

    def last_events(self) -> bytes:
        usage = b'%b],"usage":%b}\n\n' % (self._event_start, orjson.dumps(self._usage()))
        return usage * self._has_usage + b"data: [DONE]\n\n"

    @abstractmethod
    def _choice(self, deltas: Sequence[Delta]) -> _Json: ...

    @abstractmethod
    def _chunks(self, delta: Delta, is_first: bool) -> Iterator[_Json]: ...

    def _count(self, delta: Delta) -> bool:
        """Whether it is its choice's first."""
        self._generated += delta.token is not None
        if delta.choice in self._begun:
            return False
        self._begun.add(delta.choice)
        # A prompt counts once, however many choices it has.
        self._cached += delta.cached_tokens * (delta.choice % self._prepared.n == 0)
        return True

    def _usage(self) -> _Json:
        prompt = sum(map(len, self._prepared.prompts))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

    def _scores(self, deltas: Sequence[Delta]) -> list[Scored]:
        """The token that ends a text is no part of it."""
        ends = self._prepared.stop_tokens
        return [delta.scored for delta in deltas if delta.scored and delta.token not in ends]

    def _name(self, token: int) -> str:
        """As at OpenAI, part of a character is spelled out, so that no two tokens look alike."""
        piece = self._vocabulary.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _call(call: CallPart) -> _Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


class ChatWriter(Writer):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(
        self, body: GenerationBody, model: str, prepared: "Prepared", vocabulary: "Vocabulary"
    ) -> None:
        super().__init__(body, model, prepared, vocabulary)
        self._parsers = [prepared.parser() for _ in range(prepared.n)]

    def _choice(self, deltas: Sequence[Delta]) -> _Json:
        text, last = "".join(delta.text for delta in deltas), deltas[-1]
        answer = whole([self._parsers[last.choice].feed(text, last.finish_reason)])
        message: _Json = {"role": "assistant", "content": answer.content}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message |= {
                "content": answer.content or None,
                "tool_calls": [*map(_call, answer.calls)],
            }
        return {
            "index": last.choice,
            "message": message,
            "logprobs": None if self._prepared.logprobs is None else self._logprobs(deltas),
            "finish_reason": answer.finish_reason,
        }

    def _chunks(self, delta: Delta, is_first: bool) -> Iterator[_Json]:
        def chunk(change: _Json, logprobs: _Json | None = None, end: str | None = None) -> _Json:
            return {"index": index, "delta": change, "logprobs": logprobs, "finish_reason": end}

        index = delta.choice
        part = self._parsers[index].feed(delta.text, delta.finish_reason)
        if is_first:
            yield chunk({"role": "assistant", "content": ""})
        logprobs = self._logprobs([delta]) if delta.scored and self._scores([delta]) else None
        if (change := self._change(part)) or logprobs:
            yield chunk(change, logprobs)
        if part.finish_reason:
            yield chunk({}, end=part.finish_reason)

    def _change(self, part: Part) -> _Json:
        change: _Json = {"content": part.content} if part.content else {}
        if part.reasoning:
            change["reasoning_content"] = part.reasoning
        if part.calls:
            # Some clients take two entries of one event for two calls, whatever their index.
            change["tool_calls"] = [{"index": c.number} | _call(c) for c in whole([part]).calls]
        return change

    def _logprobs(self, deltas: Sequence[Delta]) -> _Json:
        def entry(token: int, logprob: float) -> _Json:
            piece = list(self._vocabulary.piece(token))
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": piece}

        def written(scored: Scored) -> orjson.Fragment:
            """At once, since the text takes a tenth of the memory of its objects."""
            others = {"top_logprobs": [entry(*each) for each in scored.alternatives]}
            return orjson.Fragment(orjson.dumps(entry(scored.token, scored.logprob) | others))

        return {"content": [*map(written, self._scores(deltas))], "refusal": None}


class _Offsets:
    """Counts the characters of a text that comes as the bytes of its tokens."""

    def __init__(self, start: int) -> None:
        self.count, self._utf8 = start, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, piece: bytes) -> int:
        """Gives the index of the character in which the piece begins."""
        before = self.count
        self.count += len(self._utf8.decode(piece))
        return before


class CompletionWriter(Writer):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(
        self, body: CompletionRequest, model: str, prepared: "Prepared", vocabulary: "Vocabulary"
    ) -> None:
        super().__init__(body, model, prepared, vocabulary)
        self._given, self._echoes = listed_prompts(body.prompt), body.echo
        self._offsets: dict[int, _Offsets] = {}

    def size(self, deltas: Sequence[Delta]) -> int:
        new = {delta.choice for delta in deltas} - self._begun if self._echoes else ()
        echoed = sum(len(self._prepared.prompts[choice // self._prepared.n]) for choice in new)
        return super().size(deltas) + echoed * (_TEXT_BYTES + self._score_bytes)

    def _choice(self, deltas: Sequence[Delta], is_first: bool = True) -> _Json:
        index, text = deltas[0].choice, "".join(delta.text for delta in deltas)
        return {
            "index": index,
            "text": self._prompt_text(index) + text if is_first and self._echoes else text,
            "logprobs": None if self._prepared.logprobs is None else self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }

    def _chunks(self, delta: Delta, is_first: bool) -> Iterator[_Json]:
        if is_first or delta.text or delta.finish_reason or delta.scored:
            yield self._choice([delta], is_first)

    def _prompt_text(self, choice: int) -> str:
        given = self._given[choice // self._prepared.n]
        if isinstance(given, str):
            return given
        return b"".join(self._prompt_pieces(choice)).decode(errors="replace")

    def _prompt_pieces(self, choice: int) -> list[bytes]:
        index = choice // self._prepared.n
        ids, given = self._prepared.prompts[index], self._given[index]
        pieces = [*map(self._vocabulary.piece, ids)]
        # A text has neither the BOS nor the space that its tokenizer has put before it.
        has_bos = int(ids[0] in self._vocabulary.special)
        if isinstance(given, str) and has_bos and not given.encode().startswith(pieces[0]):
            pieces[0] = b""
        if len(ids) > has_bos:
            pieces[has_bos] = self._vocabulary.first_piece(ids[has_bos])
        return pieces

    def _logprobs(self, deltas: Sequence[Delta]) -> _Json:
        choice, scores = deltas[0].choice, self._scores(deltas)
        tokens, places, unscored = [each.token for each in scores], [], []
        if choice not in self._offsets:
            self._offsets[choice] = _Offsets(len(self._prompt_text(choice)))
            if self._echoes:
                # Nothing comes before the first token, so it has no probability.
                scores, unscored = [*deltas[0].prompt_scores, *scores], [None]
                places = [*map(_Offsets(0).add, self._prompt_pieces(choice))]
        offsets, special = self._offsets[choice], self._vocabulary.special
        places += [offsets.add(b"" if t in special else self._vocabulary.piece(t)) for t in tokens]
        first = self._prepared.prompts[choice // self._prepared.n][: len(unscored)]
        return {
            "tokens": [*map(self._name, [*first, *(each.token for each in scores)])],
            "token_logprobs": [*unscored, *(_finite(each.logprob) for each in scores)],
            "top_logprobs": [*unscored, *map(self._alternatives, scores)],
            "text_offset": places,
        }

    def _alternatives(self, scored: Scored) -> orjson.Fragment:
        """The token itself is always among them."""
        named: dict[str, float] = {}
        for token, logprob in (*scored.alternatives, (scored.token, scored.logprob)):
            named.setdefault(self._name(token), _finite(logprob))
        return orjson.Fragment(orjson.dumps(named))


# The rest only describes the replies, for the OpenAPI file.


class CachedTokens(BaseModel):
    cached_tokens: int


class GenerationUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class GenerationReply(BaseModel):
    id: str
    created: int
    model: str
    usage: GenerationUsage


class AnswerMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(BaseModel):
    index: int
    message: AnswerMessage
    logprobs: _Json | None = Field(description="`content` has an entry for each token")
    finish_reason: Literal["stop", "length", "tool_calls"]


class ChatReply(GenerationReply):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: _Json | None = Field(
        description="The lists `tokens`, `token_logprobs`, `top_logprobs` and `text_offset`"
    )
    finish_reason: Literal["stop", "length"]


class CompletionReply(GenerationReply):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
