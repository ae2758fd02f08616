"""A checkpoint's tensors by name, and the layers that are made from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.settings import Settings, read_settings
from primserve.formats.files import beside
from primserve.formats.folders import CONFIG_FILE, SHARD_INDEX, SINGLE_WEIGHTS, holds
from primserve.formats.weights import WeightFile
from primserve.graph.graph import blame, name_results
from primserve.graph.op import Op
from primserve.graph.ops.cast import widened
from primserve.graph.ops.indexing import Gather
from primserve.graph.ops.layout import transpose
from primserve.graph.ops.matmul import MatMul
from primserve.graph.ops.normalization import LayerNorm, RMSNorm
from primserve.graph.ops.stored_weights import WidenWeights
from primserve.graph.tensor import Tensor, apply, check_dtype, constant

# Checkpoints that came from TensorFlow name a norm's tensors as it does.
_OLD_NAMES = {"weight": "gamma", "bias": "beta"}


class _ShardIndex(Settings):
    weight_map: dict[str, str]


class WeightSource(Protocol):
    def tensor(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class Weights:
    """The tensors whose names begin with `path`. Indexing goes one module deeper."""

    files: Mapping[str, WeightSource]
    path: str = ""

    @classmethod
    def of(cls, folder: Path) -> Self:
        if holds(folder, SINGLE_WEIGHTS):
            names = [SINGLE_WEIGHTS]
        elif holds(folder, SHARD_INDEX):
            names = sorted({*read_settings(folder, SHARD_INDEX, _ShardIndex).weight_map.values()})
        elif any(folder.glob("pytorch_model*.bin")):
            raise UnsupportedError(
                f"the weights are pickled, which could run code; save them as {SINGLE_WEIGHTS}"
            )
        else:
            raise ModelError(f"{SINGLE_WEIGHTS} is missing")
        shards = [WeightFile(beside(folder / CONFIG_FILE, name)) for name in names]
        return cls({name: shard for shard in shards for name in shard.names})

    def __getitem__(self, module: str | int) -> "Weights":
        return Weights(self.files, f"{self.path}{module}.")

    def has(self, module: str) -> bool:
        return any(name.startswith(self[module].path) for name in self.files)

    def holds(self, name: str) -> bool:
        return self.path + name in self.files

    def are_equal(self, *names: str) -> bool:
        """Whether two tensors are stored alike, as floats or in blocks."""
        a, b = (self.files[name].tensor(name) for name in names)
        if not (a.is_constant and b.is_constant) and a.op == b.op:
            (a,), (b,) = a.inputs, b.inputs
        return a.is_constant and b.is_constant and np.array_equal(a.value, b.value)

    def _read(self, name: str, rank: int, widen: Callable[[Tensor], Tensor]) -> Tensor:
        spellings = (self.path + name, self.path + _OLD_NAMES.get(name, name))
        found = next((each for each in spellings if each in self.files), None)
        if found is None:
            raise ModelError(f"the weights have no tensor {spellings[0]!r}")
        stored = self.files[found].tensor(found)
        stored.name = found
        with blame(f"weight {found!r}"):
            tensor = widen(stored)
        tensor.name = found
        check_dtype("f32", tensor)
        if tensor.rank != rank:
            raise ModelError(f"expected {rank} dimensions, but {found!r} is {tensor}")
        return tensor

    def tensor(self, name: str, rank: int) -> Tensor:
        """The tensor in f32. It stays in its file until it is packed."""
        return self._read(name, rank, widened)

    def stored(self) -> Tensor:
        """This module's matrix in f32, which stays in memory in the type that its file gives it."""
        return self._read("weight", 2, lambda x: apply(WidenWeights(), x) if x.is_constant else x)

    def apply(self, op: Op, *inputs: Tensor) -> Tensor:
        """Applies an op, whose result and errors bear this module's name."""
        with blame(name := self.path.removesuffix(".")):
            result = apply(op, *inputs)
        name_results(name, result)
        return result

    def matrix(self) -> Tensor:
        """A linear layer's weights, as [inputs, outputs]."""
        weight = transpose(self.tensor("weight", 2), (1, 0))
        weight.name = f"{self.path}weight"
        return weight

    def linear(self, x: Tensor, bias: bool = True) -> Tensor:
        return self.apply(MatMul(), x, self.matrix(), *([self.tensor("bias", 1)] if bias else []))

    def layer_norm(self, x: Tensor, epsilon: float, bias: bool = True) -> Tensor:
        gamma = self.tensor("weight", 1)
        beta = self.tensor("bias", 1) if bias else constant(np.zeros_like(gamma.value))
        return self.apply(LayerNorm(keep_stats=False, epsilon=epsilon), x, gamma, beta)

    def rms_norm(self, x: Tensor, epsilon: float) -> Tensor:
        return self.apply(RMSNorm(epsilon=epsilon), x, self.tensor("weight", 1))

    def embedding(self, indices: Tensor) -> Tensor:
        return self.apply(Gather(), self.tensor("weight", 2), indices)
