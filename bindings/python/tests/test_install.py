"""Installing into the real PyTorch and CuPy, as far as that goes without a GPU."""

import subprocess

import pytest

FAILING_INSTALL = """
    import pagepool, torch
    {}
    try:
        pagepool.torch.install({})
    except pagepool.Error as error:
        print(type(error).__name__, error, torch.cuda.get_allocator_backend())
"""


def test_the_class_is_built_once_and_takes_over(python, pagepool_run, tmp_path):
    cache = tmp_path / "a cache"
    code = """
        import pagepool, torch
        pagepool.torch.install()
        pagepool.torch.install(limit="50%")
        print(torch.cuda.get_allocator_backend(), torch._C._cuda_isHistoryEnabled())
    """
    assert python(code, PAGEPOOL_CACHE_DIR=str(cache)).stdout == "pagepool False\n"
    [library] = cache.iterdir()

    code = "import torch; print(torch.cuda.get_allocator_backend())"
    assert pagepool_run(code, PAGEPOOL_CACHE_DIR=str(cache), CXX="false").stdout == "pagepool\n"

    library.write_text("damaged")
    output = python(FAILING_INSTALL.format("", ""), PAGEPOOL_CACHE_DIR=str(cache)).stdout
    assert "delete it to have it rebuilt" in output


@pytest.mark.parametrize(
    ("before", "arguments", "variables", "words"),
    [
        ("torch.cuda.is_initialized = lambda: True", "", {}, "InstallError too late"),
        ("torch.version.cuda = None", "", {}, "built without CUDA"),
        ("torch.__version__ = '2.8.0'", "", {}, "needs PyTorch 2.9 or later, and this is 2.8.0"),
        ("", "limit='lots'", {}, "ConfigError setting `limit`"),
        ("", "", {"PAGEPOOL_CONF": "limt=1"}, "(in PAGEPOOL_CONF)"),
        ("", "", {"CXX": "no-such-compiler"}, "no C++ compiler"),
        ("", "", {"CXX": "false"}, "does not compile"),
        ("", "", {"PAGEPOOL_CACHE_DIR": "script.py/cache"}, "set PAGEPOOL_CACHE_DIR"),
    ],
)
def test_a_failure_says_why_and_changes_nothing(python, before, arguments, variables, words):
    variables = {"PAGEPOOL_CACHE_DIR": "cache"} | variables
    output = python(FAILING_INSTALL.format(before, arguments), **variables).stdout
    assert words in output and output.endswith(" native\n")


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_nccl_registers_no_graph_buffers_unless_the_user_insists(
    pagepool_run, library, monkeypatch
):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    code = f"import os, {library}; print(os.environ['NCCL_GRAPH_REGISTER'])"
    plain, insisting = pagepool_run(code), pagepool_run(code, NCCL_GRAPH_REGISTER="1")
    assert (plain.stdout, insisting.stdout) == ("0\n", "1\n")
    assert "may hang" in insisting.stderr and "may hang" not in plain.stderr


def test_the_original_memory_saver_is_refused_where_it_would_free_nothing(python, tmp_path):
    source, library = tmp_path / "saver.c", tmp_path / "saver.so"
    source.write_text("void tms_pause(void) {}")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    code = "import pagepool; pagepool.torch.install()"
    python(code, LD_PRELOAD=str(library))
    refused = python(code, status=1, LD_PRELOAD=str(library), TMS_INIT_ENABLE="1")
    assert "from pagepool.torch import memory_saver" in refused.stderr
