"""Loaded models, and the plans that run them."""

from primserve.runtime.model import Model, TensorInfo, load
from primserve.runtime.plan import StepProfile

__all__ = ["Model", "StepProfile", "TensorInfo", "load"]
