"""`python -m pagepool run`, with a stub in place of a CuPy that has no `ExternalStream`."""

import gzip
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from subprocess import CompletedProcess

import pytest

CUPY = """
import os
seen_at_import = os.getenv("SET_BY_THE_SCRIPT")
allocator = None

class Stream:
    def begin_capture(self): pass
    def end_capture(self): pass
    def __del__(self): pass

class MemoryPool: pass
class MemoryHook:
    def __enter__(self): pass
class runtime:
    getDevice = int

def set_allocator(malloc):
    global allocator
    allocator = malloc
"""


@pytest.fixture(autouse=True)
def stub(tmp_path):
    (tmp_path / "cupy").mkdir()
    (tmp_path / "cupy/__init__.py").write_text(
        "from cupy import cuda\nget_default_memory_pool = cuda.MemoryPool"
    )
    (tmp_path / "cupy/cuda.py").write_text(CUPY)


def test_the_script_keeps_its_name_arguments_and_status(pagepool_run):
    code = "import sys; print(__name__, sys.argv[1:], 'torch' in sys.modules); sys.exit(3)"
    result = pagepool_run(code, "--set", "-m", "a b", status=3)
    assert (result.stdout, result.stderr) == ("__main__ ['--set', '-m', 'a b'] False\n", "")


def test_it_installs_at_the_import_and_in_child_processes(pagepool_run):
    code = """
        import importlib.util, multiprocessing, os
        assert importlib.util.find_spec("cupy").origin.endswith("__init__.py")
        os.environ["SET_BY_THE_SCRIPT"] = "yes"
        import cupy

        def report():
            import pagepool
            print(cupy.cuda.seen_at_import, cupy.cuda.allocator.__module__, end=" ")
            print([line for line in pagepool.settings().splitlines() if "%" in line], flush=True)

        if __name__ == "__main__":
            report()
            multiprocessing.get_context("spawn").Process(target=report).start()
    """
    options = ["--set", "limit=80%", "--set=max_waste=5%"]
    result = pagepool_run(code, options=options, PAGEPOOL_CONF="limit=1%,max_cached=2%")
    settings = ['limit = "80%"', 'max_cached = "2%"', 'max_waste = "5%"']
    assert result.stdout == f"yes pagepool.cupy {settings}\n" * 2


def test_another_sitecustomize_still_runs(pagepool_run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("theirs = True")
    code = "import sitecustomize, cupy; print(sitecustomize.theirs, bool(cupy.cuda.allocator))"
    assert pagepool_run(code, PYTHONPATH=str(tmp_path / "site")).stdout == "True True\n"


@pytest.mark.parametrize("start", ["-O -m pagepool", "-Om pagepool", "-O -mpagepool"])
def test_modules_and_options_of_the_interpreter(tmp_path, start):
    (tmp_path / "tool.py").write_text("import cupy; print(__debug__, bool(cupy.cuda.allocator))")
    command = [sys.executable, *start.split(), "run", "-m", "tool"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "False True\n"


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        (["-m", "pagepool", "run", "--set", "limt=1"], "`limt`: unknown"),
        (["-m", "pagepool", "run", "--sett"], "unrecognized"),
        (["-E", "-m", "pagepool", "run"], "PYTHONPATH"),
        (["-m", "pagepool", "walk"], "invalid choice"),
    ],
)
def test_mistakes_stop_it_before_the_script(python, launcher, words):
    result = python("print('ran')", launcher=launcher, status=2)
    assert words in result.stderr and not result.stdout


SHOW_SETTINGS = "import pagepool; print(pagepool.settings())"


def test_a_config_file_stands_between_the_variable_and_single_keys(pagepool_run, tmp_path):
    lines = ["# tuned", 'limit = "70%"', 'max_waste = "9%"', "undeclared_use = false"]
    lines += ['record = "a \\\\ b.trace"']
    (tmp_path / "a.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    options = ["--config", "a.toml", "--set", "max_waste=5%"]
    result = pagepool_run(SHOW_SETTINGS, options=options, PAGEPOOL_CONF="limit=1%,max_cached=2%")
    expected = ['limit = "70%"', 'max_waste = "5%"', 'max_cached = "2%"', "alignment = 512"]
    assert {*expected, *lines[3:]} <= set(result.stdout.splitlines())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_config_file_reads_the_same_however_it_was_saved(
    pagepool_run: Callable[..., CompletedProcess[str]],
    tmp_path: Path,
    encoding: str,
    pack: Callable[[bytes], bytes],
) -> None:
    (tmp_path / "a.toml").write_bytes(pack('\ufefflimit = "70%"\r\n'.encode(encoding)))
    result = pagepool_run(SHOW_SETTINGS, options=["--config", "a.toml"])
    assert 'limit = "70%"' in result.stdout.splitlines()


def test_a_preset_overrides_the_variable(pagepool_run):
    options = ["--set", "preset=low_latency"]
    alone = pagepool_run(SHOW_SETTINGS, options=options).stdout
    assert (
        pagepool_run(SHOW_SETTINGS, options=options, PAGEPOOL_CONF="max_waste=3%").stdout == alone
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "a.toml: No such file"),
        (b'limt = "1GiB"\n', "a.toml: setting `limt`: unknown"),
        ('limit = "1GiB"'.encode("utf-16-le"), "saved as UTF-8"),
        (b'record = "a,b"\n', "no comma"),
        pytest.param(b"#" * (2 << 20), "at most 1 MiB", id="large"),
    ],
)
def test_a_bad_config_file_stops_it(pagepool_run, tmp_path, content, words):
    if content:
        (tmp_path / "a.toml").write_bytes(content)
    result = pagepool_run("print('ran')", options=["--config=a.toml"], status=2)
    assert words in result.stderr and not result.stdout


def test_a_size_with_no_unit_gives_one_warning_wherever_it_stands(pagepool_run, tmp_path):
    (tmp_path / "a.toml").write_text("max_cached = 2048")
    options = ["--config", "a.toml", "--set", "limit=8192"]
    errors = pagepool_run("import cupy", options=options, PAGEPOOL_CONF="spill=4096").stderr
    assert [errors.count(f"{size}MiB or") for size in (2048, 8192, 4096)] == [1, 1, 1]
