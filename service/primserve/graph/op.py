"""The base class of ops. Each op is one class that holds everything known about it."""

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

# For each input of an op, the axis that corresponds to an axis of the result, or None.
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

    # The minimum and maximum number of inputs.
    arity: ClassVar[tuple[int, int]] = (1, 1)
    # Computes the result from constant inputs. Without it, the op runs with every request.
    fold: ClassVar[Callable[..., Array] | None] = None
    # Whether `fold` also works on arrays of symbolic sizes.
    folds_symbolic: ClassVar[bool] = False
    # Whether `fold` only moves or compares values, so that the host can run it on strings.
    takes_strings: ClassVar[bool] = False
    # How many of the results are bf16 or f16 if the data is. Statistics and the like stay f32.
    data_results: ClassVar[int] = 1
    # The inputs that it writes in place. Each must be an input of the model.
    written_inputs: ClassVar[tuple[int, ...]] = ()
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
        """The post-op that fuses this op into the producer of its first input, if any."""
        return None

    def post_op_axis(self, result: Tensor) -> int | None:
        """The axis of per-channel post-op operands, or None if the op takes no post-ops."""
        return None

    def follow(self, result: Tensor, axis: int) -> InputAxes | None:
        """Maps an axis of the result to the corresponding axis of each input.

        Index i of the result along `axis` must depend only on index i along those axes. Returns
        None if the op mixes indices along `axis`.
        """
        return None

    def resized(self, axis: int, size: Dim) -> Op:
        """Returns the op for inputs whose axes, as given by `follow`, were sliced to `size`."""
        return self


_OpClass = TypeVar("_OpClass", bound=type[Op])


def register(op: _OpClass) -> _OpClass:
    """Makes an op part of the network format, under the name of its class."""
    REGISTRY[op.__name__] = op
    return op
