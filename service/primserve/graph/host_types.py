"""The types of values that only the host holds: sequences, optionals and tensors of unknown rank.

Such a type is a prefix on the element's `dtype`, such as "sequence:f32", with the element's shape.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from primserve.errors import ModelError
from primserve.graph import dims
from primserve.graph.op import TensorType

if TYPE_CHECKING:
    from primserve.graph.tensor import Tensor

SEQUENCE, OPTIONAL = "sequence:", "optional:"
UNRANKED = "unranked:"
# The element of a sequence or an optional that is known to be empty.
ABSENT = "absent:"

# In a shape, a size that differs between elements, branches or iterations.
VARIES = -1


def is_plain(dtype: str) -> bool:
    return ":" not in dtype


def check_plain(*values: "Tensor") -> None:
    for each in values:
        if not is_plain(each.dtype):
            raise ModelError(f"expected a tensor, but {each.name!r} is {each}")


def scalar_type(dtype: str) -> str:
    return dtype.rpartition(":")[2]


def holding(prefix: str, element: "TensorType | Tensor") -> TensorType:
    return TensorType(prefix + element.dtype, element.shape)


def element_of(prefix: str, container: "TensorType | Tensor") -> TensorType:
    if not container.dtype.startswith(prefix):
        raise ModelError(f"expected {prefix[:-1]} values, got {container}")
    return TensorType(container.dtype.removeprefix(prefix), container.shape)


def join(a: "TensorType | Tensor", b: "TensorType | Tensor") -> TensorType:
    """The narrowest type that holds the values of both."""
    if scalar_type(a.dtype) != scalar_type(b.dtype):
        raise ModelError(f"expected values of one type, got {a} and {b}")
    for absent, other in ((a, b), (b, a)):
        if absent.dtype.startswith(ABSENT):
            return TensorType(other.dtype, other.shape)
    if a.dtype.startswith(OPTIONAL) or b.dtype.startswith(OPTIONAL):
        a, b = (TensorType(each.dtype.removeprefix(OPTIONAL), each.shape) for each in (a, b))
        return holding(OPTIONAL, join(a, b))
    if a.dtype.startswith(SEQUENCE) or b.dtype.startswith(SEQUENCE):
        return holding(SEQUENCE, join(element_of(SEQUENCE, a), element_of(SEQUENCE, b)))
    if a.dtype != b.dtype or a.rank != b.rank:
        return TensorType(UNRANKED + scalar_type(a.dtype), ())
    sizes = zip(a.shape, b.shape, strict=True)
    return TensorType(a.dtype, tuple(x if x == y else VARIES for x, y in sizes))


def without(is_hidden: Callable[[str], bool], value: "TensorType | Tensor") -> TensorType:
    """The type as seen from where some free dimensions are unknown."""
    hidden = (any(map(is_hidden, dims.free_dimensions(size))) for size in value.shape)
    sizes = zip(value.shape, hidden, strict=True)
    return TensorType(value.dtype, tuple(VARIES if hides else size for size, hides in sizes))
