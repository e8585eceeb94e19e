import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from processes import Process

HERE = Path(__file__).parent


@pytest.fixture
def python(tmp_path):
    """Runs code in a process of its own, since an allocator is installed for good."""

    def run(code, *arguments, launcher=(), status=0, **variables):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(code))
        environment = {key: value for key, value in os.environ.items() if key != "PAGEPOOL_CONF"}
        result = subprocess.run(
            [sys.executable, *launcher, script, *arguments],
            env=environment | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def pagepool_run(python):
    def run(code, *arguments, options=(), **rest):
        return python(code, *arguments, launcher=["-m", "pagepool", "run", *options], **rest)

    return run


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The variables with which a process finds the stand-in driver, and a runtime for it."""
    import torch

    from pagepool._torch.build import cuda_headers

    folder = tmp_path_factory.mktemp("stand-in")
    driver, runtime = folder / "libcuda.so.1", folder / "runtime.so"
    rustc = [
        "rustc",
        "--edition=2024",
        "--crate-type=cdylib",
        "-Clink-arg=-Wl,-soname,libcuda.so.1",
    ]
    subprocess.run(
        [*rustc, "-O", HERE.parents[2] / "tests/libcuda/lib.rs", "-o", driver], check=True
    )
    (folder / "libcuda.so").symlink_to(driver)
    # Its structs are those of PyTorch's own runtime, whose wheel lacks some of the headers.
    wheels = Path(torch.__file__).parents[1].glob("nvidia/*/include")
    cc = ["cc", "-shared", "-fPIC", *(f"-I{each}" for each in [*wheels, *cuda_headers()])]
    subprocess.run([*cc, HERE / "runtime.c", driver, "-o", runtime], check=True)
    return {"LD_PRELOAD": str(runtime), "LD_LIBRARY_PATH": str(folder), "STAND_IN": "13000"}


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def start(request, tmp_path):
    """Starts processes that share one device, each with any variables of its own."""
    common, started = {}, []
    if request.param == "stand-in":
        folder = request.getfixturevalue("stand_in")["LD_LIBRARY_PATH"]
        (tmp_path / "libnvidia-ml.so.1").symlink_to(f"{folder}/libcuda.so.1")
        paths = {"LD_LIBRARY_PATH": f"{folder}:{tmp_path}", "STAND_IN_DEVICE": str(tmp_path)}
        common = {"STAND_IN": "13000", **paths}

    def run(**variables):
        started.append(Process(common | variables))
        return started[-1]

    yield run
    for process in started:
        if process.child.returncode is None:
            process.kill()


@pytest.fixture
def eventually():
    def wait(holds):
        end = time.monotonic() + 30
        while not holds():
            assert time.monotonic() < end, "it did not come true"
            time.sleep(0.01)

    return wait


@pytest.fixture
def as_another_user():
    if os.geteuid() != 0:
        pytest.skip("only root can start a process as another user")
    return "os.setuid(54321)"
