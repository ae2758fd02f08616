"""Convolution, deconvolution and inner product, in every direction, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from primserve.native import Attributes, Engine, MemoryDesc, PrimitiveError, operations
from tests.support import assert_close, normal

ENGINE = Engine()


def check(name, expected, given, **window):
    """Runs the reference, and the best implementation of the same layouts."""
    found = {role: np.empty_like(value) for role, value in expected.items()}
    descs = {role: MemoryDesc.of(array) for role, array in {**given, **found}.items()}
    best = getattr(operations, name)(ENGINE, **descs, **window)
    *_, reference = best.implementations()
    assert reference.implementation == "ref:any"
    has_fast_int8 = name != "deconvolution" and "bias" in given and given["bias"].dtype == "i4"
    is_f32 = all(x.dtype == "f4" for x in given.values())
    assert (best.implementation != "ref:any") == (is_f32 or has_fast_int8)
    for primitive in best, reference:
        for array in found.values():
            array.fill(99)
        primitive.execute(**given, **found)
        for role, value in expected.items():
            assert_close(found[role], value)


def check_all_passes(name, oracle, src, weights, bias, **window):
    leaves = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (src, weights, bias)
    ]
    result = oracle(*leaves)
    dy = normal(*result.shape, seed=1)
    gradients = torch.autograd.grad(result, leaves, torch.tensor(dy).double())
    y, dx, dw, db = (each.detach().float().contiguous().numpy() for each in (result, *gradients))
    check(name, {"dst": y}, {"src": src, "weights": weights, "bias": bias}, **window)
    check(f"{name}_backward_data", {"diff_src": dx}, {"weights": weights, "diff_dst": dy}, **window)
    wanted = {"diff_weights": dw, "diff_bias": db}
    check(f"{name}_backward_weights", wanted, {"src": src, "diff_dst": dy}, **window)


def random_case(name, seed):
    """The shapes of src, weights and bias, our window, and the same operation in PyTorch."""
    random, rank, groups = np.random.default_rng(seed), seed % 3 + 1, seed % 4 // 2 * 2 + 1
    inputs, outputs = random.integers(1, 5, 2).tolist()
    kernel, strides, spacing, begin, small = random.integers(1, 4, (5, rank))
    begin, small = begin - 1, small + 4
    end = random.integers(1 - strides, 2)
    reach = (small - 1) * strides + (kernel - 1) * spacing + 1
    large = reach - begin - end + random.integers(0, strides)
    window = {"strides": strides, "dilations": spacing - 1, "pads_begin": begin, "pads_end": end}
    theirs = {"stride": strides.tolist(), "dilation": spacing.tolist(), "groups": groups}
    filters = (groups, outputs, inputs, *kernel)

    def pad(x, before, after):
        return functional.pad(x, np.stack([before, after], 1)[::-1].ravel().tolist())

    def convolution(x, w, bias):
        w = w.reshape(filters).flatten(0, 1)
        return getattr(functional, f"conv{rank}d")(pad(x, begin, end), w, bias, **theirs)

    def deconvolution(x, w, bias):
        w = w.reshape(filters).transpose(1, 2).flatten(0, 1)
        y = getattr(functional, f"conv_transpose{rank}d")(x, w, **theirs)
        return pad(y, -begin, large + begin - reach) + bias.reshape(-1, *[1] * rank)

    oracle, sizes = (convolution, large) if name == "convolution" else (deconvolution, small)
    shapes = (2, groups * inputs, *sizes), filters[groups == 1 :], (groups * outputs,)
    return shapes, {key: value.tolist() for key, value in window.items()}, oracle


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("name", ["convolution", "deconvolution"])
def test_windowed_passes(name, seed):
    shapes, window, oracle = random_case(name, seed)
    check_all_passes(name, oracle, *(normal(*shape, seed=seed) for shape in shapes), **window)


def linear(x, w, bias):
    return functional.linear(x.flatten(1), w.flatten(1), bias)


@pytest.mark.parametrize("sample", [(1,), (37,), (3, 4, 2), (2, 3, 1, 4)])
def test_inner_product_passes(sample):
    check_all_passes("inner_product", linear, normal(5, *sample), normal(19, *sample), normal(19))


def integers(shape, dtype):
    bounds = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(bounds.min, bounds.max, shape, dtype, True)


@pytest.mark.parametrize("name", ["convolution", "deconvolution", "inner_product"])
@pytest.mark.parametrize("src_type", ["u1", "i1"])
@pytest.mark.parametrize(("bias_type", "dst_type"), [("i4", "i4"), ("i1", "u1"), ("u1", "i1")])
def test_int8_is_exact_and_saturates(name, src_type, bias_type, dst_type):
    dense = ((3, 50), (7, 50), (7,)), {}, linear
    shapes, window, oracle = dense if name == "inner_product" else random_case(name, 7)
    # Biases of i4 take the results beyond what f32 holds exactly.
    x, w, bias = map(integers, shapes, (src_type, "i1", bias_type))
    exact = oracle(*(torch.tensor(each).double() for each in (x, w, bias))).contiguous().numpy()
    y = exact.clip(np.iinfo(dst_type).min, np.iinfo(dst_type).max).astype(dst_type)
    check(name, {"dst": y}, {"src": x, "weights": w, "bias": bias}, **window)


@pytest.mark.parametrize("name", ["convolution", "deconvolution"])
def test_int8_results_are_scaled_by_channel(name):
    shapes, window, oracle = random_case(name, 6)
    x, w, bias = map(integers, shapes, ("u1", "i1", "i1"))
    exact = oracle(*(torch.tensor(each).double() for each in (x, w, bias))).contiguous().numpy()
    scales = 0.5 ** (7 + np.arange(len(bias)) % 3)
    y = np.rint(exact * scales[:, None]).clip(-128, 127).astype("i1")
    window["attributes"] = Attributes(scales=scales.tolist(), mask=2)
    check(name, {"dst": y}, {"src": x, "weights": w, "bias": bias}, **window)


def square_window(stride, pad):
    pads = {"pads_begin": [pad] * 2, "pads_end": [pad] * 2}
    return {"strides": [stride] * 2, "dilations": [0, 0], **pads}


@pytest.mark.parametrize("stride", [1, 2])
def test_a_deconvolution_packs_its_weights_alike_for_any_size(stride):
    def planned(batch, size):
        return operations.deconvolution(
            ENGINE,
            src=MemoryDesc.named("f32", (batch, 24, size, size)),
            weights=MemoryDesc.named("f32", (40, 24, 3, 3)),
            dst=MemoryDesc.named("f32", (batch, 40, *[(size - 1) * stride + 3] * 2)),
            **square_window(stride, 0),
        )

    small, large = planned(1, 2), planned(16, 100)
    assert small.implementation == large.implementation
    assert small.implementation.startswith("gemm")
    assert small.argument("weights") == large.argument("weights")


def test_a_deconvolution_names_the_sizes_that_disagree():
    src, weights, dst = (MemoryDesc.of(normal(1, 1, size, size)) for size in (3, 2, 9))
    with pytest.raises(PrimitiveError, match="dst f32 1x1x9x9 back to its src f32 1x1x3x3"):
        operations.deconvolution(ENGINE, src=src, weights=weights, dst=dst, **square_window(2, 0))


def test_a_chain_refuses_a_backward_stage():
    image, weights = MemoryDesc.of(normal(1, 2, 5, 5)), MemoryDesc.of(normal(2, 2, 1, 1))
    stage = operations.convolution_backward_data(
        ENGINE, diff_src=image, weights=weights, diff_dst=image, **square_window(1, 0)
    )
    with pytest.raises(PrimitiveError, match="stage 0 is not a forward"):
        operations.chain(ENGINE, stages=[stage, stage])


def test_winograd_is_unimplemented_for_other_kernels():
    image, weights = MemoryDesc.of(normal(1, 2, 5, 5)), MemoryDesc.of(normal(2, 2, 5, 5))
    tensors = {"diff_src": image, "weights": weights, "diff_dst": image}
    with pytest.raises(PrimitiveError) as error:
        operations.convolution_backward_data(
            ENGINE, **tensors, **square_window(1, 2), algorithm="convolution_winograd"
        )
    assert error.value.status == "unimplemented"
