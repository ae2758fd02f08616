"""Turns each matmul or convolution whose two operands are dequantised into an int8 primitive."""

from collections import Counter

from primserve.compiler.passes.arrange_quantization import has_unit_scales
from primserve.errors import UnsupportedError
from primserve.graph import dims
from primserve.graph.dims import Shape
from primserve.graph.graph import Graph
from primserve.graph.op import Op
from primserve.graph.ops.binary import Multiply, Subtract
from primserve.graph.ops.cast import TypeCast, wrapped
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.fused import Quantized, unwrapped
from primserve.graph.ops.layout import Broadcast, reshape, with_size
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.quantization import DEQUANTIZER, as_f32, parameter_roles
from primserve.graph.tensor import Tensor, apply, constant

# Up to this K, a sum of products of two 8-bit differences fits s32.
_LONGEST_EXACT_SUM = 2**31 // 255**2


def _signed(weights: Tensor, zeros: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """The weights as s8, and their zero points as f32 unless those are 0."""
    zero = as_f32(zeros[0]) if zeros else constant(0, "f32")
    if weights.dtype == "u8":
        weights, zero = (
            apply(Subtract(), as_f32(t), constant(128, "f32")) for t in (weights, zero)
        )
    return apply(
        TypeCast("s8"), weights
    ), None if zero.is_constant and not zero.value.any() else zero


class _Int8Gemm:
    """A MatMul or a Convolution, perhaps wrapped, with its Dequantize operands unpacked."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.base = tensor, unwrapped(tensor.op)
        self.x, *self.x_parameters = tensor.inputs[0].inputs
        weights, self.scales, *zeros = tensor.inputs[1].inputs
        self.weights, self.zeros = _signed(weights, zeros)
        self.is_matmul = isinstance(self.base, MatMul)
        self.weights_axis = weights.rank - 1 if self.is_matmul else 0
        self.result_axis = tensor.rank - 1 if self.is_matmul else 1

    def suits(self) -> bool:
        """Scales and zero points are applied after the sum, so they must not vary along K."""
        by_rows = all(
            not t.rank or (self.is_matmul and t.shape[-1] == 1) for t in self.x_parameters
        )
        zeros = self.zeros
        by_columns = (
            not zeros or self._is_per_column(zeros) or (self.is_matmul and zeros.shape[-2] == 1)
        )
        return (
            by_rows and by_columns and self._is_per_column(self.scales) and self.weights.size != 0
        )

    def _is_per_column(self, parameter: Tensor) -> bool:
        return not parameter.rank or parameter.size == parameter.shape[self.weights_axis]

    def fused(self, dtype: str) -> Tensor:
        """Builds the int8 op. With dtype s32, it gives the integer sums without any scale."""
        op, (_, _, *rest) = self.tensor.op, self.tensor.inputs
        y = self._sums(
            op, dtype, self.weights, rest, self._per_column(self.scales), self.tensor.shape
        )
        if not self.zeros:
            return y
        # The library has no zero point for weights. Compensate by subtracting the zero point times
        # the sum of x, which is a GEMM with weights of 1.
        is_grouped = isinstance(self.base, Convolution) and self.base.groups > 1
        count = self.weights.shape[self.weights_axis] if is_grouped else 1
        ones = apply(
            Broadcast(with_size(self.weights.shape, self.weights_axis, count)), constant(1, "s8")
        )
        shape = with_size(y.shape, self.result_axis, count)
        totals = self._sums(self.base, dtype, ones, [], constant(1, "f32"), shape)
        factor = apply(Multiply(), self.zeros, self.scales)
        factor = apply(TypeCast(dtype), factor if self.is_matmul else self._per_column(factor))
        share = apply(Multiply(), totals, factor)
        k = self.x.shape[-1] if self.is_matmul else dims.product(self.weights.shape[1:])
        if dtype == "f32" or dims.is_at_least(_LONGEST_EXACT_SUM, k):
            return apply(Subtract(), y, share)
        return wrapped(apply(Subtract(), *(apply(TypeCast("s64"), t) for t in (y, share))), dtype)

    def _per_column(self, tensor: Tensor) -> Tensor:
        return reshape(tensor, (tensor.size,) + (1,) * (self.tensor.rank - 1 - self.result_axis))

    def _sums(
        self, op: Op, dtype: str, weights: Tensor, rest: list[Tensor], scales: Tensor, shape: Shape
    ) -> Tensor:
        rows = with_size(shape, self.result_axis, 1)
        given = [apply(Broadcast(rows), t) if t.rank else t for t in self.x_parameters]
        named = dict(
            zip(parameter_roles("src", len(given)), given, strict=True), weights_scales=scales
        )
        named = {role: t for role, t in named.items() if dtype == "f32" or "scales" not in role}
        inputs = (self.x, weights, *rest, *named.values())
        return Tensor(Quantized(op, tuple(named)), inputs, dtype, shape, self.tensor.name)


def fuse_int8_gemms(graph: Graph) -> None:
    bare: dict[Tensor, _Int8Gemm] = {}

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
        if tensor.op == TypeCast("s32") and tensor.inputs[0] in bare:
            return bare[tensor.inputs[0]].fused("s32")
        if (
            tensor.op == TypeCast("s32")
            and has_unit_scales(sums := tensor.inputs[0])
            and sums.inputs[1].size != 0
        ):
            # In f32, the sums would be rounded.
            raise UnsupportedError(
                f"{sums.op} {tensor.name!r}: these zero points are not supported with s32 sums"
            )
        is_gemm = isinstance(unwrapped(tensor.op), MatMul | Convolution)
        if not is_gemm or any(each.op != DEQUANTIZER for each in tensor.inputs[:2]):
            return None
        gemm = _Int8Gemm(tensor)
        if not gemm.suits():
            return None
        fused = gemm.fused("f32")
        if has_unit_scales(tensor):
            bare[fused] = gemm
        return fused

    graph.rewrite(rule)
