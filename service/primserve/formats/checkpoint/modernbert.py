"""ModernBERT: norms before each block, rotary positions, local attention and a gated MLP."""

from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from primserve.errors import ModelError
from primserve.formats.checkpoint.family import TextFamily
from primserve.formats.checkpoint.layers import activate, add, split_heads
from primserve.formats.checkpoint.rope import Rope, Theta, frequencies, rotation
from primserve.formats.checkpoint.sequences import PackedText, take
from primserve.formats.checkpoint.settings import Count, Epsilon, require
from primserve.formats.checkpoint.weights import Weights
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.ops.binary import Multiply
from primserve.graph.ops.indexing import Gather, Slice
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.rotary import rotated
from primserve.graph.tensor import Tensor, apply, constant

_LayerType = Literal["full_attention", "sliding_attention"]


def _parts(x: Tensor, count: int) -> list[Tensor]:
    """Cuts the last axis into equal parts."""
    (width,) = dims.static(x.shape[-1:])
    if width % count:
        raise ModelError(f"{x.name!r} is {x}, which cannot be cut into {count} parts")
    size = width // count
    return [apply(Slice(-1, i * size, (i + 1) * size), x) for i in range(count)]


class ModernBert(TextFamily):
    class_prefix, base_module = "ModernBert", "model"

    num_hidden_layers: Count = 22
    num_attention_heads: Count = 12
    max_position_embeddings: Annotated[int, Field(gt=0, le=2**20)] = 8192
    hidden_activation: str = "gelu"
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Count = 128
    # Each of these is spelt in a new way, which wins, and in an old one.
    layer_types: list[_LayerType] | None = None
    global_attn_every_n_layers: Count = 3
    rope_parameters: dict[_LayerType, Rope | None] | None = None
    global_rope_theta: Theta = 160000
    local_rope_theta: Theta | None = 10000
    rope_scaling: Any = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False

    def check(self) -> None:
        super().check()
        require(self, rope_scaling=None)
        for rope in filter(None, (self.rope_parameters or {}).values()):
            require(rope, rope_type="default")
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ModelError(f"layer_types must list all {self.num_hidden_layers} layers")

    def _is_local(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return index % self.global_attn_every_n_layers != 0

    def _theta(self, is_local: bool) -> float:
        kind: _LayerType = "sliding_attention" if is_local else "full_attention"
        rope = (self.rope_parameters or {}).get(kind) or Rope()
        return rope.rope_theta or (is_local and self.local_rope_theta) or self.global_rope_theta

    def _norm(self, weights: Weights, x: Tensor) -> Tensor:
        return weights.layer_norm(x, self.norm_eps, self.norm_bias)

    def _mlp(self, weights: Weights, x: Tensor) -> Tensor:
        # As two matmuls, the activation and the product become their post-ops.
        up = weights["Wi"]
        tensors = [up.matrix(), *([up.tensor("bias", 1)] if self.mlp_bias else [])]
        halves = zip(*(_parts(each, 2) for each in tensors), strict=True)
        y, gate = (up.apply(MatMul(), x, *half) for half in halves)
        y = apply(Multiply(), activate(self.hidden_activation, y), gate)
        return weights["Wo"].linear(y, self.mlp_bias)

    def encode(self, weights: Weights, text: PackedText, rows: Tensor | None = None) -> Tensor:
        turn = cache(lambda theta, size: rotation(positions, frequencies(theta, size)))
        weights = self.base(weights)
        # Looking the positions up refuses a text that is too long, as a learnt table of them does.
        table = constant(np.arange(self.max_position_embeddings), "f32")
        positions = weights["positions"].apply(Gather(), table, text.sequences.positions)
        x = weights["embeddings.tok_embeddings"].embedding(text.ids)
        x = self._norm(weights["embeddings.norm"], x)
        for index in range(self.num_hidden_layers):
            layer, is_local = weights["layers"][index], self._is_local(index)
            y = self._norm(layer["attn_norm"], x) if index else x
            qkv = layer["attn.Wqkv"].linear(y, self.attention_bias)
            q, k, v = (split_heads(each, self.num_attention_heads) for each in _parts(qkv, 3))
            cos, sin = turn(self._theta(is_local), dims.estimate(q.shape[-1]))
            reach = self.local_attention // 2 if is_local else -1
            q, k = (rotated(Checks(), each, cos, sin, interleaved=False) for each in (q, k))
            y = text.attend(q, k, v, reach=reach)
            if index + 1 == self.num_hidden_layers:
                x, y = take(x, rows), take(y, rows)
            x = add(layer["attn.Wo"].linear(y, self.attention_bias), x)
            x = add(self._mlp(layer["mlp"], self._norm(layer["mlp_norm"], x)), x)
        return self._norm(weights["final_norm"], x)

    def _head(self, weights: Weights, x: Tensor) -> Tensor:
        x = weights["head.dense"].linear(x, self.classifier_bias)
        x = self._norm(weights["head.norm"], activate(self.classifier_activation, x))
        return weights["classifier"].linear(x)

    def classify(self, weights: Weights, text: PackedText) -> Tensor:
        if self.classifier_pooling == "cls":
            return self._head(weights, self.first_tokens(weights, text))
        return self._head(weights, text.sequences.pool("mean", self.encode(weights, text)))

    def classify_tokens(self, weights: Weights, text: PackedText) -> Tensor:
        return self._head(weights, self.encode(weights, text))
