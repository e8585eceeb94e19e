"""Gives a process that receives one of pagepool's tensors without pagepool a clear error.

PyTorch's own allocator would blame "a future version of torch".
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from pagepool._errors import InstallError

# How the handles of `ipc.h` begin.
MARK = b"\x7fpagepool "

# Where the arguments of `rebuild_cuda_tensor` have the handle, and the sender's count of receivers.
HANDLE, COUNTER = 7, slice(11, 13)


def watch() -> None:
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    rebuild, arguments = reductions.reduce_tensor(tensor)
    if rebuild is reductions.rebuild_cuda_tensor and (arguments[HANDLE] or b"").startswith(MARK):
        return receive, arguments
    return rebuild, arguments


def receive(*arguments: Any) -> Any:
    if torch.cuda.get_allocator_backend() != "pagepool":
        # Or the sender would keep the memory for good.
        torch.UntypedStorage._release_ipc_counter_cuda(*arguments[COUNTER])
        raise InstallError(
            "this CUDA tensor comes from a process with pagepool, and only another such can receive "
            "it. Call pagepool.torch.install() here too, or start the job with "
            "`python -m pagepool run`"
        )
    return reductions.rebuild_cuda_tensor(*arguments)
