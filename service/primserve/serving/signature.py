"""A model's inputs and outputs as clients see them, which its config may narrow or reshape."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from primserve.errors import InputError, ModelError, UnsupportedError, suggestion
from primserve.graph.graph import blame
from primserve.graph.host_types import is_plain
from primserve.native import SMALL_TYPES, Array
from primserve.runtime import TensorInfo
from primserve.runtime.model import ANY_RANK
from primserve.serving.config import Config

# The inference protocol's name for each of our types.
DATATYPES = {
    "f32": "FP32",
    "bf16": "BF16",
    "f16": "FP16",
    "s64": "INT64",
    "s32": "INT32",
    "s16": "INT16",
    "s8": "INT8",
    "u8": "UINT8",
    "f64": "FP64",
    "u64": "UINT64",
    "u32": "UINT32",
    "u16": "UINT16",
    "boolean": "BOOL",
    "string": "BYTES",
}
# It has no small types, so they travel as the types that hold their values.
DATATYPES |= {small: DATATYPES[wider] for small, wider in SMALL_TYPES.items()}


def config_type(dtype: str) -> str:
    """A model config's name for one of our types."""
    return "TYPE_STRING" if dtype == "string" else f"TYPE_{DATATYPES[dtype]}"


# In a config's shapes, a dimension of any size.
_FREE = -1


def _fits(shape: Sequence[int | str], pattern: Sequence[int]) -> bool:
    return len(shape) == len(pattern) and all(
        wanted in (_FREE, size) or isinstance(size, str)
        for size, wanted in zip(shape, pattern, strict=False)
    )


def _translate(shape: Sequence[Any], source: Sequence[int], target: Sequence[int]) -> list[Any]:
    """`target`, with the sizes that `shape` has for the free dimensions of `source`, in order."""
    free = (size for size, dim in zip(shape, source, strict=True) if dim == _FREE)
    return [next(free) if dim == _FREE else dim for dim in target]


def _fixed_runs(pattern: Sequence[int]) -> list[int]:
    """The number of elements before, between and after the free dimensions."""
    cuts = [-1, *(i for i, dim in enumerate(pattern) if dim == _FREE), len(pattern)]
    return [math.prod(pattern[a + 1 : b]) for a, b in pairwise(cuts)]


def _model_dims(declared: Any) -> list[int]:
    return list(declared.reshape.shape if declared.HasField("reshape") else declared.dims)


class _Port:
    """A tensor that the config lists, with its shape for the client and its shape for the model."""

    def __init__(self, declared: Any, info: TensorInfo, batch: list[int]) -> None:
        types = declared.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
        wanted = config_type(info.dtype)
        given = getattr(types.get(declared.data_type), "name", declared.data_type)
        if given not in ("TYPE_INVALID", wanted):
            raise ModelError(f"data_type is {given}, but the model has {wanted}")
        self.outer, self.inner = [*batch, *declared.dims], [*batch, *_model_dims(declared)]
        is_unshaped = not declared.dims and not declared.HasField("reshape")
        if ANY_RANK in info.shape and not is_unshaped:
            info = replace(info, shape=tuple(f"{info.name}_{i}" for i in range(len(self.inner))))
        if is_unshaped:
            self.outer = self.inner = [_FREE] * len(info.shape)
        elif self.inner == [1] and not info.shape:  # how a config writes a scalar
            self.inner = []
        if min([*self.outer, *self.inner], default=0) < _FREE:
            raise ModelError(f"expected dimensions of -1 or more, got {self.outer}")
        if _fixed_runs(self.outer) != _fixed_runs(self.inner):
            raise ModelError(f"cannot reshape {self.outer} to {self.inner}")
        if not _fits(info.shape, self.inner):
            raise ModelError(f"its shape is {self.inner}, but the model has {list(info.shape)}")
        self.info = replace(info, shape=tuple(_translate(info.shape, self.inner, self.outer)))


