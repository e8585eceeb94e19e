"""What `cupy.get_default_memory_pool()` gives once pagepool serves CuPy."""

import functools
import warnings
from typing import Any, Protocol

from pagepool import _shared
from pagepool._native import ArrayMemory


class Allocator(Protocol):
    limits: dict[int, int]

    def allocate(self, size: int) -> Any: ...

    def limit_on(self, device: int) -> int: ...


def replace_default_pool(cupy: Any, allocator: Allocator) -> None:
    """Call it once. The pool from before goes on counting the arrays that it has."""
    earlier, device = cupy.get_default_memory_pool(), cupy.cuda.runtime.getDevice

    class DefaultPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
        def malloc(self, size: int) -> Any:
            return allocator.allocate(size)

        def used_bytes(self) -> int:
            return ArrayMemory.used_bytes(device()) + int(earlier.used_bytes())

        def free_bytes(self) -> int:
            stats = _shared.stats(device())
            return stats.cached + stats.pending + int(earlier.free_bytes())

        def total_bytes(self) -> int:
            kept = _shared.stats(device()).kept_for_graphs
            return self.used_bytes() + self.free_bytes() + kept

        def n_free_blocks(self) -> int:
            _warn_once("pagepool does not count free blocks; use free_bytes()")
            return int(self.free_bytes() > 0)

        def free_all_blocks(self, stream: Any = None) -> None:
            earlier.free_all_blocks(stream)
            if pool := _shared.existing_pool(device()):
                pool.trim()

        def free_all_free(self) -> None:
            self.free_all_blocks()

        def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
            # It checks the arguments, and turns a fraction into bytes.
            earlier.set_limit(size, fraction)
            allocator.limits[device()] = earlier.get_limit()

        def get_limit(self) -> int:
            return allocator.limit_on(device())

    cupy._default_memory_pool = DefaultPool()
    _warn_of_hooks(cupy.cuda.MemoryHook)


def _warn_of_hooks(hook_class: Any) -> None:
    enter = hook_class.__enter__

    @functools.wraps(enter)
    def warn_and_enter(hook: Any) -> Any:
        _warn_once("CuPy's memory hooks do not see pagepool's memory; use its `record` setting")
        return enter(hook)

    hook_class.__enter__ = warn_and_enter


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)
