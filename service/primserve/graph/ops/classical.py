"""Classical machine learning: decision trees, tables of categories, and pairs of classes."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from primserve.errors import ModelError
from primserve.graph import dims, forest
from primserve.graph.checks import Checks
from primserve.graph.lowering import Lowering
from primserve.graph.op import InputAxes, Op, TensorType, register
from primserve.graph.tensor import Tensor, check_dtype, constant
from primserve.graph.view import View
from primserve.ledger import Charge
from primserve.native import COMPUTED_FLOATS, operations

# The lists and columns that packing takes for each branch and leaf, measured and rounded up.
_PACKING_BYTES = 200


def _check_constants(check: Checks, *tensors: Tensor) -> None:
    for tensor in tensors:
        check.that(tensor.is_constant, f"{tensor.name!r} must be a constant")


@register
@dataclass(frozen=True)
class TreeEnsemble(Op):
    """Of (x, roots, branches, thresholds, values, first_targets): the trees' scores for each row

    A branch is a row of five s32: a feature; a mode, 0 to 5 for <=, <, >=, >, = and !=; the child
    if the test holds; the child if not; and 1 if NaN passes. A root or child is the index of a
    branch, or -1 - i for leaf i. That leaf gives row i of the values to the targets from
    first_targets[i] on. A target without values is 0, or for min and max infinite.
    """

    targets: int = 1
    aggregate: Literal["sum", "min", "max"] = "sum"

    arity = (6, 6)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, roots, branches, thresholds, values, first_targets = inputs
        _check_constants(check, *inputs[1:])
        check_dtype("s32", roots, branches, first_targets)
        for tensor, rank in ((x, 2), (thresholds, 1), (values, 2)):
            is_fit = tensor.rank == rank and tensor.dtype in COMPUTED_FLOATS
            check.that(is_fit, f"expected floats in {rank} dimensions, got {tensor}")
        check.that(roots.rank == 1, f"expected a list of roots, got {roots}")
        check.same_shape(branches, TensorType("s32", (*thresholds.shape, 5)))
        check.same_shape(first_targets, TensorType("s32", values.shape[:1]))
        check.at_least("the number of leaves' values", values.size, 1)
        check.at_least("the number of targets", self.targets, values.shape[1])
        features = branches.value[:, 0]
        forest.check_range("features", features, 0, math.inf)
        check.at_least("the number of features", x.shape[1], int(features.max(initial=0)) + 1)
        return TensorType(values.dtype, (x.shape[0], self.targets))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [0, *[None] * 5] if axis == 0 else None

    def lower(self, to: Lowering, result: Tensor) -> View:
        x, roots, table, thresholds, values, first_targets = result.inputs
        (leaves, width), (count,) = dims.static(values.shape), dims.static(thresholds.shape)
        with Charge((count + leaves) * _PACKING_BYTES):
            branches = forest.Branches._make([*table.value.T, thresholds.value])
            targets = first_targets.value
            forest.check_range("first targets", targets, 0, self.targets - width + 1)
            cuts = forest.cuts_of(branches.threshold) if x.dtype == "f64" else None
            nodes = constant(forest.pack_nodes(roots.value, branches, targets, cuts))
        src = to.dense(x)
        if cuts is not None:
            # Ranks compare as the doubles do, and fit the kernel's lanes.
            src = _search(to, result, "search_lower_bound", x, constant(cuts))
        return to.call(
            result,
            operations.tree_ensemble,
            algorithm=f"reduction_{self.aggregate}",
            trees=roots.shape[0],
            src=src,
            src_1=to.dense(nodes),
            src_2=to.dense(values),
            dst=to.empty(result),
        )


def _search(to: Lowering, source: Tensor, algorithm: str, x: Tensor, table: Tensor) -> View:
    views = {"src": to.dense(x), "src_1": to.dense(table)}
    dst = to.empty(TensorType("s32", x.shape))
    return to.call(source, operations.search_sorted, algorithm=algorithm, dst=dst, **views)


@register
@dataclass(frozen=True)
class Lookup(Op):
    """Of (x, keys): the s32 index of each number among the ascending keys, or else their count

    NaN may be the last key. With required, a number that is absent fails the run.
    """

    required: bool = False

    arity = (2, 2)

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        x, keys = inputs
        _check_constants(check, keys)
        check_dtype(x.dtype, keys)
        is_fit = keys.rank == 1 and keys.dtype in (*COMPUTED_FLOATS, "s32", "s64")
        check.that(is_fit, f"expected a list of f32, f64, s32 or s64 keys, got {keys}")
        if not np.array_equal(np.unique(values := keys.value), values, equal_nan=True):
            raise ModelError("expected distinct keys in ascending order")
        return TensorType("s32", x.shape)

    def follow(self, result: Tensor, axis: int) -> InputAxes:
        return [axis, None]

    def lower(self, to: Lowering, result: Tensor) -> View:
        algorithm = "search_require" if self.required else "search_find"
        return _search(to, result, algorithm, *result.inputs)


@register
@dataclass(frozen=True)
class PairwiseCoupling(Op):
    """Each row's probabilities of the classes, from those that i beats j for each pair i < j"""

    classes: int

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        check_dtype("f32", x)
        check.that(x.rank == 2, f"expected a row of pairs for each sample, got {x}")
        check.at_least("the number of classes", self.classes, 2)
        check.equal("the number of pairs", x.shape[1], math.comb(self.classes, 2))
        return TensorType("f32", (x.shape[0], self.classes))

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        return [0] if axis == 0 else None

    def lower(self, to: Lowering, result: Tensor) -> View:
        src = to.view(result.inputs[0])
        return to.call(result, operations.pairwise_coupling, src=src, dst=to.empty(result))
