"""Runs the programs with side streams under each allocator, and compares them.

They never wait for a step, so they cannot take turns on the card: one process runs at a time.
"""

import dataclasses
import random
from collections.abc import Sequence
from multiprocessing.connection import Connection
from statistics import median, median_low

import side_streams
import torch
from tables import decimals, heading, row
from worker import answer_of, check_allocator, choose_allocator, finish_recording

import pagepool

# A variant may hang, and must not cost the other runs.
SECONDS_FOR_A_RUN = 120


@dataclasses.dataclass(frozen=True)
class Column:
    allocator: str
    settings: str = ""

    def __str__(self) -> str:
        return f"`{self.settings}`" if self.settings else self.allocator


BASE = Column("expandable")
# It shows that `late-wait` can go wrong.
CONTROL = Column("pagepool", "undeclared_use=false")


@dataclasses.dataclass(frozen=True)
class Run:
    program: str
    column: Column
    failure: str = ""
    outcome: side_streams.Outcome = dataclasses.field(default_factory=side_streams.Outcome)
    card: str = ""
    live: int = 0
    reserved: int = 0
    pool: pagepool.Stats = dataclasses.field(default_factory=pagepool.Stats)


def serve(program: str, column: Column, pipe: Connection) -> None:
    choose_allocator(column.allocator, column.settings)
    random.seed(0)
    outcome = side_streams.ALL[program]()
    finish_recording()
    check_allocator(column.allocator)
    run = Run(
        program,
        column,
        outcome=outcome,
        card=torch.cuda.get_device_name(),
        live=torch.cuda.max_memory_allocated(),
        reserved=torch.cuda.max_memory_reserved(),
        pool=pagepool.stats(),
    )
    pipe.send(run)


def run_alone(program: str, column: Column) -> Run:
    answer = answer_of(serve, program, column, seconds=SECONDS_FOR_A_RUN)
    return answer if isinstance(answer, Run) else Run(program, column, str(answer))


def mean_step(runs: Sequence[Run]) -> float | None:
    """The median of the runs' mean steps."""
    steps = [run.outcome.step_ms for run in runs if run.outcome.step_ms is not None]
    return median(steps) if steps else None


def figures(runs: Sequence[Run], base_step: float | None) -> dict[str, str]:
    """The cells of one allocator on one program, by the names of their rows."""
    cells = {}
    if done := [run for run in runs if not run.failure]:
        wastes = [run.reserved / run.live for run in done]
        cells["live, MiB"] = f"{max(run.live for run in done) >> 20:,}"
        cells["reserved / live"] = f"{max(wastes):.3f} ({', '.join(decimals(wastes))})"
        if step := mean_step(done):
            each = ", ".join(f"{run.outcome.step_ms:.2f}" for run in done)
            cells["step, ms"] = f"{step:.2f} ({each})"
            cells["step / expandable's"] = f"{step / base_step:.3f}" if base_step else ""
        if wrong := [run.outcome.wrong for run in done if run.outcome.wrong is not None]:
            cells["wrong results"] = f"{sum(wrong)} of {len(wrong) * side_streams.LATE_WAIT_TRIALS}"
        if done[0].column.allocator == "pagepool":
            cells["host waits"] = f"{median_low(run.pool.host_waits for run in done):,}"
            cells["chunk moves"] = f"{median_low(run.pool.chunk_moves for run in done):,}"
    if failures := [run.failure for run in runs if run.failure]:
        cells["failures"] = ", ".join(failures)
    return cells


def compare(programs: Sequence[str], rounds: int, variants: Sequence[str]) -> list[Run]:
    usual = [Column("pagepool"), BASE, *(Column("pagepool", settings) for settings in variants)]
    columns = list(dict.fromkeys([*usual, *[CONTROL] * ("late-wait" in programs)]))
    heading(
        f"Side streams, {rounds} runs of each (in brackets): the worst peak reserved / peak live, "
        "the median of the mean steps, and the pool's median counts",
        *map(str, columns),
    )
    all_runs = []
    for program in programs:
        order = [column for column in columns if column in usual or program == "late-wait"]
        runs: dict[Column, list[Run]] = {column: [] for column in columns}
        for _ in range(rounds):
            for column in order:
                runs[column].append(run_alone(program, column))
            # A card slows as it warms, so no allocator is always first.
            order.append(order.pop(0))
        cells = [figures(runs[column], mean_step(runs[BASE])) for column in columns]
        for name in dict.fromkeys(name for column in cells for name in column):
            row(f"{program}: {name}", *(column.get(name, "") for column in cells))
        all_runs += [run for column in columns for run in runs[column]]
    return all_runs
