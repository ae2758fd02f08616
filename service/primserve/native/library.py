"""Loads the shared library, and turns its statuses into exceptions."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from primserve.errors import Error

# The build derives this module from primserve.h, and installs it beside the library.
_declarations: Any = import_module("primserve.native._declarations")
ffi: Any = _declarations.ffi
lib: Any = ffi.dlopen(str(next(Path(_declarations.__file__).parent.glob("libprimserve.*"))))

MAX_RANK: int = lib.PS_MAX_NDIMS
MAX_POST_OPS: int = lib.PS_MAX_POST_OPS

Handle = Any

# While this is a `Recorder`, it receives the calls in place of the library.
recorder: ContextVar[Any] = ContextVar("recorder", default=None)


class PrimitiveError(Error):
    """A call to the native library failed.

    `status` names the C status. `primitive` is the `Primitive` that failed to run, if any, and
    `step` is its index in a plan.
    """

    def __init__(self, message: str, status: str = "runtime_error", step: int | None = None):
        super().__init__(message)
        self.status = status
        self.step = step
        self.primitive: Any = None


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace"))


@cache
def constant(name: str) -> int:
    """The value of an enum, by its name without the prefix."""
    value = getattr(lib, f"ps_{name}", None)
    if not isinstance(value, int):
        raise PrimitiveError(f"the library knows no {name!r}", "invalid_arguments")
    return value


def check(status: int, step: int | None = None) -> None:
    if status:
        raise PrimitiveError(text(lib.ps_last_error()), text(lib.ps_status2str(status)), step)


def new(pointer_type: Any) -> Any:
    """A struct of zeros, for a call to fill in."""
    return active.new(pointer_type) if (active := recorder.get()) else ffi.new(pointer_type)


def call(function: Callable[..., int], *arguments: Any) -> None:
    if active := recorder.get():
        active.call(function, arguments)
        return
    try:
        check(function(*arguments))
    except OverflowError as error:
        raise PrimitiveError(f"a number is too large: {error}", "invalid_arguments") from error


def fetch(c_type: str, function: Callable[..., int], *arguments: Any) -> Any:
    """Calls a function whose last argument receives its result."""
    result = ffi.new(f"{c_type} *")
    check(function(*arguments, result))
    return result[0]


@cache
def _handle_type(kind: str) -> tuple[Any, Any]:
    return ffi.typeof(f"ps_{kind}_t *"), getattr(lib, f"ps_{kind}_destroy")


def create(kind: str, function: Callable[..., int], *arguments: Any) -> Handle:
    """Calls a function whose first argument receives a new object, which the handle then owns."""
    pointer_type, destroy = _handle_type(kind)
    if active := recorder.get():
        return active.create(pointer_type, destroy, function, arguments)
    result = ffi.new(pointer_type)
    call(function, result, *arguments)
    return ffi.gc(result[0], destroy)
