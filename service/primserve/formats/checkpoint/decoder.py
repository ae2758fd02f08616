"""The decoders of Llama's shape: RMS norms, rotary positions, grouped heads and a gated MLP."""

from functools import cache
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.family import TextFamily
from primserve.formats.checkpoint.layers import activate, add, split_heads
from primserve.formats.checkpoint.rope import Rope, Theta, rotation
from primserve.formats.checkpoint.sequences import CachedText, PackedText, take
from primserve.formats.checkpoint.settings import Count, Epsilon, require
from primserve.formats.checkpoint.weights import Weights
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.ops.binary import Multiply
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.ggml import DequantizeGgml
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.layout import transpose
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.rotary import rotated
from primserve.graph.tensor import Tensor, apply

# Positions are turned into f32, which counts exactly up to here.
_LONGEST_CONTEXT = 2**24

_Layers = Annotated[int, Field(gt=0, le=4096)]


def _linear(weights: Weights, x: Tensor, may_have_bias: bool) -> Tensor:
    """One setting covers several layers, and the library takes a missing bias for zeros."""
    bias = [weights.tensor("bias", 1)] if may_have_bias and weights.holds("bias") else []
    return weights.apply(MatMul(), x, transpose(weights.stored(), (1, 0)), *bias)


class Decoder(TextFamily):
    base_module, heads = "model", ("ForCausalLM",)
    has_qk_norm: ClassVar[bool] = False

    num_hidden_layers: _Layers = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 32768
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Theta = 10000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    partial_rotary_factor: float | None = None

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def generates(self) -> bool:
        """A class without a head only embeds."""
        return not self.architecture.endswith("Model")

    def check(self) -> None:
        require(self, quantization_config=None, partial_rotary_factor=1)
        self.refuse_own_code()
        if self.is_causal is False:
            raise UnsupportedError("the setting is_causal = False is not supported")
        self.rope.check()

    def usable_positions(self) -> int:
        return min(self.rope.context(self.max_position_embeddings), _LONGEST_CONTEXT)

    def window(self, layer: int) -> int | None:
        """How many tokens a token sees, itself included. None for all."""
        return None

    def has_bias(self, part: Literal["qkv", "output", "mlp"]) -> bool:
        return False

    def _heads(self, weights: Weights, x: Tensor) -> list[Tensor]:
        """The queries, the keys and the values, before their rotation."""
        groups, found = self.num_key_value_heads or self.num_attention_heads, []
        for name, count in {"q": self.num_attention_heads, "k": groups, "v": groups}.items():
            y = split_heads(_linear(weights[f"{name}_proj"], x, self.has_bias("qkv")), count)
            is_normed = self.has_qk_norm and name != "v"
            found.append(weights[f"{name}_norm"].rms_norm(y, self.rms_norm_eps) if is_normed else y)
        return found

    def _mlp(self, weights: Weights, x: Tensor) -> Tensor:
        bias = self.has_bias("mlp")
        gate, up = (_linear(weights[name], x, bias) for name in ("gate_proj", "up_proj"))
        y = apply(Multiply(), activate(self.hidden_act, gate), up)
        return _linear(weights["down_proj"], y, bias)

    def _rotation(self, weights: Weights, text: PackedText, size: int) -> tuple[Tensor, Tensor]:
        theta = (self.rope_parameters or Rope()).rope_theta or self.rope_theta
        pairs = self.rope.frequencies(theta, size, self.max_position_embeddings)
        # GGUF stores Llama 3's scaling as a divisor for each pair, in place of its settings.
        if weights.has("rope_freqs"):
            divisors = weights["rope_freqs"].tensor("weight", 1)
            if divisors.shape != pairs.shape or not divisors.is_constant:
                raise ModelError(f"expected {len(pairs)} floats in rope_freqs, got {divisors}")
            pairs = pairs / divisors.value.clip(1e-6)
        return rotation(apply(TypeCast("f32"), text.positions), pairs, self.rope.magnitude)

    def _layers(
        self, weights: Weights, text: PackedText, table: Tensor, rows: Tensor | None
    ) -> Tensor:
        x = weights["embed_tokens"].apply(Gather(), table, text.ids)
        turn = cache(lambda size: self._rotation(weights, text, size))
        for index in range(self.num_hidden_layers):
            layer = weights["layers"][index]
            y = layer["input_layernorm"].rms_norm(x, self.rms_norm_eps)
            q, k, v = self._heads(layer["self_attn"], y)
            cos, sin = turn(dims.estimate(q.shape[-1]))
            q, k = (rotated(Checks(), each, cos, sin, interleaved=False) for each in (q, k))
            y = text.attend_causally(q, k, v, index, self.window(index))
            if index + 1 == self.num_hidden_layers:
                x, y = take(x, rows), take(y, rows)
            x = add(_linear(layer["self_attn.o_proj"], y, self.has_bias("output")), x)
            y = layer["post_attention_layernorm"].rms_norm(x, self.rms_norm_eps)
            x = add(self._mlp(layer["mlp"], y), x)
        return weights["norm"].rms_norm(x, self.rms_norm_eps)

    def encode(self, weights: Weights, text: PackedText, rows: Tensor | None = None) -> Tensor:
        weights = self.base(weights)
        return self._layers(weights, text, weights["embed_tokens"].stored(), rows)

    def decode(self, weights: Weights) -> tuple[CachedText, Tensor, Tensor]:
        """The inputs of one step, and the logits and the hidden state of its chosen rows."""
        base = self.base(weights)
        table = base["embed_tokens"].stored()
        # Beside the error of quantised weights, that of an f16 cache is nothing.
        is_quantized = isinstance(table.op, DequantizeGgml)
        text = CachedText(self.num_hidden_layers, "f16" if is_quantized else "f32")
        hidden = self._layers(base, text, table, text.logit_rows)
        head = transpose(self._head(weights, table), (1, 0))
        return text, weights["lm_head"].apply(MatMul(), hidden, head), hidden

    def _head(self, weights: Weights, table: Tensor) -> Tensor:
        """Some checkpoints store a tied matrix twice. The library unties copies that differ."""
        if self.tie_word_embeddings and not weights.has("lm_head"):
            return table
        own = weights["lm_head"].stored()
        is_copy = self.tie_word_embeddings and weights.are_equal(own.name, table.name)
        return table if is_copy else own


class Llama(Decoder):
    class_prefix = "Llama"

    max_position_embeddings: Count = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def has_bias(self, part: Literal["qkv", "output", "mlp"]) -> bool:
        return self.mlp_bias if part == "mlp" else self.attention_bias


class Mistral(Decoder):
    class_prefix = "Mistral"

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: list[str] | None = None

    def check(self) -> None:
        super().check()
        require(self, layer_types=None)

    def window(self, layer: int) -> int | None:
        return self.sliding_window


class Qwen2(Decoder):
    class_prefix = "Qwen2"

    num_key_value_heads: Count | None = 32
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def check(self) -> None:
        super().check()
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ModelError(f"layer_types must list all {self.num_hidden_layers} layers")

    def window(self, layer: int) -> int | None:
        types = self.layer_types
        slides = types[layer] == "sliding_attention" if types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window else None

    def has_bias(self, part: Literal["qkv", "output", "mlp"]) -> bool:
        return part == "qkv"


class Qwen3(Qwen2):
    class_prefix, has_qk_norm = "Qwen3", True

    attention_bias: bool = False

    def has_bias(self, part: Literal["qkv", "output", "mlp"]) -> bool:
        return self.attention_bias and part != "mlp"
