"""A device that is really full, as a limit would not make it."""

import ctypes

import torch


def leave_room(size: int) -> None:
    """Fills the device until the process ends, so that PyTorch can reserve only `size` bytes."""
    torch.cuda.empty_cache()
    surplus = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - size
    address = ctypes.c_uint64()
    allocate = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
    if surplus <= 0 or allocate(ctypes.byref(address), ctypes.c_size_t(surplus)) != 0:
        raise RuntimeError(f"the device has less than {size >> 20} MiB free")
