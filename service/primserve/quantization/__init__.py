"""Quantises an f32 graph to int8, or a decoder's weights to blocks."""

from primserve.quantization.search import Outcome, quantize

__all__ = ["Outcome", "quantize"]
