"""Real training under pagepool, PyTorch's default allocator and its expandable segments."""

import argparse
import dataclasses
import json
import multiprocessing.forkserver
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, geometric_mean, median

import predict
import side_streams
import spill
import streams
from tables import decimals, heading, row
from worker import PROCESSES, Job, Result, Worker

from pagepool._torch.build import built_library

ALLOCATORS = ("pagepool", "default", "expandable")
DETERMINISTIC = ("gpt2-train", "bert-varlen", "two-streams")
# Each with the batch from which the search starts.
CAPPED = {"bert-varlen": 19, "resnet50-train": 183}
CAP = 8 << 30
STATIC = "llama-static"
# Those that run the programs in `workloads`.
WORKLOAD_PARTS = ("steps", "losses", "cap", "static", "predict")
# Those that run the programs in `side_streams`.
STREAM_PARTS = ("streams", "predict")


def in_turns(jobs: Sequence[Job]) -> list[Result]:
    """One step of one job at a time, so that all meet the same state of the machine."""
    workers = [Worker(job) for job in jobs]
    # The first step loads the libraries and is not compared, so they take it together.
    for action in (Worker.start_step, Worker.await_step):
        for worker in workers:
            action(worker)
    for worker in workers:
        worker.pin()
    order = list(workers)
    while any(worker.result is None for worker in workers):
        for worker in order:
            worker.start_step()
            worker.await_step()
        order.append(order.pop(0))
    with ThreadPoolExecutor(len(workers)) as threads:
        return list(threads.map(Worker.finish, workers))


def step_ms(result: Result) -> float:
    return median(result.seconds[1:]) * 1e3


def against(result: Result, base: Result) -> list[float]:
    """Where steps differ in size, the last of these has by far the least noise."""
    times, base_times = result.seconds[1:], base.seconds[1:]
    ratios = [time / other for time, other in zip(times, base_times, strict=True)]
    return [step_ms(result) / step_ms(base), fmean(times) / fmean(base_times), median(ratios)]


def compare_steps(
    names: Sequence[str], compared: Sequence[str], with_control: bool
) -> list[Result]:
    """The second allocator is the base for the times."""
    first, base, *more = compared
    allocators = [*compared, *[base] * with_control]
    others = [first, *more, *[f"{base} again"] * with_control]
    heading(
        f"Peak reserved / live; the median step of `{base}`; against it, the others' median / "
        "mean / median of the ratios step by step",
        "Live, MiB",
        *compared,
        "Step, ms",
        *others,
    )
    all_results, wastes = [], []
    for name in names:
        results = in_turns([Job(name, allocator) for allocator in allocators])
        if any(result.ran_out or result.retries for result in results):
            sys.exit(f"{name}: the card has no room for all at once; try --no-control")
        ours, theirs, *rest = results
        wastes.append([result.reserved / result.live for result in results[: len(compared)]])
        times = [" / ".join(decimals(against(other, theirs))) for other in [ours, *rest]]
        row(name, f"{ours.live >> 20:,}", *decimals(wastes[-1]), f"{step_ms(theirs):.1f}", *times)
        all_results += results
    means = [geometric_mean(column) for column in zip(*wastes, strict=True)]
    row("geometric mean", "", *decimals(means), *[""] * (len(others) + 1))
    return all_results


def compare_losses(names: Sequence[str], allocators: Sequence[str]) -> list[Result]:
    heading("Losses with deterministic algorithms", "Steps", "First", "Last", "Identical")
    all_results = []
    for name in names:
        jobs = [Job(name, allocator, deterministic=True) for allocator in allocators]
        with ThreadPoolExecutor(len(jobs)) as threads:
            results = list(threads.map(lambda job: Worker(job).finish(), jobs))
        losses = results[0].losses
        same = all(not result.ran_out and result.losses == losses for result in results)
        row(name, len(losses), losses[0], losses[-1], "yes" if same else "NO")
        all_results += results
    return all_results


def compare_static_generation(runs: int) -> list[Result]:
    """Each allocator has several processes, which can differ by more than the allocators do."""
    from workloads import STATIC_TOKENS

    allocators = ["default", "pagepool"]
    results = in_turns([Job(STATIC, allocator) for allocator in allocators * runs])
    heading(
        "Generation with a static cache, in ms a token",
        "The median of each process",
        "Median of all",
        "Mean of all",
        "Least peak reserved, MiB",
        "Same sums of tokens",
    )
    for allocator in allocators:
        own = [result for result in results if result.job.allocator == allocator]
        times = [time * 1e3 / STATIC_TOKENS for result in own for time in result.seconds[1:]]
        row(
            f"{STATIC}: {allocator}",
            ", ".join(decimals(step_ms(result) / STATIC_TOKENS for result in own)),
            *decimals([median(times), fmean(times)]),
            f"{min(result.reserved for result in own) >> 20:,}",
            "yes" if all(result.losses == results[0].losses for result in own) else "NO",
        )
    return results


