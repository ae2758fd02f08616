"""Moves each Dequantize, with all its scales, next to the op that can fuse it."""

from collections import Counter

from primserve.compiler.passes.patterns import matches
from primserve.graph.graph import Graph
from primserve.graph.ops.binary import Multiply
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.convolution import Convolution
from primserve.graph.ops.eltwise import ReLU
from primserve.graph.ops.fused import OnLiveRows
from primserve.graph.ops.indexing import Gather, Slice
from primserve.graph.ops.layout import Concat, StaticReshape, StaticTranspose, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.quantization import DEQUANTIZER, DynamicQuantize, quantizer
from primserve.graph.tensor import Tensor, apply, constant


def is_per_tensor(tensor: Tensor) -> bool:
    """Whether a Quantize or Dequantize has a single scale and zero point."""
    return not any(each.rank for each in tensor.inputs[1:])


def has_unit_scales(gemm: Tensor) -> bool:
    """Whether this is a matmul or convolution of unscaled integers, as in MatMulInteger."""
    op, inputs = gemm.op, gemm.inputs
    if isinstance(op, OnLiveRows):
        op, inputs = op.base, inputs[:-1]
    is_gemm = isinstance(op, MatMul | Convolution) and len(inputs) == 2
    return is_gemm and all(t.op == DEQUANTIZER and t.inputs[1].scalar == 1 for t in inputs)


def _unsigned(tensor: Tensor) -> Tensor | None:
    """Turns s8 activations into u8, which the kernels can read without a copy."""
    q, scales, *zeros = tensor.inputs
    if q.op != quantizer("s8") or not all(each.is_constant for each in (*zeros, *q.inputs[2:])):
        return None

    def shifted(zeros: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
        return constant(zeros[0].value.astype(int) + 128 if zeros else 128, "u8")

    q = apply(quantizer("u8"), *q.inputs[:2], shifted(q.inputs[2:]))
    return apply(DEQUANTIZER, q, scales, shifted(zeros))


def _gathered(op: Gather, parameter: Tensor, indices: Tensor) -> Tensor:
    shape = parameter.shape
    if shape[op.axis] != 1:
        return apply(op, parameter, indices)
    return reshape(parameter, shape[: op.axis] + (1,) * indices.rank + shape[op.axis + 1 :])


def _moved_first(tensor: Tensor) -> Tensor | None:
    source, *others = tensor.inputs
    q, *parameters = source.inputs
    if isinstance(tensor.op, StaticTranspose):
        parameters = [apply(tensor.op, each) if each.rank else each for each in parameters]
    elif isinstance(tensor.op, Gather):
        parameters = [
            _gathered(tensor.op, each, *others) if each.rank else each for each in parameters
        ]
    elif not is_per_tensor(source):
        return None
    return apply(DEQUANTIZER, apply(tensor.op, q, *others), *parameters)


def _without_round_trip(tensor: Tensor) -> Tensor | None:
    (q, *theirs), own = tensor.inputs[0].inputs, tensor.inputs[1:]
    values = [[each.scalar for each in side] for side in (own, theirs)]
    is_same = q.dtype == tensor.dtype and values[0] == values[1] and all(values[0])
    return q if is_same else None


def _joined_as_bytes(tensor: Tensor) -> Tensor | None:
    """Requantises the parts of a Concat, so that it joins bytes and not floats."""
    join, *parameters = tensor.inputs
    if any(each.op != DEQUANTIZER or each.inputs[0].is_constant for each in join.inputs):
        return None
    parts = [apply(tensor.op, each, *parameters) for each in join.inputs]
    return apply(join.op, *(_without_round_trip(each) or each for each in parts))


def _with_scales_inside(tensor: Tensor) -> Tensor | None:
    """Moves scales that ONNX's dynamic quantisation applies after the GEMM into its operands."""
    sums = (TypeCast("f32"), (TypeCast("s32"), "gemm"))
    for found in matches(tensor, (Multiply, sums, (Multiply, "own", "theirs"))):
        gemm, own, theirs = found["gemm"], found["own"], found["theirs"]
        if not has_unit_scales(gemm) or own.size != 1 or gemm.shape != tensor.shape:
            continue
        (x, _, *x_zeros), (w, _, *w_zeros) = (each.inputs for each in gemm.inputs)
        is_per_column = isinstance(gemm.op, MatMul) and theirs.shape == w.shape[-1:]
        if theirs.is_constant and (theirs.size == 1 or is_per_column):
            x = apply(DEQUANTIZER, x, reshape(own, ()), *x_zeros)
            theirs = theirs if is_per_column else reshape(theirs, ())
            return apply(gemm.op, x, apply(DEQUANTIZER, w, theirs, *w_zeros))
    return None


def _rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    op = tensor.op
    if isinstance(op, Multiply):
        return _with_scales_inside(tensor)
    # The s32 sums are exact only if the cast directly follows the matmul. For a vector, a reshape
    # lies between them.
    for found in matches(tensor, (TypeCast("s32"), (StaticReshape, "sums"))):
        if has_unit_scales(found["sums"]):
            return reshape(apply(op, found["sums"]), tensor.shape)
    if op == DEQUANTIZER:
        # Fold a constant scalar now, because later passes look at its value.
        if tensor.size == 1 and tensor.inputs[0].is_constant:
            return DEQUANTIZER.decomposed(*tensor.inputs)
        return _unsigned(tensor)
    if not tensor.inputs or tensor.inputs[0].op != DEQUANTIZER:
        return None
    if isinstance(op, StaticReshape | StaticTranspose | Slice | Gather):
        return _moved_first(tensor)
    return None


def _drop_needless(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
    if not isinstance(tensor.op, DynamicQuantize):
        return None
    x, scales, *zeros = tensor.inputs
    # Quantising to u8 without a zero point clamps at 0, so a ReLU before it is redundant.
    if isinstance(x.op, ReLU) and tensor.dtype == "u8" and not zeros and (scales.scalar or 0) > 0:
        return apply(tensor.op, *x.inputs, scales) if uses[x] == 1 else None
    if isinstance(x.op, Concat) and uses[x] == 1 and is_per_tensor(tensor):
        return _joined_as_bytes(tensor)
    return _without_round_trip(tensor) if x.op == DEQUANTIZER else None


def arrange_quantization(graph: Graph) -> None:
    if any(tensor.op == DEQUANTIZER for tensor in graph.tensors()):
        graph.rewrite(_rule)
        graph.rewrite(_drop_needless)
