"""pagepool as CuPy's allocator."""

import gc
import threading
import warnings
from typing import Any

from pagepool import _cupy_pool, _native, _nccl, _shared
from pagepool._arguments import Setting, unsigned
from pagepool._errors import InstallError, OutOfMemoryError
from pagepool._native import ArrayMemory
from pagepool._pool import Pool

__all__ = ["install"]

_allocator: Any = None


def install(**settings: Setting) -> None:
    """Makes CuPy take its device memory from the shared pools, from now on.

    The settings are those of `pagepool.configure`. Calling it again does no harm.

    Arrays are allocated on the current stream. Running out collects garbage, tries again, and then
    raises CuPy's `OutOfMemoryError`.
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


class _Allocator:
    def __init__(self, cuda: Any, earlier_pool: Any) -> None:
        self.cuda, self.earlier_pool = cuda, earlier_pool
        self.limits: dict[int, int] = {}
        self.pools: dict[int, Pool] = {}
        self.adding = threading.RLock()

    def pool_of(self, device: int) -> Pool:
        return self.pools.get(device) or self.add(device)

    def limit_on(self, device: int) -> int:
        """The limit of CuPy's own arrays on the current device, or 0."""
        if device not in self.limits:
            # CuPy's own pool has read CUPY_GPU_MEMORY_LIMIT, and knows of an earlier `set_limit`.
            self.limits.setdefault(device, self.earlier_pool.get_limit())
        return self.limits[device]

    def allocate(self, size: int) -> Any:
        device = self.cuda.runtime.getDevice()
        pool = self.pool_of(device)
        self.check_limit(device, -(-size // 512) * 512)
        owner = self.allocate_or_collect(pool, unsigned(size), device)
        memory = self.cuda.UnownedMemory(owner.address, size, owner, device)
        return self.cuda.MemoryPointer(memory, 0)

    def add(self, device: int) -> Pool:
        pool = _shared.shared_pool(device)
        with self.adding:
            others = [] if device in self.pools else list(self.pools)
            self.pools[device] = pool
        # CuPy's copy between two devices with no path cannot reach mapped memory.
        apart = [str(it) for it in others if not self.cuda.runtime.deviceCanAccessPeer(device, it)]
        if apart and _native.settings()["source"] != "direct":
            warnings.warn(
                f"CuPy cannot copy between device {device} and device {', '.join(apart)} unless "
                "pagepool has the setting source=direct, as there is no peer access between them",
                RuntimeWarning,
                stacklevel=4,
            )
        return pool

    def check_limit(self, device: int, size: int) -> None:
        limit = self.limit_on(device)
        if limit and ArrayMemory.used_bytes(device) + size > limit:
            gc.collect()
            if (used := ArrayMemory.used_bytes(device)) + size > limit:
                raise self.cuda.memory.OutOfMemoryError(size, used, limit)

    def allocate_or_collect(self, pool: Pool, size: int, device: int) -> ArrayMemory:
        try:
            return ArrayMemory(pool._raw, size, device, self.cuda.get_current_stream)
        except OutOfMemoryError:
            # Arrays in reference cycles may be all that is in the way.
            gc.collect()
        try:
            return ArrayMemory(pool._raw, size, device, self.cuda.get_current_stream)
        except OutOfMemoryError as ours:
            stats = pool.stats()
            limit = stats.limit if stats.limit < stats.capacity else 0
            theirs = self.cuda.memory.OutOfMemoryError(size, stats.reserved, limit)
            theirs.args = (f"{theirs} pagepool is {ours}",)
            raise theirs from None
