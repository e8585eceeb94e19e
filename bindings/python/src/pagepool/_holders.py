"""Who has a device's memory: buffers, their holders, and other processes."""

import dataclasses
import sys
from typing import Any

from pagepool import _native


@dataclasses.dataclass(frozen=True)
class LiveBuffer:
    """A buffer that has not been freed."""

    address: int
    bytes: int
    age: float
    """In seconds."""
    label: str
    """The file and line that asked for it."""


@dataclasses.dataclass(frozen=True)
class Holder:
    """The live buffers that have one label."""

    bytes: int
    buffers: int
    label: str


@dataclasses.dataclass(frozen=True)
class OtherProcess:
    """Another process that has memory on the device."""

    pid: int
    bytes: int


def rows(kind: type, function: Any, pool: int) -> list[Any]:
    """What `function` lists for a pool, with each line as one `kind`."""
    types: list[Any] = [field.type for field in dataclasses.fields(kind)]
    lines = [line.split("\t") for line in _native.text(function, pool).split("\n")[:-1]]
    return [kind(*(read(word) for read, word in zip(types, line, strict=True))) for line in lines]


def caller() -> str:
    """The nearest line of Python that is neither ours nor CuPy's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


_LIBRARIES = {"pagepool", "cupy", "cupyx"}
