"""The `pagepool` command, as the package brings it."""

import json
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pagepool

SCRIPT = Path(sysconfig.get_path("scripts")) / "pagepool"
SNAPSHOT = Path(__file__).parents[3] / "tests/samples/pytorch-snapshot.pickle"


def module(*arguments, status=0):
    command = [sys.executable, "-m", "pagepool", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result


def test_from_a_snapshot_to_a_run_with_tuned_settings(pagepool_run, tmp_path):
    [trace] = json.loads(module("compare", SNAPSHOT, "--device=sim", "--json").stdout)["traces"]
    assert trace["verdict"]["recorded_bytes"] >= trace["peak_live_bytes"] > 0

    tuned = tmp_path / "pool.toml"
    module("tune", SNAPSHOT, "--max-memory=1GiB", "--out", tuned)
    code = "import pagepool; print(pagepool.settings())"
    settings = pagepool_run(code, options=["--config", tuned]).stdout.splitlines()
    changes = [line for line in tuned.read_text().splitlines() if line[:1].isalpha()]
    assert changes and {*changes, "alignment = 512", "undeclared_use = true"} <= set(settings)


def test_the_module_has_each_command_and_its_status():
    lines = subprocess.check_output([SCRIPT, "--help"], text=True).split("Commands:\n")[1]
    commands = {line.split()[0] for line in lines.split("\n\n")[0].splitlines()} - {"help"}
    assert len(commands) >= 6
    for command in commands:
        assert f"pagepool {command}" in module(command, "--help").stdout
    assert "nowhere.trace" in module("replay", "nowhere.trace", status=2).stderr
    assert pagepool.__version__ in subprocess.check_output([SCRIPT, "--version"], text=True)


def test_the_script_runs_other_programs_with_the_library_and_the_usual_signals(stand_in):
    variables = {"LD_LIBRARY_PATH": stand_in["LD_LIBRARY_PATH"], "STAND_IN": "13000"}
    command = [SCRIPT, "run", "--", "/bin/cat", "/proc/self/maps", "/proc/self/status"]
    output = subprocess.check_output(command, env=variables, text=True)
    assert "libpagepool_preload" in output
    ignored = int(output.split("SigIgn:")[1].split()[0], 16)
    assert not ignored & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


PROFILED = """
    import torch

    def empty(mebibytes):
        return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")

    weights, early = empty(30), empty(50)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        profile_memory=True,
        schedule=schedule,
        on_trace_ready=lambda profiler: profiler.export_chrome_trace("profile.json.gz"),
    ) as profiler:
        for step in range(4):
            batch = [empty(20 + 12 * step) for _ in range(3)]
            if step == 2:
                del early
            del batch
            profiler.step()
    print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
"""


def test_a_trace_of_pytorchs_profiler_gives_pytorchs_own_figures(python, stand_in, tmp_path):
    allocated, reserved = map(int, python(PROFILED, **stand_in).stdout.split())
    output = module("compare", tmp_path / "profile.json.gz", "--device=sim", "--json").stdout
    [trace] = json.loads(output)["traces"]
    assert (trace["peak_live_bytes"], trace["steps"]) == (allocated, 3)
    assert (trace["verdict"]["recorded_bytes"], trace["verdict"]["answer"]) == (reserved, "gain")
