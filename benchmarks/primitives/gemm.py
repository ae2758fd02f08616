"""The primitives that run on the GEMM kernel: convolutions and sgemm."""

from benchmarks.primitives.suite import Suite

# Inputs, outputs, image size, kernel, stride and groups.
Layer = tuple[int, ...]


def _resnet_50() -> list[Layer]:
    """The 23 distinct layers of version 1.5."""
    layers: list[Layer] = [(3, 64, 224, 7, 2, 1), (64, 64, 56, 1, 1, 1)]
    for width, size in (64, 56), (128, 28), (256, 14), (512, 7):
        if width > 64:
            layers += [
                (2 * width, width, 2 * size, 1, 1, 1),
                (width, width, 2 * size, 3, 2, 1),
                (2 * width, 4 * width, 2 * size, 1, 2, 1),
            ]
        layers += [
            (width, width, size, 3, 1, 1),
            (width, 4 * width, size, 1, 1, 1),
            (4 * width, width, size, 1, 1, 1),
        ]
    return layers


RESNET = _resnet_50()
DEPTHWISE: list[Layer] = [
    (channels, channels, size, 3, stride, channels)
    for channels, size, stride in ((96, 112, 2), (144, 56, 1), (384, 14, 1), (576, 14, 2))
]


def _layers(name: str, layers: list[Layer], batch: int, passes: str) -> Suite:
    cases = [
        " ".join(map(str, (each, batch, *layer))) for each in passes.split() for layer in layers
    ]
    return Suite(f"{name}, batch {batch}", "convolution", cases)


SQUARE = [f"N N {n} {n} {n}" for n in (64, 128, 256, 512, 1024, 2048)]
TRANSPOSED = [f"{flags} 512 512 512" for flags in ("T N", "N T", "T T")]
SKINNY = [
    f"{flag} N {m} {n} {k}"
    for flag in "NT"
    for small in (1, 16, 64)
    for m, n, k in ((small, 1024, 1024), (1024, small, 1024))
] + ["N N 1024 1024 16", "N N 1024 1024 64", "N T 64 64 8192"]

SUITES = [
    _layers("ResNet-50 forward", RESNET, 1, "forward"),
    _layers("ResNet-50 forward", RESNET, 8, "forward"),
    _layers("ResNet-50 backward data", RESNET, 8, "data"),
    _layers("ResNet-50 backward weights", RESNET, 8, "weights"),
    _layers("Depthwise backward", DEPTHWISE, 8, "data weights"),
    Suite("sgemm", "sgemm", SQUARE + TRANSPOSED + SKINNY),
]
