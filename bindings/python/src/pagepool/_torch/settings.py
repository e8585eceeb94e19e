"""Warns of PyTorch's allocator settings that no longer govern ordinary tensors."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable

import torch

# The setter in 2.9, and in later versions.
SETTERS = ["_cuda_cudaCachingAllocator_set_allocator_settings", "_accelerator_setAllocatorSettings"]

# These have their whole effect. Any other key, a future one too, reaches private pools alone.
EFFECTIVE = ("pinned_", "per_process_memory_fraction", "graph_capture_record_stream_reuse")

_mentioned: set[str] = set()


def watch(reading_settings: Callable[[bool], object]) -> None:
    """Covers the variable, as it is when CUDA starts, and later calls. Call it once."""
    torch.cuda._lazy_call(_check_variable)
    for name in filter(vars(torch._C).__contains__, SETTERS):
        setattr(torch._C, name, _checked(getattr(torch._C, name), reading_settings))


def _checked(
    setter: Callable[[str], None], reading_settings: Callable[[bool], object]
) -> Callable[[str], None]:
    @functools.wraps(setter)
    def set_and_check(text: str) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(reading_settings, False)
            reading_settings(True)
            setter(text)
        _check(text)

    return set_and_check


def _check_variable() -> None:
    _check(os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", "")))


def _check(text: str) -> None:
    # A value in brackets has keys of its own.
    keys = re.findall(r"(\w+)\s*:", re.sub(r"\[.*?\]", "", text))
    new = [key for key in keys if not key.startswith(EFFECTIVE) and key not in _mentioned]
    _mentioned.update(new)
    if new:
        warnings.warn(
            f"under pagepool, PyTorch's setting of {' and '.join(dict.fromkeys(new))} applies only "
            "to the memory of CUDA graphs and MemPools; pagepool's own are in PAGEPOOL_CONF",
            RuntimeWarning,
            stacklevel=3,
        )
