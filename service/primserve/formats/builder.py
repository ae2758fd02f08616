"""Builds the ops of a JSON model, in either of its formats."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from primserve.errors import ModelError
from primserve.formats.ordering import Wiring, dependency_order
from primserve.graph.checks import Checks
from primserve.graph.graph import blame, name_results
from primserve.graph.host_types import check_plain
from primserve.graph.op import Op
from primserve.graph.ops.cast import BitCast, TypeCast, refuse_small_types, widened
from primserve.graph.ops.host import HostOp
from primserve.graph.ops.layout import Reorder
from primserve.graph.ops.markers import End, Wildcard, WildcardError
from primserve.graph.ops.stored_weights import WidenWeights
from primserve.graph.tensor import Tensor, apply, apply_all
from primserve.native import FLOATS


class Declared(NamedTuple):
    """The type and shape that a file declares for a result. None means unknown."""

    dtype: str | None = None
    shape: Sequence[int | None] | None = None


class Statement(NamedTuple):
    wiring: Wiring
    op: Op
    name: str = ""
    declared: Sequence[Declared] = ()


def _as_declared(result: Tensor, declared: Declared) -> Tensor:
    dtype, shape = declared
    if result.dtype == "f32" and dtype in FLOATS:
        result = apply(TypeCast(dtype), result)
    fits = shape is None or (
        len(shape) == result.rank
        and all(
            not isinstance(a, int) or b in (a, None)
            for a, b in zip(result.shape, shape, strict=True)
        )
    )
    stated = f"{dtype or result.dtype}{list(result.shape if shape is None else shape)}"
    Checks().that(fits and dtype in (result.dtype, None), f"the result is {result}, not {stated}")
    return result


def _results(statement: Statement, inputs: list[Tensor]) -> list[Tensor]:
    """Ops compute in f32. Their results are then rounded to the type of their data."""
    op, wanted = statement.op, len(statement.wiring.outputs)
    if not isinstance(op, HostOp | Reorder):
        check_plain(*inputs)
    floats = next((each.dtype for each in inputs if each.dtype in FLOATS), "f32")
    if isinstance(op, TypeCast | BitCast | WidenWeights | HostOp):
        floats = "f32"
    else:
        refuse_small_types(*(each.dtype for each in inputs))
        inputs = [x if i in op.written_inputs else widened(x) for i, x in enumerate(inputs)]
    results = apply_all(op, *inputs)
    if wanted > len(results):
        results += op.optional_results(*inputs)
    if not 0 < wanted <= len(results):
        raise ModelError(f"expected {len(results)} outputs, got {wanted}")
    declared = [*statement.declared, *[Declared()] * wanted]
    for index, result in enumerate(results[: min(op.data_results, wanted)]):
        if result.dtype == "f32" and not declared[index].dtype:
            declared[index] = declared[index]._replace(dtype=floats)
    return [*map(_as_declared, results[:wanted], declared)]


def build(
    statements: Sequence[Statement],
    tensors: dict[str, Tensor],
    outputs: Sequence[str],
    unused: Collection[str] = (),
) -> dict[str, Tensor]:
    """Adds each op's results to `tensors`, and returns the outputs.

    `unused` lists weights that no op reads. A result may not reuse their names.
    """
    ends = [name for each in statements if isinstance(each.op, End) for name in each.wiring.inputs]
    outputs = [*outputs, *ends]
    # For each tensor that cannot be computed, the Wildcard to blame.
    unknown: dict[str, str] = {}
    for index in dependency_order(
        [each.wiring for each in statements], {*tensors, *unused}, outputs
    ):
        statement = statements[index]
        (label, inputs, names), op = statement.wiring, statement.op
        culprit = (
            label if isinstance(op, Wildcard) else next(filter(None, map(unknown.get, inputs)), "")
        )
        with blame(label):
            if isinstance(op, End):
                Checks().that(len(inputs) == 1 and not names, "expected one input, and no outputs")
            elif culprit:
                unknown.update(dict.fromkeys(names, culprit))
            else:
                results = _results(statement, [tensors[name] for name in inputs])
                for name, result in zip(names, results, strict=True):
                    name_results(statement.name or name, result)
                    tensors[name] = result
    for name in outputs:
        if name in unknown:
            raise WildcardError(f"output {name!r} needs {unknown[name]}, which cannot be computed")
    return {name: tensors[name] for name in outputs}
