"""Layers of real sizes, as they are cut for more threads than the machine may have."""

import os

import numpy as np
import pytest

import primserve
from primserve.native.thread_usage import record_steps, take_usage
from tests.support import assert_matches_onnxruntime, normal, onnx_model


def convolution(channels, outputs, side, kernel, **attributes):
    def compute(b, x):
        weights = b.weight(outputs, channels // attributes.get("group", 1), kernel, kernel)
        return b.Relu(b.Conv(x, weights, pads=[kernel // 2] * 4, **attributes))

    return compute, (1, channels, side, side)


def matmul(rows, inputs, outputs):
    return lambda b, x: b.MatMul(x, b.weight(inputs, outputs)), (rows, inputs)


def attention(b, x):
    scores = b.Mul(b.MatMul(x, b.Transpose(x, perm=[0, 1, 3, 2])), 0.125)
    return b.MatMul(b.Softmax(scores), x)


def stem(b, x):
    y = b.Relu(b.Conv(x, b.weight(64, 3, 7, 7), strides=[2, 2], pads=[3] * 4))
    return b.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


# Each is enough work for 32 threads.
LARGE = {
    "few rows": matmul(128, 384, 384),
    "few columns": matmul(3000, 256, 40),
    "one row": matmul(1, 1024, 4096),
    "pointwise": convolution(1024, 256, 14, 1),
    "strided": convolution(128, 128, 28, 3, strides=[2, 2]),
    "depthwise": convolution(144, 144, 56, 3, group=144),
    "attention": (attention, (1, 12, 128, 32)),
    "stem": (stem, (1, 3, 224, 224)),
}
OTHERS = {
    "winograd, many tiles": convolution(64, 64, 56, 3),
    "winograd, few panels": convolution(128, 128, 28, 3),
    "winograd, few tiles": convolution(200, 250, 14, 3),
    "batched": (lambda b, x: b.MatMul(x, b.Transpose(x, perm=[0, 2, 1])), (7, 90, 200)),
    "norm": (lambda b, x: b.LayerNormalization(x, b.weight(384), b.weight(384)), (128, 384)),
    "softmax": (lambda b, x: b.Softmax(x), (40, 5000)),
    "global pooling": (lambda b, x: b.GlobalAveragePool(x), (1, 2048, 7, 7)),
}


def save(folder, layer):
    compute, shape = (LARGE | OTHERS)[layer]
    inputs = {"x": normal(*shape)}
    return onnx_model(folder, compute, inputs), inputs


@pytest.mark.parametrize("layer", LARGE | OTHERS)
def test_results_keep_their_bits_on_any_number_of_threads(tmp_path, layer):
    path, inputs = save(tmp_path, layer)
    assert_matches_onnxruntime(alone := primserve.load(path, 1), path, inputs)
    (expected,) = alone.run(inputs).values()
    for threads in (2, 7, 32, 61, 192, 256):
        model = primserve.load(path, threads)
        # The pool cuts some work for the CPUs that it has, and a recording for all the threads.
        results = [model.run(inputs)]
        record_steps(lambda: results.append(model.run(inputs)))  # noqa: B023
        for (found,) in map(dict.values, results):
            np.testing.assert_array_equal(found, expected, f"on {threads} threads", strict=True)


@pytest.mark.parametrize("layer", LARGE)
def test_a_large_layer_has_tasks_for_nearly_all_threads(tmp_path, layer):
    path, inputs = save(tmp_path, layer)
    for threads in (8, 32):
        model = primserve.load(path, threads)
        steps = record_steps(lambda: model.run(inputs))  # noqa: B023
        heaviest = np.argmax([step.flops for step in model.profile(inputs, 1)])
        assert 0.75 * threads <= max(each.threads for each in steps[heaviest].regions) <= threads


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (512, 4)])
def test_a_run_reports_the_threads_that_it_could_use(tmp_path, rows, width):
    compute, shape = matmul(rows, 64, 64)
    inputs = {"x": normal(*shape)}
    model = primserve.load(onnx_model(tmp_path, compute, inputs), 4)
    take_usage()
    model.run(inputs)
    usage = take_usage()
    width = min(width, len(os.sched_getaffinity(0)))
    assert usage.thread_seconds == width * usage.seconds > 0
    assert take_usage() == (0, 0)
