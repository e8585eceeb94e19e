"""pagepool as PyTorch's CUDA allocator.

PyTorch's own allocator still serves pinned memory and the private pools of CUDA graphs and
`MemPool`s. Their idle memory is given up for pagepool, but not for a third library. With
`backend:cudaMallocAsync`, graph trees and `MemPool` raise, as they do without pagepool.

Statistics and snapshots cover both allocators:

- Allocated and active bytes are PyTorch's tensors, while reserved bytes include CuPy's arrays.
- pagepool's chunks count as segments of the large pool, and add nothing to the figures on splits.
- In a snapshot, a moved chunk shows as an unmap and a map. CuPy's arrays, and memory that a graph
  keeps, show as inactive.

When a tensor goes to another process:

- Tensors of private pools outside a region, and those of a `source=direct` pool, go to any
  receiver. For the rest, a receiver that lacks this package gets a `LookupError`.
- The receiver waits up to 2 s for the sender's queued work, and after that its stream waits
  instead. Any failure is raised in the receiver, even the sender's.
- A receiver that is killed gives its tensors back. One that is still on its way stays with the
  sender until that exits. A dead process's forked children keep its memory until they end.
- Each receiver takes up to three open files on either side, and 16 more in a first hand-over.
- Where NVLink joins several hosts, a receiver under pagepool may be on another host. The sender
  then does not check who it is, and does not hear of the drop.
"""

import contextlib
import ctypes
import warnings
from typing import TYPE_CHECKING

from pagepool import _memory_saver, _native, _nccl, _shared
from pagepool._arguments import Setting
from pagepool._errors import Error, InstallError

__all__ = ["install", "memory_saver"]

if TYPE_CHECKING:
    memory_saver: _memory_saver.MemorySaver

_installed = False
_marks_steps = False


def install(**settings: Setting) -> None:
    """Makes PyTorch take its device memory from the shared pools, for the rest of the process.

    Call it before the first use of CUDA. The settings are those of `pagepool.configure`, and
    calling it again does no harm. The first call for each version of PyTorch compiles a C++ class.
    """
    global _installed, _marks_steps
    try:
        import torch
    except ImportError as error:
        raise InstallError(f"PyTorch cannot be imported: {error}") from error
    if torch.version.cuda is None:
        raise InstallError(f"PyTorch {torch.__version__} is built without CUDA")
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 9):
        raise InstallError(f"pagepool needs PyTorch 2.9 or later, and this is {torch.__version__}")
    if not _installed and torch.cuda.is_initialized():
        raise InstallError(
            "too late: PyTorch has started CUDA with its own allocator. Call "
            "pagepool.torch.install() before the first use of CUDA, or start the script with "
            "`python -m pagepool run`"
        )
    _memory_saver.refuse_preloaded_original()
    _shared.configure(**settings)
    if not _installed:
        _replace_allocator()
        _installed = True
        _nccl.avoid_registration()
    if not _marks_steps and _native.settings()["record"] != "none":
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(_mark_step)
        _marks_steps = True


def __getattr__(name: str) -> _memory_saver.MemorySaver:
    """Makes `memory_saver` as it is imported, which is the last moment to install the allocator."""
    if name != "memory_saver":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # A process that never uses it may import it all the same. Its first use says what is wrong.
    with contextlib.suppress(InstallError):
        install()
    globals()[name] = saver = _memory_saver.MemorySaver(lambda: None if _installed else install())
    return saver


def _replace_allocator() -> None:
    from pagepool._torch import build, ipc, optimizers, regions, settings

    path = build.built_library()
    try:
        library = ctypes.CDLL(str(path))
        replace = library.pagepool_torch_install
    except (OSError, AttributeError) as error:
        raise InstallError(f"cannot load {path}; delete it to have it rebuilt: {error}") from error
    replace.restype = ctypes.c_char_p
    if problem := replace():
        raise InstallError(f"PyTorch refused the allocator: {problem.decode()}")
    settings.watch(library.pagepool_torch_reading_settings)
    ipc.watch()
    regions.watch(library)
    optimizers.watch()


def _mark_step(*_: object) -> None:
    try:
        _shared.end_step()
    except Error as error:
        # A full disk is no reason to lose a training run.
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)
