"""The C library, as `pagepool.h` declares it."""

import contextlib
import ctypes
import importlib.util
import json
import operator
import os
import warnings
from collections.abc import Iterator, Mapping
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from pagepool._errors import ConfigError, Error, OutOfMemoryError, UnavailableError

Setting = str | bytes | int | float | bool | os.PathLike[str] | os.PathLike[bytes] | None

MAX_DEVICES = 128

ERRORS: dict[int, type[Error]] = {1: OutOfMemoryError, 4: ConfigError, 5: UnavailableError}

# The arguments of the functions that return a status.
SIGNATURES: dict[str, list[Any]] = {
    "allocate": [c_void_p, c_size_t, c_void_p, c_void_p],
    "begin_capture": [c_void_p, c_uint64, c_void_p],
    "configure_shared": [c_char_p],
    "create_graph_memory": [c_void_p, c_void_p],
    "create_simulated": [c_size_t, c_char_p, c_void_p],
    "destroy": [c_void_p],
    "end_capture": [c_void_p, c_uint64],
    "end_step": [c_void_p],
    "free": [c_void_p, c_void_p],
    "free_on": [c_void_p, c_void_p, c_void_p],
    "get_stats": [c_void_p, c_void_p, c_size_t],
    "internal_await_event": [c_int, c_char_p, c_size_t, c_char_p, c_char_p, c_void_p],
    "internal_close": [c_void_p, c_char_p],
    "internal_holders": [c_void_p, c_void_p],
    "internal_label": [c_void_p, c_void_p, c_char_p],
    "internal_live_buffers": [c_void_p, c_void_p],
    "internal_open": [c_int, c_char_p, c_size_t, c_char_p, c_void_p, c_void_p],
    "internal_other_processes": [c_void_p, c_void_p],
    "release_graph_memory": [c_void_p, c_uint64, c_void_p],
    "reset_peaks": [c_void_p],
    "retire_stream": [c_void_p, c_void_p],
    "set_limit": [c_void_p, c_size_t],
    "settings": [c_void_p, c_void_p],
    "shared": [c_int, c_void_p],
    "summary": [c_void_p, c_void_p],
    "trim": [c_void_p, c_size_t, c_void_p],
    "use_on": [c_void_p, c_void_p, c_void_p],
}


def _load() -> ctypes.CDLL:
    spec = importlib.util.find_spec("pagepool._libpagepool")
    if spec is None or spec.origin is None:
        raise ImportError("pagepool's C library is not built; install the package with pip")
    loaded = ctypes.CDLL(spec.origin)
    loaded.pagepool_version.restype = loaded.pagepool_last_error.restype = c_char_p
    loaded.pagepool_find_shared.restype = c_void_p
    loaded.pagepool_internal_is_tracked.argtypes = [c_void_p]
    loaded.pagepool_internal_is_tracked.restype = c_bool
    loaded.pagepool_internal_keep_warnings.argtypes = [c_bool]
    loaded.pagepool_internal_keep_warnings.restype = c_char_p

    def check(status: Any, *_: object) -> Any:
        if status:
            raise ERRORS.get(status, Error)(loaded.pagepool_last_error().decode())

    for name, arguments in SIGNATURES.items():
        function = getattr(loaded, f"pagepool_{name}")
        function.argtypes, function.errcheck = arguments, check
    return loaded


library = _load()
path: str = library._name

# From the import on, the pools that come later know of every capture and peer grant.
library.pagepool_internal_watch_driver()

# It has no check, which would run Python code.
silent_drop = library.pagepool_drop
silent_drop.argtypes = [c_void_p, c_void_p, c_void_p]


def unsigned(value: int, bits: int = 64) -> int:
    """Checks a number that ctypes would wrap around without a word."""
    if not 0 <= (number := operator.index(value)) < 1 << bits:
        raise ValueError(f"{number} is not from 0 to 2**{bits} - 1")
    return number


def size(value: float) -> int:
    """A number of bytes. A share of some total, such as `0.8 * total`, may have a fraction."""
    if isinstance(value, float):
        if not (value == 0 or 1 << 20 <= value < 1 << 64):
            raise ValueError(f"{value} is no size in bytes; for a share write {value} * total")
        return int(value)
    return unsigned(value)


@contextlib.contextmanager
def python_warnings() -> Iterator[None]:
    """Gives as Python's warnings those that the library would print meanwhile."""
    library.pagepool_internal_keep_warnings(True)
    try:
        yield
    finally:
        lines = library.pagepool_internal_keep_warnings(False).decode().splitlines()
    for line in lines:
        # Past `contextlib` and the function that was called, to its caller.
        warnings.warn(f"pagepool: {line}", stacklevel=4)


def text(function: Any, pool: int | None) -> str:
    """The answer of a function that gives text."""
    answer = c_char_p()
    function(pool, ctypes.byref(answer))
    return (answer.value or b"").decode()


def document(settings: Mapping[str, Setting]) -> bytes:
    """Keyword arguments as TOML, in which a path may have any character."""

    def line(key: str, value: Setting) -> bytes:
        word = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
        try:
            return " = ".join(json.dumps(each, ensure_ascii=False) for each in (key, word)).encode()
        except UnicodeEncodeError:
            raise ConfigError(f"setting `{key}`: {value!r} is not UTF-8") from None

    return b"".join(line(key, value) + b"\n" for key, value in settings.items())
