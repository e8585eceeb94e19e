"""Whole programs, most of them with no mention of pagepool."""

import pytest

pytestmark = pytest.mark.gpu


def test_installing_too_late_says_so(python):
    code = "import pagepool, torch; torch.ones(1).cuda(); pagepool.torch.install()"
    assert "InstallError: too late" in python(code, status=1).stderr


def test_ddp_over_nccl_gives_the_same_losses(python, pagepool_run, tmp_path):
    code = """
        import os, sys, torch

        def rank(number, ranks):
            torch.cuda.set_device(number)
            store = "file://" + os.path.abspath(sys.argv[1])
            torch.distributed.init_process_group("nccl", store, rank=number, world_size=ranks)
            torch.manual_seed(0)
            layers = [torch.nn.Linear(2048, 2048) for _ in range(6)]
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
            optimizer, losses = torch.optim.Adam(model.parameters(), 1e-4), []
            for step in range(30):
                loss = model(torch.randn(100 + 300 * step, 2048, device="cuda")).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                total = loss.detach().clone()
                torch.distributed.all_reduce(total, async_op=True).wait()
                losses.append(total.item())
            if number == 0:
                print("result", torch.cuda.get_allocator_backend(), losses)
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            ranks = torch.cuda.device_count()
            torch.multiprocessing.spawn(rank, (ranks,), ranks)
    """
    theirs = python(code, "theirs").stdout.split("result native ")[1]
    assert pagepool_run(code, "ours").stdout.split("result pagepool ")[1] == theirs


def test_a_recording_has_the_steps_and_the_peak(pagepool_run, tmp_path):
    code = """
        import torch
        model = torch.nn.Linear(64, 64).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        # Its workers are forks of a process that has tensors on the GPU.
        for batch in torch.utils.data.DataLoader(torch.ones(40, 64), 10, num_workers=2):
            model(batch.cuda()).sum().backward()
            optimizer.step()
        print(torch.cuda.memory_stats()["requested_bytes.all.peak"])
    """
    result = pagepool_run(code, options=["--set", "record=run.trace"])
    lines, live, peak = (tmp_path / "run.trace").read_text().splitlines(), {}, 0
    for kind, *numbers in map(str.split, lines):
        if kind == "a":
            live[numbers[0]] = int(numbers[1])
        elif kind == "f":
            del live[numbers[0]]
        peak = max(peak, sum(live.values()))
    assert (peak, lines.count("s"), result.stderr) == (int(result.stdout), 4, "")
    assert lines[0].startswith("# median step")


def test_arrays_and_graphs_that_are_live_at_exit_are_quiet(pagepool_run):
    code = """
        import cupy, torch
        stream, graph = cupy.cuda.Stream(), torch.cuda.CUDAGraph()
        with stream:
            array = cupy.ones(1000)
        tensor = torch.ones(1000, device="cuda")
        with torch.cuda.graph(graph):
            result = tensor + 1
        print(int(array.sum()))
    """
    result = pagepool_run(code, options=["--set", "sweep_thread=on,sweep_interval=1ms"])
    assert (result.stdout, result.stderr) == ("1000\n", "")
