"""Functions of two values, with broadcasting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from primserve.errors import UnsupportedError
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.ops.layout import DataFormat, along_channels, follow_broadcast
from primserve.graph.tensor import Tensor, apply, check_dtype
from primserve.graph.view import View
from primserve.native import Array, PostOp, operations


def _truncating_divide(a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b)


def _elementwise(
    on_numbers: Callable[[Array, Array], Array],
    on_symbols: Callable[[Dim, Dim], Dim],
    a: Array,
    b: Array,
) -> Array:
    symbolic = object in (a.dtype, b.dtype)
    return np.asarray(np.frompyfunc(on_symbols, 2, 1)(a, b) if symbolic else on_numbers(a, b))


@dataclass(frozen=True)
class Binary(Op):
    auto_broadcast: Literal["numpy", "none"] = "numpy"

    arity = (2, 2)
    algorithm: ClassVar[str]
    commutes: ClassVar[bool] = False
    # The native role of each input.
    roles: ClassVar[tuple[str, ...]] = ("src", "src_1")

    def result_type(self, *inputs: Tensor) -> str:
        check_dtype(inputs[-2].dtype, inputs[-1])
        return inputs[-1].dtype

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        dtype = self.result_type(*inputs)
        if self.auto_broadcast == "none":
            for tensor in inputs:
                check.same_shape(tensor, inputs[0])
        return TensorType(dtype, check.broadcast(*(tensor.shape for tensor in inputs)))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return follow_broadcast(result, axis, result.inputs)

    def lower(self, to: Lowering, result: Tensor) -> View:
        views = [to.view(tensor).with_rank(result.rank) for tensor in result.inputs]
        # The result takes the axis order of the largest input, which avoids a transposition.
        largest = min(views, key=lambda view: (view.strides.count(0), view.buffer.kind != "arena"))
        sources = dict(zip(self.roles, views, strict=True))
        dst = to.empty(result, largest.order)
        facts = {"overwrites": True, "allows_gaps": True}
        return to.call(
            result, operations.binary, algorithm=self.algorithm, dst=dst, **sources, **facts
        )


class Arithmetic(Binary):
    folds_symbolic = True

    def as_post_op(self) -> PostOp:
        return PostOp(self.algorithm)

    def post_op_axis(self, result: Tensor) -> int | None:
        return 1 if result.rank > 2 else result.rank - 1 if result.rank else None


class Numeric(Arithmetic):
    compute: ClassVar[Callable[..., Array]]

    def fold(self, a: Array, b: Array) -> Array:
        if a.dtype != np.int32:
            return self.compute(a, b)
        # As in the primitive, s32 saturates.
        limits = np.iinfo(np.int32)
        return np.asarray(np.clip(self.compute(a.astype(np.int64), b), limits.min, limits.max))

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check.that(inputs[0].dtype != "boolean", "expected numbers, got booleans")
        return super().infer(check, *inputs)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        # The library saturates narrow integers, where a reader might expect them to wrap.
        if inputs[0].dtype in ("s8", "u8", "s16", "u16", "u32"):
            raise UnsupportedError(f"arithmetic on {inputs[0].dtype} is not supported")
        return None


@register
class Add(Numeric):
    """a + b"""

    algorithm, commutes, compute = "binary_add", True, np.add


@register
class Subtract(Numeric):
    """a - b"""

    algorithm, compute = "binary_sub", np.subtract


@register
class Multiply(Numeric):
    """a b"""

    algorithm, commutes, compute = "binary_mul", True, np.multiply


@register
class Divide(Numeric):
    """a / b. Integers round toward zero"""

    algorithm = "binary_div"

    def compute(self, a: Array, b: Array) -> Array:
        if a.dtype.kind == "f":
            return np.asarray(a / b)
        return _elementwise(_truncating_divide, dims.divide_toward_zero, a, b)


@register
class Maximum(Arithmetic):
    """The larger of a and b. For booleans, their logical or"""

    algorithm, commutes = "binary_max", True

    def fold(self, a: Array, b: Array) -> Array:
        return _elementwise(np.maximum, dims.maximum, a, b)


@register
class Minimum(Arithmetic):
    """The smaller of a and b. For booleans, their logical and"""

    algorithm, commutes = "binary_min", True

    def fold(self, a: Array, b: Array) -> Array:
        return _elementwise(np.minimum, dims.minimum, a, b)


@register
class Power(Binary):
    """a^b, in the type of a. b may have another type. Integer results round toward zero"""

    algorithm = "binary_pow"

    def result_type(self, *inputs: Tensor) -> str:
        return inputs[0].dtype


@register
@dataclass(frozen=True)
class Mod(Binary):
    """The remainder of a / b, with the sign of b; or with fmod, that of a"""

    fmod: bool = False

    folds_symbolic = True

    @property
    def algorithm(self) -> str:  # type: ignore[override]
        return "binary_fmod" if self.fmod else "binary_mod"

    def fold(self, a: Array, b: Array) -> Array:
        if self.fmod:
            return _elementwise(
                np.fmod, lambda x, y: x - y * dims.divide_toward_zero(x, y) if y != 0 else 0, a, b
            )
        return _elementwise(np.mod, lambda x, y: x - y * (x // y) if y != 0 else 0, a, b)


@register
@dataclass(frozen=True)
class Sum(Op):
    """The sum of inputs of one shape, each times its entry of scales, if those are given"""

    scales: tuple[float, ...] = ()

    arity = (1, 4096)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("f32", *inputs)
        check.equal("the number of scales", len(self.scales), len(inputs), 0)
        for each in inputs:
            check.same_shape(each, inputs[0])
        return TensorType("f32", inputs[0].shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [axis] * len(result.inputs)

    def lower(self, to: Lowering, result: Tensor) -> View:
        order, scales = to.view(result.inputs[0]).order, self.scales or (1.0,) * len(result.inputs)
        inputs = {f"input:{i}": to.dense(each, order) for i, each in enumerate(result.inputs)}
        return to.call(
            result, operations.scaled_sum, scales=scales, dst=to.empty(result, order), **inputs
        )


@register
class SquaredDifference(Binary):
    """(a - b)^2"""

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        difference = apply(Subtract(self.auto_broadcast), *inputs)
        return apply(Multiply(), difference, difference)


@register
@dataclass(frozen=True)
class BiasAdd(Op):
    """x plus a vector along its channels"""

    data_format: DataFormat = "NXC"

    arity = (2, 2)

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor:
        x, bias = inputs
        return apply(Add(), x, along_channels(check, bias, x, self.data_format))


class Comparison(Binary):
    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        return TensorType("boolean", super().infer(check, *inputs).shape)


def _provably_equal(a: Dim, b: Dim) -> bool:
    """Raises TypeError, which stops the fold, if the answer depends on the free dimensions."""
    if a != b and not dims.is_at_least(a, b + 1) and not dims.is_at_least(b, a + 1):
        raise TypeError
    return a == b


@register
class Equal(Comparison):
    """a = b"""

    algorithm, commutes, folds_symbolic = "binary_eq", True, True
    takes_strings = True

    def fold(self, a: Array, b: Array) -> Array:
        if a.size and isinstance(a.flat[0], str):
            return np.asarray(a == b)
        return _elementwise(np.equal, _provably_equal, a, b)


@register
class NotEqual(Comparison):
    """a differs from b, as NaN does from itself"""

    algorithm, commutes, fold = "binary_ne", True, np.not_equal
    takes_strings = True


@register
class Greater(Comparison):
    """a > b"""

    algorithm, fold = "binary_gt", np.greater


@register
class GreaterEqual(Comparison):
    """a >= b"""

    algorithm, fold = "binary_ge", np.greater_equal


@register
class Less(Comparison):
    """a < b"""

    algorithm, fold = "binary_lt", np.less


@register
class LessEqual(Comparison):
    """a <= b"""

    algorithm, fold = "binary_le", np.less_equal


@register
class Select(Binary):
    """Of the inputs (condition, a, b): a where the condition holds, else b"""

    arity = (3, 3)
    algorithm, roles, folds_symbolic = "binary_select", ("src_2", "src", "src_1"), True
    takes_strings = True

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check_dtype("boolean", inputs[0])
        return super().infer(check, *inputs)

    def fold(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)
