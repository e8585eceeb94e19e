"""The programs of test_beside.py: `beside_programs.py LIBRARY ORDER NAME` prints findings as JSON.

In each, another library calls the driver and tells nobody. ORDER says whether pagepool is imported
`before` the library or `after` it, and then installed. With any other word it is not imported.
"""

import ctypes
import importlib
import json
import os
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

MIB = 1 << 20
RELAXED = 2


def status_of(name, *arguments):
    wide = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
    return getattr(ctypes.CDLL("libcuda.so.1"), name)(*wide)


def driver(name, *arguments):
    status = status_of(name, *arguments)
    assert status == 0, (name, status)


def made_by(name, *arguments):
    driver(name, ctypes.byref(output := ctypes.c_uint64()), *arguments)
    return output.value


def capture(stream, work):
    """The executable graph, or `None` if the capture was broken."""
    driver("cuStreamBeginCapture_v2", stream, RELAXED)
    mode = ctypes.byref(ctypes.c_int(RELAXED))
    driver("cuThreadExchangeStreamCaptureMode", mode)
    work()
    driver("cuThreadExchangeStreamCaptureMode", mode)
    if status_of("cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_uint64())) != 0:
        return None
    runnable = made_by("cuGraphInstantiateWithFlags", graph, 0)
    driver("cuGraphDestroy", graph)
    return runnable


def take(mib):
    import torch

    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def filled(mib, value):
    tensor = take(mib)
    stream = sys.modules["torch"].cuda.current_stream().cuda_stream
    driver("cuMemsetD8Async", tensor.data_ptr(), value, mib * MIB, stream)
    return tensor


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def torch_allocates_beside_a_capture():
    import torch

    take(1)
    streams, theirs = [torch.cuda.Stream() for _ in range(2)], made_by("cuStreamCreate", 1)

    def work():
        for stream in streams * 2:
            with torch.cuda.stream(stream):
                take(256)

    return {"broken": capture(theirs, work) is None}


def torch_operators_are_captured():
    import torch

    source, result, stream = filled(32, 5), filled(32, 0), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step = lambda: result.copy_(source.clone())  # noqa: E731
        step()
        graph = capture(stream.cuda_stream, step)
    bystanders = [filled(32, 7) for _ in range(4)]
    torch.cuda.synchronize()
    driver("cuGraphLaunch", graph, stream.cuda_stream)
    torch.cuda.synchronize()
    return {"right": holds(result, 5) and all(holds(each, 7) for each in bystanders)}


def torch_drops_a_tensor_after_its_capture():
    import torch

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        scratch = filled(32, 1)
        where = scratch.data_ptr() + MIB
        fill = lambda: driver("cuMemsetD8Async", where, 5, MIB, stream.cuda_stream)  # noqa: E731
        graph = capture(stream.cuda_stream, fill)
        del scratch
    torch.cuda.synchronize()
    bystanders = [filled(32, 7) for _ in range(4)]
    torch.cuda.synchronize()
    driver("cuGraphLaunch", graph, stream.cuda_stream)
    torch.cuda.synchronize()
    return {"right": all(holds(each, 7) for each in bystanders)}


def torch_trains_beside_many_captures():
    import torch

    layers = [torch.nn.Linear(256, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 256)]
    model, side = torch.nn.Sequential(*layers).cuda(), torch.cuda.Stream()
    optimizer, is_done = torch.optim.SGD(model.parameters(), 1e-3), threading.Event()
    steps = threading.Semaphore(0)

    def step():
        with torch.cuda.stream(side):
            batch = torch.randn(random.randrange(1000, 40_000), 256, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.release()

    def train():
        while not is_done.is_set():
            step()

    def their_work():
        driver("cuMemsetD8Async", memory, 1, MIB, theirs)
        assert steps.acquire(timeout=60)

    step()
    theirs, memory, broken = made_by("cuStreamCreate", 1), made_by("cuMemAlloc_v2", MIB), 0
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(train)
        try:
            for _ in range(1000):
                if graph := capture(theirs, their_work):
                    driver("cuGraphExecDestroy", graph)
                broken += graph is None
        finally:
            is_done.set()
        training.result()
    return {"broken": broken}


def torch_leaves_idle_memory_to_others():
    """PyTorch's own allocator does not."""
    import torch

    take(1)
    most = torch.cuda.mem_get_info()[0] // MIB * 6 // 10
    take(most)
    return {"status": status_of("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), most * MIB)}


def torch_goes_on_after_running_out():
    import torch

    matrix, held, failures = torch.ones(256, 256, device="cuda"), [], []
    matrix @ matrix
    made_by("cuMemAlloc_v2", torch.cuda.mem_get_info()[0] - 4096 * MIB)
    try:
        while True:
            held.append(filled(64, 1))
    except torch.OutOfMemoryError:
        count = len(held)
        held.clear()
    image, weights = matrix.view(1, 16, 64, 64), matrix.view(-1)[:2304].view(16, 16, 3, 3)
    # On a new thread, which needs handles of its own.
    for first in (lambda: matrix @ matrix, lambda: torch.conv2d(image, weights), torch.cuda.Stream):
        with ThreadPoolExecutor(1) as thread:
            failures.append(thread.submit(first).exception())
    torch.cuda.synchronize()
    return {"failures": [str(each) for each in failures if each], "fits": count >= 63}


def torch_is_profiled_and_compiled():
    import torch

    function = torch.compile(lambda x: (x.sin() * 2).sum(1))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = function(torch.ones(64, 1024, device="cuda")).cpu()
    names = [event.key for event in profile.key_averages()]
    return {
        "sum": round(result[0].item()),
        "kernel": any(name.startswith("triton") for name in names),
        "launch": any("LaunchKernel" in name for name in names),
    }


def torch_shares_the_device_with_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import torch

    # XLA captures such a chain of kernels into a graph.
    chain = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: y @ x / 64 + 1, x, unroll=True))
    sums = []
    for mib in (300, 20, 500):
        with torch.cuda.stream(torch.cuda.Stream()):
            take(mib)
        theirs = chain(jax.numpy.from_dlpack(torch.ones(64, 64, device="cuda")))
        sums.append(torch.from_dlpack(theirs).sum().item())
    return {"sums": sums}


def nccl_rank(rank, folder):
    """NCCL allows one rank on a device of a host, so each pretends to be on a host of its own."""
    import torch
    import torch.distributed as group
    from torch.distributed.fsdp import fully_shard

    os.environ |= {
        "NCCL_HOSTID": f"rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    group.init_process_group("nccl", f"file://{folder}/store", world_size=2, rank=rank)
    sizes, found = random.Random(5), []
    for spread in (torch.nn.parallel.DistributedDataParallel, fully_shard):
        torch.manual_seed(1)
        layers = [torch.nn.Linear(256, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 256)]
        model = spread(torch.nn.Sequential(*layers).cuda())
        optimizer = torch.optim.Adam(model.parameters())
        torch.manual_seed(2 + rank)
        for _ in range(10):
            optimizer.zero_grad()
            loss = model(torch.rand(sizes.randrange(500, 30_000), 256, device="cuda")).abs().mean()
            loss.backward()
            optimizer.step()
            found.append(loss.detach())
    # The sender drops each message while it is under way, and writes over what it can get.
    for value in range(20):
        message = torch.full([sizes.randrange(1, 5 * MIB)], value * (1.0 - rank), device="cuda")
        if rank == 0:
            group.isend(message, 1)
        else:
            group.recv(message, 0)
            found += message.aminmax()
        del message
        filled(sizes.randrange(1, 200), 99)
    with open(f"{folder}/{rank}", "w") as file:
        json.dump(torch.stack(found).tolist(), file)
    group.barrier()
    group.destroy_process_group()


def torch_runs_two_nccl_ranks():
    import torch

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(nccl_rank, [folder], 2)
        with open(f"{folder}/0") as first, open(f"{folder}/1") as second:
            return {"ranks": [json.load(first), json.load(second)]}


def cupy_drops_older_arrays_in_and_after_a_capture():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        source, result, scratch = (cupy.ones(8 * MIB, "f") for _ in range(3))
        cupy.multiply(source, source, out=scratch)
        stream.begin_capture()
        cupy.multiply(source, source, out=scratch)
        cupy.multiply(scratch, source, out=result)
        del scratch
        graph = stream.end_capture()
        del result
    bystanders = [cupy.full(8 * MIB, 7, "f") for _ in range(4)]
    cupy.cuda.Device().synchronize()
    graph.launch(stream)
    stream.synchronize()
    return {"right": all((each.get() == 7).all() for each in bystanders)}


def cupy_captures_and_deletes_many_graphs():
    import cupy

    pool, totals, is_right = cupy.get_default_memory_pool(), [], True
    with cupy.cuda.Stream(non_blocking=True) as stream:
        # In place. On a busy GPU, a dropped array's fence may not pass before the first capture.
        start = cupy.zeros(4 * MIB, "f")
        start += 1
        for _ in range(100):
            stream.begin_capture()
            value = start
            for _ in range(40):
                value = value + 1
            graph = stream.end_capture()
            totals.append(pool.total_bytes())
            graph.launch()
            is_right &= bool(value[-1].get() == 41)
            del value, graph
        del start
    left = pool.total_bytes()
    pool.free_all_blocks()
    assert max(*totals, left) < 64 * MIB, [total // MIB for total in [*totals, left]]
    return {"right": is_right, "left": pool.total_bytes()}


def start(library, order):
    if order == "before":
        importlib.import_module("pagepool")
    importlib.import_module(library)
    if order in ("before", "after"):
        getattr(importlib.import_module("pagepool"), library).install()


# Here, so that a process which a program spawns does the same.
start(*sys.argv[1:3])

if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[3]]()))
