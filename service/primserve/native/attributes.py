"""Attributes of a primitive: scales, post-ops, rounding and quantisation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from primserve.native.library import Handle, PrimitiveError, call, constant, create, ffi, lib
from primserve.native.memory import MemoryDesc


class PostOp(NamedTuple):
    """`sum`, or an eltwise or binary algorithm. A binary one reads the argument `post_op:INDEX`."""

    algorithm: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def is_binary(self) -> bool:
        return self.algorithm.startswith("binary")


PostOps = Sequence[tuple[PostOp, MemoryDesc | None]]


@dataclass(frozen=True, kw_only=True)
class Attributes:
    """A result is scale * (accumulator + bias), then the post-ops, then rounded and saturated.

    Bit i of `mask` asks for one of `scales` per index of dst's axis i. `post_op_scales` weigh the
    leading post-ops: the old dst of a sum, the result of an eltwise. An int8 RNN, and the reorders
    of its tensors, take `rnn_data` as (scale, shift), and one weight scale or one per gate and
    channel.

    `quantization` describes more arguments, such as `src_scales`, `src_zero_points`,
    `weights_scales` or `dst_scales`. With them, an s8 or u8 tensor means scale * (q - zero point).
    """

    scales: Sequence[float] = (1.0,)
    mask: int = 0
    round_mode: Literal["nearest", "down"] = "nearest"
    post_op_scales: Sequence[float] = ()
    rnn_data: tuple[float, float] = (1.0, 0.0)
    rnn_weights_scales: Sequence[float] = (1.0,)
    quantization: Mapping[str, MemoryDesc] = field(default_factory=dict)


def _post_ops(post_ops: PostOps, scales: Sequence[float]) -> Handle:
    chain = create("post_ops", lib.ps_post_ops_create)
    for index, ((algorithm, alpha, beta), operand) in enumerate(post_ops):
        scale = scales[index] if index < len(scales) else 1.0
        if algorithm == "sum":
            call(lib.ps_post_ops_append_sum, chain, scale)
        elif operand is None:
            call(lib.ps_post_ops_append_eltwise, chain, scale, constant(algorithm), alpha, beta)
        else:
            call(lib.ps_post_ops_append_binary, chain, constant(algorithm), operand.pointer)
    return chain


def _set_quantization(handle: Handle, described: Mapping[str, MemoryDesc]) -> None:
    left = dict(described)
    for tensor in ("src", "src_1", "weights", "dst"):
        descs = [left.pop(f"{tensor}_{kind}", None) for kind in ("scales", "zero_points")]
        if any(descs):
            arg = getattr(lib, f"PS_ARG_{tensor.upper()}")
            pointers = (each.pointer if each else ffi.NULL for each in descs)
            call(lib.ps_primitive_attr_set_quantization, handle, arg, *pointers)
    if left:
        raise PrimitiveError(f"no argument is called {left.popitem()[0]!r}", "invalid_arguments")


def attribute_handle(
    post_ops: PostOps, live_rows: MemoryDesc | None, attributes: Attributes | None
) -> Handle:
    handle = create("primitive_attr", lib.ps_primitive_attr_create)
    chain = _post_ops(post_ops, attributes.post_op_scales if attributes else ())
    call(lib.ps_primitive_attr_set_post_ops, handle, chain)
    if live_rows:
        call(lib.ps_primitive_attr_set_live_rows, handle, live_rows.pointer)
    if attributes:
        scales, weights = list(attributes.scales), list(attributes.rnn_weights_scales)
        mode, mask = constant(f"round_{attributes.round_mode}"), 3 if len(weights) > 1 else 0
        call(lib.ps_primitive_attr_set_output_scales, handle, len(scales), attributes.mask, scales)
        call(lib.ps_primitive_attr_set_int_output_round_mode, handle, mode)
        call(lib.ps_primitive_attr_set_rnn_data_qparams, handle, *attributes.rnn_data)
        call(lib.ps_primitive_attr_set_rnn_weights_qparams, handle, len(weights), mask, weights)
        _set_quantization(handle, attributes.quantization)
    return handle
