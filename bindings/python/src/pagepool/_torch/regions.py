"""Keeps what PyTorch makes once, and then uses for everything, out of a region that is paused.

That is the workspaces of cuBLAS, and the tensors through which graphs get their random seeds.
"""

import ctypes
import functools
import warnings
from typing import Any

import torch

from pagepool import _memory_saver, _regions
from pagepool._native import RawRegion


def watch(library: ctypes.CDLL) -> None:
    """Call it once."""
    library.pagepool_torch_bytes_outside_pools.restype = ctypes.c_size_t

    def before_pause(covers_rest: bool) -> None:
        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return
        torch._C._cuda_clearCublasWorkspaces()
        if covers_rest:
            torch.cuda.empty_cache()
            _warn_of_unpaused(library.pagepool_torch_bytes_outside_pools())

    _regions.before_pause.append(before_pause)
    _regions.make_room.append(torch.cuda.empty_cache)
    begin = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    def capture_begin(*arguments: Any, **options: Any) -> None:
        region = RawRegion.current()[1]
        if region is None and _memory_saver.covers_process():
            region = _regions.declare("")
        if region is None and not _regions.are_used:
            return begin(*arguments, **options)
        # The graph then makes a workspace in its own pool, and depends on no other region.
        torch._C._cuda_clearCublasWorkspaces()
        with _regions.current(_regions.declare(_regions.GRAPH_SEEDS), region):
            return begin(*arguments, **options)

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign]


def _warn_of_unpaused(size: int) -> None:
    if size > 0:
        warnings.warn(
            f"{size >> 20} MiB stay on the device, in CUDA graphs or MemPools that were begun "
            'outside any region; begin them in `with pagepool.region("")` to have them paused too',
            RuntimeWarning,
            stacklevel=5,
        )
