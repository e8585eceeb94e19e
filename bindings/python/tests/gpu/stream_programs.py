"""The programs of test_streams.py: `stream_programs.py NAME [ARGUMENT]` prints findings as JSON."""

import json
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy
from cupy.cuda import runtime

import pagepool

MIB = 1 << 20
# Far above what a pool may keep idle, so that it wants each such buffer back.
LARGE = 512 * MIB

KERNELS = r"""
__device__ unsigned long long now() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

extern "C" __global__ void spin(volatile int* flag, unsigned long long limit, int* timed_out) {
  const unsigned long long start = now();
  while (*flag == 0 && now() - start < limit) {}
  *timed_out = *flag == 0;
}

extern "C" __global__ void fill(int* values, unsigned count, int value) {
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    values[i] = value;
}

extern "C" __global__ void check(const int* values, unsigned count, int value, int* is_wrong) {
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    if (values[i] != value) *is_wrong = 1;
}
"""


def take(size):
    return cupy.empty(size // 4, "i")


def new_streams(count):
    return [cupy.cuda.Stream(non_blocking=True) for _ in range(count)]


class Kernels:
    """All loaded beforehand, since a first launch waits for the device."""

    def __init__(self):
        module = cupy.RawModule(code=KERNELS)
        self._spin, self._fill, self._check = map(module.get_function, ["spin", "fill", "check"])
        self.never, self.ignored, self.is_wrong = (cupy.zeros(1, "i") for _ in range(3))
        self.stall(0)
        self.fill(self.ignored, 0)
        self.check(self.never, 0)
        runtime.deviceSynchronize()

    def spin(self, flag, seconds, timed_out):
        self._spin((1,), (1,), (flag, numpy.uint64(seconds * 1e9), timed_out))

    def stall(self, seconds):
        self.spin(self.never, seconds, self.ignored)

    def fill(self, array, value):
        self._fill((256,), (256,), (array, numpy.uint32(array.size), numpy.int32(value)))
        return array

    def check(self, array, value):
        arguments = (array, numpy.uint32(array.size), numpy.int32(value), self.is_wrong)
        self._check((256,), (256,), arguments)

    def was_wrong(self):
        runtime.deviceSynchronize()
        found = bool(self.is_wrong.get()[0])
        self.fill(self.is_wrong, 0)
        runtime.deviceSynchronize()
        return found


def drop_under_a_reader(kernels, owner, reader, seconds):
    """Leaves `reader` with work on a dropped buffer, and tells the pool nothing of it."""
    with owner:
        values = kernels.fill(take(LARGE), 1)
    owner.synchronize()
    with reader:
        kernels.stall(seconds)
        kernels.check(values, 1)


def late_wait():
    kernels, (owner, reader), wrong = Kernels(), new_streams(2), 0
    for _ in range(3):
        pagepool.shared_pool().trim()
        drop_under_a_reader(kernels, owner, reader, 0.1)
        bystander = kernels.fill(take(LARGE), 2)
        owner.wait_event(reader.record())
        wrong += kernels.was_wrong()
        del bystander
    return {"wrong": wrong}


def release(way):
    kernels, (owner, reader) = Kernels(), new_streams(2)
    drop_under_a_reader(kernels, owner, reader, 0.5)
    if way == "trim":
        pagepool.shared_pool().trim()
    deadline = time.monotonic() + 5
    while pagepool.stats().reserved > LARGE // 2 and time.monotonic() < deadline:
        time.sleep(0.001)
    return {
        "released": pagepool.stats().reserved <= LARGE // 2,
        "early": not reader.done,
        "wrong": kernels.was_wrong(),
    }


def send():
    """The sender holds its buffer until a kernel that is queued after the next allocation."""
    kernels, (sender, receiver) = Kernels(), new_streams(2)
    flag, timed_out = cupy.zeros(1, "i"), cupy.zeros(1, "i")
    runtime.deviceSynchronize()
    with sender:
        message = kernels.fill(take(LARGE), 1)
        kernels.spin(flag, 2, timed_out)
        kernels.check(message, 1)
        del message
    with receiver:
        reply = kernels.fill(take(LARGE), 2)
        kernels.fill(flag, 1)
        kernels.check(reply, 2)
    return {"wrong": kernels.was_wrong(), "timed_out": bool(timed_out.get()[0])}


def run_ahead():
    kernels, (loader, consumer), size = Kernels(), new_streams(2), 128 * MIB
    for step in range(40):
        with loader:
            batch = kernels.fill(take(size), step)
        consumer.wait_event(loader.record())
        pagepool.shared_pool().use_on(batch.data.ptr, consumer.ptr)
        with consumer:
            kernels.stall(0.015)
            kernels.check(batch, step)
        del batch
    return {"wrong": kernels.was_wrong(), "batches": pagepool.stats().peak_reserved / size}


def from_external(handle):
    owner = types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    return cupy.cuda.Stream.from_external(owner)


def destroyed_streams():
    """Later streams may well get the handles of earlier ones, retired or not."""
    kernels, [other], pool, wrong = Kernels(), new_streams(1), pagepool.shared_pool(), 0
    for wrap in (cupy.cuda.ExternalStream, from_external):
        for is_retired in (False, True, False):
            handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            with wrap(handle):
                values, survivor = kernels.fill(take(LARGE), 1), take(MIB)
                kernels.stall(0.05)
                kernels.check(values, 1)
                del values
            if is_retired:
                pool.retire_stream(handle)
            runtime.streamDestroy(handle)
            del survivor
            with other:
                kernels.fill(take(LARGE), 2)
            wrong += kernels.was_wrong()
            pool.trim()
    return {"wrong": wrong, "released": pool.stats().reserved < LARGE // 2}


def capture(way):
    """Nothing is allocated on the captured stream, so the pool has only the driver's calls."""
    kernels, (captured, *others), result = Kernels(), new_streams(3), take(MIB)

    def allocate_in_turns():
        for stream in others * 2:
            with stream:
                kernels.fill(take(LARGE), 2)

    if way == "by_cupy":
        captured.begin_capture()
    else:
        runtime.streamBeginCapture(captured.ptr, runtime.streamCaptureModeRelaxed)
    with captured:
        kernels.fill(result, 7)
    with ThreadPoolExecutor(1) as thread:
        problem = thread.submit(allocate_in_turns).exception()
    assert problem is None, problem
    graph = captured.end_capture()
    with captured:
        graph.launch()
        kernels.check(result, 7)
    wrong, pool = kernels.was_wrong(), pagepool.shared_pool()
    pool.trim()
    pool.reset_peaks()
    allocate_in_turns()
    return {"wrong": wrong, "shares_again": pool.stats().peak_reserved < 1.5 * LARGE}


def under_pytorch():
    """`late_wait`, and then an external stream that is destroyed."""
    import torch

    pagepool.torch.install()
    cuda, count = torch.cuda, LARGE // 4
    owner, reader, maxima = cuda.Stream(), cuda.Stream(), []
    for _ in range(4):
        cuda.empty_cache()
        with cuda.stream(owner):
            values = torch.full([count], 1.0, device="cuda")
        reader.wait_stream(owner)
        with cuda.stream(reader):
            cuda._sleep(200_000_000)
            maxima.append(values.max())
        del values
        bystander = torch.full([count], 2.0, device="cuda")
        owner.wait_stream(reader)
        cuda.synchronize()
        del bystander

    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    with cuda.stream(cuda.ExternalStream(handle)):
        values = torch.full([count], 1.0, device="cuda")
        cuda._sleep(200_000_000)
        maximum = values.max()
        del values
    runtime.streamDestroy(handle)
    torch.full([count], 2.0, device="cuda")
    cuda.synchronize()
    cuda.empty_cache()
    # The first round loads the kernels, which waits for the device.
    return {"wrong": sum(each.item() != 1 for each in maxima[1:]), "external": maximum.item()}


if __name__ == "__main__":
    pagepool.cupy.install()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
