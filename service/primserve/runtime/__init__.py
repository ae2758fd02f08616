"""Loaded models, and the plans that run them."""

from primserve.runtime.model import Model, OptionalInfo, TensorInfo
from primserve.runtime.plan import StepProfile

__all__ = ["Model", "OptionalInfo", "StepProfile", "TensorInfo"]