def _ports(
    kind: str, listed: Sequence[Any], infos: dict[str, TensorInfo], batch: list[int]
) -> dict[str, _Port]:
    ports: dict[str, _Port] = {}
    for declared in listed:
        with blame(f"{kind} {(name := declared.name)!r}"):
            if name not in infos:
                raise ModelError(f"the model has no such {kind}{suggestion(name, infos)}")
            if name in ports:
                raise ModelError("it is listed twice")
            ports[name] = _Port(declared, infos[name], batch)
    return ports


def _reshaped(info: TensorInfo, array: Array, source: list[int], target: list[int]) -> Array:
    if ANY_RANK in info.shape:
        return array
    if not _fits(array.shape, source):
        raise InputError(f"{info.name!r}: expected shape {source}, got {list(array.shape)}")
    return array.reshape(_translate(array.shape, source, target))


class Signature:
    def __init__(
        self,
        inputs: list[TensorInfo],
        optional_inputs: list[TensorInfo],
        outputs: list[TensorInfo],
        config: Config,
    ) -> None:
        for info in (*inputs, *outputs):
            if not is_plain(info.dtype):
                raise UnsupportedError(
                    f"{info.name!r} is of type {info.dtype}, but the protocols carry only tensors"
                )
        self.inputs = {info.name: info for info in inputs}
        self.optional_inputs = {info.name: info for info in optional_inputs}
        self.outputs = {info.name: info for info in outputs}
        # What clients call a batching model. Whether we may merge its requests is another matter.
        self.has_batch_axis = all(
            info.shape and isinstance(info.shape[0], str) and ANY_RANK not in info.shape
            for info in (*inputs, *outputs)
        )
        # The most rows that a request may have, or 0 for any number.
        self.max_batch_size = 0
        # Whether `to_model` and `from_model` have anything to do.
        self.is_configured = config.message is not None
        if config.message is not None:
            with blame(config.origin):
                self._configure(config.message)

    def _configure(self, config: Any) -> None:
        if config.HasField("max_batch_size"):
            self.max_batch_size, self.has_batch_axis = (
                config.max_batch_size,
                config.max_batch_size > 0,
            )
            if self.max_batch_size < 0:
                raise ModelError(f"max_batch_size: expected 0 or more, got {self.max_batch_size}")
        else:  # dims that cover every axis leave none for a batch
            self.has_batch_axis &= not any(
                each.dims and len(_model_dims(each)) == len(infos[each.name].shape)
                for listed, infos in ((config.input, self.inputs), (config.output, self.outputs))
                for each in listed
                if each.name in infos
            )
        batch = [_FREE] * self.has_batch_axis
        self._inputs = _ports("input", config.input, self.inputs | self.optional_inputs, batch)
        self._outputs = _ports("output", config.output, self.outputs, batch)
        for name, port in self._inputs.items():
            (self.inputs if name in self.inputs else self.optional_inputs)[name] = port.info
        self.outputs = {name: port.info for name, port in self._outputs.items()} or self.outputs
        for info in (*self.inputs.values(), *self.outputs.values()):
            if self.has_batch_axis and not (info.shape and isinstance(info.shape[0], str)):
                raise ModelError(
                    f"max_batch_size is {self.max_batch_size}, but {info.name!r} has no free "
                    f"first dimension: its shape is {list(info.shape)}"
                )

    def to_model(self, inputs: dict[str, Array]) -> dict[str, Array]:
        reshaped = {
            name: _reshaped(port.info, inputs[name], port.outer, port.inner)
            for name, port in self._inputs.items()
            if name in inputs
        }
        for name, array in inputs.items():
            if name in self.inputs and array.ndim and 0 < self.max_batch_size < len(array):
                limit = f"the model's max_batch_size of {self.max_batch_size}"
                raise InputError(f"{name!r}: a batch of {len(array)} is more than {limit}")
        return inputs | reshaped

    def from_model(self, outputs: dict[str, Array]) -> dict[str, Array]:
        return {
            name: _reshaped(port.info, outputs[name], port.inner, port.outer)
            for name, port in self._outputs.items()
        } or outputs
