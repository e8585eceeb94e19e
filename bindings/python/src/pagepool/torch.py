"""pagepool as PyTorch's CUDA allocator."""

import ctypes
import warnings

from pagepool import _native, _nccl, _shared
from pagepool._arguments import Setting
from pagepool._errors import Error, InstallError

__all__ = ["install"]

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
    _shared.configure(**settings)
    if not _installed:
        _replace_allocator()
        _installed = True
        _nccl.avoid_registration()
    if not _marks_steps and _native.settings()["record"] != "none":
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(_mark_step)
        _marks_steps = True


def _replace_allocator() -> None:
    from pagepool._torch import build, ipc, settings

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


def _mark_step(*_: object) -> None:
    try:
        _shared.end_step()
    except Error as error:
        # A full disk is no reason to lose a training run.
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)
