"""What it takes to define an op. Each is one class, which holds all that is known of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeVar

from primserve.graph.checks import Checks
from primserve.graph.dims import Dim, Shape
from primserve.native import Array, PostOp

if TYPE_CHECKING:
    from primserve.graph.lowering import Lowering
    from primserve.graph.tensor import Tensor
    from primserve.graph.view import View

REGISTRY: dict[str, type[Op]] = {}

# For each input of an op: the axis that goes with one of the result's, or None if it has none.
InputAxes = list[int | None]


class TensorType(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Op:
    """The fields of a subclass are the op's attributes.

    A canonical op defines `infer` and `lower`, and has one result unless it is a `MultiOutputOp`.
    Any other op defines `expand`, which builds it from canonical ops. Passes see only those.
    """

    # The least and the most inputs.
    arity: ClassVar[tuple[int, int]] = (1, 1)
    # Computes the result from constant inputs. Without it, the op runs with every request.
    fold: ClassVar[Callable[..., Array] | None] = None
    # Whether `fold` also works on arrays of symbolic sizes.
    folds_symbolic: ClassVar[bool] = False
    # How many of the results are bf16 or f16 if the data is. Statistics and the like stay f32.
    data_results: ClassVar[int] = 1
    # The attribute that holds the result's shape, if the inputs do not tell it.
    shape_attribute: ClassVar[str] = ""

    def __str__(self) -> str:
        return type(self).__name__

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | tuple[Tensor, ...] | None:
        """The results in terms of other ops, or None if this is canonical."""
        return None

    def optional_results(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Results after the usual ones, which are built only if a model names them."""
        return ()

    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        raise NotImplementedError

    def lower(self, to: Lowering, result: Tensor) -> View:
        """Emits the primitives that compute the result, and says where it lies."""
        raise NotImplementedError

    def as_post_op(self) -> PostOp | None:
        """The form in which the op can ride on the primitive that makes its first input."""
        return None

    def post_op_axis(self, result: Tensor) -> int | None:
        """If the op takes post-ops: the axis along which their operands may vary alone."""
        return None

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        """Index i of the result along `axis` needs only index i of these axes of the inputs.

        None if the op mixes indices along that axis.
        """
        return None

    def resized(self, axis: int, size: Dim) -> Op:
        """The op for inputs whose followed axes were cut to `size`."""
        return self


_OpClass = TypeVar("_OpClass", bound=type[Op])


def register(op: _OpClass) -> _OpClass:
    """Makes an op part of the network format, under the name of its class."""
    REGISTRY[op.__name__] = op
    return op
