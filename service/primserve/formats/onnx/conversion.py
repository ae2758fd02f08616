"""Converts the nodes of a graph in order, and makes a `Switch` wherever only a run can decide.

A converter that asks `Node.decide` is run again for each case. If the cases give results of equal
ranks, the switch holds just that node. If not, it holds the rest of the graph too.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx.body import Body, Step, operator_of
from primserve.formats.onnx.file import OnnxFile
from primserve.formats.onnx.node import CONVERTERS, TAKE_CONTAINERS, Converter, Node
from primserve.formats.onnx.schema import messages
from primserve.formats.onnx.scope import Scope, TooComplexError, UndecidedError, Value, new_input
from primserve.formats.onnx.small_types import widened
from primserve.graph.checks import Checks, ShapeConstraint
from primserve.graph.graph import blame
from primserve.graph.host_types import UNRANKED, check_plain, scalar_type
from primserve.graph.ops.control import Switch
from primserve.graph.tensor import Tensor, apply_all, with_constraints

# The ranks that are tried for a tensor whose rank is unknown. Video with heads has this many axes.
_HIGHEST_TRIED_RANK = 6


class _Case(NamedTuple):
    number: int
    scope: Scope
    results: list[Value]


@dataclass(frozen=True)
class Conversion:
    """What the nodes of one body see."""

    file: OnnxFile
    # Of a node and the opset.
    converter: Callable[[messages.NodeProto, int], Converter | None]
    opset: int
    scope: Scope
    names: ChainMap[str, Value]

    def inline(
        self, body: Body, arguments: Sequence[Value | None], scope: Scope | None = None
    ) -> list[Value]:
        """Converts a body within this scope, or within a new one. It sees our names."""
        scope = scope or self.scope
        names: dict[str, Value] = {}
        for name, stored in body.constants.items():
            tensor = widened(replace(stored))
            tensor.name, names[name] = name, Value(tensor, stored.dtype, scope)
        names |= {name: each for name, each in zip(body.inputs, arguments, strict=False) if each}
        inner = replace(self, scope=scope, names=self.names.new_child(names))
        with scope.work:
            return inner._convert(body.steps, body.outputs)

    def _convert(self, steps: Sequence[Step], outputs: Sequence[str]) -> list[Value]:
        needed = {*outputs, *(name for step in steps for name in step.wiring.inputs)}
        for index, step in enumerate(steps):
            wanted = [name for name in step.wiring.outputs if name in needed]
            try:
                with blame(step.wiring.label):
                    self._convert_node(step, needed)
                continue
            except UndecidedError as error:
                choice = error
            cases = self._cases(choice, [step], wanted, is_strict=not choice.are_guesses)
            if _ranks_agree(cases) or index + 1 == len(steps):
                self.names.update(zip(wanted, self._switch(choice, step, cases), strict=True))
            else:
                return self._switch(choice, step, self._cases(choice, steps[index:], outputs))
        return [self._local(self.names[name]) for name in outputs]

    def _local(self, value: Value) -> Value:
        return Value(self.scope.local(value), value.dtype, self.scope)

    def _convert_node(self, step: Step, needed: Collection[str]) -> None:
        proto, scope, check = step.proto, self.scope, Checks()
        scope.work.count_node()
        # A function's caller may leave an input out, whose name is then unknown.
        values = [self.names.get(name) for name in proto.input]
        given = [each and scope.local(each) for each in values]
        for index, tensor in enumerate(given):
            if tensor and tensor.dtype.startswith(UNRANKED):
                given[index] = scope.with_rank(check, tensor, _HIGHEST_TRIED_RANK)
        if (operator := operator_of(proto)) in CONVERTERS and operator not in TAKE_CONTAINERS:
            check_plain(*filter(None, given))
        node = Node(step, given, [each.dtype if each else "" for each in values], self, check)
        if (convert := self.converter(proto, self.opset)) is None:
            raise UnsupportedError(f"unsupported ONNX operator {operator}")
        converted = convert(node)
        node.refuse_unread()
        results = [converted] if isinstance(converted, Tensor) else converted
        if extra := [name for name in proto.output[len(results) :] if name in needed]:
            raise UnsupportedError(f"output {extra[0]!r} is not supported")
        for index, (name, result) in enumerate(zip(proto.output, results, strict=False)):
            scope.keep(name, with_constraints(node.check, result))
            if name:
                dtype = node.result_type(index, scalar_type(result.dtype))
                self.names[name] = Value(result, dtype, scope)

    def _cases(
        self,
        choice: UndecidedError,
        steps: Sequence[Step],
        outputs: Sequence[str],
        is_strict: bool = False,
    ) -> list[_Case]:
        """The cases in which these steps make sense. A run that is in another will be refused.

        A model may hold a branch that its own shapes rule out. But if the branch `is_strict`, and
        needs something that we lack, the model is refused.
        """
        cases: list[_Case] = []
        errors, work = [], self.scope.work
        for number in choice.cases:
            if cases and len(steps) > 1 and work.nodes > work.ample_nodes:
                break
            scope = Scope(work, self.scope)
            scope.decided[choice.selector] = number
            inner = replace(self, scope=scope, names=self.names.new_child())
            try:
                with work:
                    cases.append(_Case(number, scope, inner._convert(steps, outputs)))
            except ModelError as error:
                if isinstance(error, UnsupportedError if is_strict else TooComplexError):
                    raise
                errors.append(error)
        if not cases:
            raise next((e for e in errors if isinstance(e, UnsupportedError)), errors[0])
        if len(cases) == 1:
            why = f", as another case cannot run ({errors[0]})" if errors else ""
            what = f"a branch, a rank or an axis that was settled at load{why}"
            constraint = ShapeConstraint(what, choice.selector, (cases[0].number,))
            cases[0].scope.constraints[constraint] = steps[0].wiring.outputs[0]
        return cases

    def _switch(self, choice: UndecidedError, step: Step, cases: list[_Case]) -> list[Value]:
        first, name = cases[0], step.wiring.outputs[0]
        results: Sequence[Tensor] = [each.tensor for each in first.results]
        if len(cases) == 1:
            results = first.scope.merge_into_parent(results)
        else:
            bodies = [case.scope.graph([], numbered(case.results)) for case in cases]
            read = [case.scope.captures(body) for case, body in zip(cases, bodies, strict=True)]
            outer = {each: None for captures in read for each in captures}
            for body, captures in zip(bodies, read, strict=True):
                body.inputs = [captures.get(each) or new_input(each, each.name) for each in outer]
            numbers, prefix = tuple(case.number for case in cases), self.scope.work.new_prefix()
            with blame(step.wiring.label):
                op = Switch(tuple(bodies), choice.selector, numbers, prefix=prefix)
                results = apply_all(op, *outer)
        return [
            Value(self.scope.keep(name, result), each.dtype, self.scope)
            for result, each in zip(results, first.results, strict=True)
        ]


def numbered(results: Sequence[Value]) -> dict[str, Tensor]:
    return {str(index): each.tensor for index, each in enumerate(results)}


def _ranks_agree(cases: list[_Case]) -> bool:
    ranks = {tuple((v.tensor.rank, UNRANKED in v.tensor.dtype) for v in c.results) for c in cases}
    return len(ranks) == 1
