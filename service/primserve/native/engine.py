"""The CPU engine, and the library's version and list of primitives."""

from dataclasses import dataclass, field
from typing import NamedTuple

from primserve.native.library import call, check, create, fetch, ffi, lib, text


class Version(NamedTuple):
    major: int
    minor: int
    patch: int
    hash: str

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}.{self.patch}"


def version() -> Version:
    found = lib.ps_version()
    return Version(found.major, found.minor, found.patch, text(found.hash))


def set_verbose(level: int) -> None:
    """0 is silent, 1 prints a line per execution, 2 also per creation."""
    call(lib.ps_set_verbose, level)


@dataclass(frozen=True)
class PrimitiveInfo:
    kind: str
    algorithms: list[str]
    data_types: list[str]
    implementations: list[str]
    propagation_kinds: list[str] = field(default_factory=list)


class Engine:
    """Primitives made on an engine use at most its number of the pool's threads."""

    def __init__(self, threads: int | None = None) -> None:
        self.handle = create("engine", lib.ps_engine_create, lib.ps_cpu, 0)
        if threads is not None:
            check(lib.ps_engine_set_threads(self.handle, max(-(2**31), min(threads, 2**31 - 1))))
        self.threads: int = fetch("int", lib.ps_engine_get_threads, self.handle)
        self.isa = text(fetch("const char *", lib.ps_engine_get_isa, self.handle))

    def measure_peak(self) -> float:
        """The f32 operations per second that the threads can do between them."""
        return float(fetch("double", lib.ps_engine_measure_peak, self.handle))

    def primitives(self) -> list[PrimitiveInfo]:
        """All that the library can run, by kind."""
        found: list[PrimitiveInfo] = []
        while (info := lib.ps_engine_get_primitive_info(self.handle, len(found))) != ffi.NULL:
            found.append(
                PrimitiveInfo(
                    text(lib.ps_prim_kind2str(info.kind)),
                    [
                        text(lib.ps_alg_kind2str(info.algorithms[i]))
                        for i in range(info.nalgorithms)
                    ],
                    [text(lib.ps_dt2str(info.data_types[i])) for i in range(info.ndata_types)],
                    [text(info.implementations[i]) for i in range(info.nimplementations)],
                    [
                        text(lib.ps_prop_kind2str(info.prop_kinds[i]))
                        for i in range(info.nprop_kinds)
                    ],
                )
            )
        return found
