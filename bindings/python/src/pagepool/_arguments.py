"""Checks and converts the arguments of the library's calls."""

import json
import operator
import os
from collections.abc import Mapping

from pagepool._errors import ConfigError

Setting = str | bytes | int | float | bool | os.PathLike[str] | os.PathLike[bytes] | None


def unsigned(value: int, bits: int = 64) -> int:
    """A number that is out of range is a `ValueError`, which says what the range is."""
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


def document(settings: Mapping[str, Setting]) -> bytes:
    """Keyword arguments as TOML, in which a path may have any character."""

    def line(key: str, value: Setting) -> bytes:
        word = os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)
        try:
            return " = ".join(json.dumps(each, ensure_ascii=False) for each in (key, word)).encode()
        except UnicodeEncodeError:
            raise ConfigError(f"setting `{key}`: {value!r} is not UTF-8") from None

    return b"".join(line(key, value) + b"\n" for key, value in settings.items())
