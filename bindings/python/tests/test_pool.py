"""The package without PyTorch or a GPU."""

import copy
import dataclasses
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pagepool
from pagepool import Pool, _native

MIB = 1 << 20
HEADER = (Path(pagepool.__file__).parent / "_torch/pagepool.h").read_text()


def test_it_imports_alone_and_says_what_is_missing(python):
    output = python("""
        import sys
        sys.modules["torch"] = sys.modules["cupy"] = None
        import pagepool
        assert pagepool.stats() == pagepool.stats(3) == pagepool.Stats()
        for library in (pagepool.torch, pagepool.cupy):
            try:
                library.install()
            except pagepool.InstallError as error:
                print(error)
    """).stdout
    assert "PyTorch cannot be imported" in output and "CuPy cannot be imported" in output


def test_it_has_the_librarys_version_and_is_typed():
    assert pagepool.__version__ == importlib.metadata.version("pagepool")
    assert (Path(pagepool.__file__).parent / "py.typed").exists()


def test_its_declarations_are_the_headers():
    def in_header(struct):
        fields = re.search(rf"struct {struct} \{{(.*?)\}}", HEADER, re.DOTALL)[1]
        return re.findall(r"^ +uint64_t (\w+);", fields, re.MULTILINE)

    def in_python(kind):
        return [field.name for field in dataclasses.fields(kind)]

    assert [*in_header("pagepool_stats"), "regions"] == in_python(pagepool.Stats)
    assert in_header("pagepool_region_stats") == in_python(pagepool.RegionStats)
    assert f"PAGEPOOL_MAX_DEVICES {_native.MAX_DEVICES}\n" in HEADER


def test_its_stubs_are_the_modules(tmp_path):
    # Alone, since the rest of the package would have mypy read all of PyTorch.
    shutil.copy(Path(pagepool.__file__).with_name("_native.pyi"), tmp_path)
    code = (
        "import sys, pagepool, mypy.stubtest; sys.modules['_native'] = pagepool._native; "
        "sys.exit(mypy.stubtest.main())"
    )
    # PyO3 adds that list. Without it in the stubs, every public name is compared.
    (tmp_path / "allowed").write_text("_native.__all__")
    command = [sys.executable, "-c", code, "_native", "--allowlist", "allowed"]
    subprocess.run(command, cwd=tmp_path, check=True)


def test_c_code_in_the_process_has_the_same_shared_pools(python, stand_in):
    code = """
        import ctypes, pagepool
        library = ctypes.CDLL("libpagepool.so")
        library.pagepool_find_shared.restype = ctypes.c_void_p
        address = pagepool.shared_pool().allocate(512)
        pointers = map(ctypes.c_void_p, [library.pagepool_find_shared(0), address])
        print(library.pagepool_free(*pointers), pagepool.stats().live)
    """
    assert python(code, **stand_in).stdout == "0 0\n"


def test_daemon_threads_may_be_in_its_calls_at_the_exit(python):
    code = """
        import threading, time, pagepool
        pool = pagepool.Pool.simulated(1 << 30, track_buffers=True)
        def work():
            while True:
                pool.free(pool.allocate(512)), pool.stats(), pool.holders(), pool.trim()
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
    """
    assert [python(code).stderr for _ in range(5)] == [""] * 5


def test_buffers_are_counted_reused_and_trimmed():
    pool = Pool.simulated(1024 * MIB)
    address = pool.allocate(3 * MIB)
    assert pool.stats().live == 3 * MIB and "3.00 MiB" in pool.summary()
    pool.free(address)
    with pytest.raises(pagepool.Error, match="freed already"):
        pool.free(address)
    assert pool.allocate(3 * MIB) == address
    pool.free(address)
    reserved = pool.stats().reserved
    assert (pool.trim(reserved), pool.trim()) == (0, reserved)
    pool.reset_peaks()
    stats = pool.stats()
    assert (stats.hits, stats.misses, stats.peak_live, stats.capacity) == (1, 1, 0, 1024 * MIB)


def test_other_streams_hold_memory_back():
    pool = Pool.simulated(1024 * MIB, source="direct")
    first, second, third = (pool.allocate(8 * MIB, stream) for stream in (16, 16, 1 << 40))
    pool.use_on(first, 32)
    pool.free(first)
    pool.free(second, 32)
    assert pool.stats().pending == 16 * MIB
    pool.retire_stream(1 << 40)
    pool.free(third)
    assert pool.allocate(8 * MIB, 1 << 40) != third


def test_graph_memory_is_kept_until_its_release():
    pool = Pool.simulated(1024 * MIB)
    memory = pool.graph_memory()
    with pytest.raises(KeyError), memory.capture(16):
        pool.free(pool.allocate(8 * MIB, 16))
        raise KeyError
    pool.trim()
    assert (pool.stats().kept_for_graphs, pool.stats().open_captures) == (8 * MIB, 0)
    memory.release()
    pool.trim()
    assert pool.stats().reserved == 0


