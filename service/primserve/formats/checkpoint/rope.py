"""The frequencies of rotary position embeddings, with the scalings that lengthen a context."""

import math
from typing import Annotated

import numpy as np
from pydantic import AliasChoices, Field

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.settings import Count, Settings, require
from primserve.graph.ops.binary import Multiply
from primserve.graph.ops.eltwise import Cos, Sin
from primserve.graph.ops.layout import reshape
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import Array

Positive = Annotated[float, Field(ge=1e-6, le=1e15)]
Theta = Annotated[float, Field(gt=1, le=1e15)]

# "dynamic" changes nothing until a text is longer than max_position_embeddings, which is refused.
_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


def frequencies(theta: float, size: int) -> Array:
    """For each pair of a head. Far positions magnify each rounding, so those are the library's."""
    if size % 2:
        raise ModelError(f"rotary positions need heads of an even size, not {size}")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.asarray(1 / (theta ** exponents.astype(np.float64)).astype(np.float32))


def rotation(positions: Tensor, pairs: Array, magnitude: float = 1) -> tuple[Tensor, Tensor]:
    """The cosines and sines [tokens, 1, pairs] of f32 positions, at each pair's frequency."""
    angles = apply(Multiply(), reshape(positions, (*positions.shape, 1, 1)), constant(pairs, "f32"))
    cos, sin = (apply(op, angles) for op in (Cos(), Sin()))
    if magnitude != 1:
        cos, sin = (apply(Multiply(), each, constant(magnitude, "f32")) for each in (cos, sin))
    return cos, sin


class Rope(Settings):
    """`rope_parameters`, or `rope_scaling` as it was called when theta stood outside it."""

    rope_type: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Theta | None = None
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    # Llama 3's
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    # YaRN's
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def check(self) -> None:
        if self.rope_type not in _TYPES:
            raise UnsupportedError(
                f"the rope_type {self.rope_type!r:.200} is not supported; {', '.join(_TYPES)} are"
            )
        require(self, partial_rotary_factor=1, mscale_all_dim=None)
        if self.rope_type != "default" and not self.factor:
            raise ModelError(f"the rope_type {self.rope_type!r} needs a factor")
        if self.high_freq_factor <= self.low_freq_factor:
            raise ModelError("high_freq_factor must be above low_freq_factor")

    def context(self, positions: int) -> int:
        """Qwen's manual turns YaRN on and leaves max_position_embeddings as it was."""
        original = self.original_max_position_embeddings if self.rope_type == "yarn" else None
        return max(positions, int((original or 0) * (self.factor or 1)))

    @property
    def magnitude(self) -> float:
        """YaRN sharpens attention by scaling the queries and the keys."""
        if self.rope_type != "yarn":
            return 1
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor or 1, 1))

    def frequencies(self, theta: float, size: int, positions: int) -> Array:
        """A scaling slows a pair by its factor, but leaves it a share of its own frequency."""
        theta, trained = self.rope_theta or theta, self.original_max_position_embeddings
        plain = frequencies(theta, size)
        if self.rope_type == "linear":
            kept = np.zeros_like(plain)
        elif self.rope_type == "llama3":
            turns = (trained or positions) / (2 * math.pi / plain)
            kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        elif self.rope_type == "yarn":
            kept = 1 - self._yarn_ramp(theta, size, trained or positions)
        else:
            return plain
        kept = kept.clip(0, 1)
        return np.asarray((1 - kept) * plain / (self.factor or 1) + kept * plain)

    def _yarn_ramp(self, theta: float, size: int, trained: int) -> Array:
        """Rises from the pair that turns beta_fast times in the trained context to beta_slow's."""
        first, last = (
            size / 2 * math.log(trained / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        return (np.arange(size // 2, dtype=np.float32) - first) / (last - first or 1e-3)
