"""Reads GGUF files, by showing each as the checkpoint that it was converted from."""

from pathlib import Path

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.decoder import Decoder
from primserve.formats.checkpoint.reader import build, op_names, read_family
from primserve.formats.checkpoint.weights import Weights
from primserve.formats.gguf.documents import config, documents, read_document
from primserve.formats.gguf.header import read_header
from primserve.formats.gguf.tensors import Tensors
from primserve.graph.graph import Graph

__all__ = ["documents", "list_ops", "read", "read_document"]


def read(path: Path, document: None, max_ops: int | None) -> Graph:
    if read_header(path).metadata.get("split.no"):
        raise ModelError("it is a later part of a split model; load the first part")
    family = read_family(config(path))
    assert isinstance(family, Decoder)
    heads = family.num_attention_heads
    interleaved = {"q_proj": heads, "k_proj": family.num_key_value_heads or heads}
    tensors = Tensors(path, interleaved if family.model_type in ("llama", "mistral") else {})
    graph = build(family, path, lambda: Weights(dict.fromkeys(tensors.names, tensors)), max_ops)
    # A model that only embeds has no use for its head.
    if unread := tensors.unread - {"lm_head.weight"}:
        raise UnsupportedError(f"{family.class_prefix} has no place for {min(unread)!r:.200}")
    return graph


def list_ops(path: Path, document: None) -> list[tuple[str, bool]]:
    return [(name, True) for name in op_names(read(path, document, None))]
