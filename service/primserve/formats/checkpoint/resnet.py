"""ResNet, with basic or bottleneck blocks."""

from typing import Literal

from primserve.formats.checkpoint.family import ImageFamily
from primserve.formats.checkpoint.layers import activate, add
from primserve.formats.checkpoint.settings import Count
from primserve.formats.checkpoint.weights import Weights
from primserve.graph import dims
from primserve.graph.graph import model_input
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.normalization import BatchNormInference
from primserve.graph.ops.pooling import MaxPool
from primserve.graph.ops.reduction import ReduceMean
from primserve.graph.tensor import Tensor, apply

_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_STEM_POOL = MaxPool(
    kernel=(3, 3), strides=(2, 2), pads_begin=(1, 1), pads_end=(1, 1), data_format="NCX"
)


def _convolve(weights: Weights, x: Tensor, stride: int = 1) -> Tensor:
    """A convolution and its batch norm."""
    filters = weights["convolution"].tensor("weight", 4)
    pads = tuple(size // 2 for size in dims.static(filters.shape[2:]))
    op = Convolution(
        strides=(stride, stride),
        pads_begin=pads,
        pads_end=pads,
        data_format="NCX",
        weights_format="OIX",
    )
    statistics = (weights["normalization"].tensor(name, 1) for name in _STATISTICS)
    return weights.apply(
        BatchNormInference(1e-5, "NCX"), weights.apply(op, x, filters), *statistics
    )


class ResNet(ImageFamily):
    class_prefix, base_module, classifier_module = "ResNet", "resnet", "classifier.1"

    num_channels: Count = 3
    depths: tuple[Count, ...] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: str = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False

    def pixels(self) -> Tensor:
        return model_input("pixel_values", "f32", ["batch", self.num_channels, "height", "width"])

    def _block(self, weights: Weights, x: Tensor, stride: int) -> Tensor:
        strides = [stride, 1]
        if self.layer_type == "bottleneck":
            strides = [stride, 1, 1] if self.downsample_in_bottleneck else [1, stride, 1]
        y = x
        for index, each in enumerate(strides):
            # Within a block the activation is ReLU, whatever hidden_act says.
            y = _convolve(weights["layer"][index], activate("relu", y) if index else y, each)
        if stride != 1 or y.shape[1] != x.shape[1]:
            x = _convolve(weights["shortcut"], x, stride)
        return activate(self.hidden_act, add(y, x))

    def encode(self, weights: Weights, pixels: Tensor) -> Tensor:
        weights = self.base(weights)
        x = activate(self.hidden_act, _convolve(weights["embedder.embedder"], pixels, 2))
        x = apply(_STEM_POOL, x)
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                shrinks = index == 0 and (stage > 0 or self.downsample_in_first_stage)
                x = self._block(weights["encoder.stages"][stage]["layers"][index], x, 1 + shrinks)
        return apply(ReduceMean((2, 3)), x)
