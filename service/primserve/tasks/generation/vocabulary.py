"""A decoder's tokenizer: escaped prompts to ids, and each id to its bytes."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Encoding, normalizers

from primserve.errors import InputError, ModelError
from primserve.ledger import Charge
from primserve.tasks.generation.escaping import ESCAPE, MARK, OWN_ESCAPE, Escaper, quote_escapes
from primserve.tasks.requests import TooLongError
from primserve.tasks.text import TextPreparer
from primserve.tasks.tokenizer_files import explaining, load_tokenizer, special_token

# An added token such as <tool_call> is markup though it is not special. An added word is not.
_MARKUP = re.compile(r"<.+>|\[.+\]", re.DOTALL)
# Real ones have up to 40. Escaping a text takes the square of this.
_LONGEST_CONTROL_TOKEN = 256
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES_BY_LETTER = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(0x100 + index): bytes([byte])
    for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

# Real text has some 4 characters a token, and no prompt that fits a model comes near this.
_MOST_CHARACTERS_PER_TOKEN = 64
# A longer text is first counted in windows of this size, so one that is far too long costs little.
# Cutting a word or a control token in two adds a few tokens to that count.
_WINDOW, _TOKENS_PER_CUT = 2**12, 32
# What the library takes while it works, for each byte of UTF-8 and for each token.
_WORKING_PER_BYTE, _WORKING_PER_TOKEN = 100, 600


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("a text is not valid Unicode: it has half a surrogate pair") from None


class Vocabulary:
    """Any number of threads may use it at once."""

    def __init__(
        self, folder: Path, settings: dict[str, Any], context: int, charge: Charge
    ) -> None:
        """`charge` becomes what the tokenizer takes."""
        self.context, self._settings, self._charge = context, settings, charge
        self.most_characters = _WINDOW + _MOST_CHARACTERS_PER_TOKEN * context
        self.tokenizer = load_tokenizer(folder, settings, False, charge)
        self._pieces: dict[int, bytes] = {}
        with explaining(ModelError, "the tokenizer does not work"):
            self._find_control_tokens(settings)
            if max(map(len, self.control), default=0) > _LONGEST_CONTROL_TOKEN:
                raise ValueError(f"a control token has over {_LONGEST_CONTROL_TOKEN} characters")
            self.escaper = Escaper(self.control)
            self._leading = self._find_leading(settings)
            # Decoders treat a text's first token differently, so others are decoded behind this.
            self._anchor = self.tokenizer.encode("a", add_special_tokens=False).ids[-1:]
            self._anchor_length = len(self._decode(self._anchor))

    def encode(self, escaped: str, what: str) -> list[int]:
        """It adds no tokens of its own."""
        check_unicode(escaped)
        self.check_size(len(escaped), what)
        count = self._count(escaped, what) if len(escaped) > _WINDOW else len(escaped.encode())
        with Charge(len(escaped.encode()) * _WORKING_PER_BYTE + count * _WORKING_PER_TOKEN):
            encoding = self._encode(escaped)
            return self._as_text(escaped, encoding) if MARK in escaped else encoding.ids

    def encode_raw(self, text: str, what: str) -> list[int]:
        """A prompt that may spell control tokens. It gets the tokenizer's BOS if it lacks that."""
        ids = self.encode(quote_escapes(text), what)
        return ids if ids[: len(self._leading)] == self._leading else self._leading + ids

    def preparer(self) -> TextPreparer:
        """For texts to embed. It shares the tokenizer, which is large beside a small model."""
        return TextPreparer(
            self.tokenizer, self._settings, self.context, self._charge, quote_escapes
        )

    def check_size(self, characters: int, what: str) -> None:
        if characters > self.most_characters:
            raise TooLongError(
                f"{what} has more than {self.most_characters} characters, and the model's context "
                f"is {self.context} tokens"
            )

    def piece(self, token: int) -> bytes:
        """What a token adds to a text. It may be part of a character."""
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self._find_piece(token)
        return piece

    def first_piece(self, token: int) -> bytes:
        """SentencePiece puts a space before a text, which is no part of it."""
        piece = self.piece(token)
        is_padded = piece[:1] == b" " and self._decode([token]).encode() == piece[1:]
        return piece[1:] if is_padded else piece

    def _find_control_tokens(self, settings: dict[str, Any]) -> None:
        tokenizer = self.tokenizer
        added = tokenizer.get_added_tokens_decoder()
        named = {special_token(settings, role) for role in ("bos", "eos", "unk", "pad")}
        for text in filter(None, named - {token.content for token in added.values()}):
            if (id_ := tokenizer.token_to_id(text)) is not None:
                added[id_] = AddedToken(text, special=True)
        # These are left out of an answer's text.
        self.special = {id_ for id_, t in added.items() if t.special or t.content in named}
        control = {
            id_: token
            for id_, token in added.items()
            if id_ in self.special or _MARKUP.fullmatch(token.content)
        }
        self.control = {token.content: id_ for id_, token in control.items()}
        self._pieces |= {id_: text.encode() for text, id_ in self.control.items()}
        # They must be found before the marks go.
        tokenizer.add_special_tokens(
            [
                AddedToken(
                    t.content,
                    single_word=t.single_word,
                    lstrip=t.lstrip,
                    rstrip=t.rstrip,
                    normalized=False,
                    special=True,
                )
                for t in control.values()
            ]
        )
        tokenizer.encode_special_tokens = False
        steps = [normalizers.Replace(MARK, ""), normalizers.Replace(OWN_ESCAPE, ESCAPE)]
        tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])

    def _find_leading(self, settings: dict[str, Any]) -> list[int]:
        sample = self.tokenizer.encode("a")
        leading: list[int] = sample.ids[: [*sample.sequence_ids, 0].index(0)]
        bos = self.control.get(special_token(settings, "bos") or "")
        # Llama's kind of tokenizer asks for it in its settings, and its file may lack it.
        if not leading and settings.get("add_bos_token") and bos is not None:
            return [bos]
        return leading

    def _encode(self, text: str) -> Encoding:
        # Unlike `encode`, these let other threads run meanwhile. Only the first finds offsets.
        encode = self.tokenizer.encode_batch if MARK in text else self.tokenizer.encode_batch_fast
        with explaining(InputError, "cannot tokenise the text"):
            return encode([text], add_special_tokens=False)[0]

    def _count(self, text: str, what: str) -> int:
        count = 0
        for cuts, start in enumerate(range(0, len(text), _WINDOW), 1):
            window = text[start : start + _WINDOW]
            with Charge(len(window.encode()) * (_WORKING_PER_BYTE + _WORKING_PER_TOKEN)):
                count += len(self._encode(window))
            if count > self.context + cuts * _TOKENS_PER_CUT:
                estimate = count * len(text) // (start + len(window))
                raise TooLongError(
                    f"{what} has about {estimate} tokens, and the model's context is {self.context}"
                )
        return count

    def _as_text(self, escaped: str, encoding: Encoding) -> list[int]:
        """Spells out any control token that the vocabulary's merges have made of marked text."""
        control, ids = {id_: text for text, id_ in self.control.items()}, []
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_ in control and MARK in escaped[start:end]:
                spell = self.tokenizer.model.tokenize
                ids += [token.id for letter in control[id_] for token in spell(letter)]
            else:
                ids.append(id_)
        return ids

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def _find_piece(self, token: int) -> bytes:
        # A model's table of embeddings may be padded beyond the vocabulary.
        name = self.tokenizer.id_to_token(token) or ""
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        text = self._decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text and "\ufffd" not in name:
            return b"".join([_BYTES_BY_LETTER.get(letter, letter.encode()) for letter in name])
        return text.encode()
