"""BERT, and the families that differ from it in names, positions and heads."""

import math
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from primserve.formats.checkpoint.family import TextFamily
from primserve.formats.checkpoint.layers import activate, add, split_heads
from primserve.formats.checkpoint.sequences import PackedText, take
from primserve.formats.checkpoint.settings import Count, Epsilon, require
from primserve.formats.checkpoint.weights import Weights
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import transpose
from primserve.graph.tensor import Tensor, apply, constant


class _Modules(NamedTuple):
    """Where the layers are, and the modules in each."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"


class Bert(TextFamily):
    class_prefix, base_module = "Bert", "bert"
    modules: ClassVar[_Modules] = _Modules()

    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    max_position_embeddings: Count = 512
    type_vocab_size: int = 2
    position_embedding_type: str | None = None

    def check(self) -> None:
        super().check()
        require(self, position_embedding_type="absolute")

    def positions(self, text: PackedText) -> Tensor:
        return text.sequences.positions

    def relative_bias(self, weights: Weights) -> list[Tensor]:
        return []

    def embed(self, weights: Weights, text: PackedText) -> Tensor:
        x, types = weights["word_embeddings"].embedding(text.ids), weights["token_type_embeddings"]
        if self.type_vocab_size > 1:
            x = add(x, types.embedding(text.add_input("token_type_ids", "tokens")))
        elif self.type_vocab_size:
            x = add(x, apply(Slice(0, 0, 1), types.tensor("weight", 2)))
        x = add(x, weights["position_embeddings"].embedding(self.positions(text)))
        return weights["LayerNorm"].layer_norm(x, self.layer_norm_eps)

    def encode(self, weights: Weights, text: PackedText, rows: Tensor | None = None) -> Tensor:
        weights, names, epsilon = self.base(weights), self.modules, self.layer_norm_eps
        x, bias = self.embed(weights["embeddings"], text), self.relative_bias(weights)
        for index in range(self.num_hidden_layers):
            layer = weights[names.layers][index]
            q, k, v = (split_heads(layer[n].linear(x), self.num_attention_heads) for n in names.qkv)
            y = text.attend(q, k, v, *bias)
            if index + 1 == self.num_hidden_layers:
                x, y = take(x, rows), take(y, rows)
            x = add(layer[names.attention_output].linear(y), x)
            x = layer[names.attention_norm].layer_norm(x, epsilon)
            y = layer[names.down].linear(activate(self.hidden_act, layer[names.up].linear(x)))
            x = layer[names.output_norm].layer_norm(add(y, x), epsilon)
        return x

    def classify(self, weights: Weights, text: PackedText) -> Tensor:
        x = self.base(weights)["pooler.dense"].linear(self.first_tokens(weights, text))
        return weights["classifier"].linear(activate("tanh", x))


class DistilBert(Bert):
    class_prefix, base_module = "DistilBert", "distilbert"
    modules = _Modules(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        "sa_layer_norm",
        "ffn.lin1",
        "ffn.lin2",
        "output_layer_norm",
    )

    num_hidden_layers: Count = Field(6, alias="n_layers")
    num_attention_heads: Count = Field(12, alias="n_heads")
    hidden_act: str = Field("gelu", alias="activation")

    def model_post_init(self, context: object) -> None:
        """These are fixed, whatever the file says."""
        self.layer_norm_eps, self.type_vocab_size = 1e-12, 0

    def classify(self, weights: Weights, text: PackedText) -> Tensor:
        x = weights["pre_classifier"].linear(self.first_tokens(weights, text))
        return weights["classifier"].linear(activate("relu", x))


class Roberta(Bert):
    class_prefix, base_module = "Roberta", "roberta"

    pad_token_id: Annotated[int, Field(ge=0, lt=2**30)] = 1

    def usable_positions(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, text: PackedText) -> Tensor:
        return text.positions_after(self.pad_token_id)

    def classify(self, weights: Weights, text: PackedText) -> Tensor:
        x = weights["classifier.dense"].linear(self.first_tokens(weights, text))
        return weights["classifier.out_proj"].linear(activate("tanh", x))


class XlmRoberta(Roberta):
    class_prefix = "XLMRoberta"


class Camembert(Roberta):
    class_prefix = "Camembert"


# MPNet has 16 buckets of distances in each direction: the first 8 are exact, and the others widen
# geometrically up to a distance of 128.
_BUCKETS, _EXACT, _FARTHEST = 16, 8, 128


def _bucket(distance: int) -> int:
    size = abs(distance)
    if size >= _EXACT:
        steps = math.log2(size / _EXACT) / math.log2(_FARTHEST / _EXACT) * (_BUCKETS - _EXACT)
        size = min(_EXACT + int(steps), _BUCKETS - 1)
    return size + _BUCKETS * (distance > 0)


class MPNet(Roberta):
    class_prefix, base_module = "MPNet", "mpnet"
    modules = _Modules(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    def model_post_init(self, context: object) -> None:
        """These are fixed, whatever the file says."""
        self.pad_token_id, self.type_vocab_size = 1, 0

    def relative_bias(self, weights: Weights) -> list[Tensor]:
        buckets = constant([*map(_bucket, range(-_FARTHEST, _FARTHEST + 1))], "s32")
        table = weights["encoder.relative_attention_bias"].embedding(buckets)
        return [transpose(table, (1, 0))]
