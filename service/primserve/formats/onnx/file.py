"""Opens an ONNX file and leaves its weights in it, so that loading never holds two copies."""

import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from primserve.errors import ModelError, UnsupportedError
from primserve.formats import wire
from primserve.formats.files import OpenFile, beside
from primserve.formats.onnx.schema import messages
from primserve.formats.values import to_array
from primserve.graph.checks import Checks
from primserve.graph.ops.block_quantization import unpack_codes
from primserve.graph.tensor import Tensor, check_shape, constant, deferred_constant
from primserve.ledger import Charge, ledger
from primserve.native import DTYPES, WIDER_TYPES, Array

# Weights that protobuf has to parse are held as bytes, as a message and as an array.
_PARSED_PER_BYTE = 3

_DTYPES: dict[int, str] = {
    messages.TensorProto.FLOAT: "f32",
    messages.TensorProto.DOUBLE: "f64",
    messages.TensorProto.FLOAT16: "f16",
    messages.TensorProto.BFLOAT16: "bf16",
    messages.TensorProto.INT64: "s64",
    messages.TensorProto.INT32: "s32",
    messages.TensorProto.INT16: "s16",
    messages.TensorProto.INT8: "s8",
    messages.TensorProto.UINT64: "u64",
    messages.TensorProto.UINT32: "u32",
    messages.TensorProto.UINT16: "u16",
    messages.TensorProto.UINT8: "u8",
    messages.TensorProto.BOOL: "boolean",
    messages.TensorProto.STRING: "string",
}

# By name, since older releases of the onnx package lack some of them.
_SMALL_DTYPES = {
    "FLOAT8E4M3FN": "f8e4m3fn",
    "FLOAT8E4M3FNUZ": "f8e4m3fnuz",
    "FLOAT8E5M2": "f8e5m2",
    "FLOAT8E5M2FNUZ": "f8e5m2fnuz",
    "FLOAT8E8M0": "f8e8m0",
    "FLOAT4E2M1": "f4e2m1",
    "INT4": "s4",
    "UINT4": "u4",
    "INT2": "s2",
    "UINT2": "u2",
}
_DTYPES |= {
    code: _SMALL_DTYPES[name]
    for name, code in messages.TensorProto.DataType.items()
    if name in _SMALL_DTYPES
}
# A file holds several values of these in each byte.
_PACKED_BITS = {"f4e2m1": 4, "s4": 4, "u4": 4, "s2": 2, "u2": 2}

# The field that lists a tensor's values if it has no raw data. Other types use `int32_data`.
_LISTS = {
    "f32": "float_data",
    "f64": "double_data",
    "s64": "int64_data",
    "u64": "uint64_data",
    "u32": "uint64_data",
}


def dtype_of(code: int) -> str:
    if code not in _DTYPES:
        known = code in messages.TensorProto.DataType.values()
        raise UnsupportedError(
            f"type {messages.TensorProto.DataType.Name(code) if known else code} is not supported"
        )
    return _DTYPES[code]


def code_of(dtype: str) -> int:
    return next(code for code, name in _DTYPES.items() if name == dtype)


def _split(
    file: OpenFile, charge: Charge, message: wire.Field, number: int
) -> tuple[bytes, list[wire.Field]]:
    """Returns a message's bytes without one field, and the positions of that field."""
    start, end = message.payload, message.end
    taken = [f for f in wire.fields(file.peek, start, end) if f.number == number and f.is_delimited]
    kept = zip([start, *(f.end for f in taken)], [*(f.start for f in taken), end], strict=True)
    charge.grow(_PARSED_PER_BYTE * (end - start - sum(f.end - f.start for f in taken)))
    return b"".join(
        file.read(begin, stop - begin).data for begin, stop in kept if stop > begin
    ), taken


