"""Records the C calls that make a primitive, so that the library can repeat them for other sizes.

While it records, `call`, `create` and `new` do nothing but take notes. So every function of
`operations` works unchanged on symbolic sizes, as long as it only passes them on.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

from primserve.native.library import ffi, lib, recorder
from primserve.native.memory import MemoryDesc
from primserve.native.primitive import Primitive

_WORD = 8
_LITERAL, _SIZE = lib.ps_operand_literal, lib.ps_operand_size
_ADDRESS, _CONTENTS = lib.ps_operand_address, lib.ps_operand_word

# Its kind and its value.
Operand = tuple[int, int]


class SymbolicDesc(MemoryDesc):
    """It exists only in a recording, and its sizes may be symbolic."""

    _given: tuple[str, tuple[Any, ...], tuple[Any, ...]]

    @classmethod
    def strided(cls, dtype: str, shape: Sequence[Any], strides: Sequence[Any] = ()) -> Self:
        desc = super().strided(dtype, shape, strides)
        desc._given = dtype, tuple(shape) or (1,), tuple(strides) or (1,)
        return desc

    dtype = property(lambda self: self._given[0])
    shape = property(lambda self: self._given[1])
    strides = property(lambda self: self._given[2])


class _Handle(NamedTuple):
    word: int


class _Struct:
    """Stands for a pointer to a struct in the frame. Its fields can be set, but not read."""

    _owner: "Recorder"
    _type: Any
    _offset: int

    def __init__(self, owner: "Recorder", c_type: Any, offset: int) -> None:
        vars(self).update(_owner=owner, _type=c_type, _offset=offset)

    def __getitem__(self, index: int) -> Self:
        assert index == 0
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        field = dict(self._type.fields)[name]
        self._owner.store(self._offset + field.offset, field.type, value)


@cache
def _signature(function: Any) -> tuple[int, tuple[Any, ...]]:
    number = lib.ps_program_find_function(ffi.cast("void *", function))
    assert number >= 0, "only a function that returns a status can be recorded"
    return number, ffi.typeof(function).args


@cache
def _is_float(c_type: Any) -> bool:
    return c_type.cname in ("float", "double")


class Recorder:
    """Fills the tables of `ps_program_t` that say how its primitives are made."""

    def __init__(self, index_of: Callable[[Any], int]) -> None:
        """`index_of` finds a symbolic size among the program's."""
        self._index_of = index_of
        self.operands: list[Operand] = []
        self.calls: list[tuple[int, int, int]] = []
        self.recipes: list[tuple[int, ...]] = []
        # What the literal addresses among the operands point to.
        self.referenced: dict[int, Any] = {}
        self._frame_words = 0
        self._handles: list[tuple[Any, _Handle]] = []

    def record(self, make: Callable[[], Primitive], step: int) -> None:
        """Adds a recipe. `step` is the first to run its primitive."""
        first, self._frame_words, self._handles = len(self.calls), 0, []
        token = recorder.set(self)
        try:
            result = make().handle
        finally:
            recorder.reset(token)
        cleanup = len(self.calls)
        for destroy, handle in self._handles:
            self.call(destroy, [handle])
        self.recipes.append((first, cleanup, len(self.calls), self._frame_words, result.word, step))

    def new(self, pointer_type: Any) -> _Struct:
        return _Struct(self, pointer_type.item, self._reserve(ffi.sizeof(pointer_type.item)))

    def create(self, pointer_type: Any, destroy: Any, function: Any, arguments: Any) -> _Handle:
        place = self.new(pointer_type)
        self.call(function, [place, *arguments])
        self._handles.append((destroy, handle := _Handle(place._offset // _WORD)))
        return handle

    def call(self, function: Any, arguments: Sequence[Any]) -> None:
        # Each replay must write to its own frame, since several may run at once.
        assert isinstance(arguments[0], _Struct | _Handle), "use `new`, not `ffi.new`"
        number, types = _signature(function)
        self._emit(number, [self._operand(*each) for each in zip(types, arguments, strict=True)])

    def store(self, offset: int, c_type: Any, value: Any) -> None:
        """Writes a value of a C type to the frame."""
        size = ffi.sizeof(c_type)
        if isinstance(value, _Struct):
            for at in range(0, size, _WORD):
                self._store(offset + at, (_CONTENTS, (value._offset + at) // _WORD), _WORD)
        elif c_type.kind == "array":
            for index, each in enumerate(value):
                self.store(offset + index * ffi.sizeof(c_type.item), c_type.item, each)
        elif c_type.kind == "struct" or _is_float(c_type):
            data = ffi.buffer(ffi.new(ffi.getctype(c_type, "*"), value))[:]
            for index, (bits,) in enumerate(struct.iter_unpack("i", data)):
                self._store(offset + 4 * index, (_LITERAL, bits), 4)
        else:
            self._store(offset, self._operand(c_type, value), size)

    def _store(self, offset: int, value: Operand, size: int) -> None:
        self._emit(
            _signature(lib.ps_program_store)[0], [(_ADDRESS, offset), value, (_LITERAL, size)]
        )

    def _reserve(self, size: int) -> int:
        offset = self._frame_words * _WORD
        self._frame_words += -(-size // _WORD)
        return offset

    def _emit(self, function: int, operands: list[Operand]) -> None:
        first = len(self.operands)
        self.operands += operands
        self.calls.append((function, first, len(self.operands)))

    def _operand(self, c_type: Any, value: Any) -> Operand:
        if c_type.kind == "pointer":
            return self._pointer(c_type.item, value)
        if _is_float(c_type):
            return _LITERAL, struct.unpack("q", struct.pack("d", value))[0]
        if isinstance(value, int) and c_type.cname in ("uint64_t", "size_t") and value >= 2**63:
            return _LITERAL, value - 2**64
        if isinstance(value, int) and abs(value) < 2**63:
            return _LITERAL, value
        return _SIZE, self._index_of(value)

    def _pointer(self, item_type: Any, value: Any) -> Operand:
        if isinstance(value, _Handle):
            return _CONTENTS, value.word
        if isinstance(value, _Struct):
            return _ADDRESS, value._offset
        if isinstance(value, list | tuple) and not _is_float(item_type):
            size = ffi.sizeof(item_type)
            offset = self._reserve(size * len(value))
            for index, each in enumerate(value):
                self._store(offset + index * size, self._operand(item_type, each), size)
            return _ADDRESS, offset
        if not isinstance(value, ffi.CData):
            value = ffi.new(ffi.getctype(item_type, "[]"), value)
        self.referenced[id(value)] = value
        return _LITERAL, int(ffi.cast("intptr_t", value))
