"""pagepool as CuPy's allocator."""

import ctypes
import gc
import operator
import threading
import warnings
from typing import Any

from pagepool import _cupy_pool, _native, _nccl, _shared
from pagepool._cupy_pool import Usage
from pagepool._errors import InstallError, OutOfMemoryError
from pagepool._native import Setting
from pagepool._pool import Pool

__all__ = ["install"]

_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)

_allocator: Any = None


def install(**settings: Setting) -> None:
    """Makes CuPy take its device memory from the shared pools, from now on.

    The settings are those of `pagepool.configure`. Calling it again does no harm.
    """
    global _allocator
    try:
        import cupy.cuda
    except ImportError as error:
        raise InstallError(f"CuPy cannot be imported: {error}") from error
    _shared.configure(**settings)
    if _allocator is None:
        _allocator = _Allocator(cupy.cuda, cupy.get_default_memory_pool())
        _cupy_pool.replace_default_pool(cupy, _allocator)
        _nccl.avoid_registration()
    cupy.cuda.set_allocator(_allocator.allocate)


class _CallAtDrop(zip):  # type: ignore[type-arg]
    """A `zip` of `map`s of one call each, which it makes when it is dropped.

    A `__del__` written in Python would run signal handlers, and swallow what they raise: a loop
    that drops arrays would miss a third of all Ctrl-Cs. This one runs no bytecode.
    """

    __del__ = zip.__next__


class _Allocator:
    def __init__(self, cuda: Any, earlier_pool: Any) -> None:
        self.cuda, self.earlier_pool = cuda, earlier_pool
        self.usages: dict[int, Usage] = {}
        self.pools: dict[int, Pool] = {}
        self.adding = threading.RLock()

    def pool_of(self, device: int) -> Pool:
        return self.pools.get(device) or self.add(device)

    def usage_on(self, device: int) -> Usage:
        """For the current device."""
        # CuPy's own pool has read CUPY_GPU_MEMORY_LIMIT, and knows of an earlier `set_limit`.
        known = self.usages.get(device)
        return known or self.usages.setdefault(device, Usage(self.earlier_pool.get_limit()))

    def allocate(self, size: int) -> Any:
        device = self.cuda.runtime.getDevice()
        pool, stream = self.pool_of(device), self.cuda.get_current_stream(device)
        usage, counted = self.usage_on(device), -(-size // 512) * 512
        self.check_limit(usage, counted)
        address = self.allocate_or_collect(pool, size, stream.ptr)
        owner = self.owner(pool, address, device, counted)
        usage.change(counted)
        return self.cuda.MemoryPointer(self.cuda.UnownedMemory(address, size, owner, device), 0)

    def owner(self, pool: Pool, address: int, device: int, counted: int) -> object:
        # The current stream is looked up at the drop, when it may be in a capture.
        stream_then = map(operator.attrgetter("ptr"), map(self.cuda.get_current_stream, [device]))
        drop = map(_native.silent_drop, [pool._handle], [address], stream_then)
        owner = _CallAtDrop(drop, map(self.usages[device].dropped.append, [counted]))
        # In a garbage cycle it would be finalised before others that still use the array.
        _hide_from_collector(owner)
        return owner

    def add(self, device: int) -> Pool:
        pool = _shared.shared_pool(device)
        with self.adding:
            others = [] if device in self.pools else list(self.pools)
            self.pools[device] = pool
        # CuPy's copy between two devices with no path cannot reach mapped memory.
        apart = [str(it) for it in others if not self.cuda.runtime.deviceCanAccessPeer(device, it)]
        if apart and 'source = "direct"' not in _shared.settings().splitlines():
            warnings.warn(
                f"CuPy cannot copy between device {device} and device {', '.join(apart)} unless "
                "pagepool has the setting source=direct, as there is no peer access between them",
                RuntimeWarning,
                stacklevel=4,
            )
        return pool

    def check_limit(self, usage: Usage, size: int) -> None:
        if usage.limit and usage.change() + size > usage.limit:
            gc.collect()
            if usage.change() + size > usage.limit:
                raise self.cuda.memory.OutOfMemoryError(size, usage.change(), usage.limit)

    def allocate_or_collect(self, pool: Pool, size: int, stream: int) -> int:
        try:
            return pool.allocate(size, stream)
        except OutOfMemoryError:
            # Arrays in reference cycles may be all that is in the way.
            gc.collect()
        try:
            return pool.allocate(size, stream)
        except OutOfMemoryError as ours:
            stats = pool.stats()
            limit = stats.limit if stats.limit < stats.capacity else 0
            theirs = self.cuda.memory.OutOfMemoryError(size, stats.reserved, limit)
            theirs.args = (f"{theirs} pagepool is {ours}",)
            raise theirs from None
