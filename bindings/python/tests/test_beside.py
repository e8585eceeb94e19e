"""Programs with another CUDA library, in each way of getting pagepool, and alone as the control."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("beside_programs.py")
SEEING = ["launcher", "before", "after"]
EVERY_WAY = ["alone", *SEEING, "blind"]

EXPECTED = {
    "torch_allocates_beside_a_capture": {"broken": False},
    "torch_operators_are_captured": {"right": True},
    "torch_drops_a_tensor_after_its_capture": {"right": True},
    "torch_trains_beside_many_captures": {"broken": 0},
    "torch_is_profiled_and_compiled": {"sum": 1723, "kernel": True, "launch": True},
    "torch_shares_the_device_with_jax": {"sums": [9.0 * 64 * 64] * 3},
    "cupy_drops_older_arrays_in_and_after_a_capture": {"right": True},
    "cupy_captures_and_deletes_many_graphs": {"right": True, "left": 0},
}
ON_STAND_IN = [
    "torch_allocates_beside_a_capture",
    "torch_operators_are_captured",
    "torch_drops_a_tensor_after_its_capture",
]


def run(name, way, variables):
    launcher = ["-m", "pagepool", "run"] if way == "launcher" else []
    order, is_seen = ("after", "0") if way == "blind" else (way, "1")
    others = {key: value for key, value in os.environ.items() if "_CONF" not in key}
    result = subprocess.run(
        [sys.executable, *launcher, SCRIPT, name.split("_")[0], order, name],
        env=others | variables | {"PAGEPOOL_WATCH_DRIVER": is_seen},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert result.returncode == 0, f"{way}:\n{result.stdout}{result.stderr}"
    assert result.stderr.count("cannot see the driver's calls") == (way == "blind"), result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def run_together(name, ways, variables):
    with ThreadPoolExecutor() as threads:
        return dict(
            zip(ways, threads.map(lambda way: run(name, way, variables), ways), strict=True)
        )


@pytest.mark.parametrize("name", ON_STAND_IN)
def test_on_the_stand_in(name, stand_in):
    assert run_together(name, EVERY_WAY, stand_in) == dict.fromkeys(EVERY_WAY, EXPECTED[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXPECTED)
def test_on_a_gpu(name):
    if "jax" in name:
        pytest.importorskip("jax")
    assert run_together(name, EVERY_WAY, {}) == dict.fromkeys(EVERY_WAY, EXPECTED[name])


@pytest.mark.gpu
def test_two_nccl_ranks_get_the_results_of_pytorchs_allocator():
    found = run_together("torch_runs_two_nccl_ranks", ["alone", *SEEING], {})
    assert all(found[way] == found["alone"] for way in SEEING)
    assert found["alone"]["ranks"][1][20:] == [value for value in range(20) for _ in "ab"]


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_another_library_gets_idle_memory_where_the_pool_sees_its_call(is_real, request):
    variables = {} if is_real else request.getfixturevalue("stand_in")
    for way in ["alone", "launcher", "after"]:
        found = run("torch_leaves_idle_memory_to_others", way, variables)
        assert (found["status"] == 0) == (way != "alone"), way


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["", "spill=1GiB"])
def test_libraries_start_after_a_caught_out_of_memory_error(settings):
    for way in SEEING:
        found = run("torch_goes_on_after_running_out", way, {"PAGEPOOL_CONF": settings})
        assert found == {"failures": [], "fits": True}, way


@pytest.mark.gpu
def test_the_control_they_do_not_start_beside_the_cache_of_pytorchs_allocator():
    found = run("torch_goes_on_after_running_out", "alone", {})
    assert found["fits"] and "cublasCreate" in found["failures"][0]
