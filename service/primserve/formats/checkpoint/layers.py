"""The layers without weights that the families share."""

from primserve.errors import ModelError, UnsupportedError
from primserve.graph import dims
from primserve.graph.op import Op
from primserve.graph.ops.binary import Add
from primserve.graph.ops.eltwise import GELU, Mish, ReLU, Sigmoid, Swish, Tanh
from primserve.graph.ops.layout import reshape
from primserve.graph.tensor import Tensor, apply

# By their names in config.json, which are also those of PyTorch's classes in lower case.
_ACTIVATIONS: dict[str, Op | None] = {
    "gelu": GELU(),
    "gelu_python": GELU(),
    "gelu_new": GELU("gelu_tanh"),
    "gelu_fast": GELU("gelu_tanh"),
    "gelu_pytorch_tanh": GELU("gelu_tanh"),
    "relu": ReLU(),
    "silu": Swish(),
    "swish": Swish(),
    "mish": Mish(),
    "tanh": Tanh(),
    "sigmoid": Sigmoid(),
    "linear": None,
    "identity": None,
}


def activation_name(name: str) -> str:
    """The name of an activation that may be given as the path of PyTorch's class."""
    short = name.rpartition(".")[2].lower() if name.startswith("torch.") else name
    if short not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return short


def activate(name: str, x: Tensor) -> Tensor:
    op = _ACTIVATIONS[activation_name(name)]
    return x if op is None else apply(op, x)


def add(a: Tensor, b: Tensor) -> Tensor:
    return apply(Add(), a, b)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[..., hidden] as [..., heads, size]."""
    (width,) = dims.static(x.shape[-1:])
    if not width or width % heads:
        raise ModelError(f"{heads} attention heads do not divide a width of {width}")
    return reshape(x, (*x.shape[:-1], heads, width // heads))


def merge_heads(x: Tensor) -> Tensor:
    return reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def attention_scale(queries: Tensor) -> float:
    return float(dims.estimate(queries.shape[-1]) ** -0.5)
