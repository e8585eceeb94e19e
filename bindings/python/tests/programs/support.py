"""What the programs share. Each runs alone and under pagepool, and has to give the same result."""

import ctypes
import gc
import json
import os
import sys

import torch

MIB = 1 << 20
IS_POOLED = torch.cuda.get_allocator_backend() == "pagepool"
# The stand-in runs copies, but no kernels.
IS_REAL = "STAND_IN" not in os.environ


def take(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


def filled(mib, value):
    return take(mib).copy_(torch.full((int(mib * MIB),), value, dtype=torch.uint8))


def values(tensor):
    on_host = tensor.cpu()
    return sorted({on_host.min().item(), on_host.max().item()})


def churn():
    """Would overwrite, move or unmap any memory that had been let go of."""
    for mib in (1, 5, 24, 40):
        junk = [filled(mib, 99) for _ in range(3)]
        del junk[::2]
        junk.append(filled(2 * mib, 99))
    torch.cuda.empty_cache()
    return junk


def figure(name):
    return torch.cuda.memory_stats()[name] / MIB


def limit_to(mib):
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.mem_get_info()[1])


def clean():
    gc.collect()
    torch.cuda.empty_cache()


def failure(action, kind=Exception):
    try:
        action()
    except kind as error:
        return str(error)
    raise AssertionError("it did not fail")


def pool_stats():
    return sys.modules["pagepool"].stats()


def driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, (name, status)


def main(programs):
    print(json.dumps(programs[sys.argv[1]]()))
