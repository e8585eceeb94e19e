"""CuPy, alone and beside PyTorch."""

import contextlib
import threading

import pytest

import pagepool

pytestmark = pytest.mark.gpu
MIB = 1 << 20


@pytest.fixture
def cupy(torch):
    import cupy

    pagepool.cupy.install()
    assert (cupy.ones(MIB, "f") + 1).max() == 2
    return cupy


def test_both_libraries_share_one_pool(torch, cupy):
    allocated, live = torch.cuda.memory_allocated(), pagepool.stats().live
    array = cupy.full(50 * MIB, 3, "f")
    assert (pagepool.stats().live - live, torch.cuda.memory_allocated()) == (200 * MIB, allocated)
    tensor = torch.from_dlpack(array)
    del array
    tensor.record_stream(torch.cuda.Stream())
    assert tensor[-1] == 3
    del tensor
    made = pagepool.stats().driver_allocations
    torch.empty(49 * MIB, device="cuda")
    assert pagepool.stats().driver_allocations == made


def test_running_out_raises_cupys_error_after_collecting_cycles(cupy):
    pagepool.shared_pool().set_limit(pagepool.stats().reserved + 256 * MIB)
    cycle = [cupy.empty(200 * MIB, "B")]
    cycle.append(cycle)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="Raise `limit`"):
        cupy.empty(200 * MIB, "B")
    del cycle
    assert cupy.empty(200 * MIB, "B").size == 200 * MIB


def test_memory_of_a_stalled_and_destroyed_stream_waits_for_it(torch, cupy, stall):
    copy, stream = cupy.zeros(32 * MIB, "f"), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        values = cupy.ones(32 * MIB, "f")
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stall()
        copy.data.copy_from_device_async(values.data, values.nbytes)
        del values
    del stream
    # It may well get the same handle.
    with cupy.cuda.Stream(non_blocking=True):
        cupy.empty(32 * MIB, "f").fill(2)
    cupy.cuda.Device().synchronize()
    assert copy.max() == 1


def test_short_lived_streams_and_threads_strand_nothing(cupy):
    sums = []

    def work(stream):
        with stream:
            sums.append(int(cupy.ones(16 * MIB, "i").sum()))

    before = pagepool.stats()
    for _ in range(40):
        work(cupy.cuda.Stream())
        thread = threading.Thread(target=work, args=[cupy.cuda.Stream.ptds])
        thread.start()
        thread.join()
    assert sums == [16 * MIB] * 80 and pagepool.stats().live == before.live
    assert pagepool.stats().peak_reserved <= before.reserved + 256 * MIB


@pytest.mark.parametrize("scoped", [True, False])
def test_a_graph_keeps_its_memory(cupy, scoped):
    pool, values = pagepool.shared_pool(), cupy.ones(4 * MIB, "f")
    memory, stream = pool.graph_memory(), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    scope = memory.capture(stream.ptr) if scoped else contextlib.nullcontext()
    with stream, scope:
        stream.begin_capture()
        result = (values + 1) + 1
        graph = stream.end_capture()
    pool.trim()
    junk = [cupy.full(4 * MIB, -1, "f") for _ in range(4)]
    graph.launch()
    assert (result == 3).all() and all((each == -1).all() for each in junk)
    assert pool.stats().kept_for_graphs == 16 * MIB
    memory.release()
    del graph
    pool.trim()
    assert pool.stats().kept_for_graphs == 0


def test_the_default_pool_answers_as_cupys_own_does(python, pagepool_run):
    code = """
        import cupy
        def fits(mib):
            try:
                return cupy.empty(mib << 20, "B") is not None
            except cupy.cuda.memory.OutOfMemoryError:
                return False
        pool = cupy.get_default_memory_pool()
        print(pool.get_limit(), fits(200), fits(300), isinstance(pool, cupy.cuda.MemoryPool))
        pool.set_limit(size=500 << 20)
        small, large = cupy.empty(100, "f"), cupy.empty(100 << 20, "B")
        print(pool.used_bytes(), pool.get_limit(), fits(300), fits(450))
        del large
        print(pool.used_bytes(), pool.free_bytes() >= 100 << 20, pool.total_bytes() > 100 << 20)
        cupy.cuda.set_allocator(pool.malloc)
        del small
        pool.free_all_blocks()
        print(pool.used_bytes(), pool.total_bytes(), fits(450))
    """
    limit = {"CUPY_GPU_MEMORY_LIMIT": str(256 * MIB)}
    assert pagepool_run(code, **limit).stdout == python(code, **limit).stdout


def test_an_array_crosses_to_another_process_by_the_runtimes_handles(pagepool_run):
    pagepool_run("""
        import multiprocessing, cupy, pagepool

        def double(handle, count):
            address = cupy.cuda.runtime.ipcOpenMemHandle(handle)
            memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 4 * count, None), 0)
            cupy.ndarray(count, "i", memory)[:] *= 2
            cupy.cuda.runtime.ipcCloseMemHandle(address)

        if __name__ == "__main__":
            before, array = cupy.zeros(1 << 20), cupy.arange(80 << 20, dtype="i")
            cupy.cuda.Device().synchronize()
            assert pagepool.stats().registered == 0
            shared = cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr), len(array)
            other = multiprocessing.get_context("spawn").Process(target=double, args=shared)
            other.start(), other.join()
            assert (array == 2 * cupy.arange(len(array), dtype="i")).all() and not before.any()
    """)


def test_arrays_in_a_region_outlast_a_pause(pagepool_run):
    pagepool_run(
        """
        import cupy, pagepool, pytest
        with pagepool.region("arrays"):
            array = cupy.arange(1 << 26)
        pagepool.pause("arrays")
        assert pagepool.stats().reserved == 0
        with pagepool.region("arrays"), pytest.raises(pagepool.PausedError):
            cupy.empty(1)
        pagepool.resume("arrays")
        assert (array == cupy.arange(1 << 26)).all()
        """
    )
