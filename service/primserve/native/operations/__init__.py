"""The library's operations. Each returns its best primitive.

Tensor parameters are named after their roles, and dilations count as in the C API: 0 is dense.
"""

# ruff: noqa: F403
from primserve.native.operations._arrays import *
from primserve.native.operations._classical import *
from primserve.native.operations._gemms import *
from primserve.native.operations._layers import *
from primserve.native.operations._movement import *
from primserve.native.operations._recurrent import *
from primserve.native.operations._vision import *
