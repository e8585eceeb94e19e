"""pagepool as CuPy's allocator."""

import ctypes
import gc
import operator
import threading
import warnings
from typing import Any

from pagepool import _cupy_pool, _cupy_streams, _native, _nccl, _shared
from pagepool._cupy_pool import Usage
from pagepool._errors import InstallError, OutOfMemoryError, UnavailableError
from pagepool._native import Setting, library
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
        _cupy_streams.watch(cupy.cuda, _allocator.pool_of)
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
        # It depends on the driver and the settings, which all the shared pools have in common.
        self.can_allow_destruction = True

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
        if self.can_allow_destruction and _cupy_streams.is_borrowed(self.cuda, stream):
            # Each time, as only the pool knows whether the handle was retired since.
            try:
                library.pagepool_allow_destruction(pool._handle, stream.ptr)
            except UnavailableError:
                self.can_allow_destruction = False
        is_kept = _is_in_capture_without_scope(pool, stream)
        if is_kept:
            warnings.warn(
                "memory that a capture allocates is never freed, since the graph may need it; "
                "capture inside pagepool's GraphMemory.capture to avoid that",
                RuntimeWarning,
                stacklevel=2,
            )
        usage, counted = self.usage_on(device), -(-size // 512) * 512
        self.check_limit(usage, counted)
        address = self.allocate_or_collect(pool, size, stream.ptr)
        owner = None if is_kept else self.owner(pool, address, device, counted)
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
        # CuPy lets kernels and copies reach other devices' arrays, by a grant that leaves mapped
        # memory out, and that it makes unseen. A direct pool has none, and so leaves the eight
        # grants that a device may have to the pairs that need them.
        refusals, is_direct = [], 'source = "direct"' in _shared.settings().splitlines()
        with self.adding:
            if device in self.pools:
                return self.pools[device]
            for other, theirs in [] if is_direct else list(self.pools.items()):
                try:
                    library.pagepool_allow_peer(theirs._handle, device)
                    library.pagepool_allow_peer(pool._handle, other)
                except UnavailableError as error:
                    refusals.append((other, error))
            self.pools[device] = pool
        if refusals:
            others = ", ".join(str(other) for other, _ in refusals)
            warnings.warn(
                f"CuPy cannot copy between device {device} and device {others} unless pagepool has "
                f"the setting source=direct: {refusals[0][1]}",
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


def _is_in_capture_without_scope(pool: Pool, stream: Any) -> bool:
    if stream.ptr < _cupy_streams.PER_THREAD_STREAM or not stream.is_capturing():
        return False
    has_scope = ctypes.c_int()
    library.pagepool_is_in_scoped_capture(pool._handle, stream.ptr, ctypes.byref(has_scope))
    return not has_scope.value
