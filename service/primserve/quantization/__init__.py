"""Makes an int8 graph of an f32 one."""

from primserve.quantization.search import Outcome, quantize

__all__ = ["Outcome", "quantize"]
