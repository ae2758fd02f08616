"""Runs a graph file on real oneDNN, one op at a time, through its C API."""

import math
import re
from pathlib import Path

import cffi
import numpy as np

from primserve.native import DTYPES, FLOATS

_DECLARATIONS = """
typedef struct {
  size_t id; int ndims; int64_t dims[12]; int type, property, layout; int64_t strides[12];
} tensor;
int dnnl_engine_create(void **, int, size_t);
int dnnl_stream_create(void **, void *, unsigned);
int dnnl_stream_wait(void *);
int dnnl_graph_op_create(void **, size_t, int, const char *);
int dnnl_graph_op_add_input(void *, tensor *);
int dnnl_graph_op_add_output(void *, tensor *);
int dnnl_graph_op_set_attr_f32(void *, int, float *, size_t);
int dnnl_graph_op_set_attr_s64(void *, int, int64_t *, size_t);
int dnnl_graph_op_set_attr_bool(void *, int, uint8_t *, size_t);
int dnnl_graph_op_set_attr_str(void *, int, const char *, size_t);
int dnnl_graph_graph_create(void **, int);
int dnnl_graph_add_op(void *, void *);
int dnnl_graph_graph_finalize(void *);
int dnnl_graph_graph_filter(void *, int);
int dnnl_graph_graph_get_partitions(void *, size_t, void **);
int dnnl_graph_compiled_partition_create(void **, void *);
int dnnl_graph_partition_compile(void *, void *, size_t, tensor **, size_t, tensor **, void *);
int dnnl_graph_compiled_partition_query_logical_tensor(void *, size_t, tensor *);
int dnnl_graph_tensor_create(void **, tensor *, void *, void *);
int dnnl_graph_compiled_partition_execute(void *, void *, size_t, void **, size_t, void **);
"""
_TYPES = {"f16": 1, "bf16": 2, "f32": 3, "s32": 4, "s8": 5, "u8": 6, "boolean": 8}
_CPU = _FUSION = _VARIABLE = _IN_ORDER = 1
_STRIDED, _UNKNOWN = 2, -(2**63)


class DeclinedError(Exception):
    pass


def _enum(header, prefix):
    """The values whose names begin with the prefix, by the rest in lower case without `_`."""
    values, value = {}, -1
    for name, given in re.findall(rf"^ +{prefix}(\w+)(?: = (\w+))?,", header, re.MULTILINE):
        values[name.replace("_", "")] = value = int(given, 0) if given else value + 1
    return values


class OneDNN:
    """Its objects are never destroyed, since it serves one short run."""

    def __init__(self, prefix):
        self.ffi = cffi.FFI()
        self.ffi.cdef(_DECLARATIONS)
        self.lib = self.ffi.dlopen(str(Path(prefix, "lib/libdnnl.so")))
        header = Path(prefix, "include/oneapi/dnnl/dnnl_graph_types.h").read_text()
        self.kinds = _enum(header, "dnnl_graph_op_(?!attr)")
        self.kinds["batchnormtrainingbackward"] = self.kinds["batchnormbackward"]
        self.attributes = _enum(header, "dnnl_graph_op_attr_")
        self.engine = self._create("engine_create", _CPU, 0)
        self.stream = self._create("stream_create", self.engine, _IN_ORDER)

    def _call(self, name, *arguments):
        if status := getattr(self.lib, f"dnnl_{name}")(*arguments):
            raise DeclinedError(f"{name} gave status {status}")

    def _create(self, name, *arguments):
        handle = self.ffi.new("void **")
        self._call(name, handle, *arguments)
        return handle[0]

    def _set(self, op, name, kind, value):
        key = self.attributes[name.replace("_", "")]
        if kind == "string":
            self._call("graph_op_set_attr_str", op, key, value.encode(), len(value))
            return
        values, count = (value, len(value)) if kind.endswith("[]") else ([value], 1)
        self._call(f"graph_op_set_attr_{kind.removesuffix('[]')}", op, key, values, count)

    def _describe(self, number, dtype, shape):
        """Row-major; or with an unknown rank, for oneDNN to work out."""
        rank = -1 if min(shape, default=0) < 0 else len(shape)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)] or [_UNKNOWN] * 12
        fields = (number, rank, shape, _TYPES[dtype], _VARIABLE, _STRIDED, strides)
        return self.ffi.new("tensor *", fields)

    def _compile(self, spec, inputs, outputs):
        op = self._create("graph_op_create", 0, self.kinds[spec["kind"].lower()], b"op")
        for side, tensors in (("input", inputs), ("output", outputs)):
            for tensor in tensors:
                self._call(f"graph_op_add_{side}", op, tensor)
        for name, attribute in (spec.get("attrs") or {}).items():
            self._set(op, name, attribute["type"], attribute["value"])
        graph, partition = self._create("graph_graph_create", _CPU), self.ffi.new("void **")
        self._call("graph_add_op", graph, op)
        self._call("graph_graph_finalize", graph)
        self._call("graph_graph_filter", graph, _FUSION)
        self._call("graph_graph_get_partitions", graph, 1, partition)
        compiled = self._create("graph_compiled_partition_create", partition[0])
        ports = (len(inputs), inputs, len(outputs), outputs)
        self._call("graph_partition_compile", partition[0], compiled, *ports, self.engine)
        for tensor in outputs:
            self._call("graph_compiled_partition_query_logical_tensor", compiled, tensor.id, tensor)
        return compiled

    def run_op(self, spec, given):
        """Narrow floats are widened around it, since oneDNN needs a CPU that has them."""
        if spec["kind"] == "TypeCast":
            return [given[0].astype(DTYPES[spec["outputs"][0]["dtype"]])]
        count, records = len(given), spec["inputs"] + spec["outputs"]
        types = ["f32" if each["dtype"] in FLOATS else each["dtype"] for each in records]
        shapes = [each.shape for each in given] + [each["shape"] for each in spec["outputs"]]
        tensors = list(map(self._describe, range(len(records)), types, shapes))
        compiled = self._compile(spec, tensors[:count], tensors[count:])
        values = [*given, *(np.zeros(list(each.dims[0 : each.ndims])) for each in tensors[count:])]
        arrays = [
            np.array(a, DTYPES[dtype], order="C") for a, dtype in zip(values, types, strict=True)
        ]
        bound = [
            self._create(
                "graph_tensor_create", tensor, self.engine, self.ffi.cast("void *", a.ctypes.data)
            )
            for tensor, a in zip(tensors, arrays, strict=True)
        ]
        ports = (count, bound[:count], len(bound) - count, bound[count:])
        self._call("graph_compiled_partition_execute", compiled, self.stream, *ports)
        self._call("stream_wait", self.stream)
        results = zip(arrays[count:], spec["outputs"], strict=True)
        return [array.astype(DTYPES[each["dtype"]]) for array, each in results]

    def run(self, document, inputs):
        """Every tensor of the graph, by name."""
        values, pending = dict(inputs), list(document["graph"])
        while pending:
            spec = next(
                op for op in pending if all(str(each["id"]) in values for each in op["inputs"])
            )
            pending.remove(spec)
            if spec["kind"] != "End":
                results = self.run_op(spec, [values[str(each["id"])] for each in spec["inputs"]])
                values |= {
                    str(each["id"]): a for each, a in zip(spec["outputs"], results, strict=True)
                }
        return values
