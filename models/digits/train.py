"""Trains the digit classifier on primserve's own primitives: python train.py [FOLDER]

FOLDER, by default this one, holds model.json and gets the weights and a sample request. The data is
scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998;
UCI Machine Learning Repository, CC BY 4.0).
"""

import json
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from sklearn.datasets import load_digits

import primserve
from primserve.native import Array, Engine, MemoryDesc, PostOp, Primitive, operations

EPOCHS, BATCH, RATE, MOMENTUM = 8, 32, 0.05, 0.9
HELD_OUT = 450
DARKEST = 16  # a pixel counts the inked cells of a 4x4 block

LAYERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "dense": (10, 32, 4, 4)}
SAME = {"strides": (1, 1), "dilations": (0, 0), "pads_begin": (1, 1), "pads_end": (1, 1)}
HALVE = SAME | {"kernel": (2, 2), "strides": (2, 2), "pads_begin": (0, 0), "pads_end": (0, 0)}
RELU = PostOp("eltwise_relu")
ENGINE = Engine()


@cache
def primitive(operation: str, **arguments: Any) -> Primitive:
    build: Callable[..., Primitive] = getattr(operations, operation)
    return build(ENGINE, **arguments)


def run(operation: str, **arguments: Any) -> None:
    """Runs an operation on the arrays among its arguments. Each primitive is made once."""
    arrays = {role: each for role, each in arguments.items() if isinstance(each, np.ndarray)}
    descs = {role: MemoryDesc.of(array) for role, array in arrays.items()}
    primitive(operation, **arguments | descs).execute(**arrays)


def feature_maps(channels: int, size: int, dtype: type = np.float32) -> Array:
    """[batch, channels, size, size], with channels last in memory, as the kernels like it."""
    return np.empty((BATCH, size, size, channels), dtype).transpose(0, 3, 1, 2)


def backpropagate(w: dict[str, Array], images: Array, targets: Array) -> dict[str, Array]:
    """Returns each weight's gradient of the log-likelihood of `targets`, which are one-hot."""
    x, h1, h2, pooled = (
        feature_maps(1, 8),
        feature_maps(16, 8),
        feature_maps(32, 8),
        feature_maps(32, 4),
    )
    winners, y = feature_maps(32, 4, np.uint8), np.empty_like(targets)
    run("eltwise", function=PostOp("eltwise_linear", 1 / DARKEST), src=images, dst=x)
    for name, src, dst in ("conv1", x, h1), ("conv2", h1, h2):
        run(
            "convolution",
            src=src,
            weights=w[f"{name}.weight"],
            bias=w[f"{name}.bias"],
            dst=dst,
            **SAME,
        )
        run("eltwise", function=RELU, src=dst, dst=dst)
    run("pooling", algorithm="pooling_max", src=h2, dst=pooled, workspace=winners, **HALVE)
    run("inner_product", src=pooled, weights=w["dense.weight"], bias=w["dense.bias"], dst=y)
    run("softmax", algorithm="softmax_log", src=y, dst=y, axis=1)

    dw = {name: np.empty_like(each) for name, each in w.items()}
    into = {n: {"diff_weights": dw[f"{n}.weight"], "diff_bias": dw[f"{n}.bias"]} for n in LAYERS}
    dh1, dh2, dpooled, dy = map(np.empty_like, (h1, h2, pooled, y))
    run("softmax_backward", algorithm="softmax_log", dst=y, diff_dst=targets, diff_src=dy, axis=1)
    run("inner_product_backward_weights", src=pooled, diff_dst=dy, **into["dense"])
    run("inner_product_backward_data", weights=w["dense.weight"], diff_dst=dy, diff_src=dpooled)
    run(
        "pooling_backward",
        algorithm="pooling_max",
        workspace=winners,
        diff_dst=dpooled,
        diff_src=dh2,
        **HALVE,
    )
    run("eltwise_backward", function=RELU, dst=h2, diff_dst=dh2, diff_src=dh2)
    run("convolution_backward_weights", src=h1, diff_dst=dh2, **into["conv2"], **SAME)
    run("convolution_backward_data", weights=w["conv2.weight"], diff_dst=dh2, diff_src=dh1, **SAME)
    run("eltwise_backward", function=RELU, dst=h1, diff_dst=dh1, diff_src=dh1)
    run("convolution_backward_weights", src=x, diff_dst=dh1, **into["conv1"], **SAME)
    return dw


def update(a: float, x: Array, b: float, y: Array) -> None:
    """x = a x + b y"""
    run("scaled_sum", scales=(a, b), dst=x, **{"input:0": x, "input:1": y})


def train(images: Array, labels: Array) -> dict[str, Array]:
    """Gradient ascent with momentum, at a rate that falls to nothing."""
    random, weights = np.random.default_rng(0), {}
    for name, shape in LAYERS.items():
        spread = np.sqrt(2 / np.prod(shape[1:]))
        weights[f"{name}.weight"] = random.normal(0, spread, shape).astype(np.float32)
        weights[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    velocities = {name: np.zeros_like(each) for name, each in weights.items()}
    targets = np.eye(10, dtype=np.float32)[labels]
    for epoch in range(EPOCHS):
        order = random.permutation(len(images))
        for batch in order[len(order) % BATCH :].reshape(-1, BATCH):
            for name, gradient in backpropagate(weights, images[batch], targets[batch]).items():
                update(MOMENTUM, velocities[name], 1 / BATCH, gradient)
                update(1, weights[name], RATE * (1 - epoch / EPOCHS), velocities[name])
    return weights | {"dense.weight": weights["dense.weight"].reshape(10, -1)}


def main(folder: Path) -> None:
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.images))
    images, labels = digits.images[order, None].astype(np.float32), digits.target[order]
    weights = train(images[HELD_OUT:], labels[HELD_OUT:])
    (folder / "weights.safetensors").write_bytes(safetensors.numpy.save(weights))
    request = {"inputs": {"image": images[:1].astype(int).tolist()}}
    (folder / "request.json").write_text(json.dumps(request) + "\n", encoding="utf-8")
    guesses = primserve.load(folder).run({"image": images[:HELD_OUT]})["probabilities"].argmax(1)
    print(f"{(guesses == labels[:HELD_OUT]).sum()} of {HELD_OUT} held-out digits are right")
    print(f"request.json shows a {labels[0]}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
