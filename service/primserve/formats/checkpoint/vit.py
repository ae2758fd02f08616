"""The vision transformer."""

from primserve.formats.checkpoint.family import ImageFamily
from primserve.formats.checkpoint.layers import (
    activate,
    add,
    attention_scale,
    merge_heads,
    split_heads,
)
from primserve.formats.checkpoint.settings import Count, Epsilon
from primserve.formats.checkpoint.weights import Weights
from primserve.graph import dims
from primserve.graph.graph import model_input
from primserve.graph.ops.binary import Multiply
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.indexing import Slice
from primserve.graph.ops.layout import Broadcast, Concat, move_axis, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply, constant

# Queries, keys, values, attention's output and the MLP's two, as hubs have them and as
# transformers 5 holds them in memory.
_OLD_MODULES = (
    "attention.attention.query",
    "attention.attention.key",
    "attention.attention.value",
    "attention.output.dense",
    "intermediate.dense",
    "output.dense",
)
_NEW_MODULES = (*(f"attention.{each}_proj" for each in "qkvo"), "mlp.fc1", "mlp.fc2")


class ViT(ImageFamily):
    class_prefix, base_module = "ViT", "vit"

    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-12
    image_size: Count | tuple[Count, Count] = 224
    num_channels: Count = 3
    qkv_bias: bool = True

    def pixels(self) -> Tensor:
        size = self.image_size if isinstance(self.image_size, tuple) else (self.image_size,) * 2
        return model_input("pixel_values", "f32", ["batch", self.num_channels, *size])

    def _embed(self, weights: Weights, pixels: Tensor) -> Tensor:
        projection = weights["patch_embeddings.projection"]
        filters = projection.tensor("weight", 4)
        patch = dims.static(filters.shape[2:])
        op = Convolution(strides=patch, data_format="NCX", weights_format="OIX")
        x = projection.apply(op, pixels, filters, projection.tensor("bias", 1))
        batch, width, rows, columns = x.shape
        x = reshape(move_axis(x, 1, -1), (batch, rows * columns, width))
        first = weights.apply(Broadcast((batch, 1, width)), weights.tensor("cls_token", 3))
        return add(apply(Concat(1), first, x), weights.tensor("position_embeddings", 3))

    def _attend(self, *qkv: Tensor) -> Tensor:
        q, k, v = (split_heads(each, self.num_attention_heads) for each in qkv)
        scores = apply(MatMul(transpose_b=True), move_axis(q, 2, 1), move_axis(k, 2, 1))
        scores = apply(Multiply(), scores, constant(attention_scale(q), "f32"))
        y = apply(MatMul(), apply(SoftMax(-1), scores), move_axis(v, 2, 1))
        return merge_heads(move_axis(y, 1, 2))

    def encode(self, weights: Weights, pixels: Tensor) -> Tensor:
        weights, epsilon = self.base(weights), self.layer_norm_eps
        is_new = weights.has("layers")
        *qkv, output, up, down = _NEW_MODULES if is_new else _OLD_MODULES
        x = self._embed(weights["embeddings"], pixels)
        for index in range(self.num_hidden_layers):
            layer = weights["layers" if is_new else "encoder.layer"][index]
            y = layer["layernorm_before"].layer_norm(x, epsilon)
            y = self._attend(*(layer[name].linear(y, self.qkv_bias) for name in qkv))
            x = add(layer[output].linear(y), x)
            y = layer[up].linear(layer["layernorm_after"].layer_norm(x, epsilon))
            x = add(layer[down].linear(activate(self.hidden_act, y)), x)
        first = reshape(apply(Slice(1, 0, 1), x), (x.shape[0], x.shape[2]))
        return weights["layernorm"].layer_norm(first, epsilon)
