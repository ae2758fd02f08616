"""Functions of the bits of two integers, with broadcasting."""

import numpy as np

from primserve.graph.checks import Checks
from primserve.graph.op import TensorType, register
from primserve.graph.ops.binary import Binary
from primserve.graph.ops.cast import TypeCast, wrapped
from primserve.graph.tensor import Tensor, apply
from primserve.native import DTYPES


class Bitwise(Binary):
    def infer(self, check: Checks, *inputs: Tensor) -> TensorType:
        check.that(DTYPES[inputs[0].dtype].kind in "iu", f"expected integers, got {inputs[0]}")
        return super().infer(check, *inputs)


@register
class BitwiseAnd(Bitwise):
    """The bits that are set in both a and b"""

    algorithm, commutes, fold = "binary_and", True, np.bitwise_and


@register
class BitwiseOr(Bitwise):
    """The bits that are set in a or b"""

    algorithm, commutes, fold = "binary_or", True, np.bitwise_or


@register
class BitwiseXor(Bitwise):
    """The bits in which a and b differ"""

    algorithm, commutes, fold = "binary_xor", True, np.bitwise_xor


@register
class ShiftLeft(Bitwise):
    """a moved up by b bits. A negative b, like a large one, moves all of them out"""

    algorithm, fold = "binary_shift_left", np.left_shift

    def expand(self, check: Checks, *inputs: Tensor) -> Tensor | None:
        dtype = self.infer(check, *inputs).dtype
        if dtype in ("s64", "u64"):
            return None
        # The library would saturate a narrower result.
        return wrapped(apply(self, *(apply(TypeCast("s64"), each) for each in inputs)), dtype)


@register
class ShiftRight(Bitwise):
    """a moved down by b bits, keeping its sign. A negative b moves all of them out"""

    algorithm, fold = "binary_shift_right", np.right_shift
