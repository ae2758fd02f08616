"""Made-up inputs that a model accepts, for warming up, profiling and checking it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np

from primserve.errors import InputError, suggestion
from primserve.graph import dims
from primserve.graph.checks import ShapeConstraint
from primserve.graph.dims import Dim, Expr, Shape
from primserve.graph.graph import Graph, sizes_in
from primserve.graph.host_types import SEQUENCE, UNRANKED, VARIES, scalar_type
from primserve.graph.op import Op
from primserve.graph.ops.cast import TypeCast
from primserve.graph.ops.control import Switch
from primserve.graph.ops.host import ReadSizes, WithRank, base_op
from primserve.graph.ops.indexing import Gather, Slice
from primserve.graph.ops.layout import StaticReshape
from primserve.graph.ops.strings import StringLookup
from primserve.graph.tensor import Extents, Tensor
from primserve.native import DTYPES, Array
from primserve.runtime.plan import allocate
from primserve.runtime.solver import SizeSolver

Sizes = Mapping[str, int]

# A plain sample has the first of these that the model accepts: one, a sentence, an image.
_PLAIN_SIZES = (1, 16, 224)

# With one row, one token or one pixel most faults would not show, so trials begin with more. Later
# ones are a frame and a second of sound.
_TRIAL_BATCHES, _TRIAL_SIZES = (2, 1), (32, 256, 512, 1, 16000)

# No trial after the first has more values than this.
_MOST_TRIAL_VALUES = 2**22

# A list of so few floats is likely to hold settings, such as a speed, that must be positive.
_MOST_SETTINGS = 4


def _source(tensor: Tensor) -> Tensor:
    """The tensor whose values it has."""
    while isinstance(tensor.op, StaticReshape | TypeCast):
        (tensor,) = tensor.inputs
    return tensor


def _input_names(graphs: list[Graph]) -> dict[Tensor, str]:
    """The model's inputs, and the inputs of bodies that they are passed to."""
    names = {each: each.name for each in graphs[0].inputs}
    for tensor in (each for graph in graphs for each in graph.binders):
        for body in getattr(base_op(tensor), "bodies", ()):
            passed = zip(map(_source, tensor.inputs), body.inputs, strict=True)
            names |= {inner: names[outer] for outer, inner in passed if outer in names}
    return names


def _uses(graphs: list[Graph], kind: type[Op], operand: int) -> Iterator[tuple[str, Tensor]]:
    """Each op of a kind that has one of the model's inputs as that operand, with its name."""
    names = _input_names(graphs)
    for tensor in (each for graph in graphs for each in graph.tensors()):
        if (
            isinstance(base_op(tensor), kind)
            and (source := _source(tensor.inputs[operand])) in names
        ):
            yield names[source], tensor


def _table_sizes(graphs: list[Graph]) -> dict[str, int]:
    """For each input that holds indices, the fewest rows among the tables that it looks up."""
    found: dict[str, int] = {}
    for name, tensor in _uses(graphs, Gather, 1):
        rows = tensor.inputs[0].shape[cast(Gather, tensor.op).axis]
        if isinstance(rows, int) and rows:
            found[name] = min(found.get(name, rows), rows)
    return found


