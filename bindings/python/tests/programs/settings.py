"""PyTorch's settings, and the state of a thread."""

import ctypes
import os
import struct
import threading
import warnings

import torch
from support import IS_POOLED, MIB, driver, failure, figure, filled, main, pool_stats, take, values


def change_settings(text):
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (setter or torch._C._cuda_cudaCachingAllocator_set_allocator_settings)(text)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if "pagepool" in str(each.message)]


def a_backend_in_the_settings_does_no_harm():
    found = []
    told = warnings_of(lambda: found.append(values(filled(3, 1))))
    assert len(told) == IS_POOLED and all("setting of backend applies only" in t for t in told)
    change_settings(os.environ["PYTORCH_CUDA_ALLOC_CONF"])
    return [*found, figure("allocated_bytes.all.current")]


def each_setting_without_its_effect_warns_once():
    # Scripts set the variable after their imports.
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = (
        "max_split_size_mb:128, roundup_power2_divisions:[256:1,>:4],pinned_num_register_threads:2"
    )
    [told] = warnings_of(torch.cuda.init)
    assert "setting of max_split_size_mb and roundup_power2_divisions applies only" in told
    assert torch.cuda.memory_stats()["max_split_size"] == 128 * MIB
    [told] = warnings_of(lambda: change_settings("garbage_collection_threshold:0.5"))
    assert "garbage_collection_threshold" in told
    assert warnings_of(lambda: change_settings("garbage_collection_threshold:0.6")) == []
    assert "nonsense" in failure(lambda: change_settings("nonsense:1"))
    assert torch.cuda.get_allocator_backend() == "pagepool"


def the_fraction_in_the_settings_binds():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "per_process_memory_fraction:0.0625"
    assert warnings_of(torch.cuda.init) == []
    allowed = torch.cuda.mem_get_info()[1] / 16 / MIB
    take(allowed / 2)
    failure(lambda: take(allowed + 4), torch.OutOfMemoryError)
    return round(torch.cuda.get_per_process_memory_fraction(), 4)


def another_librarys_pool_leaves_the_current_device_alone():
    take(1)
    __import__("pagepool").shared_pool(1).allocate(MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.current_device() == 0 and torch.cuda.memory_reserved(1) >= MIB


def the_c_interface_finds_tensors_by_address():
    from pagepool import shared_pool

    tensor, pool, side = take(3), shared_pool(), torch.cuda.Stream()
    address, found = tensor.data_ptr(), ctypes.create_string_buffer(32)
    library = ctypes.CDLL("libpagepool.so")
    library.pagepool_find_shared.restype = ctypes.c_void_p

    def look_up():
        pointers = map(ctypes.c_void_p, [library.pagepool_find_shared(0), address + 5])
        assert library.pagepool_lookup(*pointers, found, ctypes.c_size_t(32)) == 0
        base, size, _, _, _, is_live = struct.unpack("PNiiii", found)
        return (base, size) if is_live else None

    assert look_up() == (address, 3 * MIB)
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
        tensor[:8].copy_(tensor[8:16])
    pool.use_on(address, side.cuda_stream)
    assert "no live buffer" in failure(lambda: pool.use_on(address + 512, side.cuda_stream))
    del tensor
    assert look_up() is None and pool.stats().pending >= 3 * MIB


def is_known_to_the_driver(address):
    start, size = ctypes.c_uint64(), ctypes.c_size_t()
    ask = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    return ask(ctypes.byref(start), ctypes.byref(size), ctypes.c_uint64(address)) == 0


def without_caching_a_free_reaches_the_driver():
    tensor = filled(3, 1)
    tensor.record_stream(torch.cuda.Stream())
    address, found = tensor.data_ptr(), values(tensor)
    assert is_known_to_the_driver(address)
    del tensor
    return [found, is_known_to_the_driver(address), torch.cuda.memory_reserved()]


def caching_can_be_turned_off_and_on():
    pool, cached = torch.cuda.MemPool(), filled(3, 1)
    with torch.cuda.use_mem_pool(pool):
        inside = take(20)
    torch.cuda.caching_allocator_enable(False)
    uncached = filled(3, 2)
    addresses = [each.data_ptr() for each in (cached, inside, uncached)]
    del cached, inside
    torch.cuda.caching_allocator_enable(True)
    found = values(uncached)
    del uncached
    kept = take(5)
    assert not IS_POOLED or pool_stats().live == len(kept)
    return [found, list(map(is_known_to_the_driver, addresses[1:]))]


def a_thread_keeps_its_green_context_or_gets_the_primary_one():
    def current():
        driver("cuCtxGetCurrent", ctypes.byref(context := ctypes.c_void_p()))
        return context.value

    def allocate_in(context):
        driver("cuCtxSetCurrent", ctypes.c_void_p(context))
        torch.cuda.caching_allocator_delete(
            torch._C._cuda_cudaCachingAllocator_raw_alloc(MIB << 6, 0)
        )
        found.append(current() == (context or primary))
        driver("cuCtxSetCurrent", None)

    take(1)
    primary, found = current(), []
    resource = ctypes.create_string_buffer(1024)
    description, green, context = (ctypes.c_void_p() for _ in range(3))
    driver("cuDeviceGetDevResource", 0, resource, 1)
    part, parts = ctypes.create_string_buffer(1024), ctypes.c_uint(1)
    driver("cuDevSmResourceSplitByCount", part, ctypes.byref(parts), resource, None, 0, 8)
    driver("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
    driver("cuGreenCtxCreate", ctypes.byref(green), description, 0, 1)
    driver("cuCtxFromGreenCtx", ctypes.byref(context), green)
    for each in (None, context.value):
        thread = threading.Thread(target=allocate_in, args=[each])
        thread.start(), thread.join()
    assert found == [True, True]


if __name__ == "__main__":
    main(globals())
