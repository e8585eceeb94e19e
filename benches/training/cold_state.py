"""AdamW training that needs more than a really full device has, under `spill`.

The yardstick is the same job without pagepool, with just the missing bytes of the optimiser's state
put in pinned memory by hand. It fails if the losses differ from those of a run with room.
"""

import dataclasses
import os
import sys
import time
from multiprocessing.connection import Connection
from statistics import median
from types import SimpleNamespace

import ballast
import torch
from tables import heading, row
from torch import nn
from worker import PROCESSES, answer_of

import pagepool

WIDTH, HEADS, LAYERS, BATCH = 1536, 12, 20, (4, 1024)
STEPS = 10
# The memory that the job needs, over what the device has free.
RATIOS = (1.05, 1.2)


@dataclasses.dataclass
class Run:
    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    on_host: int = 0


class Job:
    def __init__(self, fused: bool, layers: int = LAYERS) -> None:
        torch.manual_seed(7)
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, device="cuda"
        )
        self.model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=fused or None)

    def run(self, steps: int) -> Run:
        run = Run()
        for _ in range(steps):
            start = time.perf_counter()
            with torch.autocast("cuda", torch.bfloat16):
                loss = self.model(torch.randn(*BATCH, WIDTH, device="cuda")).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            # Reading the loss waits for the whole step.
            run.losses.append(loss.item())
            run.seconds.append(time.perf_counter() - start)
        return run


def warm_up(fused: bool) -> None:
    """Loads the kernels, so that they take none of the room that the job is given."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    Job(fused, layers=1).run(1)
    torch._C._cuda_clearCublasWorkspaces()


def in_pinned_memory(tensor: torch.Tensor) -> torch.Tensor:
    pinned = torch.empty(tensor.shape, pin_memory=True).copy_(tensor)
    layout = {"shape": tensor.shape, "typestr": "<f4", "data": (pinned.data_ptr(), False)}
    owner = SimpleNamespace(__cuda_array_interface__={**layout, "version": 3}, pinned=pinned)
    return torch.as_tensor(owner, device="cuda")


def by_hand(fused: bool, pipe: Connection) -> None:
    warm_up(fused)
    job = Job(fused)
    roomy, need = job.run(STEPS), torch.cuda.max_memory_allocated()
    states = job.optimizer.state.values()
    places = [(state, key) for state in states for key in ("exp_avg", "exp_avg_sq")]
    runs, moved = [], 0
    for ratio in RATIOS:
        while moved < need - need / ratio:
            state, key = places.pop()
            moved += state[key].nbytes
            state[key] = in_pinned_memory(state[key])
        runs.append(dataclasses.replace(job.run(3), on_host=moved))
    pipe.send((torch.cuda.get_device_name(), need, roomy, runs))


def under_spill(fused: bool, room: int, pipe: Connection) -> None:
    pagepool.torch.install(spill="16GiB")
    warm_up(fused)
    ballast.leave_room(room)
    run = Job(fused).run(STEPS)
    pipe.send(dataclasses.replace(run, on_host=pagepool.stats().spilled))


def compare(fused: bool) -> tuple[str, bool]:
    answer = answer_of(by_hand, fused, seconds=120)
    if not isinstance(answer, tuple):
        sys.exit(f"the run without pagepool {answer}")
    (card, need, roomy, yardsticks), is_right = answer, True
    for ratio, yardstick in zip(RATIOS, yardsticks, strict=True):
        run = answer_of(under_spill, fused, int(need / ratio), seconds=120)
        if not isinstance(run, Run):
            sys.exit(f"the run under pagepool {run}")
        best, later = min(yardstick.seconds), run.seconds[3:]
        is_right &= run.losses == roomy.losses
        row(
            f"{'fused' if fused else 'foreach'} AdamW, {need >> 20:,} MiB",
            ratio,
            "identical" if run.losses == roomy.losses else "DIFFERENT",
            f"{min(roomy.seconds) * 1e3:.0f}",
            f"{best * 1e3:.0f}",
            ", ".join(f"{each * 1e3:.0f}" for each in run.seconds[:3]),
            f"{median(later) * 1e3:.0f}, {max(later) * 1e3:.0f}",
            f"{median(later) / best:.2f}, {max(later) / best:.2f}",
            f"{yardstick.on_host >> 20:,}, {run.on_host >> 20:,}",
        )
    return card, is_right


def main() -> None:
    PROCESSES.set_forkserver_preload(["torch", "torch._dynamo"])
    heading(
        "A step of a job that is larger than the device; times in ms",
        "Its need over the room",
        "Losses",
        "Best step with room",
        "Best by hand",
        "Steps 1 to 3",
        "Later steps: median, worst",
        "Those over by hand",
        "MiB on the host: by hand, pagepool",
    )
    cards, verdicts = zip(compare(fused=True), compare(fused=False), strict=True)
    print("\nOn", *set(cards))
    sys.exit(0 if all(verdicts) else "some losses differed")


if __name__ == "__main__":
    main()
