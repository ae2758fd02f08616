"""Inference in the Open Inference Protocol: the part that HTTP and gRPC have in common."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, StrictBool, TypeAdapter

from primserve.errors import InputError, suggestion
from primserve.formats.network_schema import validate
from primserve.formats.values import in_numpy_type
from primserve.ledger import Charge, string_bytes
from primserve.native import ALL_FLOATS, DTYPES, SMALL_TYPES, Array, dtype_name
from primserve.serving.scheduler import Request
from primserve.serving.served import ServedModel, Tensors
from primserve.serving.signature import DATATYPES
from primserve.tensors.inputs import as_input, model_inputs

# No model comes near these.
MOST_TENSORS, MOST_AXES = 1000, 32

# What ranking takes for each score, and what a class's text takes beside its label.
_RANK_BYTES, _CLASS_BYTES = 24, 256

# In raw BYTES, each string follows its length in this many bytes.
_LENGTH_BYTES = 4

_Count = Annotated[int, Field(ge=0, lt=2**64, strict=True)]
_Few = Field(max_length=MOST_TENSORS, fail_fast=True)
_NullIsEmpty = BeforeValidator(lambda value: {} if value is None else value)


class TensorParameters(BaseModel, frozen=True):
    binary_data_size: _Count | None = Field(
        default=None, description="Input: its bytes follow the JSON"
    )
    binary_data: StrictBool | None = Field(default=None, description="Output: send it as bytes")
    classification: _Count = Field(
        default=0, description="Output: send its k largest classes instead"
    )
    shared_memory_region: str | None = Field(default=None, description="Not supported")


class RequestParameters(BaseModel, frozen=True):
    binary_data_output: StrictBool = False
    timeout: _Count = Field(
        default=0, description="Microseconds that the request may wait; 0: no limit"
    )
    priority: _Count = Field(default=0, description="1 goes first, and 0 last")


class InputTensor(BaseModel):
    name: str
    datatype: str
    shape: list[Annotated[int, Field(ge=0, lt=2**31, strict=True)]] = Field(
        max_length=MOST_AXES, fail_fast=True
    )
    parameters: Annotated[TensorParameters, _NullIsEmpty] = TensorParameters()
    data: Any = Field(default=None, description="The values in row-major order, flat or nested")


class RequestedOutput(BaseModel):
    name: str
    parameters: Annotated[TensorParameters, _NullIsEmpty] = TensorParameters()


class InferenceRequest(BaseModel):
    id: str | None = None
    parameters: Annotated[RequestParameters, _NullIsEmpty] = RequestParameters()
    inputs: Annotated[list[InputTensor], _Few]
    outputs: Annotated[list[RequestedOutput], _Few] | None = None


_REQUEST = TypeAdapter(InferenceRequest)


@dataclass(slots=True)
class V2Request(Request):
    id: str = ""
    outputs: dict[str, TensorParameters] = field(default_factory=dict)
    binary_outputs: bool = False


def parse(document: dict[str, Any]) -> InferenceRequest:
    return validate(_REQUEST, document)


def _split_bytes(data: memoryview, count: int, charge: Charge) -> Array:
    """BYTES come one after another, each behind its length."""
    if count * _LENGTH_BYTES > len(data):
        raise InputError(f"expected {count} strings, each after its length, got {len(data)} bytes")
    charge.grow(len(data) + string_bytes(2 * count, len(data)))
    items, end = np.empty(count, object), 0
    for index in range(count):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise InputError(f"string {index} of {count} is cut off")
        items[index] = bytes(data[start:end])
    if end != len(data):
        raise InputError(f"expected {count} strings, but {len(data) - end} more bytes follow them")
    return items


def _array(tensor: InputTensor, dtype: str, charge: Charge) -> Array:
    """`data` is a memoryview if the tensor came as bytes."""
    shape, data, count = tensor.shape, tensor.data, math.prod(tensor.shape)
    if tensor.datatype != DATATYPES[dtype]:
        raise InputError(f"expected datatype {DATATYPES[dtype]}, got {tensor.datatype!r}")
    if data is None:
        raise InputError("expected `data`, or `binary_data_size` among its parameters")
    if isinstance(data, memoryview) and dtype == "string":
        data = _split_bytes(data, count, charge)
    elif isinstance(data, memoryview):
        sent = DTYPES[SMALL_TYPES.get(dtype, dtype)]
        if len(data) != (size := count * sent.itemsize):
            raise InputError(f"expected {size} bytes for shape {shape}, got {len(data)}")
        # A byte other than 0 or 1 is no boolean, and converting it says so.
        data = np.frombuffer(data, np.uint8 if dtype == "boolean" else sent)
    array = as_input(data, dtype, charge)
    if array.size != count or (count and array.ndim > 1 and list(array.shape) != shape):
        raise InputError(f"expected data for shape {shape}, got shape {list(array.shape)}")
    try:
        return array.reshape(shape)
    except ValueError:
        raise InputError(f"shape {shape} is too large") from None


def decode(served: ServedModel, message: InferenceRequest, charge: Charge) -> V2Request:
    outputs = message.outputs or []
    for tensors in (message.inputs, outputs):
        seen = set()
        for tensor in tensors:
            if tensor.name in seen:
                raise InputError(f"the request lists {tensor.name!r} twice")
            if tensor.parameters.shared_memory_region is not None:
                raise InputError(f"{tensor.name!r}: shared memory is not supported")
            seen.add(tensor.name)
    for output in outputs:
        if output.name not in served.outputs:
            hint = suggestion(output.name, served.outputs)
            hint = hint or f"; its outputs are {', '.join(served.outputs)}"
            raise InputError(f"the model has no output {output.name!r}{hint}")
        if output.parameters.classification and served.outputs[output.name].dtype == "string":
            raise InputError(f"output {output.name!r} holds strings, which have no classification")
    inputs = model_inputs(served.all_inputs, {t.name: t for t in message.inputs}, charge, _array)
    for name, array in inputs.items():
        # Triton has no scalars, so its clients send one as a tensor of one element.
        if array.shape == (1,) and not served.all_inputs[name].shape:
            inputs[name] = array.reshape(())
    return V2Request(
        inputs,
        timeout=message.parameters.timeout / 1e6 or math.inf,
        priority=message.parameters.priority or math.inf,
        id=(message.id or "").encode(errors="replace").decode(),
        outputs={output.name: output.parameters for output in outputs},
        binary_outputs=message.parameters.binary_data_output,
    )


def _classes(
    served: ServedModel, labels: list[str], scores: Array, count: int, charge: Charge
) -> Array:
    """`value:index` or `value:index:label` for the largest values, largest first and NaN last."""
    batch = scores.shape[:1] if served.has_batch_axis else ()
    rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
    count = min(count, rows.shape[1])
    style = "f" if dtype_name(scores.dtype) in ALL_FLOATS else "d"

    def describe(value: Any, index: Any) -> str:
        label = labels[index] if index < len(labels) else ""
        return f"{value.item():{style}}:{index}" + (f":{label}" if label else "")

    if not rows.size:
        return np.empty((*batch, count), object)
    longest_label = max(map(len, labels), default=0)
    charge.grow(rows.size * _RANK_BYTES + len(rows) * count * (_CLASS_BYTES + 4 * longest_label))
    rows = in_numpy_type(rows)
    # Inverting reverses the order of integers and booleans, and unlike negating cannot overflow.
    best = np.argsort(-rows if style == "f" else ~rows, axis=1, kind="stable")[:, :count]
    values = np.take_along_axis(rows, best, axis=1)
    texts = map(describe, values.flat, best.flat)
    return np.fromiter(texts, object, best.size).reshape(*batch, count)


def reply(
    served: ServedModel, request: V2Request, outputs: Tensors, charge: Charge
) -> tuple[dict[str, Any], list[Array]]:
    """The reply without its data, and the array that goes with each of its outputs."""
    tensors, arrays = [], []
    for name in request.outputs or outputs:
        array, datatype = outputs[name], DATATYPES[dtype_name(outputs[name].dtype)]
        if dtype_name(array.dtype) in SMALL_TYPES:
            charge.grow((array := in_numpy_type(array)).nbytes)
        if request.outputs and (count := request.outputs[name].classification):
            array, datatype = _classes(served, served.labels[name], array, count, charge), "BYTES"
        tensors.append({"name": name, "datatype": datatype, "shape": array.shape})
        arrays.append(array)
    head = {"model_name": served.name, "model_version": served.version, "id": request.id}
    return {**head, "outputs": tensors}, arrays


def as_bytes(array: Array, charge: Charge) -> memoryview:
    """Numbers are not copied."""
    if array.dtype != object:
        return array.ravel().view(np.uint8).data
    # Many values may be one long label, so the array's own size says little.
    before, packed = charge.size, bytearray()
    characters = sum(len(text) * (1 if text.isascii() else 4) for text in array.flat)
    charge.grow(array.size * _LENGTH_BYTES + characters)
    for text in map(str.encode, array.flat):
        packed += len(text).to_bytes(_LENGTH_BYTES, "little") + text
    charge.resize(before + len(packed))
    return memoryview(packed)
