"""Well-known networks that transformers lacks, in PyTorch, to be exported with random weights.

Each has the layers and sizes of its paper or release, so that it has the same costs.
"""

# mypy: allow-subclassing-any

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Callable[[], nn.Module]


class Wired(nn.Module):
    """Layers joined by a function of the input and of them."""

    def __init__(self, wiring: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(layers)

    def forward(self, x: Any) -> Any:
        return self.wiring(x, *self.layers)


def _conv(
    inputs: int,
    outputs: int,
    kernel: int = 1,
    stride: int = 1,
    activation: Activation = nn.ReLU,
    groups: int = 1,
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def _residual(*layers: nn.Module) -> nn.Module:
    return Wired(lambda x, body: x + body(x), nn.Sequential(*layers))


def _classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


def _excitation(channels: int, narrow: int, inner: Activation, last: Activation) -> list[nn.Module]:
    squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, narrow, 1), inner()
    gate = nn.Sequential(*squeeze, nn.Conv2d(narrow, channels, 1), last())
    return [Wired(lambda x, gate: gate(x) * x, gate)]


def _bottleneck(
    channels: tuple[int, int, int],
    kernel: int,
    stride: int,
    activation: Activation,
    excitation: list[nn.Module],
) -> nn.Module:
    inputs, hidden, outputs = channels
    body = [_conv(inputs, hidden, 1, 1, activation)] * (hidden != inputs)
    body += [_conv(hidden, hidden, kernel, stride, activation, hidden), *excitation]
    body.append(_conv(hidden, outputs, activation=nn.Identity))
    return _residual(*body) if stride == 1 and inputs == outputs else nn.Sequential(*body)


def efficientnet_b0() -> nn.Module:
    # The kernel, the output channels, the first stride, and the number of blocks.
    stages = [(3, 16, 1, 1), (3, 24, 2, 2), (5, 40, 2, 2), (3, 80, 2, 3), (5, 112, 1, 3)]
    layers, inputs = [_conv(3, 32, 3, 2, nn.SiLU)], 32
    for kernel, outputs, first_stride, count in [*stages, (5, 192, 2, 4), (3, 320, 1, 1)]:
        for stride in [first_stride] + [1] * (count - 1):
            hidden = inputs * (6 if outputs > 16 else 1)
            gate = _excitation(hidden, inputs // 4, nn.SiLU, nn.Sigmoid)
            layers.append(_bottleneck((inputs, hidden, outputs), kernel, stride, nn.SiLU, gate))
            inputs = outputs
    return nn.Sequential(*layers, _conv(320, 1280, activation=nn.SiLU), *_classifier(1280))


def mobilenet_v3() -> nn.Module:
    """The large one."""
    # The kernel, the hidden and output channels, the stride, and whether it has squeeze-and-excite.
    blocks = [
        *[(3, 16, 16, 1, 0), (3, 64, 24, 2, 0), (3, 72, 24, 1, 0), (5, 72, 40, 2, 1)],
        *[(5, 120, 40, 1, 1), (5, 120, 40, 1, 1), (3, 240, 80, 2, 0), (3, 200, 80, 1, 0)],
        *[(3, 184, 80, 1, 0), (3, 184, 80, 1, 0), (3, 480, 112, 1, 1), (3, 672, 112, 1, 1)],
        *[(5, 672, 160, 2, 1), (5, 960, 160, 1, 1), (5, 960, 160, 1, 1)],
    ]
    layers, inputs = [_conv(3, 16, 3, 2, nn.Hardswish)], 16
    for kernel, hidden, outputs, stride, excites in blocks:
        activation = nn.ReLU if hidden <= 120 else nn.Hardswish
        gate = _excitation(hidden, (hidden // 4 + 7) // 8 * 8, nn.ReLU, nn.Hardsigmoid) * excites
        layers.append(_bottleneck((inputs, hidden, outputs), kernel, stride, activation, gate))
        inputs = outputs
    head = *_classifier(960)[:2], nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, _conv(160, 960, activation=nn.Hardswish), *head)


def shufflenet_v2() -> nn.Module:
    def shuffle(*halves: Tensor) -> Tensor:
        batch, channels, height, width = (x := torch.cat(halves, 1)).shape
        groups = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).contiguous()
        return groups.view(batch, channels, height, width)

    def unit(x: Tensor, branch: nn.Module) -> Tensor:
        kept, changed = x.chunk(2, 1)
        return shuffle(kept, branch(changed))

    def separable(inputs: int, outputs: int, stride: int) -> nn.Module:
        depthwise = _conv(inputs, inputs, 3, stride, nn.Identity, inputs)
        return nn.Sequential(depthwise, _conv(inputs, outputs))

    layers, inputs = [_conv(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)], 24
    for half, count in ((58, 3), (116, 7), (232, 3)):
        right = nn.Sequential(_conv(inputs, half), separable(half, half, 2))
        layers.append(Wired(lambda x, a, b: shuffle(a(x), b(x)), separable(inputs, half, 2), right))
        for _ in range(count):
            layers.append(Wired(unit, nn.Sequential(_conv(half, half), separable(half, half, 1))))
        inputs = 2 * half
    return nn.Sequential(*layers, _conv(inputs, 1024), *_classifier(1024))


def densenet_121() -> nn.Module:
    def block(x: Tensor, *layers: nn.Module) -> Tensor:
        features = [x]
        for layer in layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)

    def dense(inputs: int) -> nn.Module:
        growth = nn.Conv2d(128, 32, 3, padding=1, bias=False)
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), _conv(inputs, 128), growth)

    layers, channels = [_conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 24, 16):
        layers.append(Wired(block, *(dense(channels + 32 * each) for each in range(count))))
        channels += 32 * count
        layers += [nn.BatchNorm2d(channels), nn.ReLU()]
        if count != 16:
            layers += [nn.Conv2d(channels, channels // 2, 1, bias=False), nn.AvgPool2d(2)]
            channels //= 2
    return nn.Sequential(*layers, *_classifier(channels))


def unet(channels: int = 16, inputs: int = 3, depth: int = 4) -> nn.Module:
    """Its levels upsample by turns with a transposed convolution and with bilinear resizing."""

    def double(inputs: int) -> nn.Module:
        return nn.Sequential(_conv(inputs, channels, 3), _conv(channels, channels, 3))

    if not depth:
        return double(inputs)
    if depth % 2:
        up, joined = nn.ConvTranspose2d(2 * channels, channels, 2, 2), 2 * channels
    else:
        up, joined = nn.Upsample(scale_factor=2, mode="bilinear"), 3 * channels
    inner = nn.Sequential(nn.MaxPool2d(2), unet(2 * channels, channels, depth - 1), up)
    skip = Wired(lambda x, inner: torch.cat([x, inner(x)], 1), inner)
    head = [nn.Conv2d(channels, 2, 1)] * (inputs == 3)
    return nn.Sequential(double(inputs), skip, double(joined), *head)


def yolo_v8n() -> nn.Module:
    """With the decoding of its boxes, as it is exported."""

    def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
        return _conv(inputs, outputs, kernel, stride, nn.SiLU)

    def cascade(parts: list[Tensor], layers: tuple[nn.Module, ...]) -> Tensor:
        for layer in layers:
            parts.append(layer(parts[-1]))
        return torch.cat(parts, 1)

    def c2f(inputs: int, outputs: int, count: int = 1, wrap: Any = nn.Sequential) -> nn.Module:
        half = outputs // 2
        bodies = [wrap(conv(half, half, 3), conv(half, half, 3)) for _ in range(count)]
        joined = Wired(lambda x, *layers: cascade([*x.split([half, half], 1)], layers), *bodies)
        return nn.Sequential(conv(inputs, outputs), joined, conv((2 + count) * half, outputs))

    def head(inputs: int) -> nn.Module:
        branches = (
            nn.Sequential(conv(inputs, n, 3), conv(n, n, 3), nn.Conv2d(n, n, 1)) for n in (64, 80)
        )
        return Wired(lambda x, *both: torch.cat([f(x) for f in both], 1).flatten(2), *branches)

    def neck(x: Tensor, *layers: nn.Module) -> Tensor:
        def merge(small: Tensor, large: Tensor) -> Tensor:
            return torch.cat([functional.interpolate(small, scale_factor=2.0), large], 1)

        early, middle, late, up4, up3, shrink3, down4, shrink4, down5, *heads = layers
        p5 = late(p4 := middle(p3 := early(x)))
        p3 = up3(merge(p4 := up4(merge(p5, p4)), p3))
        p4 = down4(torch.cat([shrink3(p3), p4], 1))
        p5 = down5(torch.cat([shrink4(p4), p5], 1))
        return torch.cat([head(p) for head, p in zip(heads, (p3, p4, p5), strict=True)], 2)

    def decode(x: Tensor, expectation: nn.Module) -> Tensor:
        (bins, classes), count = x.split([64, 80], 1), int(x.shape[2])
        distances = expectation(bins.view(-1, 4, 16, count).transpose(2, 1).softmax(1))
        near, far = distances.view(-1, 4, count).chunk(2, 1)
        anchors = torch.linspace(0, 40, 2 * count).view(1, 2, count)
        low, high = anchors - near, anchors + far
        boxes = torch.cat([(low + high) / 2, high - low], 1) * torch.linspace(8, 32, count)
        return torch.cat([boxes, classes.sigmoid()], 1)

    stages = [
        nn.Sequential(conv(inputs, outputs, 3, 2), c2f(outputs, outputs, count, _residual))
        for (inputs, outputs), count in zip(
            pairwise((16, 32, 64, 128, 256)), (1, 2, 2, 1), strict=True
        )
    ]
    pools = Wired(lambda x, pool: cascade([x], (pool,) * 3), nn.MaxPool2d(5, 1, 2))
    early = nn.Sequential(conv(3, 16, 3, 2), *stages[:2])
    late = nn.Sequential(stages[3], conv(256, 128), pools, conv(512, 256))
    rest = c2f(384, 128), c2f(192, 64), conv(64, 64, 3, 2), c2f(192, 128), conv(128, 128, 3, 2)
    heads = map(head, (64, 128, 256))
    body = Wired(neck, early, stages[2], late, *rest, c2f(384, 256), *heads)
    return nn.Sequential(body, Wired(decode, nn.Conv2d(16, 1, 1, bias=False)))


def lstm() -> nn.Module:
    """A recogniser of speech: two bidirectional layers over 80 mel bands."""
    recurrent = nn.LSTM(80, 256, 2, batch_first=True, bidirectional=True)
    dense = nn.Linear(512, 64)
    return Wired(lambda x, rnn, dense: dense(rnn(x)[0]).log_softmax(2), recurrent, dense)
