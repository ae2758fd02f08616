"""Operations that copy."""

from collections.abc import Sequence

from primserve.native.attributes import Attributes, PostOps, attribute_handle
from primserve.native.engine import Engine
from primserve.native.library import Handle, PrimitiveError, create, ffi, lib
from primserve.native.memory import MemoryDesc
from primserve.native.operations._describe import INFERENCE, describe
from primserve.native.primitive import Primitive

__all__ = ["concat", "reorder", "scaled_sum", "shuffle", "shuffle_backward"]


def reorder(
    engine: Engine,
    *,
    src: MemoryDesc,
    dst: MemoryDesc,
    post_ops: PostOps = (),
    attributes: Attributes | None = None,
) -> Primitive:
    """Copies between any two layouts and types."""
    handle = attribute_handle(post_ops, None, attributes) if post_ops or attributes else ffi.NULL
    function = lib.ps_reorder_primitive_desc_create_v2
    return Primitive(create("primitive_desc", function, src.on(engine), dst.on(engine), handle))


def _sources(engine: Engine, inputs: dict[str, MemoryDesc]) -> list[Handle]:
    names = [f"input:{index}" for index in range(len(inputs))]
    if set(names) != set(inputs):
        raise PrimitiveError(
            f"expected the inputs {names}, got {list(inputs)}", "invalid_arguments"
        )
    return [inputs[name].on(engine) for name in names]


def concat(engine: Engine, *, dst: MemoryDesc, axis: int, **inputs: MemoryDesc) -> Primitive:
    """The inputs are `input:0`, `input:1` and so on."""
    sources = _sources(engine, inputs)
    function = lib.ps_concat_primitive_desc_create
    return Primitive(create("primitive_desc", function, dst.pointer, len(sources), axis, sources))


def scaled_sum(
    engine: Engine, *, dst: MemoryDesc, scales: Sequence[float], **inputs: MemoryDesc
) -> Primitive:
    """The inputs are named as in `concat`, and each has a scale."""
    if len(scales) != len(inputs):
        raise PrimitiveError(f"{len(inputs)} inputs have {len(scales)} scales", "invalid_arguments")
    sources, function = _sources(engine, inputs), lib.ps_sum_primitive_desc_create
    return Primitive(
        create("primitive_desc", function, dst.pointer, len(sources), list(scales), sources)
    )


def shuffle(
    engine: Engine, *, src: MemoryDesc, dst: MemoryDesc, axis: int, group_size: int
) -> Primitive:
    """Transposes the axis, seen as [size / group_size, group_size]. dst has src's layout."""
    init = lib.ps_shuffle_forward_desc_init
    return Primitive.best(engine, describe("shuffle", init, INFERENCE, src, axis, group_size))


def shuffle_backward(
    engine: Engine, *, diff_dst: MemoryDesc, diff_src: MemoryDesc, axis: int, group_size: int
) -> Primitive:
    """The inverse of `shuffle`. diff_src has diff_dst's layout."""
    init = lib.ps_shuffle_backward_desc_init
    return Primitive.best(engine, describe("shuffle", init, diff_dst, axis, group_size))
