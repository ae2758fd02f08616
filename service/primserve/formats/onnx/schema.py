"""The protobuf messages of ONNX, without the rest of its package, which is slow to import."""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["messages"]


def _load_alone(package: str, module: str) -> ModuleType:
    parent = find_spec(package)
    spec = parent and PathFinder.find_spec(module, parent.submodule_search_locations)
    if not spec or not spec.loader:
        raise ImportError(f"no module named {package}.{module}")
    loaded = module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as messages
else:
    messages = _load_alone("onnx", "onnx_ml_pb2")
