"""A pool, its figures and its graph memory. Addresses and streams are plain numbers."""

import contextlib
import ctypes
import dataclasses
import os
import weakref
from collections.abc import Iterator

from pagepool import _holders, _native
from pagepool._holders import Holder, LiveBuffer, OtherProcess
from pagepool._native import Setting, library, unsigned


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """A pool's figures. Sizes are in bytes, and peaks are since the last reset."""

    live: int = 0
    """Asked for by buffers that are not freed, before any rounding."""
    peak_live: int = 0
    reserved: int = 0
    """Taken from the driver."""
    peak_reserved: int = 0
    cached: int = 0
    """Reserved and idle."""
    pending: int = 0
    """Waiting for the device before it can be reused or released."""
    kept_for_graphs: int = 0
    limit: int = 0
    """The most that the pool may reserve now: its limit, or else `capacity`."""
    capacity: int = 0
    hits: int = 0
    misses: int = 0
    """Requests that needed a memory call of the driver."""
    driver_allocations: int = 0
    driver_frees: int = 0
    chunk_moves: int = 0
    sweeps: int = 0
    stream_waits: int = 0
    host_waits: int = 0
    driver_nanoseconds: int = 0
    open_captures: int = 0
    spilled: int = 0
    """Host memory that stands in for the device's, by the `spill` setting. Not `reserved`."""
    peak_spilled: int = 0
    spills: int = 0
    """Requests that the device had no room for, and that were served by spilling."""
    registered: int = 0
    """In the pages that other libraries have asked the driver about, which stay in place."""


_FIELDS = [field.name for field in dataclasses.fields(Stats)]


class Pool:
    """A caching allocator, from `pagepool.shared_pool` or `Pool.simulated`.

    A stream is given by its handle, such as `torch.cuda.Stream.cuda_stream` or
    `cupy.cuda.Stream.ptr`. A number that is no live stream of the pool's device can crash the
    process.
    """

    _handle: int
    _is_tracked: bool

    def __init__(self) -> None:
        raise TypeError("get a pool from pagepool.shared_pool or Pool.simulated")

    @classmethod
    def _at(cls, handle: int) -> "Pool":
        pool = cls.__new__(cls)
        pool._handle = handle
        pool._is_tracked = library.pagepool_internal_is_tracked(handle)
        return pool

    @classmethod
    def simulated(cls, capacity: float, **settings: Setting) -> "Pool":
        """A pool on a simulated device of `capacity` bytes, whose addresses have no contents."""
        handle = ctypes.c_uint64()
        text = _native.document(settings)
        with _native.python_warnings():
            library.pagepool_create_simulated(_native.size(capacity), text, ctypes.byref(handle))
            pool = cls._at(handle.value)
            # Not at exit, when other threads may still be using it.
            weakref.finalize(pool, library.pagepool_destroy, handle.value).atexit = False
        return pool

    def __reduce__(self) -> str:
        raise TypeError("a pool cannot be copied, or sent to another process")

    def allocate(self, size: int, stream: int = 0) -> int:
        """The address of `size` uninitialised bytes, which work on `stream` may use at once."""
        address, size, stream = ctypes.c_uint64(), unsigned(size), unsigned(stream)
        label = _holders.caller() if self._is_tracked else ""
        library.pagepool_allocate(self._handle, size, stream, ctypes.byref(address))
        if self._is_tracked:
            library.pagepool_internal_label(self._handle, address.value, os.fsencode(label))
        return address.value

    def use_on(self, address: int, stream: int) -> None:
        """Declares that `stream` uses a buffer too, like PyTorch's `record_stream`."""
        library.pagepool_use_on(self._handle, unsigned(address), unsigned(stream))

    def free(self, address: int, stream: int | None = None) -> None:
        """Frees a buffer of `allocate`, behind the work on its streams and on `stream`."""
        if stream is None:
            library.pagepool_free(self._handle, unsigned(address))
        else:
            library.pagepool_free_on(self._handle, unsigned(address), unsigned(stream))

    def retire_stream(self, stream: int) -> None:
        """Ends the pool's use of a stream whose destruction it would not see."""
        library.pagepool_retire_stream(self._handle, unsigned(stream))

    def graph_memory(self) -> "GraphMemory":
        """Empty memory for several graphs to share. A graph on its own needs none."""
        return GraphMemory(self)

    def trim(self, keep: float = 0) -> int:
        """Gives idle memory back until `keep` bytes are reserved, and returns how much that was."""
        released = ctypes.c_size_t()
        library.pagepool_trim(self._handle, _native.size(keep), ctypes.byref(released))
        return released.value

    def set_limit(self, size: float | None) -> None:
        """Limits the pool, within its `limit` setting, or with `None` lifts that again."""
        library.pagepool_set_limit(self._handle, -1 if size is None else _native.size(size))

    def stats(self) -> Stats:
        """The pool's figures."""
        values = (ctypes.c_uint64 * len(_FIELDS))()
        library.pagepool_get_stats(self._handle, values, ctypes.sizeof(values))
        return Stats(**dict(zip(_FIELDS, values, strict=True)))

    def summary(self) -> str:
        """The figures of the pool and of each bucket, as a table for people."""
        return _native.text(library.pagepool_summary, self._handle)

    def live_buffers(self) -> list[LiveBuffer]:
        """The buffers that are not freed, the oldest first. It needs `track_buffers`."""
        return _holders.rows(LiveBuffer, library.pagepool_internal_live_buffers, self._handle)

    def holders(self) -> list[Holder]:
        """The same, summed by the line that asked for them, the largest first."""
        return _holders.rows(Holder, library.pagepool_internal_holders, self._handle)

    def other_processes(self) -> list[OtherProcess]:
        """The other processes that have memory on the device, the largest first."""
        return _holders.rows(OtherProcess, library.pagepool_internal_other_processes, self._handle)

    def reset_peaks(self) -> None:
        """Sets each peak to its current value."""
        library.pagepool_reset_peaks(self._handle)

    def end_step(self) -> None:
        """Marks the end of a step in the file of the `record` setting, if there is one."""
        library.pagepool_end_step(self._handle)


class GraphMemory:
    """Keeps the memory that captures use at its addresses, until `release`."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._number = pool, ctypes.c_uint64()
        library.pagepool_create_graph_memory(pool._handle, ctypes.byref(self._number))

    @contextlib.contextmanager
    def capture(self, stream: int) -> Iterator[None]:
        """A scope in which to begin and end one capture on `stream`."""
        library.pagepool_begin_capture(self._pool._handle, self._number, unsigned(stream))
        try:
            yield
        finally:
            library.pagepool_end_capture(self._pool._handle, self._number)

    def release(self, stream: int = 0) -> None:
        """Gives the memory back once the last launch is queued, on `stream` or a known one."""
        library.pagepool_release_graph_memory(self._pool._handle, self._number, unsigned(stream))
