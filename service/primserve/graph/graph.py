"""A model's tensors, from its inputs to its outputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass

from primserve.errors import ModelError
from primserve.graph import dims
from primserve.graph.checks import Checks, ShapeConstraint
from primserve.graph.host_types import VARIES, is_plain, scalar_type
from primserve.graph.tensor import Input, Tensor, check_shape, numpy_type
from primserve.ledger import bytes_held, ledger
from primserve.native import Array


def model_input(
    name: str, dtype: str, shape: Iterable[int | str], default: Tensor | None = None
) -> Tensor:
    """A string in the shape names a free dimension."""
    named = dims.symbol if is_plain(dtype) else lambda name: VARIES
    sizes = tuple(named(each) if isinstance(each, str) else each for each in shape)
    with blame(f"input {name!r}"):
        numpy_type(scalar_type(dtype))
        check_shape(Checks(), sizes if is_plain(dtype) else ())
        if default:
            pairs = zip(sizes, default.shape, strict=False)
            fits = len(sizes) == default.rank and all(
                a == b for a, b in pairs if isinstance(a, int)
            )
            problem = f"its default is {default}, but it is {dtype}{list(sizes)}"
            Checks().that(fits and default.dtype == dtype, problem)
    return Tensor(Input(read_only(default.value) if default else None), (), dtype, sizes, name)


def read_only(values: Array) -> Array:
    """A charged copy, which all runs can share."""
    copy = ledger.array(bytes_held(values), values.copy)
    copy.flags.writeable = False
    return copy


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """Prefixes the message of any ModelError raised within with `culprit`."""
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{culprit}: {error}") from error.__cause__


def name_results(name: str, result: Tensor) -> None:
    """Names a tensor, and those that its op expanded to, unless they have names already."""
    pending = [result]
    while pending:
        tensor = pending.pop()
        if not tensor.name:
            tensor.name = name
            pending += tensor.inputs


@dataclass(eq=False)
class Graph:
    inputs: list[Tensor]
    outputs: dict[str, Tensor]
    name: str = ""
    # The constraints of ops that were folded away, or that contribute only their shape.
    constraints: dict[ShapeConstraint, str] = field(default_factory=dict)
    # A result of each op that makes free dimensions. Other ops may need only those sizes from it.
    binders: list[Tensor] = field(default_factory=list)
    # For an output that has a column for each class, the names of the classes.
    labels: dict[str, list[str]] = field(default_factory=dict)

    @property
    def defaults(self) -> dict[str, Array]:
        """Of the inputs that have one."""
        found = {each.name: getattr(each.op, "default", None) for each in self.inputs}
        return {name: value for name, value in found.items() if value is not None}

    @property
    def roots(self) -> list[Tensor]:
        return [*self.binders, *self.outputs.values()]

    def tensors(self) -> list[Tensor]:
        """Every tensor that a root needs, each after its inputs."""
        ordered: list[Tensor] = []
        seen: set[Tensor] = set()
        given = set(self.inputs)
        pending = [(tensor, False) for tensor in reversed(self.roots)]
        while pending:
            tensor, inputs_done = pending.pop()
            if inputs_done:
                ordered.append(tensor)
            elif tensor not in seen:
                seen.add(tensor)
                pending.append((tensor, True))
                if tensor not in given:  # a stage's inputs are computed by earlier ones
                    pending += [(each, False) for each in reversed(tensor.inputs)]
        return ordered

    def with_bodies(self) -> list["Graph"]:
        """This graph, and all that its ops hold, at any depth."""
        graphs = [self]
        for graph in graphs:
            ops = {getattr(each.op, "base", None): None for each in graph.binders}
            graphs += [body for op in ops for body in getattr(op, "bodies", ())]
        return graphs

    def all_constraints(self) -> dict[ShapeConstraint, str]:
        """Returns every shape constraint, each with the name of the first tensor that needs it."""
        found = {each.condition: (each, name) for each, name in self.constraints.items()}
        for tensor in self.tensors():
            for each in tensor.constraints:
                found.setdefault(each.condition, (each, tensor.name))
        return dict(found.values())

    def uses(self) -> Counter[Tensor]:
        """How often each tensor is read, by an op or as an output."""
        counts = Counter(self.roots)
        counts.update(each for tensor in self.tensors() for each in tensor.inputs)
        return counts

    def rewrite(self, rule: Callable[[Tensor, Counter[Tensor]], Tensor | None]) -> None:
        """Calls `rule` with each tensor and the use counts. Its result, if any, replaces it."""
        uses = self.uses()
        replaced: dict[Tensor, Tensor] = {}
        for tensor in self.tensors():
            tensor.inputs = tuple(replaced.get(each, each) for each in tensor.inputs)
            replacement = rule(tensor, uses)
            if replacement is not None and replacement is not tensor:
                name_results(tensor.name, replacement)
                replaced[tensor] = replacement
                uses[replacement] += uses[tensor]
        self.outputs = {name: replaced.get(each, each) for name, each in self.outputs.items()}
        self.binders = [replaced.get(each, each) for each in self.binders]


def sizes_in(value: object) -> set[str]:
    """The free dimensions that a shape, a constraint, an op or a graph mentions."""
    names: set[str] = set()
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if isinstance(each, dims.Expr):
            names |= each.names
        elif isinstance(each, tuple):
            pending += each
        elif isinstance(each, Graph) and each not in seen:
            seen.add(each)
            pending += [*each.constraints, *((t.op, t.shape) for t in each.tensors())]
        elif is_dataclass(each) and not isinstance(each, Graph):
            pending += [getattr(each, name) for name in each.__dataclass_fields__]
    return names
