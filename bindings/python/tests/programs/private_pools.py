"""`MemPool`, graphs and graph trees, beside ordinary tensors."""

import ctypes
import threading

import torch
from support import (
    IS_POOLED,
    MIB,
    churn,
    clean,
    driver,
    failure,
    figure,
    filled,
    limit_to,
    main,
    pool_stats,
    take,
    values,
)


def a_mem_pool_keeps_its_memory_apart():
    pool, ordinary = torch.cuda.MemPool(), filled(20, 1)
    with torch.cuda.use_mem_pool(pool):
        inside = filled(40, 2)
        thread = threading.Thread(target=take, args=[60])
        thread.start(), thread.join()
    address, found = inside.data_ptr(), [figure("allocated_bytes.all.current"), pool.use_count()]
    found += [[segment["total_size"] for segment in pool.snapshot()], values(inside)]
    assert not IS_POOLED or pool_stats().live == 20 * MIB
    del inside
    junk = churn()
    with torch.cuda.use_mem_pool(pool):
        found.append(take(40).data_ptr() == address)
    del junk
    before = figure("reserved_bytes.all.current")
    del pool
    found += [before - figure("reserved_bytes.all.current"), values(ordinary)]
    return [*found, figure("allocated_bytes.all.current")]


def a_mem_pool_takes_a_custom_allocator():
    calls, pointer, size = [], ctypes.c_void_p, ctypes.c_size_t

    @ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)
    def allocate(count, device, stream):
        driver("cuMemAlloc_v2", ctypes.byref(address := pointer()), size(count))
        calls.append(count // MIB)
        return address.value

    @ctypes.CFUNCTYPE(None, pointer, size, ctypes.c_int, pointer)
    def free(address, count, device, stream):
        driver("cuMemFree_v2", pointer(address))
        calls.append("free")

    take(1)
    functions = [ctypes.cast(function, pointer).value for function in (allocate, free)]
    custom = torch._C._cuda_customAllocator(*functions)
    pool = torch.cuda.MemPool(custom)
    with torch.cuda.use_mem_pool(pool):
        found = values(filled(30, 7))
    del pool
    return [found, calls]


def a_mem_pool_lends_its_memory():
    limit_to(100)
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = take(80).data_ptr()
    return [take(60).data_ptr() == address, torch.cuda.memory_stats()["num_ooms"]]


def peaks_are_those_of_both_together():
    take(200)
    clean()
    pool, ordinary = torch.cuda.MemPool(), take(40)
    with torch.cuda.use_mem_pool(pool):
        inside = take(120)
    found = [figure("allocated_bytes.all.peak"), figure("reserved_bytes.all.peak") < 220]
    del ordinary
    take(100)
    del inside
    found += [figure("allocated_bytes.all.peak"), figure("reserved_bytes.all.peak") >= 220]
    found += [figure("allocated_bytes.all.freed"), torch.accelerator.max_memory_allocated()]
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    with torch.cuda.use_mem_pool(pool):
        take(20)
    return [*found, figure("allocated_bytes.all.peak"), figure("allocated_bytes.all.allocated")]


def one_limit_covers_both():
    limit_to(256)
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *facts: seen.append(facts))
    take(200)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = take(200)
        assert seen == []
        assert "private pool" in failure(lambda: take(100), torch.OutOfMemoryError)
    assert "MemPools have 200 MiB" in failure(lambda: take(100), torch.OutOfMemoryError)
    assert len(seen) == torch.cuda.memory_stats()["num_ooms"] == 2
    del inside, pool
    take(250)

    # A graph's memory outlasts the graph, until somebody needs it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        take(200)
    del graph
    take(200)
    assert figure("reserved_bytes.all.peak") <= 256
    assert torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1] > 255 * MIB
    torch.cuda.set_per_process_memory_fraction(1.0)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        take(400)


def record_stream_holds_a_mem_pools_tensor():
    pool, side = torch.cuda.MemPool(), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool):
        inside = take(20)
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
        inside[:8].copy_(inside[8:16])
    inside.record_stream(side)
    del inside
    return [figure("allocated_bytes.all.current"), figure("active_bytes.all.current")]


def a_mem_pool_reuses_what_record_stream_has_held():
    pool, side = torch.cuda.MemPool(), torch.cuda.Stream()
    for _ in range(8):
        with torch.cuda.use_mem_pool(pool):
            take(20).record_stream(side)
        torch.cuda.synchronize()
        take(1)
    return [len(pool.snapshot()), figure("active_bytes.all.current")]


