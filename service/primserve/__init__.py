"""A CPU inference server on its own library of deep-learning primitives.

The names listed here are the public interface. The subpackages are internal.
"""

from primserve.errors import Error, InputError, ModelError, UnsupportedError
from primserve.native import version as _version
from primserve.runtime import StepProfile, TensorInfo
from primserve.tasks import Generation, Model, TaskInfo, load

__version__ = str(_version())

__all__ = [
    "Error",
    "Generation",
    "InputError",
    "Model",
    "ModelError",
    "StepProfile",
    "TaskInfo",
    "TensorInfo",
    "UnsupportedError",
    "__version__",
    "load",
]
