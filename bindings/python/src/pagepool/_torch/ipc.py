"""Sees to a tensor of pagepool's that a process cannot receive.

Without pagepool, PyTorch would blame "a future version of torch". After any failure it would leave
the sender holding the memory for good.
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
    try:
        if torch.cuda.get_allocator_backend() != "pagepool":
            raise InstallError(
                "pagepool has sent this CUDA tensor, and so is needed to receive it. Call "
                "pagepool.torch.install() here too, or start the job with `python -m pagepool run`"
            )
        return reductions.rebuild_cuda_tensor(*arguments)
    except RuntimeError as error:
        # These come before there is a storage whose drop would tell the sender to free the memory.
        if str(error).startswith("pagepool"):
            torch.UntypedStorage._release_ipc_counter_cuda(*arguments[COUNTER])
        raise
