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
    PausedError,
    UnavailableError,
)
from pagepool._holders import Holder, LiveBuffer, OtherProcess
from pagepool._pausing import keep_backups, pause, rebalance, resume
from pagepool._pool import GraphMemory, Pool, Stats
from pagepool._regions import RegionStats, region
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
    "PausedError",
    "Pool",
    "RegionStats",
    "Stats",
    "UnavailableError",
    "configure",
    "cupy",
    "end_step",
    "keep_backups",
    "pause",
    "rebalance",
    "region",
    "resume",
    "settings",
    "shared_pool",
    "stats",
    "torch",
]
