"""One workload under one allocator, in a process of its own that steps when it is told to."""

import contextlib
import dataclasses
import multiprocessing
import os
import random
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

import pagepool

# The workers are forks of one process that has done the slow imports. They thus also share a hash
# seed and a memory layout, which would otherwise make each a little faster or slower by chance.
PROCESSES = multiprocessing.get_context("forkserver")


@dataclasses.dataclass(frozen=True)
class Job:
    workload: str
    allocator: str
    batch: int | None = None
    cap: int | None = None
    deterministic: bool = False
    settings: str = ""


@dataclasses.dataclass
class Result:
    job: Job
    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    ran_out: bool = False
    card: str = ""
    live: int = 0
    reserved: int = 0
    retries: int = 0
    pool: pagepool.Stats | None = None


class Worker:
    def __init__(self, job: Job) -> None:
        self.result: Result | None = None
        self.pipe, theirs = PROCESSES.Pipe()
        self.process = PROCESSES.Process(target=serve, args=(job, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def start_step(self) -> None:
        if self.result is None:
            self.pipe.send(None)

    def await_step(self) -> None:
        if self.result is None:
            self.result = self.pipe.recv()

    def pin(self) -> None:
        """Puts it on the same cores as the other workers, since no two are equally fast."""
        cores = sorted(os.sched_getaffinity(0))
        for thread in map(int, os.listdir(f"/proc/{self.process.pid}/task")):
            is_main = thread == self.process.pid
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cores[-1:] if is_main else cores[-5:-2:2] or cores)

    def finish(self) -> Result:
        """Runs the steps that are left, and lets the process exit."""
        while self.result is None:
            self.start_step()
            self.await_step()
        self.pipe.send(None)
        self.process.join()
        return self.result


def answer_of(serve: Callable[..., None], *arguments: object, seconds: float) -> object:
    """What `serve` sends from a process of its own, or else a word for why it sent nothing.

    It is called with the arguments and then a pipe.
    """
    ours, theirs = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=serve, args=(*arguments, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            process.kill()
            return "timed out"
        return ours.recv()
    except EOFError:
        return "failed"
    finally:
        process.join()


def serve(job: Job, pipe: Connection) -> None:
    # Not at the top, so that the programs with side streams need none of its libraries.
    import workloads

    set_up(job)
    result = Result(job, card=torch.cuda.get_device_name())
    try:
        make = (workloads.ALL | workloads.OTHERS)[job.workload]
        pipe.recv()
        steps = make(job.batch) if job.batch else make()
        start = time.perf_counter()
        for loss in steps:
            torch.cuda.synchronize()
            result.seconds.append(time.perf_counter() - start)
            result.losses.append(loss.item())
            pipe.send(None)
            pipe.recv()
            start = time.perf_counter()
        check_allocator(job.allocator)
    except torch.OutOfMemoryError:
        result.ran_out = True
    finish_recording()
    stats = torch.cuda.memory_stats()
    result.live, result.retries = stats["requested_bytes.all.peak"], stats["num_alloc_retries"]
    result.reserved, result.pool = stats["reserved_bytes.all.peak"], pagepool.stats()
    pipe.send(result)
    # An exit takes the driver's time, so it waits until the others are done.
    pipe.recv()


def choose_allocator(name: str, settings: str = "") -> None:
    if name == "pagepool":
        os.environ["PAGEPOOL_CONF"] = ",".join([os.getenv("PAGEPOOL_CONF", ""), settings])
        pagepool.torch.install()
    elif name == "expandable":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def finish_recording() -> None:
    """A worker ends without the handlers that would write a recording's last lines."""
    pagepool.end_step()


def set_up(job: Job) -> None:
    choose_allocator(job.allocator, job.settings)
    if job.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    if job.cap:
        torch.cuda.set_per_process_memory_fraction(job.cap / torch.cuda.mem_get_info()[1])
    random.seed(7)
    torch.manual_seed(7)


def check_allocator(wanted: str) -> None:
    """An environment variable could have chosen another."""
    found = torch.cuda.get_allocator_backend()
    if found == "native":
        expands = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        found = "expandable" if expands else "default"
    if found != wanted:
        raise RuntimeError(f"the allocator is {found}, not {wanted}")
