"""The C library, as `pagepool.h` declares it."""

import ctypes
import importlib.util
import json
import operator
import os
from collections.abc import Mapping
from ctypes import c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from pagepool._errors import ConfigError, Error, OutOfMemoryError, UnavailableError

Setting = str | int | float | bool | os.PathLike[str] | None

MAX_DEVICES = 128

ERRORS: dict[int, type[Error]] = {1: OutOfMemoryError, 4: ConfigError, 5: UnavailableError}

# The arguments of the functions that return a status.
SIGNATURES: dict[str, list[Any]] = {
    "allocate": [c_void_p, c_size_t, c_void_p, c_void_p],
    "allow_destruction": [c_void_p, c_void_p],
    "allow_peer": [c_void_p, c_int],
    "begin_capture": [c_void_p, c_uint64, c_void_p],
    "configure_shared": [c_char_p],
    "create_graph_memory": [c_void_p, c_void_p],
    "create_simulated": [c_size_t, c_char_p, c_void_p],
    "destroy": [c_void_p],
    "end_capture": [c_void_p, c_uint64],
    "end_step": [c_void_p],
    "expect_capture": [c_void_p, c_int],
    "free": [c_void_p, c_void_p],
    "free_on": [c_void_p, c_void_p, c_void_p],
    "get_stats": [c_void_p, c_void_p, c_size_t],
    "is_in_scoped_capture": [c_void_p, c_void_p, c_void_p],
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

    def check(status: Any, *_: object) -> Any:
        if status:
            raise ERRORS.get(status, Error)(loaded.pagepool_last_error().decode())

    for name, arguments in SIGNATURES.items():
        function = getattr(loaded, f"pagepool_{name}")
        function.argtypes, function.errcheck = arguments, check
    return loaded


library = _load()
path: str = library._name

# It has no check, which would run Python code.
silent_drop = library.pagepool_drop
silent_drop.argtypes = [c_void_p, c_void_p, c_void_p]


def unsigned(value: int, bits: int = 64) -> int:
    """Checks a number that ctypes would wrap around without a word."""
    if not 0 <= (number := operator.index(value)) < 1 << bits:
        raise ValueError(f"{number} is not from 0 to 2**{bits} - 1")
    return number


def text(function: Any, pool: int | None) -> str:
    """The answer of a function that gives text."""
    answer = c_char_p()
    function(pool, ctypes.byref(answer))
    return (answer.value or b"").decode()


def document(settings: Mapping[str, Setting]) -> bytes:
    """Keyword arguments as TOML, in which a path may have any character."""

    def string(value: Setting) -> str:
        word = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        return json.dumps(word, ensure_ascii=False)

    return "".join(f"{string(key)} = {string(value)}\n" for key, value in settings.items()).encode()
