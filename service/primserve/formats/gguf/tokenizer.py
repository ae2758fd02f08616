"""A GGUF file's vocabulary, as the tokenizer.json that it was made from."""

from enum import IntEnum
from typing import Any, NamedTuple

from pydantic import Field

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.settings import Settings

Json = dict[str, Any]


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts a text into words. The file gives only a name for it."""

    patterns: tuple[str, ...]
    # Whether a word that is a token stays one, whatever the merges would make of it.
    keeps_words: bool = False
    composes: bool = False
    adds_bos: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORDS}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"

_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "tekken": _Splitting((_TEKKEN,), keeps_words=True, adds_bos=True),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _Splitting((_LLAMA3,), keeps_words=True, adds_bos=True)
    ),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_QWEN2,), composes=True)),
}

# Tokens that end a turn. A file names one EOS, where its model may have been taught several.
_ENDINGS = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
}
# SentencePiece's own limit is 16 characters. Finding a token's merges takes its length squared.
_LONGEST_PIECE = 256


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


class Vocabulary(Settings):
    """The keys under tokenizer.ggml."""

    model: str
    tokens: list[str]
    token_type: list[int]
    pre: str = "default"
    scores: list[float] = Field(default_factory=list)
    merges: list[str] = Field(default_factory=list)
    add_space_prefix: bool = True
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None

    def check(self) -> None:
        if len(self.token_type) != len(self.tokens):
            raise ModelError("expected a type for each token")

    def token(self, id_: int | None) -> str | None:
        """Some converters write -1 or its unsigned twin for a token that the model lacks."""
        return self.tokens[id_] if id_ is not None and 0 <= id_ < len(self.tokens) else None

    def endings(self) -> list[int]:
        named = {self.eos_token_id, self.eot_token_id, self.eom_token_id}
        return [
            id_
            for id_, token in enumerate(self.tokens)
            if id_ in named or (token in _ENDINGS and self.token_type[id_] != TokenType.NORMAL)
        ]

    def tokenizer(self) -> Json:
        if self.model not in ("gpt2", "llama"):
            raise UnsupportedError(f"the tokenizer model {self.model!r:.200} is not supported")
        # Of two equal tokens, a text gets the first.
        ids = {token: id_ for id_, token in reversed([*enumerate(self.tokens)])}
        parts, adds_bos = self._byte_level() if self.model == "gpt2" else self._sentencepiece(ids)
        parts["model"] |= {"type": "BPE", "vocab": ids}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        parts["added_tokens"] = [
            {"id": id_, "content": token, "special": kind != TokenType.USER_DEFINED, **flags}
            for id_, (token, kind) in enumerate(zip(self.tokens, self.token_type, strict=True))
            if TokenType.UNKNOWN <= kind <= TokenType.USER_DEFINED and token and ids[token] == id_
        ]
        adds_bos = adds_bos if self.add_bos_token is None else self.add_bos_token
        return parts | {"version": "1.0", "post_processor": self._template(adds_bos, ids)}

    def _template(self, adds_bos: bool, ids: dict[str, int]) -> Json:
        bos = self.token(self.bos_token_id) if adds_bos else None
        eos = self.token(self.eos_token_id) if self.add_eos_token else None

        def framed(text: str) -> list[Json]:
            pieces = [("SpecialToken", bos), ("Sequence", text), ("SpecialToken", eos)]
            return [{kind: {"id": name, "type_id": 0}} for kind, name in pieces if name]

        return {
            "type": "TemplateProcessing",
            "single": framed("A"),
            "pair": framed("A") + framed("B"),
            "special_tokens": {
                name: {"id": name, "ids": [ids[name]], "tokens": [name]}
                for name in filter(None, (bos, eos))
            },
        }

    def _byte_level(self) -> tuple[Json, bool]:
        if not (splitting := _SPLITTINGS.get(self.pre)):
            known = ", ".join(_SPLITTINGS)
            raise UnsupportedError(
                f"the pre-tokenizer {self.pre!r:.200} is not supported; {known} are"
            )
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        to_bytes = {"type": "ByteLevel", **flags}
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in splitting.patterns
        ]
        return {
            "normalizer": {"type": "NFC"} if splitting.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "model": {"merges": self.merges, "ignore_merges": splitting.keeps_words},
            "decoder": to_bytes,
        }, splitting.adds_bos

    def _sentencepiece(self, ids: dict[str, int]) -> tuple[Json, bool]:
        """SentencePiece joins the neighbours that make the token with the best score."""
        if len(self.scores) != len(self.tokens):
            raise ModelError("expected a score for each token")
        merges = [
            (token[:cut], token[cut:])
            for token, id_ in sorted(ids.items(), key=lambda t: (-self.scores[t[1]], t[1]))
            if self.token_type[id_] == TokenType.NORMAL and len(token) <= _LONGEST_PIECE
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]
        prefix = [{"type": "Prepend", "prepend": "▁"}] * self.add_space_prefix
        strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * self.add_space_prefix
        decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
        unknown = self.token(self.unknown_token_id)
        return {
            "normalizer": {"type": "Sequence", "normalizers": [*prefix, _replace(" ", "▁")]},
            "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }, True
