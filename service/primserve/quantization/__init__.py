"""Quantises an f32 graph to int8."""

from primserve.quantization.search import Outcome, quantize

__all__ = ["Outcome", "quantize"]
