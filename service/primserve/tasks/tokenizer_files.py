"""Makes a `tokenizers.Tokenizer` from a folder, as transformers would."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from primserve.errors import Error, ModelError, UnsupportedError
from primserve.formats.checkpoint.settings import read_settings
from primserve.formats.folders import holds, read_document
from primserve.graph.graph import blame
from primserve.ledger import Charge

# Memory for a byte of the vocabulary's file, measured and rounded up. Unigram takes the most.
_LOADED_PER_BYTE, _BPE_PER_BYTE = 40, 16

_BERT_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
_ROBERTA_TOKENS = {"unk": "<unk>", "cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}

# The tokenizer classes that a bare vocabulary is enough for, each with its special tokens.
_WORDPIECE = dict.fromkeys(
    ("bert", "distilbert", "electra", "mobilebert", "convbert", "squeezebert"), _BERT_TOKENS
) | {"mpnet": _ROBERTA_TOKENS | {"unk": "[UNK]"}}
_BYTE_LEVEL = dict.fromkeys(("roberta", "bart", "longformer"), _ROBERTA_TOKENS)

_BERT_NORMALIZER_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@contextmanager
def explaining(failure: type[Error], what: str) -> Iterator[None]:
    """The library raises a bare Exception, or for a panic in Rust a BaseException."""
    try:
        yield
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"
        if isinstance(error, Error | MemoryError) or not (is_panic or isinstance(error, Exception)):
            raise
        raise failure(f"{what}: {error}") from None


def _settings(folder: Path, name: str) -> dict[str, Any]:
    return read_settings(folder, name, dict[str, Any], missing={})


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    settings = _settings(folder, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # older saves spread them over three files
        settings |= _settings(folder, "special_tokens_map.json")
        added = _settings(folder, "added_tokens.json").items()
        settings["added_tokens_decoder"] = {id_: {"content": text} for text, id_ in added}
    return settings


def special_token(settings: dict[str, Any], role: str) -> str | None:
    token = settings.get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def _read(folder: Path, name: str, charge: Charge) -> str:
    if not holds(folder, name):
        raise ModelError(f"{name} is missing")
    data = BytesIO(read_document(folder, name, charge, _LOADED_PER_BYTE))
    with explaining(ModelError, name):
        return TextIOWrapper(data, "utf-8-sig").read()


def _id_of(tokenizer: Tokenizer, token: str) -> tuple[str, int]:
    if (id_ := tokenizer.token_to_id(token)) is None:
        raise ModelError(f"the vocabulary lacks the special token {token!r}")
    return token, id_


def _from_vocabulary(folder: Path, settings: dict[str, Any], charge: Charge) -> Tokenizer:
    config = _settings(folder, "config.json")
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = name or config.get("model_type")
    family = str(name).removesuffix("Fast").removesuffix("Tokenizer").lower()
    if not (defaults := _WORDPIECE.get(family) or _BYTE_LEVEL.get(family)):
        raise UnsupportedError(
            f"the tokenizer of {name!r} needs a tokenizer.json; save it again with transformers"
        )
    special = {role: special_token(settings, role) or text for role, text in defaults.items()}
    if family in _WORDPIECE:
        lines = _read(folder, "vocab.txt", charge).removesuffix("\n").split("\n")
        vocabulary = {token: index for index, token in enumerate(lines)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=special["unk"]))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        lines = _read(folder, "merges.txt", charge).split("\n")
        merges = [line.partition(" ")[::2] for line in lines if line and line[:8] != "#version"]
        tokenizer = Tokenizer(models.BPE(_settings(folder, "vocab.json"), merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ends = _id_of(tokenizer, special["sep"]), _id_of(tokenizer, special["cls"])
    tokenizer.post_processor = (
        processors.BertProcessing(*ends)
        if defaults is _BERT_TOKENS
        else processors.RobertaProcessing(*ends, True, bool(settings.get("add_prefix_space")))
    )
    for role, text in special.items():
        if tokenizer.token_to_id(text) is not None:
            # RoBERTa's mask swallows the space before it, like the word that it stands for.
            lstrip = role == "mask" and defaults is not _BERT_TOKENS
            tokenizer.add_special_tokens([AddedToken(text, lstrip=lstrip, normalized=False)])
    return tokenizer


def _apply(settings: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Where the two files disagree, a family's own class follows tokenizer_config.json."""
    is_generic = settings.get("tokenizer_class") in ("PreTrainedTokenizerFast", "TokenizersBackend")
    normalizer = tokenizer.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer) and not is_generic:
        for key in settings.keys() & _BERT_NORMALIZER_SETTINGS:
            setattr(normalizer, _BERT_NORMALIZER_SETTINGS[key], settings[key])
    prefix_space = settings.get("add_prefix_space")
    if prefix_space is not None and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = prefix_space
    is_llama = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and getattr(tokenizer.model, "byte_fallback", False):
        # Older files put a space after every special token, which only `legacy` asks for.
        scheme = (
            "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        )
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for id_, token in sorted(settings["added_tokens_decoder"].items(), key=lambda t: int(t[0])):
        if (text := token["content"]) not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            tokenizer.add_tokens([AddedToken(text, **flags)])
            if (found := tokenizer.token_to_id(text)) != int(id_):
                raise ModelError(
                    f"the token {text!r} has id {id_}, but the vocabulary says {found}"
                )


def load_tokenizer(
    folder: Path, settings: dict[str, Any], lower_case: bool, charge: Charge
) -> Tokenizer:
    """It neither pads nor truncates, whatever its file says. `charge` pays for it."""
    if holds(folder, name := "tokenizer.json"):
        with explaining(ModelError, name):
            tokenizer = Tokenizer.from_str(_read(folder, name, charge))
    else:
        with explaining(ModelError, "cannot make a tokenizer of the vocabulary"):
            tokenizer = _from_vocabulary(folder, settings, charge)
    with blame("tokenizer_config.json"), explaining(ModelError, "a setting is invalid"):
        _apply(settings, tokenizer)
    if isinstance(tokenizer.model, models.BPE):
        charge.resize(charge.size // _LOADED_PER_BYTE * _BPE_PER_BYTE)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if lower_case:
        steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
        tokenizer.normalizer = normalizers.Sequence(list(steps))
    return tokenizer
