"""Leaves out the tokens that an attention mask keeps from reaching any output.

Which those are is worked out on each run from the additive mask itself, so it holds for any mask.
A key is dead if, for every query, it lies so far below the row's best that its weight is exactly 0.
In a row that masks everything, none is below the best, and all stay live.
"""

from collections import Counter
from functools import cache, partial, reduce

from primserve.compiler.passes.fuse_attention import MASKED
from primserve.compiler.passes.liveness import (
    IndexSet,
    InputLiveness,
    Liveness,
    find_liveness,
    propagate,
)
from primserve.graph.dims import Dim, Shape
from primserve.graph.graph import Graph, name_results
from primserve.graph.ops.attention import QUERY_AXIS, Attention
from primserve.graph.ops.binary import Equal, GreaterEqual, Less, Maximum, Minimum, Select, Subtract
from primserve.graph.ops.fused import OnLiveRows
from primserve.graph.ops.indexing import Range, Slice
from primserve.graph.ops.layout import reshape
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.quantization import INT8_TYPES
from primserve.graph.ops.reduction import ReduceMax
from primserve.graph.tensor import Input, Tensor, apply, constant


def _padding_masks(graph: Graph) -> dict[Tensor, Tensor]:
    """Each attention's mask, if it comes from the inputs by way of no layer."""
    given: set[Tensor] = set()
    layered: set[Tensor] = set()
    masks = {}
    for tensor in graph.tensors():
        if isinstance(tensor.op, Input) or given.intersection(tensor.inputs):
            given.add(tensor)
        if isinstance(tensor.op, MatMul | Attention) or layered.intersection(tensor.inputs):
            layered.add(tensor)
        if isinstance(tensor.op, Attention) and len(tensor.inputs) > 3:
            mask = tensor.inputs[3]
            # What is dead for all queries is dead for some, so layers can share their flags.
            if isinstance(mask.op, Slice) and mask.op.axis == QUERY_AXIS:
                mask = mask.inputs[0]
            if mask in given and mask not in layered and mask.shape[0] == tensor.shape[0]:
                masks[tensor] = mask
    return masks


def _has_mask(live: Liveness | None) -> bool:
    return bool(live and any(isinstance(index_set, Tensor) for index_set in live.index_sets))


def _input_liveness(
    masks: dict[Tensor, Tensor], tensor: Tensor, live: Liveness | None
) -> InputLiveness:
    # A mask names rows for each index of the batch, so that must stay the first axis.
    batch_axes = tensor.op.follow(tensor, 0) if _has_mask(live) else None
    needs = propagate(tensor, live)
    for index, source in enumerate(tensor.inputs):
        # Skipped rows hold anything, which must not become an index.
        if _has_mask(needs[index]) and not (
            batch_axes and batch_axes[index] == 0 and source.dtype in ("f32", *INT8_TYPES)
        ):
            needs[index] = None
    if tensor in masks:
        keys = Liveness(2, frozenset([masks[tensor]]))
        needs[1:] = keys, keys, None
    return needs


class _Flags:
    """Makes boolean tensors [batch, tokens], each of them once."""

    def __init__(self) -> None:
        self._of_set = cache(self._flags)
        self._of_sets = cache(self._union)

    def along(self, live: Liveness, shape: Shape) -> Tensor:
        """Returns the flags of the live rows, shaped to broadcast to a tensor."""
        flags = self._of_sets(live.index_sets, shape[live.axis])
        return reshape(flags, [e if axis in (0, live.axis) else 1 for axis, e in enumerate(shape)])

    def _union(self, index_sets: frozenset[IndexSet], tokens: Dim) -> Tensor:
        flags = [self._of_set(each, tokens) for each in sorted(index_sets, key=str)]
        return reduce(partial(apply, Maximum()), flags)

    @staticmethod
    def _flags(index_set: IndexSet, tokens: Dim) -> Tensor:
        if isinstance(index_set, range):
            at = apply(Range(tokens))
            before = apply(Less(), at, constant(index_set.stop))
            after = apply(GreaterEqual(), at, constant(index_set.start))
            return apply(Minimum(), after, before) if index_set.start else before
        below_best = apply(Subtract(), index_set, apply(ReduceMax((3,), keep_dims=True), index_set))
        dead = apply(Less(), apply(ReduceMax((1, 2)), below_best), constant(MASKED, "f32"))
        return apply(Equal(), dead, constant(False))


def skip_padding(graph: Graph, zero_outputs: bool = False) -> None:
    """With `zero_outputs`, the padded rows of outputs [batch, tokens, ...] become zeros."""
    masks, flags = _padding_masks(graph), _Flags()
    if not masks:
        return
    index_sets = frozenset[IndexSet](masks.values())
    rows = {(mask.shape[0], mask.shape[3]) for mask in masks.values()}
    partial_outputs = {
        tensor: Liveness(1, index_sets)
        for tensor in graph.outputs.values()
        if zero_outputs and rows == {tensor.shape[:2]}
    }
    needed = find_liveness(graph, partial(_input_liveness, masks), partial_outputs)
    output_liveness = {name: partial_outputs.get(tensor) for name, tensor in graph.outputs.items()}

    def rule(tensor: Tensor, uses: Counter[Tensor]) -> Tensor | None:
        op, inputs, live = tensor.op, tensor.inputs, needed.get(tensor)
        if tensor in masks:
            live_keys = Liveness(3, frozenset([masks[tensor]]))
            inputs = (*inputs, flags.along(live_keys, masks[tensor].shape))
        if (
            live
            and _has_mask(live)
            and isinstance(op, MatMul | Attention)
            and live.axis == tensor.rank - 2
        ):
            live_rows = flags.along(live, tensor.shape)
            op, inputs = OnLiveRows(op), (*inputs, live_rows)
        return (
            Tensor(op, inputs, tensor.dtype, tensor.shape) if inputs is not tensor.inputs else None
        )

    graph.rewrite(rule)
    for name, live in output_liveness.items():
        if live:
            output = graph.outputs[name]
            zero = constant(0, output.dtype)
            graph.outputs[name] = apply(Select(), flags.along(live, output.shape), output, zero)
            name_results(name, graph.outputs[name])
