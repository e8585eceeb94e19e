"""What can go wrong."""

import warnings


class Error(RuntimeError):
    """Any failure of pagepool's. The pool is as usable as before, unless the device is lost."""


class OutOfMemoryError(Error):
    """A request does not fit. PyTorch and CuPy raise their own errors instead."""


class ConfigError(Error, ValueError):
    """A setting is unknown, malformed or impossible, or comes too late."""


class PausedError(Error):
    """A request is for a region that is paused. PyTorch raises a `RuntimeError` instead."""


class UnavailableError(Error):
    """There is no driver or no such device, or it cannot do what was asked."""


class InstallError(Error):
    """pagepool cannot become a library's allocator."""


def warn_of_settings(lines: list[str]) -> None:
    """Gives the library's warnings as Python's, at the line that called our caller."""
    for line in lines:
        warnings.warn(f"pagepool: {line}", stacklevel=3)