def test_running_out_explains_itself():
    pool = Pool.simulated(1024 * MIB, limit="50%")
    pool.set_limit(64 * MIB)
    with pytest.raises(pagepool.OutOfMemoryError, match="the limit is 64.00 MiB"):
        pool.allocate(100 * MIB)
    pool.set_limit(None)
    assert pool.allocate(100 * MIB) and pool.stats().limit == 512 * MIB


def test_bad_arguments_are_refused():
    pool = Pool.simulated(MIB)
    for size, error in [(-1, ValueError), (1 << 64, ValueError), (1.5, TypeError)]:
        with pytest.raises(error):
            pool.allocate(size)
        with pytest.raises(error):
            pool.allocate(1, stream=size)
        with pytest.raises(error):
            pool.free(size)
    for make in (Pool, lambda: copy.copy(pool)):
        with pytest.raises(TypeError):
            make()
    with pytest.raises(pagepool.UnavailableError):
        pagepool.shared_pool(99)
    for key, value in [("limt", 1), ("limit", "lots"), ("alignment", 3), ("limit", "1\0")]:
        with pytest.raises(pagepool.ConfigError, match=f"`{key}`"):
            Pool.simulated(MIB, **{key: value})


def test_keywords_override_the_variable_and_add_up(python):
    code = """
        import pagepool
        pagepool.configure(limit=None, move_chunks=False, average_weight=0.5)
        pagepool.configure(chunk_size=8 << 20)
        print(pagepool.settings())
    """
    lines = python(code, PAGEPOOL_CONF="limit=50%,max_waste=5%").stdout.splitlines()
    assert {
        'limit = "none"',
        'max_waste = "5%"',
        "move_chunks = false",
        "average_weight = 0.5",
        'chunk_size = "8MiB"',
        "alignment = 512",
        'cross_stream = "throttle"',
        "undeclared_use = true",
    } <= set(lines)


def test_a_recording_is_whole_after_an_exit_and_a_fork(python, tmp_path):
    python("""
        import os, pathlib, sys, pagepool
        pool = pagepool.Pool.simulated(1 << 30, record=pathlib.Path('Run, "é".trace'))
        address = pool.allocate(1000)
        if os.fork() == 0:
            try:
                pool.allocate(7)
            except pagepool.Error as error:
                sys.exit("forked" not in str(error))
            sys.exit("the pool still works")
        assert os.wait()[1] == 0
        pool.end_step()
        pool.free(address, 16)
    """)
    lines = (tmp_path / 'Run, "é".trace').read_text().splitlines()
    assert [line for line in lines if line[0] != "#"] == ["a 0 1000 0", "s", "u 0 1", "f 0"]


def test_a_path_may_be_bytes(tmp_path):
    Pool.simulated(MIB, record=os.fsencode(tmp_path / "é.trace"))
    assert [path.name for path in tmp_path.iterdir()] == ["é.trace"]
    for path in (b"\xff.trace", os.fsdecode(b"\xff.trace")):
        with pytest.raises(pagepool.ConfigError, match="`record`.*not UTF-8"):
            Pool.simulated(MIB, record=path)


@pytest.mark.parametrize("total", [81 * MIB, 85_029_158_912, 1 << 45])
def test_a_size_may_be_a_share_of_some_total(total):
    pool = Pool.simulated(1.0 * total, limit=0.8 * total)
    assert abs(pool.stats().limit - 0.8 * total) <= 1
    pool.set_limit(0.7 * total)
    assert (pool.stats().limit, pool.trim(0.1 * total)) == (int(0.7 * total), 0)
    for mistake in (0.8, -1.0, float("nan"), float("inf")):
        with pytest.raises(ValueError):
            pool.set_limit(mistake)
        with pytest.raises(pagepool.ConfigError):
            Pool.simulated(total, limit=mistake)


@pytest.mark.filterwarnings("error")
def test_a_small_size_with_no_unit_gives_a_warning_at_the_call(capfd):
    with pytest.warns(UserWarning, match="`limit`: 8192 has no unit.*8192MiB") as warnings:
        assert Pool.simulated(MIB, limit=8192).stats().limit == 8192
    assert [warning.filename for warning in warnings] == [__file__]
    Pool.simulated(8 * MIB, limit=4 * MIB, max_cached=0, idle_allowance="128B", alignment=512)
    assert capfd.readouterr().err == ""


def test_a_region_of_raw_buffers_is_paused_and_resumed():
    pool = pagepool.Pool.simulated(100 << 20)
    with pagepool.region("raw buffers"):
        address = pool.allocate(60 << 20)
    pool.pause("raw buffers")
    figures = pool.stats().regions["raw buffers"]
    assert (figures.is_paused, figures.live, figures.reserved) == (True, 60 << 20, 0)
    with pagepool.region("raw buffers"), pytest.raises(pagepool.PausedError):
        pool.allocate(1)
    other = pool.allocate(60 << 20)
    with pytest.raises(pagepool.OutOfMemoryError):
        pool.resume()
    pool.free(other)
    pool.resume()
    pool.use_on(address, 0)
    with pytest.raises(ValueError, match="cold=False"), pagepool.region("raw buffers", cold=True):
        pass
