"""The calls of the package torch_memory_saver, on pagepool's regions."""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from pagepool import _pausing, _regions
from pagepool._errors import InstallError

DEFAULT_TAG = "default"
# Where `disable` puts tensors. No pause of the saver's is for it.
EXEMPT = "memory_saver.disable"


def covers_process() -> bool:
    """Whether the default tag also has all that is in no region."""
    return os.environ.get("TMS_INIT_ENABLE", "").lower() in ("1", "true", "yes")


def refuse_preloaded_original() -> None:
    """That mode of the original pauses what `cudaMalloc` gave, which is next to nothing here."""
    if covers_process() and hasattr(ctypes.CDLL(None), "tms_pause"):
        raise InstallError(
            "torch_memory_saver is preloaded with TMS_INIT_ENABLE, and its pause cannot free "
            "pagepool's memory. Take it out of LD_PRELOAD, and write "
            "`from pagepool.torch import memory_saver` in place of its import"
        )


class MemorySaver:
    """A tag stands for two regions: one whose contents are kept, and one that discards them.

    With `TMS_INIT_ENABLE=1` the default tag also has all memory that is in no region, and keeps its
    contents. Setting `hook_mode` or `memory_margin_bytes` has no effect.
    """

    enabled = True

    def __init__(self, install: Callable[[], None]) -> None:
        self._install = install
        self._regions: dict[str, set[str]] = {}

    @contextlib.contextmanager
    def region(
        self,
        tag: str = DEFAULT_TAG,
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        """Gives this thread's new tensors a tag. Without a backup, a pause discards their contents.

        Every backup is in ordinary host memory, whatever the `cpu_backup_backend`.
        """
        self._install()
        if enable_disk_backup:
            warnings.warn("pagepool keeps backups in host memory, not on disk", stacklevel=3)
        keeps = bool(enable_cpu_backup or enable_disk_backup)
        name = f"{tag} ({'kept' if keeps else 'discarded'})"
        with _regions.region(name, discard=not keeps):
            self._regions.setdefault(tag, set()).add(name)
            yield

    @contextlib.contextmanager
    def cuda_graph(
        self,
        cuda_graph: Any,
        pool: Any = None,
        stream: Any = None,
        capture_error_mode: str = "global",
        tag: str = DEFAULT_TAG,
        enable_cpu_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        """`torch.cuda.graph`, with a tag for the graph's memory."""
        import torch

        with (
            self.region(tag, enable_cpu_backup, cpu_backup_backend=cpu_backup_backend),
            torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode),
        ):
            yield

    @contextlib.contextmanager
    def disable(self) -> Iterator[None]:
        """Keeps this thread's new tensors out of every pause, even inside a region."""
        self._install()
        with _regions.region(EXEMPT):
            yield

    def pause(self, tag: str | None = None) -> None:
        """Gives the memory with this tag, or with any, to the device."""
        if names := self._names(tag):
            _pausing.pause(*names)

    def resume(self, tag: str | None = None) -> None:
        """Takes it back, at the same addresses."""
        if names := self._names(tag):
            _pausing.resume(*names)

    @property
    def retain_cpu_backup(self) -> bool:
        """See `pagepool.keep_backups`."""
        return _pausing.keeps_backups

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, keep: bool) -> None:
        _pausing.keep_backups(keep)

    def _names(self, tag: str | None) -> list[str]:
        self._install()
        tagged = dict(self._regions)
        if covers_process():
            others = set(_regions.names()).difference(
                [EXEMPT, _regions.GRAPH_SEEDS], *tagged.values()
            )
            tagged[DEFAULT_TAG] = others | tagged.get(DEFAULT_TAG, set())
        return [name for each, names in tagged.items() if tag in (each, None, "") for name in names]
