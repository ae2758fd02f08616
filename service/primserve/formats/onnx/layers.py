"""Converters for matmuls, softmax and normalisations."""

from primserve.formats.onnx.casts import cast, wrapping
from primserve.formats.onnx.file import dtype_of
from primserve.formats.onnx.maths import add, divide, equal, multiply, subtract, where
from primserve.formats.onnx.node import Node, converts
from primserve.graph import dims
from primserve.graph.checks import Checks
from primserve.graph.dims import Dim
from primserve.graph.ops.eltwise import Pow
from primserve.graph.ops.layout import Broadcast, along_channels, reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.normalization import LRN, BatchNormInference, GroupNorm, LayerNorm, RMSNorm
from primserve.graph.ops.reduction import ReduceL1, ReduceL2, ReduceMean, all_but_channels
from primserve.graph.ops.softmax import LogSoftmax, SoftMax
from primserve.graph.tensor import Tensor, apply, apply_all


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    return apply(MatMul(), node[0], node[1])


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else wrapping(lambda wide: multiply(wide, factor), x)


@converts("Gemm")
def _gemm(node: Node) -> Tensor:
    op = MatMul(bool(node.attribute("transA", 0)), bool(node.attribute("transB", 0)))
    y = _times(apply(op, node[0], node[1]), node.attribute("alpha", 1.0))
    addend, beta = node.optional(2), node.attribute("beta", 1.0)
    return wrapping(add, y, _times(addend, beta)) if addend and beta else y


def _softmax(node: Node, op: type[SoftMax | LogSoftmax]) -> Tensor:
    x = node[0]
    if node.opset >= 13:
        return apply(op(node.attribute("axis", -1)), x)
    # Older opsets work on all axes from this one on, taken together.
    axis = Checks().axis(node.attribute("axis", 1), x.rank)
    rows = reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return reshape(apply(op(axis), rows), x.shape)


converts("Softmax")(lambda node: _softmax(node, SoftMax))
converts("LogSoftmax")(lambda node: _softmax(node, LogSoftmax))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> list[Tensor]:
    op, momentum = (
        BatchNormInference(node.attribute("epsilon", 1e-5), "NCX"),
        node.attribute("momentum", 0.9),
    )
    node.choice("spatial", 1)
    # Before opset 14, any output after the first selects training mode.
    if not node.flag("training_mode") and not node.has_output_after_first:
        return [apply(op, *node.inputs)]
    node.check.that(node.flag("training_mode") or node.opset < 14, "only training has more outputs")
    x, axes = node[0], all_but_channels(node.check, node[0], "NCX")
    mean = apply(ReduceMean(axes), x)
    centred = subtract(x, along_channels(node.check, mean, x, "NCX"))
    variance = apply(ReduceMean(axes), multiply(centred, centred))
    node.result_floats[1:] = [node.input_type(3)] * (node.output_count - 1)
    running = [
        add(multiply(old, momentum), multiply(new, 1 - momentum))
        for old, new in ((node[3], mean), (node[4], variance))
    ]
    return [apply(op, x, node[1], node[2], mean, variance), *running]


@converts("LayerNormalization")
def _layer_norm(node: Node) -> list[Tensor]:
    x, epsilon = node[0], node.attribute("epsilon", 1e-5)
    stash_type = node.attribute("stash_type", 1)
    y, *statistics = apply_all(
        LayerNorm(node.attribute("axis", -1), False, node.output_count > 1, epsilon), x
    )
    y = multiply(y, node[1])
    y = add(y, node[2]) if node.optional(2) else y
    if not statistics:
        return [y]
    node.result_floats[1:] = [dtype_of(stash_type)] * (node.output_count - 1)
    mean, variance = (reshape(s, s.shape + (1,) * (x.rank - s.rank)) for s in statistics)
    statistics = [mean, apply(Pow(-0.5), add(variance, epsilon))]
    return [y, *(cast(each, "f32") for each in statistics)]


def _group_norm(node: Node, groups: Dim) -> Tensor:
    x = node.ranked(0, 2)
    node.check.at_least("the number of groups", groups, 1)
    # Before opset 21, the parameters are per group.
    each = (groups, x.shape[1] // groups)
    affine = (
        reshape(apply(Broadcast(each), reshape(v, (groups, v.size // groups))), x.shape[1:2])
        for v in (node[1], node[2])
    )
    return apply(GroupNorm(groups, True, False, node.attribute("epsilon", 1e-5), "NCX"), x, *affine)


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Tensor:
    return _group_norm(node, node.ranked(0, 2).shape[1])


@converts("GroupNormalization")
def _grouped_norm(node: Node) -> Tensor:
    node.ignore("stash_type")  # statistics are always f32
    return _group_norm(node, node.attribute("num_groups", 0))


@converts("RMSNormalization")
def _rms_norm(node: Node) -> Tensor:
    node.ignore("stash_type")  # statistics are always f32
    node.result_floats[0] = node.input_type(1)
    op = RMSNorm(node.attribute("axis", -1), node.attribute("epsilon", 1e-5))
    return multiply(apply(op, node[0]), node[1])


@converts("LpNormalization")
def _lp_norm(node: Node) -> Tensor:
    reduce = {1: ReduceL1, 2: ReduceL2}[node.choice("p", 2, 1)]
    norm = apply(reduce((node.attribute("axis", -1),), keep_dims=True), node[0])
    return where(equal(norm, 0), 0, divide(node[0], norm))


@converts("LRN")
def _lrn(node: Node) -> Tensor:
    alpha, beta = node.attribute("alpha", 1e-4), node.attribute("beta", 0.75)
    return apply(
        LRN(node.attribute("size", 0), alpha, beta, node.attribute("bias", 1.0), "NCX"), node[0]
    )
