"""Sparse constants, which become dense when they are read."""

import math

import numpy as np

from primserve.errors import ModelError
from primserve.formats.onnx.file import OnnxFile
from primserve.formats.onnx.schema import messages
from primserve.graph.checks import Checks
from primserve.graph.graph import blame
from primserve.graph.tensor import Tensor, check_shape, deferred_constant
from primserve.ledger import ledger
from primserve.native import DTYPES, Array


def densified(proto: messages.SparseTensorProto, file: OnnxFile) -> Tensor:
    """Its indices are flat, or have one column for each axis."""
    check, shape, values = Checks(), tuple(proto.dims), file.tensor(proto.values)
    check_shape(check, shape)
    dtype, count = DTYPES[values.dtype], math.prod(shape)
    check.that(count * dtype.itemsize < 2**62, f"shape {list(shape)} is too large")
    check.that(values.rank == 1, f"expected a list of sparse values, got {values}")
    indices = file.tensor(proto.indices) if values.size != 0 else None
    if indices:
        fits = indices.shape in (values.shape, (*values.shape, len(shape)))
        is_signed = indices.dtype in ("s64", "s32", "s16", "s8")
        check.that(fits and is_signed, f"indices {indices} cannot place {values} in {list(shape)}")

    def load() -> Array:
        dense = ledger.array(count * dtype.itemsize, np.zeros, shape, dtype)
        if dtype.hasobject:
            dense.fill("")
        if indices:
            at = indices.value.astype(np.int64)
            if ((at < 0) | (at >= (count if at.ndim == 1 else shape))).any():
                raise ModelError(f"a sparse index lies outside shape {list(shape)}")
            dense.put(
                at if at.ndim == 1 else np.ravel_multi_index(tuple(at.T), shape), values.value
            )
        return dense

    return deferred_constant(values.dtype, shape, load)


def sparse_initializers(graph: messages.GraphProto, file: OnnxFile) -> dict[str, Tensor]:
    constants = {}
    for proto in graph.sparse_initializer:
        with blame(f"initializer {proto.values.name!r}"):
            constants[proto.values.name] = densified(proto, file)
    return constants
