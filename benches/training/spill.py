"""Training with one oversized batch: with no limit, under a limit, and under it with `spill`."""

import dataclasses
import os
import time
from multiprocessing.connection import Connection
from statistics import median

import side_streams
import torch
from tables import heading, row
from worker import answer_of, check_allocator

import pagepool

NAME = "spike"
WIDTH, BLOCKS = 2048, 4
STEPS_BEFORE, STEPS_AFTER = 30, 100
USUAL_ROWS, OVERSIZED_ROWS = 16_384, 22_528
# The limit, over the peak of the usual steps.
ROOM = 1.1
SECONDS_FOR_A_RUN = 60


@dataclasses.dataclass
class Run:
    settings: dict[str, int]
    failure: str = ""
    ran_out: bool = False
    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    card: str = ""
    before: pagepool.Stats = dataclasses.field(default_factory=pagepool.Stats)
    """The pool's figures just before the oversized batch."""
    pool: pagepool.Stats = dataclasses.field(default_factory=pagepool.Stats)


def train(run: Run) -> None:
    torch.manual_seed(7)
    model = side_streams.feed_forward(WIDTH, BLOCKS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for rows in [*[USUAL_ROWS] * STEPS_BEFORE, OVERSIZED_ROWS, *[USUAL_ROWS] * STEPS_AFTER]:
        if rows == OVERSIZED_ROWS:
            run.before = pagepool.stats()
        start = time.perf_counter()
        batch = torch.randn(rows, WIDTH, device=side_streams.GPU, dtype=side_streams.HALF)
        loss = (model(batch) - batch).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # Reading the loss waits for the whole step.
        run.losses.append(loss.item())
        run.seconds.append(time.perf_counter() - start)
        del batch, loss


def serve(run: Run, pipe: Connection) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    pagepool.torch.install(**run.settings)
    torch.use_deterministic_algorithms(True)
    try:
        train(run)
    except torch.OutOfMemoryError:
        run.ran_out = True
    check_allocator("pagepool")
    run.card, run.pool = torch.cuda.get_device_name(), pagepool.stats()
    pipe.send(run)


def run_alone(**settings: int) -> Run:
    answer = answer_of(serve, Run(settings), seconds=SECONDS_FOR_A_RUN)
    return answer if isinstance(answer, Run) else Run(settings, str(answer))


def judge(run: Run, base: Run, must_run_out: bool) -> str:
    """How the run ended. If that is not as it should, it becomes the run's failure."""
    steps = len(run.losses)
    if run.failure:
        return run.failure
    if run.ran_out:
        outcome = f"ran out of memory in step {steps + 1}"
        is_right = must_run_out and steps == STEPS_BEFORE
    else:
        outcome = "identical losses" if run.losses == base.losses else "DIFFERENT losses"
        is_right = not must_run_out and run.losses == base.losses
    run.failure = "" if is_right else outcome
    return outcome if is_right else f"WRONG: {outcome}"


def report(run: Run, base: Run, must_run_out: bool = False) -> None:
    # The first step loads the libraries.
    before, oversized = run.seconds[1:STEPS_BEFORE], run.seconds[STEPS_BEFORE:][:1]
    after = run.seconds[STEPS_BEFORE + 1 :]
    times = [f"{median(s) * 1e3:.1f}" if s else "" for s in (before, oversized, after[:1], after)]
    pool = run.pool
    sizes = [f"{size >> 20:,}" for size in (pool.peak_live, pool.peak_spilled, pool.spilled)]
    settings = ",".join(f"{key}={size >> 20}MiB" for key, size in run.settings.items())
    row(f"{NAME}: {settings or 'no limit'}", judge(run, base, must_run_out), *times, *sizes)


def compare() -> list[Run]:
    heading(
        f"One oversized batch, in step {STEPS_BEFORE + 1}; times in ms and sizes in MiB",
        "Outcome",
        "Median step before",
        "That step",
        "The next",
        "Median after",
        "Peak live",
        "Peak spilled",
        "Spilled at the end",
    )
    base = run_alone()
    report(base, base)
    if base.failure:
        return [base]
    limit = int(base.before.peak_live * ROOM) >> 20 << 20
    report(limited := run_alone(limit=limit), base, must_run_out=True)
    report(spilling := run_alone(limit=limit, spill=limit), base)
    return [base, limited, spilling]
