"""A pool, its figures and its graph memory. Addresses and streams are plain numbers."""

import contextlib
import dataclasses
from collections.abc import Iterator

from pagepool import _arguments, _regions
from pagepool._arguments import Setting, unsigned
from pagepool._errors import OutOfMemoryError, warn_of_settings
from pagepool._holders import Holder, LiveBuffer, OtherProcess
from pagepool._native import RawPool
from pagepool._regions import RegionStats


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
    paused: int = 0
    """What pauses have given to the device. Not `reserved`, but still `live` or `cached`."""
    backups: int = 0
    """Host memory that holds the contents of paused buffers, or is kept for the next pause."""
    regions: dict[str, RegionStats] = dataclasses.field(default_factory=dict, hash=False)
    """By name."""


class Pool:
    """A caching allocator, from `pagepool.shared_pool` or `Pool.simulated`.

    A stream is given by its handle, such as `torch.cuda.Stream.cuda_stream` or
    `cupy.cuda.Stream.ptr`. A number that is no live stream of the pool's device can crash the
    process.
    """

    _raw: RawPool
    _is_shared: bool

    def __init__(self) -> None:
        raise TypeError("get a pool from pagepool.shared_pool or Pool.simulated")

    @classmethod
    def _of(cls, raw: RawPool, is_shared: bool = True) -> "Pool":
        pool = cls.__new__(cls)
        pool._raw, pool._is_shared = raw, is_shared
        return pool

    @classmethod
    def simulated(cls, capacity: float, **settings: Setting) -> "Pool":
        """A pool on a simulated device of `capacity` bytes, whose addresses have no contents."""
        text = _arguments.document(settings)
        raw, warnings = RawPool.simulated(_arguments.size(capacity), text)
        warn_of_settings(warnings)
        return cls._of(raw, is_shared=False)

    def __reduce__(self) -> str:
        raise TypeError("a pool cannot be copied, or sent to another process")

    def allocate(self, size: int, stream: int = 0) -> int:
        """The address of `size` uninitialised bytes, which work on `stream` may use at once."""
        return self._raw.allocate(unsigned(size), unsigned(stream))

    def use_on(self, address: int, stream: int) -> None:
        """Declares that `stream` uses a buffer too, like PyTorch's `record_stream`."""
        self._raw.use_on(unsigned(address), unsigned(stream))

    def free(self, address: int, stream: int | None = None) -> None:
        """Frees a buffer of `allocate`, behind the work on its streams and on `stream`."""
        if stream is not None:
            self.use_on(address, stream)
        self._raw.free(unsigned(address))

    def retire_stream(self, stream: int) -> None:
        """Ends the pool's use of a stream whose destruction it would not see."""
        self._raw.retire_stream(unsigned(stream))

    def graph_memory(self) -> "GraphMemory":
        """Empty memory for several graphs to share. A graph on its own needs none."""
        return GraphMemory(self)

    def trim(self, keep: float = 0) -> int:
        """Gives idle memory back until `keep` bytes are reserved, and returns how much that was."""
        return self._raw.trim(_arguments.size(keep))

    def set_limit(self, size: float | None) -> None:
        """Limits the pool, within its `limit` setting, or with `None` lifts that again."""
        self._raw.set_limit(None if size is None else _arguments.size(size))

    def stats(self) -> Stats:
        """The pool's figures."""
        whole, by_region = self._raw.stats()
        regions = {
            name: RegionStats(is_paused=bool(figures.pop("is_paused")), **figures)
            for name, figures in by_region
        }
        return Stats(regions=regions, **whole)

    def pause(self, *names: str) -> None:
        """`pagepool.pause` for this pool alone."""
        regions = _regions.find(names)
        for prepare in _regions.before_pause if self._is_shared else ():
            prepare(not names or "" in names)
        self._raw.pause(regions)
        if regions is None and self._is_shared and _regions.GRAPH_SEEDS in _regions.names():
            self.resume(_regions.GRAPH_SEEDS)

    def resume(self, *names: str) -> None:
        """`pagepool.resume` for this pool alone."""
        regions = _regions.find(names)
        with contextlib.suppress(OutOfMemoryError):
            return self._raw.resume(regions)
        for free in _regions.make_room if self._is_shared else ():
            free()
        self._raw.resume(regions)

    def rebalance(self) -> None:
        """`pagepool.rebalance` for this pool alone."""
        self._raw.rebalance(None)

    def keep_backups(self, keep: bool = True) -> None:
        """`pagepool.keep_backups` for this pool alone."""
        self._raw.keep_backups(bool(keep))

    def summary(self) -> str:
        """The figures of the pool and of each bucket, as a table for people."""
        return self._raw.summary()

    def live_buffers(self) -> list[LiveBuffer]:
        """The buffers that are not freed, the oldest first. It needs `track_buffers`."""
        return [LiveBuffer(*row) for row in self._raw.live_buffers()]

    def holders(self) -> list[Holder]:
        """The same, summed by the line that asked for them, the largest first."""
        return [Holder(*row) for row in self._raw.holders()]

    def other_processes(self) -> list[OtherProcess]:
        """The other processes that have memory on the device, the largest first."""
        return [OtherProcess(*row) for row in self._raw.other_processes()]

    def reset_peaks(self) -> None:
        """Sets each peak to its current value."""
        self._raw.reset_peaks()

    def end_step(self) -> None:
        """Marks the end of a step in the file of the `record` setting, if there is one."""
        self._raw.end_step()


class GraphMemory:
    """Keeps the memory that captures use at its addresses, until `release`.

    Launch its graphs one after the other, in the order of their captures. Memory that cannot be
    reused adds up until the release, so share none with a graph that you capture again and again.
    """

    def __init__(self, pool: Pool) -> None:
        self._raw = pool._raw
        self._number = self._raw.create_graph_memory()

    @contextlib.contextmanager
    def capture(self, stream: int) -> Iterator[None]:
        """A scope in which to begin and end one capture on `stream`, with no work before it."""
        self._raw.begin_capture(self._number, unsigned(stream))
        try:
            yield
        finally:
            self._raw.end_capture(self._number)

    def release(self, stream: int = 0) -> None:
        """Gives the memory back once the last launch is queued, on `stream` or a known one."""
        self._raw.release_graph_memory(self._number, unsigned(stream))
