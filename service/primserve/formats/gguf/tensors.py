"""A GGUF file's tensors, by the names and in the order that a checkpoint has them."""

import math
import re
from pathlib import Path
from typing import cast

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.files import OpenFile, beside
from primserve.formats.folders import gguf_shards
from primserve.formats.gguf.header import TensorEntry, read_header
from primserve.graph import dims
from primserve.graph.graph import blame
from primserve.graph.ops.ggml import GGML_TYPES, DequantizeGgml, GgmlName
from primserve.graph.tensor import Tensor, apply, deferred_constant, numpy_type
from primserve.ledger import ledger
from primserve.native import Array

_FLOATS = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
# By their numbers. Those that we lack are here so that an error can name them.
_TYPE_NAMES = (
    "F32 F16 Q4_0 Q4_1 4 5 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS "
    "IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 31 32 33 TQ1_0 TQ2_0 "
    "36 37 38 MXFP4"
)
_TYPES = dict(enumerate(_TYPE_NAMES.split()))

_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "rope_freqs": "model.rope_freqs",
    "output": "lm_head",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def _checkpoint_name(name: str) -> str:
    module, _, role = name.rpartition(".")
    if (layer := re.fullmatch(r"blk\.([0-9]+)\.(.*)", module)) and layer[2] in _LAYER_MODULES:
        return f"model.layers.{layer[1]}.{_LAYER_MODULES[layer[2]]}.{role}"
    if module not in _MODULES:
        raise UnsupportedError(f"the tensor {name!r:.200} is of a layer that we lack")
    return f"{_MODULES[module]}.{role}"


def _stored(file: OpenFile, entry: TensorEntry, start: int) -> tuple[Tensor, str]:
    """The tensor as it lies in the file, which for blocks is rows of bytes, and its type."""
    name, (*rows, width) = _TYPES.get(entry.type_id, str(entry.type_id)), entry.shape or (1,)
    if name in GGML_TYPES:
        blocks, rest = divmod(width, GGML_TYPES[name].size)
        if rest:
            raise ModelError(f"a row of {width} is no whole number of {name} blocks")
        width = blocks * GGML_TYPES[name].bytes
    elif name not in _FLOATS:
        known = ", ".join([*_FLOATS, *GGML_TYPES])
        raise UnsupportedError(f"the type {name} is not supported; {known} are")
    dtype, shape = _FLOATS.get(name, "u8"), (*rows, width)
    if not (length := math.prod(shape) * numpy_type(dtype).itemsize):
        raise ModelError("it is empty")
    return file.tensor(dtype, shape, start + entry.offset, length), name


def _in_halves(stored: Tensor, heads: int) -> Tensor:
    """Llama's converter makes neighbours of the two rows that rotate together. This undoes it."""
    shape = dims.static(stored.shape)
    if shape[0] % (2 * heads):
        raise ModelError(f"{shape[0]} rows are not {heads} heads of an even size")

    def load() -> Array:
        pairs = stored.value.reshape(heads, -1, 2, *shape[1:]).swapaxes(1, 2)
        return ledger.array(pairs.nbytes, pairs.copy).reshape(shape)

    return deferred_constant(stored.dtype, shape, load)


class Tensors:
    """The tensors of all the parts that a model is split into."""

    def __init__(self, path: Path, interleaved_heads: dict[str, int]) -> None:
        """`interleaved_heads` counts the heads of each module whose rows were reordered."""
        self._interleaved_heads = interleaved_heads
        self._stored: dict[str, tuple[Tensor, str]] = {}
        names, metadata = gguf_shards(path.name), read_header(path).metadata
        if (metadata.get("split.count") or 1) != len(names):
            raise ModelError("a split model's parts must be named as NAME-00001-of-00002.gguf is")
        for shard in (beside(path, name) for name in names):
            file, header = OpenFile(shard), read_header(shard)
            for name, entry in header.tensors.items():
                ours = _checkpoint_name(name)
                with blame(f"tensor {name!r:.200}"):
                    self._stored[ours] = _stored(file, entry, header.data_start)
        self.names = list(self._stored)
        self.unread = set(self._stored)

    def tensor(self, name: str) -> Tensor:
        self.unread.discard(name)
        stored, kind = self._stored[name]
        with blame(f"tensor {name!r}"):
            if heads := self._interleaved_heads.get(name.split(".")[-2]):
                stored = _in_halves(stored, heads)
            stored.name = name
            return (
                stored if kind in _FLOATS else apply(DequantizeGgml(cast(GgmlName, kind)), stored)
            )