def a_checkpoint_brings_tensors_back():
    graph, source = torch.cuda.CUDAGraph(), filled(20, 3)
    with torch.cuda.graph(graph):
        result = take(20).copy_(source)
    state, address = torch._C._cuda_getCheckpointState(0, graph.pool()), result.data_ptr()
    with_result = figure("allocated_bytes.all.current")
    del result
    found = [with_result - figure("allocated_bytes.all.current")]

    storage = torch._C._construct_storage_from_data_pointer(address, source.device, 20 * MIB)
    torch._C._cuda_setCheckpointPoolState(0, state, [], [storage._cdata])
    found += [torch._C._has_Standard_Deleter(storage._cdata)]
    found += [torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {address})]
    found += [with_result - figure("allocated_bytes.all.current")]
    graph.replay()
    found += [values(torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage))]
    del storage
    return [*found, with_result - figure("allocated_bytes.all.current")]


def a_checkpoint_frees_and_splits_blocks_at_once():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensors = [take(2).copy_(take(2)) for _ in range(5)]
        del tensors[::2]
    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    at_checkpoint = figure("allocated_bytes.all.current")
    tensors.clear()
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    found = [figure("allocated_bytes.all.current") - at_checkpoint]
    return [*found, figure("inactive_split_bytes.large_pool.current")]


def a_graph_keeps_the_tensors_of_side_streams_that_it_uses():
    stream, graph, weights = torch.cuda.Stream(), torch.cuda.CUDAGraph(), take(8)
    with torch.cuda.stream(stream):
        workspace, unused, result = filled(8, 5), take(30), take(8)
    with torch.cuda.graph(graph, stream=stream):
        result.copy_(workspace)
    with torch.cuda.graph(never_launched := torch.cuda.CUDAGraph()):
        result.copy_(weights)
    del workspace, unused, weights
    assert pool_stats().kept_for_graphs == 8 * MIB
    del never_launched
    junk = churn()
    graph.replay()
    assert values(result) == [5] and values(junk[0]) == [99]
    del graph
    clean()
    assert pool_stats().kept_for_graphs == 0


def a_deleted_graphs_memory_serves_beside_another_librarys_capture():
    limit_to(300)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        take(200)
    del graph
    driver("cuStreamCreate", ctypes.byref(theirs := ctypes.c_void_p()), 1)
    driver("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(2)))
    driver("cuStreamBeginCapture_v2", theirs, 2)
    take(200)
    driver("cuStreamEndCapture", theirs, ctypes.byref(ctypes.c_void_p()))


def a_branch_is_part_of_its_graph():
    """It makes the calls of `torch.cond`, which ends and begins the pool around a child capture."""
    pool, graph, older = torch.cuda.graph_pool_handle(), torch.cuda.CUDAGraph(), take(30)
    driver("cuStreamCreate", ctypes.byref(child := ctypes.c_void_p()), 1)

    def begin_again():
        torch._C._cuda_endAllocateToPool(0, pool)
        assert pool_stats().open_captures == 1
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)

    with torch.cuda.graph(graph, pool, capture_error_mode="relaxed"):
        begin_again()
        driver("cuStreamBeginCapture_v2", child, 2)
        with torch.cuda.stream(torch.cuda.ExternalStream(child.value)):
            take(4).copy_(older[: 4 * MIB])
            del older
        driver("cuStreamEndCapture", child, ctypes.byref(branch := ctypes.c_void_p()))
        driver("cuStreamDestroy_v2", child)
        begin_again()
        take(4).copy_(take(4))
    assert (pool_stats().open_captures, pool_stats().kept_for_graphs) == (0, 30 * MIB)
    churn()
    del graph
    # A real branch's graph goes with the outer one.
    driver("cuGraphDestroy", branch)
    torch._C._cuda_releasePool(0, pool), torch._C._cuda_releasePool(0, pool)
    clean()
    assert pool_stats().kept_for_graphs == 0 and figure("reserved_bytes.all.current") <= 2


def a_graph_keeps_what_an_external_stream_drops_after_joining():
    graph, result = torch.cuda.CUDAGraph(), take(30)
    driver("cuStreamCreate", ctypes.byref(handle := ctypes.c_void_p()), 1)
    external = torch.cuda.ExternalStream(handle.value)
    with torch.cuda.stream(external):
        older = filled(30, 5)
    with torch.cuda.graph(graph):
        external.wait_stream(origin := torch.cuda.current_stream())
        with torch.cuda.stream(external):
            result.copy_(older)
            del older
        origin.wait_stream(external)
    assert pool_stats().kept_for_graphs == 30 * MIB
    junk = churn()
    graph.replay()
    assert values(result) == [5] and values(junk[0]) == [99]


def a_graph_replays_after_churn():
    graph, source = torch.cuda.CUDAGraph(), filled(20, 1)
    with torch.cuda.graph(graph):
        result = take(20).copy_(take(20).copy_(source))
    junk = churn()
    source.copy_(filled(20, 4))
    graph.replay()
    found = [values(result), values(junk[0])]
    del graph, result, junk, source
    clean()
    return [*found, figure("reserved_bytes.all.current") <= 2]


if __name__ == "__main__":
    main(globals())
