"""Runs candle's or Burn's program on a GPU, alone and under `pagepool run`, and compares them.

A program that has to change for pagepool also runs with that change alone, as the control.
It fails if any loss or generated token differs.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from subprocess import PIPE
from tempfile import TemporaryFile

HERE = Path(__file__).resolve().parent
# The options that each program needs for pagepool to serve it.
CHANGES = {"candle": [], "burn": ["--no-pools"]}

Command = Sequence[str | Path]


@dataclass
class Run:
    milliseconds: dict[str, list[float]] = field(default_factory=dict)
    # The loss or the tokens of each step.
    results: list[str] = field(default_factory=list)
    report: str = ""


class Card:
    """The first GPU as NVML sees it, which takes no CUDA context and so no memory."""

    def __init__(self) -> None:
        self.nvml, self.handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        self.call("nvmlInit_v2")
        self.call("nvmlDeviceGetHandleByIndex_v2", 0, ctypes.byref(self.handle))

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.nvml, name)(*arguments):
            raise OSError(f"{name} failed with status {status}")

    def name(self) -> str:
        text = ctypes.create_string_buffer(96)
        self.call("nvmlDeviceGetName", self.handle, text, len(text))
        return text.value.decode()

    def used_mib(self) -> float:
        total_free_used = (ctypes.c_ulonglong * 3)()
        self.call("nvmlDeviceGetMemoryInfo", self.handle, total_free_used)
        return float(total_free_used[2] / 2**20)


def build(manifest: Path, *options: str) -> Path:
    """The command that Cargo builds from it."""
    cargo = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    lines = subprocess.check_output([*cargo, "--manifest-path", manifest, *options]).splitlines()
    return Path(next(path for line in lines if (path := json.loads(line).get("executable"))))


def steps(command: Command, outcome: Run, takes_turns: bool = False) -> Iterator[None]:
    """Runs the command into `outcome`, and yields after each step."""
    command = [*command, "--take-turns"] if takes_turns else command
    with (
        TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, text=True) as process,
    ):
        assert process.stdin and process.stdout
        for line in process.stdout:
            phase, milliseconds, result = line.rstrip().split("\t")
            outcome.milliseconds.setdefault(phase, []).append(float(milliseconds))
            outcome.results.append(result)
            if takes_turns and len(outcome.results) == 1:
                # No two cores are equally fast. The threads that it has started by now stay free.
                os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            yield
            if takes_turns:
                print(file=process.stdin, flush=True)
        process.wait()
        errors.seek(0)
        outcome.report = errors.read()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{outcome.report}")


def run_in_turns(commands: Sequence[Command]) -> list[Run]:
    """Step by step, as a host's speed can change by half from one second to the next."""
    runs = [Run() for _ in commands]
    turns = [steps(command, run, True) for command, run in zip(commands, runs, strict=True)]
    for _ in zip(*turns, strict=True):
        pass
    return runs


def run_watched(command: Command, card: Card) -> tuple[Run, float]:
    """With the most that the card had in use, over what it had before, in MiB."""
    samples, is_done = [card.used_mib()], threading.Event()

    def watch() -> None:
        while not is_done.wait(0.001):
            samples.append(card.used_mib())

    threading.Thread(target=watch, daemon=True).start()
    outcome = Run()
    for _ in steps(command, outcome):
        pass
    is_done.set()
    return outcome, max(samples) - samples[0]


def step_times(runs: Sequence[Run], phase: str) -> list[float]:
    """The median time of each step over the runs."""
    return [median(ms) for ms in zip(*(r.milliseconds[phase] for r in runs), strict=True)]


def print_table(peaks: dict[str, float], timed: Sequence[Sequence[Run]]) -> None:
    """A column for each side. The last is pagepool's, and the one before it is its control."""
    rows = {"Peak device memory, MiB": list(peaks.values())}
    for phase in timed[0][0].milliseconds:
        rows[f"Mean ms: {phase}"] = [fmean(step_times(runs, phase)) for runs in timed]
    print(f"| | {' | '.join(peaks)} | pagepool over the control |")
    print("|---" + "|--:" * (len(peaks) + 1) + "|")
    for name, values in rows.items():
        cells = " | ".join(f"{value:,.2f}" for value in values)
        print(f"| {name} | {cells} | {values[-1] / values[-2]:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=CHANGES)
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each (default: 3)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--program", type=Path, help="a built program, in place of building it")
    parser.add_argument("--pagepool", type=Path, help="a built command, likewise")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    try:
        card = Card()
        root = HERE.parents[1] / "Cargo.toml"
        program = options.program or build(HERE / options.framework / "Cargo.toml")
        pagepool = options.pagepool or build(root, "--features=cli")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"it needs an NVIDIA GPU, and builds that succeed: {error}")
    launcher = [pagepool, "run", "--report", *(f"--set={setting}" for setting in options.set)]
    change = CHANGES[options.framework]
    sides: dict[str, Command] = {"Alone": [program]}
    if change:
        sides[f"Alone, with {' '.join(change)}"] = [program, *change]
    sides["Under pagepool"] = [*launcher, "--", program, *change]

    # Watching the card may slow a program, so these runs are not timed.
    watched, peaks = zip(*(run_watched(command, card) for command in sides.values()), strict=True)
    rounds = [run_in_turns(list(sides.values())) for _ in range(options.rounds)]
    timed = list(zip(*rounds, strict=True))

    print(f"{options.framework} on {card.name()}\n\n{watched[-1].report}")
    print_table(dict(zip(sides, peaks, strict=True)), timed)
    reports = "".join(run.report for run in [watched[-1], *timed[-1]])
    ratios = re.findall(r"\((\S+) times live\)", reports)
    if not ratios:
        sys.exit("pagepool served nothing")
    print(f"\nReserved over live in each run: {', '.join(ratios)}")
    first = watched[0]
    if any(run.results != first.results for runs in [watched, *rounds] for run in runs):
        sys.exit("the losses or tokens differ between runs")
    losses = [result for result in first.results if not result.startswith("[")]
    print(f"Every run has the same losses, from {losses[0]} to {losses[-1]}, and the same tokens.")


if __name__ == "__main__":
    main()
