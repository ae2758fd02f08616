"""Memories, streams and errors, as a Python user meets them."""

import gc

import numpy as np
import pytest

from primserve.native import (
    Engine,
    Memory,
    MemoryDesc,
    Plan,
    PostOp,
    PrimitiveError,
    Stream,
    operations,
    role,
)
from primserve.native.library import lib

ENGINE = Engine()
DESC = MemoryDesc.strided("f32", [2, 3])


def linear(desc=DESC):
    return operations.eltwise(ENGINE, function=PostOp("eltwise_linear", 2, 1), src=desc, dst=desc)


@pytest.mark.parametrize(
    ("dst", "reason"),
    [
        (np.zeros((2, 3)), "type is float64"),
        (np.zeros((2, 2), "f4"), "shape is"),
        (np.zeros(7, "f4"), "shape is"),
        (np.zeros(23, "u1"), "shape is"),
        (np.zeros(12, "f4")[::2], "shape is"),
        (np.zeros((2, 3), "f4", order="F"), "layout differs"),
        (np.zeros((2, 3), "f4")[::-1], "layout differs"),
        (np.zeros(25, "u1")[1:], "not aligned"),
        (np.frombuffer(bytes(24), "f4"), "read-only"),
        ([[0.0] * 3] * 2, "a list"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(dst, reason):
    primitive = linear()
    with pytest.raises(PrimitiveError, match=f"dst needs .*{reason}") as caught:
        primitive.execute(src=np.ones((2, 3), "f4"), dst=dst)
    assert (caught.value.status, caught.value.primitive) == ("invalid_arguments", primitive)
    assert not np.any(dst)


def test_an_input_may_be_read_only_and_an_output_flat():
    y = np.zeros(6, "f4")
    linear().execute(src=np.frombuffer(bytes(24), "f4"), dst=y)
    assert y.tolist() == [1] * 6


def test_the_padding_of_a_read_only_array_is_never_written():
    desc = MemoryDesc.named("f32", [1, 3, 1, 1], "nChw8c")
    x, y = np.frombuffer(np.ones(8, "f4").tobytes(), "f4"), np.ones(8, "f4")
    linear(desc).execute(src=x, dst=y)
    assert (x.tolist(), y.tolist()) == ([1] * 8, [3, 3, 3, 0, 0, 0, 0, 0])
    with pytest.raises(PrimitiveError, match="read-only"):
        Memory(ENGINE, desc, x)


def test_unknown_names_are_errors():
    x = np.zeros((2, 3), "f4")
    for wrong in (
        lambda: linear().execute(src=x, dst=x, bias=x),
        lambda: linear().execute(source=x, dst=x),
        lambda: linear().execute(src=x),
        lambda: role("input:first"),
        lambda: linear().bind(src=x),
        lambda: MemoryDesc.named("f32", [2], "zigzag"),
        lambda: MemoryDesc.of(np.zeros(2, complex)),
    ):
        with pytest.raises(PrimitiveError):
            wrong()


def test_a_role_adds_up_as_in_the_header():
    assert role("2/src_scales") == 2 * lib.PS_ARG_STAGE + lib.PS_ARG_SCALES + lib.PS_ARG_SRC
    assert role("1/post_op:3") == lib.PS_ARG_STAGE + lib.PS_ARG_POST_OP_SRC + 3


def test_a_memory_shows_a_plain_layout_in_logical_order():
    memory = Memory(ENGINE, MemoryDesc.named("f32", [1, 3, 2, 2], "nhwc"))
    assert (memory.array.shape, memory.array.strides[1:]) == ((1, 3, 2, 2), (4, 24, 12))
    linear(memory.desc).execute(src=memory, dst=memory)
    assert (memory.array == 1).all()


def test_descriptors_are_equal_by_layout():
    shape = [16, 16, 2, 2]
    assert MemoryDesc.named("s8", shape, "nchw") == MemoryDesc.strided("s8", shape)
    names = ["any", "oihw", "hwio", "hwio_s8s8", "OIhw8i16o2i", "OIhw4i16o4i", "OIhw4i16o4i_s8s8"]
    assert len({MemoryDesc.named("s8", shape, name) for name in names}) == len(names)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_stream_owns_what_it_runs(lazy):
    x, y = Memory(ENGINE, DESC, np.ones((2, 3), "f4")), np.zeros((2, 3), "f4")
    middle, stream = Memory(ENGINE, DESC), Stream(lazy=lazy)
    stream.submit(linear().bind(src=x, dst=middle), linear().bind(src=middle, dst=y))
    del middle
    gc.collect()
    assert (y == (0 if lazy else 7)).all()
    stream.wait()
    assert (y == 7).all()
    x.array = np.full((2, 3), 2, "f4")
    stream.rerun()
    stream.wait()
    assert (y == 11).all()


def test_a_stream_names_the_primitive_that_failed():
    arrays = {"src": np.zeros(2, "f4"), "src_1": np.int32([2]), "dst": np.zeros(1, "f4")}
    descs = {name: MemoryDesc.of(array) for name, array in arrays.items()}
    gather = operations.gather(ENGINE, axis=0, **descs).bind(**arrays)
    x, stream = Memory(ENGINE, DESC), Stream(lazy=True)
    stream.submit(linear().bind(src=x, dst=x), gather)
    with pytest.raises(PrimitiveError, match="2") as caught:
        stream.wait()
    assert caught.value.primitive is gather


def test_the_library_lists_its_propagation_kinds():
    kinds = {info.kind: info.propagation_kinds for info in ENGINE.primitives()}
    for kind in ("convolution", "deconvolution", "inner_product"):
        assert {"forward_inference", "backward_data", "backward_weights"} <= set(kinds[kind])
    for kind in ("eltwise", "softmax", "pooling", "lrn", "batch_normalization", "shuffle", "rnn"):
        assert {"backward", "backward_data"} & set(kinds[kind]), kind
    assert kinds["sum"] == []


@pytest.mark.parametrize(
    ("floats", "scratch_missing", "seconds", "reason"),
    [
        ((5, 7), 0, 1, "buffer 0 needs 24 bytes, got 20"),
        ((6, 6), 0, 1, "buffer 1 needs 28 bytes, got 24"),
        ((6,), 0, 1, "needs buffer 1"),
        ((6, 7), 1, 1, "the scratchpad needs"),
        ((6, 7), 0, 0, "the seconds of 1 steps"),
    ],
)
def test_a_plan_refuses_buffers_that_are_too_small(floats, scratch_missing, seconds, reason):
    plan = Plan([linear()], np.int64([[0, role("src"), 0, 0], [0, role("dst"), 1, 4]]))
    scratchpad = np.empty(plan.scratchpad_size, np.uint8)
    buffers = [np.ones(count, np.float32) for count in floats]
    with pytest.raises(PrimitiveError, match=reason):
        plan.run(buffers, scratchpad[scratch_missing:], np.zeros(seconds))
    plan.run([np.ones(6, np.float32), dst := np.zeros(7, np.float32)], scratchpad)
    assert dst.tolist() == [0, 3, 3, 3, 3, 3, 3]