def _vocabularies(graph: Graph) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Each input of strings that is looked up, with an index of the part that is, and the keys."""
    for tensor in graph.tensors():
        if isinstance(op := base_op(tensor), StringLookup) and op.keys:
            source, part = _source(*tensor.inputs), tuple[Any, ...]()
            if isinstance(pick := source.op, Gather) and source.inputs[1].is_constant:
                part = (slice(None),) * pick.axis + (source.inputs[1].value,)
            elif isinstance(pick, Slice) and not sizes_in(pick):
                part = (slice(None),) * pick.axis + (slice(pick.start, pick.stop, pick.step),)
            if (source := source.inputs[0] if part else source) in graph.inputs:
                yield source.name, part, op.keys


def _read_values(graphs: list[Graph]) -> dict[str, Shape]:
    """The inputs whose values decide a size or a branch, each as the sizes that are read."""
    uses = _uses(graphs[:1], ReadSizes, 0) if graphs[0].binders else ()
    return {name: cast(ReadSizes, base_op(each)).values(*each.inputs) for name, each in uses}


def _shape_of(tensor: Tensor, graphs: list[Graph]) -> Shape:
    """Of a sequence, that of an element. If it has no rank, one that the model has a case for."""
    if not tensor.dtype.startswith(UNRANKED):
        return tuple(2 if size == VARIES else size for size in tensor.shape)
    shapes = [each.shape for name, each in _uses(graphs, WithRank, 0) if name == tensor.name]
    return min(shapes, key=lambda shape: abs(len(shape) - 2), default=(1,))


def _definitions(graph: Graph) -> Iterator[tuple[str, Dim]]:
    """The sizes that are only short names for expressions of earlier ones."""
    for tensor in graph.binders:
        op, given = base_op(tensor), tensor.inputs
        if isinstance(op, ReadSizes) and not op.signed and isinstance(given[0].op, Extents):
            yield from zip(map(str, op.values(*given)), given[0].op.values, strict=True)


def _wishes(graphs: list[Graph]) -> Iterator[ShapeConstraint]:
    """What branches need, and the first case of each choice, such as the usual sample rate."""
    for graph in graphs[1:]:
        yield from graph.constraints
    for op in map(base_op, graphs[0].binders):
        if isinstance(op, Switch):
            yield ShapeConstraint("the case", op.selector, op.cases[:1])


class Sampler:
    """First choose sizes, and then make inputs from them. It keeps no reference to the graph."""

    def __init__(self, graph: Graph) -> None:
        defaults, graphs = graph.defaults, graph.with_bodies()
        required = [each for each in graph.inputs if each.name not in defaults]
        self._dtypes = {each.name: each.dtype for each in required}
        self._shapes = {each.name: _shape_of(each, graphs) for each in required}
        self._free = sorted(sizes_in(tuple(self._shapes.values())))
        firsts = (shape[0] for shape in self._shapes.values() if len(shape) > 1)
        self._batches = [each.text for each in firsts if isinstance(each, Expr)]
        self._table_sizes = _table_sizes(graphs)
        self._vocabularies = [*_vocabularies(graph)] if "string" in self._dtypes.values() else []
        self._read = {n: values for n, values in _read_values(graphs).items() if n in self._dtypes}
        # A signed value is one size less another. It begins as 1, and never becomes negative.
        self._halves = {
            atoms[0].text: max(factor, 0)
            for values in self._read.values()
            for value in values
            if isinstance(value, Expr)
            for atoms, factor in value.terms.items()
        }
        self._solver = SizeSolver(
            [*self._free, *self._halves],
            dict(_definitions(graph)),
            graph.constraints,
            _wishes(graphs),
        )

    def plain_sizes(self, given: Sizes) -> Sizes:
        """A free dimension that `given` leaves out gets a small size."""
        starts = [self._start(1, size, given) for size in _PLAIN_SIZES]
        return self._solve(next(filter(self._solver.accepts, starts), starts[0]), given)

    def trial_sizes(self, given: Sizes) -> Iterator[Sizes]:
        """Several choices, best first, since only a run tells what a branch or a loop accepts."""
        tried: list[Sizes] = []
        for batch in _TRIAL_BATCHES:
            for size in _TRIAL_SIZES:
                sizes = self._solve(self._start(batch, size, given), given)
                is_small = sum(map(math.prod, self.shapes(sizes).values())) <= _MOST_TRIAL_VALUES
                if sizes not in tried and self._solver.accepts(sizes) and (is_small or not tried):
                    tried.append(sizes)
                    yield sizes
        if not tried:
            yield self.plain_sizes(given)  # whose run will say what is wrong

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(dims.evaluate(size, sizes) for size in shape)
            for name, shape in self._shapes.items()
        }

    def ones(self, sizes: Sizes) -> dict[str, Any]:
        return self._finished(self._filled(sizes, 1), sizes)

    def random(self, sizes: Sizes, positive: bool = False, integer: int = 1) -> dict[str, Any]:
        """Floats, pixels and indices into tables are random. Other values are all `integer`."""
        arrays, random = self._filled(sizes, integer), np.random.default_rng(0)
        for name, array in arrays.items():
            is_integer = array.dtype.kind in "iu"
            if is_integer and name in self._table_sizes:
                most = min(self._table_sizes[name] - 1, np.iinfo(array.dtype).max)
                array[...] = random.integers(most, size=array.shape, endpoint=True)
            elif is_integer and array.itemsize == 1 and array.ndim > 2:
                array[...] = random.integers(256, size=array.shape)
            elif array.dtype.kind in "iubO":
                continue
            elif array.size <= _MOST_SETTINGS and array.ndim < 2:
                array[...] = random.uniform(0.5, 1, array.shape)
            else:
                array[...] = (random.random if positive else random.standard_normal)(array.shape)
        return self._finished(arrays, sizes)

    def _start(self, batch: int, size: int, given: Sizes) -> Sizes:
        for name, each in given.items():
            if name not in self._free:
                hint = suggestion(name, self._free)
                raise InputError(f"no input has a free dimension {name!r}{hint}")
            if each < 0:
                raise InputError(f"dimension {name!r}: expected at least 0, got {each}")
        batch = next((given[name] for name in self._batches if name in given), batch)
        sizes = dict.fromkeys(self._free, size) | dict.fromkeys(self._batches, batch)
        # `length_2` is an axis that an ONNX file calls `length` too, so it is meant as well.
        for name in self._free:
            first, _, number = name.rpartition("_")
            if number.isdecimal() and first in given:
                sizes[name] = given[first]
        return {**self._halves, **sizes, **given}

    def _solve(self, start: Sizes, given: Sizes) -> Sizes:
        fixed = [*given, *(name for name, size in self._halves.items() if not size)]
        return self._solver.solve(start, fixed, self._batches)

    def _filled(self, sizes: Sizes, value: int) -> dict[str, Array]:
        arrays = {}
        for name, shape in self.shapes(sizes).items():
            dtype = DTYPES[scalar_type(self._dtypes[name])]
            arrays[name] = allocate(shape, dtype, math.prod(shape) * dtype.itemsize)
            arrays[name].fill(str(value) if dtype.kind == "O" else value)
        return arrays

    def _finished(self, arrays: dict[str, Array], sizes: Sizes) -> dict[str, Any]:
        for name, part, keys in self._vocabularies:
            with suppress(KeyError, IndexError):  # it has a default, or too few columns
                words = np.array(keys, object)
                arrays[name][part] = np.resize(words, np.shape(arrays[name][part]))
        for name, values in self._read.items():
            arrays[name].flat[:] = np.array([dims.evaluate(each, sizes) for each in values])
        return {name: [a] if SEQUENCE in self._dtypes[name] else a for name, a in arrays.items()}