def largest_batch(name: str, allocator: str) -> int:
    """By doubling steps and then bisection, so a larger one that happens to fit may be missed."""
    fits, too_large, batch, stride = 0, sys.maxsize, CAPPED[name], 1
    while too_large - fits > 1:
        if Worker(Job(name, allocator, batch, CAP)).finish().ran_out:
            too_large, batch = batch, batch - stride
        else:
            fits, batch = batch, batch + stride
        stride *= 2
        if not fits < batch < too_large:
            batch = (fits + too_large) // 2
    return fits


def compare_under_cap(names: Sequence[str], allocators: Sequence[str]) -> list[Result]:
    heading(f"The largest batch in {CAP >> 30} GiB, and its median (mean) step", *allocators)
    pairs = [(name, allocator) for name in names for allocator in allocators]
    with ThreadPoolExecutor(len(pairs)) as threads:
        batches = dict(zip(pairs, threads.map(lambda p: largest_batch(*p), pairs), strict=True))
    all_results = []
    for name in names:
        results = in_turns([Job(name, each, batches[name, each], CAP) for each in allocators])
        cells = [
            f"{result.job.batch}, but not a second time"
            if result.ran_out
            else f"{result.job.batch} in {step_ms(result):.1f} "
            f"({fmean(result.seconds[1:]) * 1e3:.1f}) ms"
            for result in results
        ]
        row(name, *cells)
        all_results += results
    return all_results


def parse_options() -> argparse.Namespace:
    parts = [*WORKLOAD_PARTS, "streams", "spill"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="by default all of them")
    parser.add_argument(
        "--no-control",
        action="store_true",
        help="leave out the second run of the base, which shows the noise; for an 80 GB card",
    )
    parser.add_argument(
        "--no-default",
        action="store_true",
        help="leave out PyTorch's default allocator; expandable segments are then the base",
    )
    parser.add_argument(
        "--runs",
        type=int,
        default=3,
        metavar="N",
        help="for `streams` and `static`: runs of each allocator",
    )
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        metavar="SETTINGS",
        help="for `streams`: adds pagepool with these settings, a list as in PAGEPOOL_CONF",
    )
    parser.add_argument(
        "--recordings", type=Path, metavar="FOLDER", help="for `predict`: keeps its traces there"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every run's figures")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    known = list(side_streams.ALL) if set(options.parts) & set(STREAM_PARTS) else []
    known += [spill.NAME] * ("spill" in options.parts)
    known += [STATIC] * ("static" in options.parts)
    if set(options.parts) & set(WORKLOAD_PARTS):
        import workloads

        known = [*workloads.ALL, *known]
    options.only = options.only or known
    if unknown := [name for name in options.only if name not in known]:
        parser.error(f"these parts have no {', '.join(unknown)}; choose from {', '.join(known)}")
    return options


def prepare_workers(parts: Sequence[str]) -> None:
    """Does once what each worker would otherwise do: the slow imports, and the compiling."""
    # The workers' parent finds its modules by this alone, and must not start CUDA.
    folders = [str(Path(__file__).parent), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    modules = ["workloads"] if set(parts) & set(WORKLOAD_PARTS) else []
    if "spill" in parts:
        # The optimiser imports the second when it first runs.
        modules += ["spill", "torch._dynamo"]
    if set(parts) & set(STREAM_PARTS):
        modules += ["streams", *side_streams.SLOW_IMPORTS]
    PROCESSES.set_forkserver_preload(modules)
    # It imports while the compiler runs.
    multiprocessing.forkserver.ensure_running()
    built_library()


def main() -> None:
    options = parse_options()
    prepare_workers(options.parts)
    results: list[Result | streams.Run | spill.Run] = []
    allocators = [name for name in ALLOCATORS if name != "default" or not options.no_default]
    special = [*side_streams.ALL, spill.NAME, STATIC]
    programs = [name for name in options.only if name not in special]
    if "steps" in options.parts and programs:
        results += compare_steps(programs, allocators, not options.no_control)
    if "losses" in options.parts and (names := [n for n in DETERMINISTIC if n in programs]):
        results += compare_losses(names, allocators)
    if "cap" in options.parts and (names := [n for n in CAPPED if n in programs]):
        results += compare_under_cap(names, allocators)
    if "static" in options.parts and STATIC in options.only:
        results += compare_static_generation(options.runs)
    if "streams" in options.parts and (names := [n for n in options.only if n in side_streams.ALL]):
        results += streams.compare(names, options.runs, options.variant)
    predicted = [n for n in [*side_streams.ALL, *predict.WORKLOADS] if n in options.only]
    if "predict" in options.parts and predicted:
        results += predict.compare(predicted, options.recordings)
    if "spill" in options.parts and spill.NAME in options.only:
        results += spill.compare()
    print("\nOn", *{result.card for result in results})
    if options.json:
        options.json.write_text(json.dumps([dataclasses.asdict(result) for result in results]))
    if any(not isinstance(result, Result) and result.failure for result in results):
        sys.exit("some runs failed")


if __name__ == "__main__":
    main()
