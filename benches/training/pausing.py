"""Pausing and resuming 8 GiB with its contents, by pagepool and by torch_memory_saver.

Both run the same code, each in a process of its own. It fails if any byte or replay is wrong.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from tables import heading, row

TENSORS, WORDS = 64, 32 << 20
CYCLES = 3
SAVERS = ("torch_memory_saver", "pagepool")


def seconds_of(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def contents(index: int, cycle: int) -> torch.Tensor:
    """No two words of a cycle are the same."""
    return torch.arange(WORDS, dtype=torch.int32, device="cuda") + index * WORDS ^ cycle


def measure(saver: Any, keeps_backups: bool) -> list[dict[str, float]]:
    with saver.region(enable_cpu_backup=True):
        tensors = [torch.empty(WORDS, dtype=torch.int32, device="cuda") for _ in range(TENSORS)]
    saver.retain_cpu_backup = keeps_backups
    graph = torch.cuda.CUDAGraph()
    with saver.cuda_graph(graph):
        output = tensors[0] ^ tensors[-1]
    size = sum(tensor.nbytes for tensor in [*tensors, output])
    cycles = []
    for cycle in range(CYCLES):
        for index, tensor in enumerate(tensors):
            tensor.copy_(contents(index, cycle))
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        pause = seconds_of(saver.pause)
        given_back = (torch.cuda.mem_get_info()[0] - free) / size
        resume = seconds_of(saver.resume)
        graph.replay()
        is_right = all(torch.equal(it, contents(index, cycle)) for index, it in enumerate(tensors))
        is_right &= torch.equal(output, contents(0, cycle) ^ contents(TENSORS - 1, cycle))
        cycles.append({"pause": pause, "resume": resume, "back": given_back, "right": is_right})
    return cycles


def run_alone(name: str, keeps_backups: bool) -> list[dict[str, float]]:
    import torch_memory_saver

    # The original works by a library that it has the process preload.
    is_original = name == SAVERS[0]
    with torch_memory_saver.configure_subprocess() if is_original else contextlib.nullcontext():
        command = [sys.executable, __file__, "--only", name, *["--keep"] * keeps_backups]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return list(json.loads(output.splitlines()[-1]))


def compare() -> bool:
    heading(
        "Pausing and resuming 8 GiB; times in ms, one for each cycle",
        "Host memory",
        "Pause",
        "Resume",
        "Times as fast as torch_memory_saver with the same host memory",
        "Given back",
        "Contents and graph",
    )
    runs = {(name, keep): run_alone(name, keep) for keep in (False, True) for name in SAVERS}
    for (name, keep), cycles in runs.items():
        pairs = zip(runs[SAVERS[0], keep], cycles, strict=True)
        ratios = [(a["pause"] + a["resume"]) / (b["pause"] + b["resume"]) for a, b in pairs]
        row(
            name,
            "kept" if keep else "given back",
            *(", ".join(f"{it[key] * 1e3:.0f}" for it in cycles) for key in ("pause", "resume")),
            ", ".join(f"{ratio:.1f}" for ratio in ratios),
            f"{min(it['back'] for it in cycles):.1%}",
            "right" if all(it["right"] for it in cycles) else "WRONG",
        )
    print("\nOn", torch.cuda.get_device_name())
    return all(it["right"] for cycles in runs.values() for it in cycles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SAVERS, help="run one side here, and print JSON")
    parser.add_argument("--keep", action="store_true", help="keep the host memory between cycles")
    options = parser.parse_args()
    if options.only is None:
        sys.exit(0 if compare() else "some contents were wrong")
    if options.only == "pagepool":
        from pagepool.torch import memory_saver as saver
    else:
        from torch_memory_saver import torch_memory_saver as saver  # type: ignore[no-redef]
    print(json.dumps(measure(saver, options.keep)))


if __name__ == "__main__":
    main()
