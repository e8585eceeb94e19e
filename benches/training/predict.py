"""Records live runs, and sets what `pagepool compare` predicts beside what each reserved."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import side_streams
import streams
from tables import heading, row
from worker import Job, Result, Worker

# One with sizes that vary, one that grows, and one with two streams.
WORKLOADS = ("bert-varlen", "splat-growth", "two-streams")


def run_live(name: str, settings: str) -> Result | streams.Run:
    if name in side_streams.ALL:
        return streams.run_alone(name, streams.Column("pagepool", settings))
    return Worker(Job(name, "pagepool", settings=settings)).finish()


def verdict_on(trace: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "pagepool", "compare", str(trace), "--device=sim", "--json"]
    verdict: dict[str, Any] = json.loads(subprocess.check_output(command))["traces"][0]["verdict"]
    return verdict


def compare(names: Sequence[str], keep_in: Path | None) -> list[Result | streams.Run]:
    """Recording slows the host, so each program also runs without it."""
    heading(
        "Peak reserved in MiB, and in brackets the prediction over it",
        "Predicted",
        "The recorded run",
        "A run with no recording",
        "The verdict's caveats",
    )
    all_runs = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(keep_in or folder, f"{name}.trace").absolute()
            trace.parent.mkdir(parents=True, exist_ok=True)
            runs = [run_live(name, f"record={trace}"), run_live(name, "")]
            all_runs += runs
            peaks = [run.pool.peak_reserved if run.pool else 0 for run in runs]
            verdict = verdict_on(trace) if all(peaks) else {}
        if predicted := verdict.get("predicted_bytes"):
            cells = [f"{peak >> 20:,} ({predicted / peak:.3f})" for peak in peaks]
            row(name, f"{predicted >> 20:,}", *cells, " ".join(verdict["caveats"]))
        else:
            row(name, "", "", "", verdict.get("summary", "A live run failed."))
    return all_runs
