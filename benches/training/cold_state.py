"""AdamW training that needs more than a really full device has, under `spill`.

The yardstick is the same job without pagepool, with just the missing bytes of the optimiser's state
put in pinned memory by hand. That leaves the driver nothing, so a second one also leaves it the
margin that pagepool does. It fails if the losses differ from those of a run with room.
"""

import argparse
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

WIDTH, HEADS, BATCH = 1536, 12, (4, 1024)
MARGIN = 512 << 20
STEPS = 10
# The memory that the job needs, over what the device has free.
RATIOS = (1.05, 1.2)


@dataclasses.dataclass
class Run:
    seconds: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)
    on_host: int = 0


class Job:
    def __init__(self, fused: bool, layers: int) -> None:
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


def by_hand(fused: bool, layers: int, pipe: Connection) -> None:
    warm_up(fused)
    job = Job(fused, layers)
    roomy, need = job.run(STEPS), torch.cuda.max_memory_allocated()
    states = job.optimizer.state.values()
    places = [(state, key) for state in states for key in ("exp_avg", "exp_avg_sq")]
    runs, moved = {}, 0
    for lacking in sorted(need - int(need / it) + more for it in RATIOS for more in (0, MARGIN)):
        while moved < lacking:
            state, key = places.pop()
            moved += state[key].nbytes
            state[key] = in_pinned_memory(state[key])
        runs[lacking] = dataclasses.replace(job.run(3), on_host=moved)
    pipe.send((torch.cuda.get_device_name(), need, roomy, runs))


def under_spill(fused: bool, layers: int, room: int, pipe: Connection) -> None:
    pagepool.torch.install(spill="32GiB")
    warm_up(fused)
    ballast.leave_room(room)
    run = Job(fused, layers).run(STEPS)
    pipe.send(dataclasses.replace(run, on_host=pagepool.stats().spilled))


def compare(fused: bool, layers: int) -> tuple[str, bool]:
    answer = answer_of(by_hand, fused, layers, seconds=120)
    if not isinstance(answer, tuple):
        sys.exit(f"the run without pagepool {answer}")
    (card, need, roomy, yardsticks), is_right = answer, True
    for ratio in RATIOS:
        room = int(need / ratio)
        run = answer_of(under_spill, fused, layers, room, seconds=120)
        if not isinstance(run, Run):
            sys.exit(f"the run under pagepool {run}")
        yardstick, with_margin = yardsticks[need - room], yardsticks[need - room + MARGIN]
        best, later = min(yardstick.seconds), run.seconds[3:]
        is_right &= run.losses == roomy.losses
        row(
            f"{'fused' if fused else 'foreach'} AdamW, {need >> 20:,} MiB",
            ratio,
            "identical" if run.losses == roomy.losses else "DIFFERENT",
            f"{min(roomy.seconds) * 1e3:.0f}",
            f"{best * 1e3:.0f}, {min(with_margin.seconds) * 1e3:.0f}",
            ", ".join(f"{each * 1e3:.0f}" for each in run.seconds[:3]),
            f"{median(later) * 1e3:.0f}, {max(later) * 1e3:.0f}",
            f"{median(later) / best:.2f}, {max(later) / best:.2f}",
            f"{yardstick.on_host >> 20:,}, {run.on_host >> 20:,}",
        )
    return card, is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20, help="each needs 550 MiB (default: 20)")
    layers = parser.parse_args().layers
    PROCESSES.set_forkserver_preload(["torch", "torch._dynamo"])
    heading(
        "A step of a job that is larger than the device; times in ms",
        "Its need over the room",
        "Losses",
        "Best step with room",
        "Best by hand: without the margin, with it",
        "Steps 1 to 3",
        "Later steps: median, worst",
        "Those over the first by hand",
        "MiB on the host: by hand, pagepool",
    )
    cards, verdicts = zip(*(compare(fused, layers) for fused in (True, False)), strict=True)
    print("\nOn", *set(cards))
    sys.exit(0 if all(verdicts) else "some losses differed")


if __name__ == "__main__":
    main()
