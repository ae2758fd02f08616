"""Writes a result over an input that is no longer needed, which saves a pass through memory."""

from dataclasses import replace

from primserve.graph import dims
from primserve.graph.lowering import Call
from primserve.graph.view import Buffer, View
from primserve.native import DTYPES, PostOp


def _can_overwrite(call: Call, old: View, last_use: dict[Buffer, Call]) -> bool:
    new = call.arguments["dst"]
    return (
        old.buffer is not new.buffer
        and old.buffer.kind == new.buffer.kind == "arena"
        and new == replace(old, buffer=new.buffer)
        and old.buffer.size
        == new.buffer.size
        == dims.product(new.shape) * DTYPES[new.dtype].itemsize
        and last_use[old.buffer] is call
    )


def _in_place(call: Call, last_use: dict[Buffer, Call]) -> tuple[Call, Buffer | None]:
    """The call as it is to be, and the buffer that its result then takes over."""
    views = [*call.arguments.values()]
    if call.accumulates and call.post_ops[:1] == (PostOp("binary_add"),):
        others = dict(call.arguments)
        residual = others.pop("post_op:0")
        is_alone = all(view.buffer is not residual.buffer for view in others.values())
        if is_alone and _can_overwrite(call, residual, last_use):
            post_ops = (PostOp("sum"), *call.post_ops[1:])
            return replace(call, arguments=others, post_ops=post_ops), residual.buffer
    for old in views if call.overwrites else ():
        # Another view of that buffer would read values that are already gone.
        is_alone = all(view == old for view in views if view.buffer is old.buffer)
        if is_alone and _can_overwrite(call, old, last_use):
            return call, old.buffer
    return call, None


def compute_in_place(calls: list[Call]) -> list[Call]:
    """A convolution accumulates into its residual, and an elementwise op replaces an operand."""
    last_use = {view.buffer: call for call in calls for view in call.arguments.values()}
    moved: dict[Buffer, Buffer] = {}
    rewritten = []
    for given in calls:
        call, reused = _in_place(given, last_use)
        if reused:
            moved[call.arguments["dst"].buffer] = moved.get(reused, reused)
        arguments = {
            name: replace(view, buffer=moved[view.buffer]) if view.buffer in moved else view
            for name, view in call.arguments.items()
        }
        rewritten.append(replace(call, arguments=arguments))
    return rewritten