def _check_text(model: messages.ModelProto, initializers: Iterable[str]) -> None:
    """Protobuf returns bytes in place of a string that is not UTF-8."""
    graph = model.graph
    texts = [graph.name, *initializers, *(each.name for each in (*graph.input, *graph.output))]
    texts += [each.values.name for each in graph.sparse_initializer]
    texts += [dim.dim_param for each in graph.input for dim in each.type.tensor_type.shape.dim]
    nodes = [*graph.node, *(node for each in model.functions for node in each.node)]
    for node in nodes:
        texts += [node.name, node.op_type, node.domain, *node.input, *node.output]
        texts += [each.name for each in node.attribute]
        nodes += [inner for each in node.attribute if each.HasField("g") for inner in each.g.node]
    for text in texts:
        if not isinstance(text, str):
            raise ModelError(f"the name {text[:60]!r} is not UTF-8")


def _external_number(entries: dict[str, str], key: str, default: int) -> int:
    try:
        return int(entries.get(key, default))
    except ValueError:
        raise ModelError(f"the {key} of its external data is not a number") from None


def _strings(proto: messages.TensorProto, shape: tuple[int, ...]) -> Tensor:
    if (count := len(proto.string_data)) != math.prod(shape):
        raise ModelError(f"expected strings for shape {list(shape)}, got {count}")
    return constant(to_array([*proto.string_data], "string", ModelError).reshape(shape), "string")


class OnnxFile:
    def __init__(self, path: Path) -> None:
        self._file = file = OpenFile(path)
        self._charge = charge = Charge()
        self._external = cache(lambda name: OpenFile(beside(path, name), keep_open=False))
        self.initializers: dict[str, tuple[messages.TensorProto, wire.Field | None]] = {}
        try:
            whole = wire.Field(number=0, is_delimited=True, start=0, payload=0, end=file.size)
            rest, graphs = _split(file, charge, whole, messages.ModelProto.GRAPH_FIELD_NUMBER)
            self.model = messages.ModelProto.FromString(rest)
            if len(graphs) != 1:
                raise DecodeError
            rest, stored = _split(
                file, charge, graphs[0], messages.GraphProto.INITIALIZER_FIELD_NUMBER
            )
            self.model.graph.MergeFromString(rest)
            for field in stored:
                rest, raw = _split(file, charge, field, messages.TensorProto.RAW_DATA_FIELD_NUMBER)
                proto = messages.TensorProto.FromString(rest)
                self.initializers[proto.name] = proto, raw[-1] if raw else None
        except DecodeError:
            raise ModelError("the file is cut off, or is not an ONNX model") from None
        _check_text(self.model, self.initializers)

    def tensor(self, proto: messages.TensorProto, raw: wire.Field | None = None) -> Tensor:
        dtype, shape = dtype_of(proto.data_type), tuple(proto.dims)
        if not (bits := _PACKED_BITS.get(dtype)):
            return self._stored(proto, raw, dtype, shape)
        check_shape(Checks(), shape)
        count = math.prod(shape)
        packed = self._stored(proto, raw, "u8", (-(-count * bits // 8),))

        def load() -> Array:
            codes = ledger.array(count, unpack_codes, packed.value, bits)
            return codes[:count].view(DTYPES[dtype]).reshape(shape)

        return deferred_constant(dtype, shape, load)

    def _stored(
        self,
        proto: messages.TensorProto,
        raw: wire.Field | None,
        dtype: str,
        shape: tuple[int, ...],
    ) -> Tensor:
        size = math.prod(shape) * DTYPES[dtype].itemsize
        if proto.data_location == messages.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in proto.external_data}
            length = _external_number(entries, "length", size)
            file = self._external(str(entries.get("location", "")))
            return file.tensor(dtype, shape, _external_number(entries, "offset", 0), length)
        if raw:
            return self._file.tensor(dtype, shape, raw.payload, raw.end - raw.payload)
        check_shape(Checks(), shape)
        if dtype == "string":
            return _strings(proto, shape)
        listed = getattr(proto, _LISTS.get(dtype, "int32_data"))
        # Floats of 16 bits or fewer are listed as their bit patterns.
        bits = np.dtype(f"u{DTYPES[dtype].itemsize}") if dtype in WIDER_TYPES else DTYPES[dtype]
        data = (
            proto.raw_data
            or np.array(listed, bits if dtype == "u64" else None).astype(bits).tobytes()
        )
        if len(data) != size:
            raise ModelError(f"expected {size} bytes for shape {list(shape)}, got {len(data)}")
        return constant(np.frombuffer(data, DTYPES[dtype]).reshape(shape))
