"""A caching pool allocator for CUDA memory, for PyTorch and CuPy.

Call `pagepool.torch.install()` or `pagepool.cupy.install()`, or run a script with
`python -m pagepool run script.py`. Importing this package needs neither library, nor a GPU.
"""

# It has the encoding that a received tensor's handle names.
import _pagepool_receiver  # noqa: F401
from pagepool import _native, cupy, torch
from pagepool._errors import (
    ConfigError,
    Error,
    InstallError,
    OutOfMemoryError,
    UnavailableError,
)
from pagepool._holders import Holder, LiveBuffer, OtherProcess
from pagepool._pool import GraphMemory, Pool, Stats
from pagepool._shared import configure, end_step, settings, shared_pool, stats

__version__: str = _native.VERSION

__all__ = [
    "ConfigError",
    "Error",
    "GraphMemory",
    "Holder",
    "InstallError",
    "LiveBuffer",
    "OtherProcess",
    "OutOfMemoryError",
    "Pool",
    "Stats",
    "UnavailableError",
    "configure",
    "cupy",
    "end_step",
    "settings",
    "shared_pool",
    "stats",
    "torch",
]
