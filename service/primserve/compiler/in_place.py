"""Writes each result directly where its consumer needs it, which saves a pass through memory."""

from collections import Counter
from dataclasses import replace

from primserve.graph import dims
from primserve.graph.dims import Dim
from primserve.graph.lowering import Call
from primserve.graph.view import Buffer, View, channels_last
from primserve.native import DTYPES, PostOp, operations


def _can_overwrite_residual(call: Call, last_use: dict[Buffer, Call]) -> bool:
    if not call.accumulates or call.post_ops[:1] != (PostOp("binary_add"),):
        return False
    old, new = call.arguments["post_op:0"], call.arguments["dst"]
    return (
        old.buffer.kind == new.buffer.kind == "arena"
        and new == replace(old, buffer=new.buffer)
        and old.buffer.size
        == new.buffer.size
        == dims.product(new.shape) * DTYPES[new.dtype].itemsize
        and last_use[old.buffer] is call
        and sum(view.buffer is old.buffer for view in call.arguments.values()) == 1
    )


def add_in_place(calls: list[Call]) -> list[Call]:
    """Accumulates a result into the buffer of the residual that is added to it."""
    last_use = {view.buffer: call for call in calls for view in call.arguments.values()}
    moved: dict[Buffer, Buffer] = {}
    rewritten = []
    for call in calls:
        arguments, post_ops = dict(call.arguments), call.post_ops
        if _can_overwrite_residual(call, last_use):
            residual = arguments.pop("post_op:0").buffer
            moved[arguments["dst"].buffer] = moved.get(residual, residual)
            post_ops = (PostOp("sum"), *post_ops[1:])
        for name, view in arguments.items():
            if view.buffer in moved:
                arguments[name] = replace(view, buffer=moved[view.buffer])
        rewritten.append(replace(call, arguments=arguments, post_ops=post_ops))
    return rewritten


def _parts(concat: Call) -> list[tuple[View, View]]:
    """For a channels-last concatenation along channels, pairs each input with its output slice."""
    if concat.operation is not operations.concat or concat.parameters["axis"] != 1:
        return []
    whole = concat.arguments["dst"]
    sources = [view for name, view in concat.arguments.items() if name != "dst"]
    parts = []
    start: Dim = 0
    for source in sources:
        parts.append((source, whole.sliced(1, start, source.shape[1])))
        start += source.shape[1]
    return parts if whole.is_dense(channels_last(len(whole.shape))) else []


def concat_in_place(calls: list[Call]) -> list[Call]:
    """A convolution or pooling that only a concatenation reads writes straight into its result."""
    uses = Counter(view.buffer for call in calls for view in call.arguments.values())
    rewritten: list[Call] = []
    writers: dict[View, int] = {}
    for call in calls:
        parts = _parts(call)
        if not any(source in writers for source, _ in parts):
            dst = call.result
            windowed = call.operation in (operations.convolution, operations.pooling)
            if windowed and uses[dst.buffer] == 2 and dst.buffer.kind == "arena":
                writers[dst] = len(rewritten)
            rewritten.append(call)
            continue
        for source, place in parts:
            if source in writers:
                writer = rewritten[writers[source]]
                rewritten[writers[source]] = replace(
                    writer, arguments=writer.arguments | {"dst": place}
                )
            else:
                rewritten.append(
                    Call(call.source, operations.reorder, {"src": source, "dst": place}, {})
                )
    return rewritten
