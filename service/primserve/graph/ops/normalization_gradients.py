"""Gradients of the normalisations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Shape
from primserve.graph.lowering import Lowering
from primserve.graph.op import TensorType, register
from primserve.graph.ops.layout import DataFormat, in_format, move_axis, reshape
from primserve.graph.ops.multi_output import MultiOutputOp
from primserve.graph.tensor import Tensor, apply_all, check_dtype
from primserve.graph.view import Order, View
from primserve.native import operations


def _types(
    check: Checks, inputs: Sequence[Tensor], statistics: Shape, affine: Shape
) -> list[TensorType]:
    """Checks (x, dy, mean, variance[, gamma]), and returns the types of (dx[, dgamma, dbeta])."""
    x, dy, mean, variance, *gamma = inputs
    check_dtype("f32", *inputs)
    check.same_shape(dy, x)
    for tensor, shape in zip(
        (mean, variance, *gamma), (statistics, statistics, affine), strict=False
    ):
        check.same_shape(tensor, TensorType("f32", shape))
    return [TensorType("f32", shape) for shape in (x.shape, *[affine] * 2 * len(gamma))]


def _arguments(
    to: Lowering, source: Tensor, results: Sequence[TensorType], order: Order | None
) -> dict[str, View]:
    """Returns the primitive's arguments, with its results first."""
    x, dy, *vectors = source.inputs
    views = [to.empty(results[0], order), *map(to.empty, results[1:])]
    return {
        **dict(zip(("diff_src", "diff_scale", "diff_shift"), views, strict=False)),
        "src": to.dense(x, order),
        "diff_dst": to.dense(dy, order),
        **dict(zip(("mean", "variance", "scale"), map(to.dense, vectors), strict=False)),
    }


@register
@dataclass(frozen=True)
class BatchNormTrainingBackward(MultiOutputOp):
    """Of (x, dy, mean, variance): dx. With gamma as a fifth input, also dgamma and dbeta"""

    epsilon: float
    data_format: DataFormat = "NXC"

    arity = (4, 5)

    def expand(self, check: Checks, *inputs: Tensor) -> tuple[Tensor, ...]:
        check.that(inputs[0].rank >= 2, f"expected a batch and channels, got {inputs[0]}")
        if self.data_format == "NCX":
            return super().expand(check, *inputs)
        check.same_shape(inputs[1], inputs[0])
        data = (move_axis(each, -1, 1) for each in inputs[:2])
        dx, *rest = apply_all(replace(self, data_format="NCX"), *data, *inputs[2:])
        return in_format(dx, self.data_format), *rest

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        return _types(check, inputs, inputs[0].shape[1:2], inputs[0].shape[1:2])

    def lower_all(self, to: Lowering, source: Tensor, *results: TensorType) -> Sequence[View]:
        views = _arguments(to, source, results, to.view(source.inputs[0]).order)
        to.call(source, operations.batch_normalization_backward, epsilon=self.epsilon, **views)
        return list(views.values())


@register
@dataclass(frozen=True)
class LayerNormBackward(MultiOutputOp):
    """Of (x, dy, mean, variance): dx. With use_affine, gamma gives dgamma and dbeta too"""

    begin_norm_axis: int = -1
    use_affine: bool = True
    epsilon: float = 1e-5

    arity = (4, 6)

    def expand(self, check: Checks, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The canonical form works on a matrix, and takes no beta."""
        x, dy, mean, variance, *affine = inputs
        check.that(bool(affine) == self.use_affine, "gamma goes with use_affine, and only with it")
        axis = check.axis(self.begin_norm_axis, x.rank)
        if (x.rank, self.begin_norm_axis) == (2, -1) and len(affine) < 2:
            return super().expand(check, *inputs)
        check.same_shape(dy, x)
        rows, cols = dims.product(x.shape[:axis]), dims.product(x.shape[axis:])
        shapes = [(rows, cols), (rows, cols), (rows,), (rows,), (cols,)]
        flat = map(reshape, (x, dy, mean, variance, *affine), shapes)
        dx, *rest = apply_all(replace(self, begin_norm_axis=-1), *flat)
        return reshape(dx, x.shape), *(reshape(each, affine[0].shape) for each in rest)

    def infer_all(self, check: Checks, *inputs: Tensor) -> Sequence[TensorType]:
        return _types(check, inputs, inputs[0].shape[:1], inputs[0].shape[1:])

    def lower_all(self, to: Lowering, source: Tensor, *results: TensorType) -> Sequence[View]:
        views = _arguments(to, source, results, None)
        to.call(source, operations.layer_normalization_backward, epsilon=self.epsilon, **views)
        return list(views.values())
