"""Compiles the allocator against the installed PyTorch, once."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from pagepool import _native
from pagepool._errors import InstallError

SOURCES = Path(__file__).parent
TORCH = Path(torch.__file__).parent

MAJOR, MINOR = map(int, torch.__version__.split(".")[:2])

FLAGS = [
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-fno-plt",
    "-shared",
    f"-DPAGEPOOL_TORCH={MAJOR * 100 + MINOR}",
    "-fPIC",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
]


def built_library() -> Path:
    """The library in the cache, compiled now if it is not there."""
    path = cache_folder() / f"torch-{torch.__version__}-{fingerprint()}.so"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The ranks of a job may all build at once, and none may see half a file.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            compile_to(draft)
            draft.replace(path)
    except OSError as error:
        raise InstallError(f"cannot write {path}; set PAGEPOOL_CACHE_DIR: {error}") from error
    return path


def cache_folder() -> Path:
    if chosen := os.environ.get("PAGEPOOL_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pagepool")


def fingerprint() -> str:
    """Changes with all that the library depends on, as machines may share a home folder."""
    facts = [torch.version.git_version, torch.version.cuda, platform.machine(), platform.libc_ver()]
    digest = hashlib.sha256(repr([*facts, FLAGS]).encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def compile_to(target: Path) -> None:
    command = [*compiler(), *FLAGS, "-Wall", "-Wno-overloaded-virtual"]
    for folder in [TORCH / "include", *cuda_headers()]:
        command += ["-isystem", str(folder)]
    # No search path is built in: each of these is loaded before the library is.
    command += [str(SOURCES / "allocator.cpp"), "-o", str(target), _native.__file__]
    command += [f"-L{TORCH / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda", "-lrt"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        raise InstallError(
            f"the allocator does not compile against PyTorch {torch.__version__}; it is written "
            f"for 2.9 to 2.16.\n{shlex.join(command)}\n{result.stderr[:4000]}"
        )


def compiler() -> list[str]:
    names = [os.environ["CXX"]] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    for command in map(shlex.split, names):
        if shutil.which(command[0]):
            return command
    raise InstallError(f"no C++ compiler (tried {', '.join(names)}); install g++, or set CXX")


def cuda_headers() -> list[Path]:
    """Those of a toolkit, or else those that came with PyTorch's wheels.

    They may be of another CUDA version, so the class uses only calls that no version renames.
    """
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    folders = [Path(home, "include") for home in [*homes, "/usr/local/cuda", "/usr"] if home]
    major = str(torch.version.cuda).split(".")[0]
    for site in [TORCH.parent, *map(Path, sys.path)]:
        wheels = [f"nvidia/cu{major}", "nvidia/cuda_runtime", "triton/backends/nvidia"]
        folders += [site / wheel / "include" for wheel in wheels]
    # NVIDIA's wheels leave some of the headers out, which Triton's has.
    for folder in folders:
        if all((folder / name).exists() for name in ("cuda_runtime.h", "crt/host_defines.h")):
            return [folder] if folder != Path("/usr/include") else []
    raise InstallError("no CUDA headers found; set CUDA_HOME, or `pip install triton`")
