"""Scaling, imputing and selecting features, and encoding categories."""

from typing import Any

import numpy as np

from primserve.errors import ModelError
from primserve.formats.onnx.casts import cast
from primserve.formats.onnx.maths import divide, equal, less, multiply, subtract, where
from primserve.formats.onnx.ml.attributes import (
    as_f32,
    as_floats,
    check_lengths,
    converts_ml,
    listed,
    tensor_attribute,
)
from primserve.formats.onnx.node import Node
from primserve.graph import dims
from primserve.graph.ops.binary import NotEqual
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.classical import Lookup
from primserve.graph.ops.indexing import Gather, Pad, Slice
from primserve.graph.ops.layout import Concat, reshape
from primserve.graph.ops.reduction import ReduceL1, ReduceL2, ReduceMax
from primserve.graph.ops.strings import StringLookup
from primserve.graph.tensor import Tensor, apply, constant
from primserve.native import Array, dtype_name

_NORMS = {"MAX": ReduceMax, "L1": ReduceL1, "L2": ReduceL2}

# By the type of a table's values: how its attributes' names end, their kind, and the default.
_VALUE_TYPES: dict[str, tuple[str, str, Any]] = {
    "string": ("string", "STRINGS", "_Unused"),
    "s64": ("int64", "INTS", -1),
    "f32": ("float", "FLOATS", -0.0),
}


def _per_feature(node: Node, x: Tensor, name: str, kind: str = "FLOATS") -> Tensor:
    values = listed(node, name, kind)
    node.check.that(x.rank, "expected features, got a scalar")
    if len(values) != 1:
        node.check.equal(f"the number of features, as {name} has it", x.shape[-1], len(values))
    return constant(values, x.dtype)


@converts_ml("Scaler")
def _scaler(node: Node) -> Tensor:
    x = as_floats(node, node[0])
    offsets, scales = (_per_feature(node, x, name) for name in ("offset", "scale"))
    return as_f32(multiply(subtract(x, offsets), scales))


@converts_ml("Normalizer")
def _normalizer(node: Node) -> Tensor:
    x = as_floats(node, node.ranked(0, 1, 2))
    norms = apply(_NORMS[node.choice("norm", *_NORMS)]((-1,), keep_dims=True), x)
    return as_f32(divide(x, where(equal(norms, 0), constant(1, x.dtype), norms)))


@converts_ml("Imputer")
def _imputer(node: Node) -> Tensor:
    x = node[0]
    node.ignore(*(f"replaced_value_{each}" for each in ("float", "int64")))
    node.check.that(x.dtype in ("f32", "f64", "s32", "s64"), f"expected numbers, got {x}")
    suffix, kind, _ = _VALUE_TYPES["f32" if x.dtype in ("f32", "f64") else "s64"]
    replaced = node.attribute(f"replaced_value_{suffix}", 0, kind[:-1])
    is_missing = apply(NotEqual(), x, x) if np.isnan(replaced) else equal(x, replaced)
    return where(is_missing, _per_feature(node, x, f"imputed_value_{suffix}s", kind), x)


@converts_ml("Binarizer")
def _binarizer(node: Node) -> Tensor:
    x = node[0]
    exceeds = less(node.attribute("threshold", 0.0), as_floats(node, x))
    return apply(TypeCast(x.dtype), exceeds)


@converts_ml("ArrayFeatureExtractor")
def _extract_features(node: Node) -> Tensor:
    x, indices = node.ranked(0, 1), node[1]
    picked = apply(Gather(-1), x, reshape(indices, [indices.size]))
    return reshape(picked, (1, indices.size)) if x.rank == 1 else picked


@converts_ml("FeatureVectorizer")
def _join_features(node: Node) -> Tensor:
    """Each input is cut, or padded with zeros, to its width."""
    widths, parts = node.attribute("inputdimensions", ()), []
    node.check.equal("the number of inputdimensions", len(widths), len(node.inputs))
    for index, width in enumerate(widths):
        x = as_f32(as_floats(node, node.ranked(index, 1)))
        x = reshape(x, (1, x.size) if x.rank == 1 else (x.shape[0], dims.product(x.shape[1:])))
        node.check.at_least("each of inputdimensions", width, 0)
        kept = dims.minimum(x.shape[1], width)
        zero = constant(0, "f32")
        parts.append(apply(Pad(1, 0, width - kept), apply(Slice(1, 0, kept), x), zero))
    return apply(Concat(1), *parts)


def _looked_up(x: Tensor, keys: Array, values: Array, required: bool = False) -> Tensor:
    """The value at each key's first place. `values` has one more at its end, for all the rest."""
    if x.dtype == "s16":
        x, keys = cast(x, "s32"), keys.astype(np.int32) if keys.dtype == np.int16 else keys
    if x.dtype != dtype_name(keys.dtype):
        raise ModelError(f"the keys are {dtype_name(keys.dtype)}, but the input is {x}")
    if x.dtype == "string":
        first = {key: place for place, key in reversed([*enumerate(keys)])}
        keys, places = np.array([*first][::-1], object), np.array([*first.values()][::-1], np.int64)
        indices = apply(StringLookup(tuple(keys), required), x)
    else:
        keys, places = np.unique(keys, return_index=True)
        indices = apply(Lookup(required), x, constant(keys))
    table = values[np.append(places, -1)]
    if np.array_equal(table, np.arange(len(table))):
        return apply(TypeCast(dtype_name(table.dtype)), indices)
    return apply(Gather(), constant(table), indices)


@converts_ml("OneHotEncoder")
def _one_hot(node: Node) -> Tensor:
    x, keys = node[0], listed(node, "cats_strings", "STRINGS")
    if x.dtype != "string":
        x, keys = cast(x, "s64"), listed(node, "cats_int64s", "INTS")
    node.check.that(keys.size, f"there are no categories for {node[0]}")
    columns = np.arange(len(keys), dtype=np.int32)
    # Of equal categories the last counts.
    values = np.append(columns[::-1], np.int32(len(keys)))
    column = _looked_up(x, keys[::-1], values, required=not node.flag("zeros", 1))
    return as_f32(equal(reshape(column, (*x.shape, 1)), constant(columns)))


def _with_default(node: Node, values: Array) -> Array:
    node.ignore(*(f"default_{suffix}" for suffix, *_ in _VALUE_TYPES.values()))
    default = tensor_attribute(node, "default_tensor")
    if default is None:
        like = {"O": "string", "f": "f32"}.get(values.dtype.kind, "s64")
        suffix, _, usual = _VALUE_TYPES[like]
        default = np.array([node.attribute(f"default_{suffix}", usual)], values.dtype)
    if default.size != 1 or default.dtype != values.dtype:
        raise ModelError(f"expected one default in the type of the values, got {default[:5]}")
    return np.append(values, default)


def _one_list(node: Node, prefix: str) -> Array:
    lists = [listed(node, f"{prefix}_{end}s", kind) for end, kind, _ in _VALUE_TYPES.values()]
    lists.append(np.zeros(0) if (t := tensor_attribute(node, f"{prefix}_tensor")) is None else t)
    if len(given := [each for each in lists if each.size]) != 1:
        raise ModelError(f"expected one list of {prefix}, got {len(given)}")
    return given[0]


def _map_either_way(node: Node, strings: Array, integers: Array) -> Tensor:
    keys, values = (strings, integers) if node[0].dtype == "string" else (integers, strings)
    return _looked_up(node[0], keys[::-1], _with_default(node, values[::-1]))


@converts_ml("CategoryMapper")
def _category_mapper(node: Node) -> Tensor:
    strings, integers = listed(node, "cats_strings", "STRINGS"), listed(node, "cats_int64s", "INTS")
    check_lengths(cats_strings=strings, cats_int64s=integers)
    return _map_either_way(node, strings, integers)


@converts_ml("LabelEncoder")
def _label_encoder(node: Node) -> Tensor:
    if (classes := listed(node, "classes_strings", "STRINGS")).size:  # the first version
        return _map_either_way(node, classes, np.arange(len(classes)))
    keys, values = _one_list(node, "keys"), _one_list(node, "values")
    check_lengths(keys=keys, values=values)
    return _looked_up(node[0], keys, _with_default(node, values))
