"""The real CuPy on a simulated pool."""

import pytest


def test_cupy_gets_the_allocator(pagepool_run):
    code = "import cupy; print(cupy.cuda.get_allocator().__module__)"
    assert pagepool_run(code).stdout == "pagepool.cupy\n"


SIMULATED_CUPY = """
        import gc, signal, types, cupy, pagepool
        pool, stream = pagepool.Pool.simulated(1 << 30), cupy.cuda.Stream.null
        pagepool.cupy._shared.shared_pool = lambda device: pool
        cuda = types.SimpleNamespace(**vars(cupy.cuda))
        cuda.runtime = types.SimpleNamespace(getDevice=int)
        cuda.get_current_stream = {0: stream}.get
        earlier = types.SimpleNamespace(limit=0, used_bytes=int, free_bytes=int, free_all_blocks=id)
        earlier.get_limit = lambda: earlier.limit
        earlier.set_limit = lambda size, fraction: setattr(earlier, "limit", size)
        allocator = pagepool.cupy._Allocator(cuda, earlier)
        allocate = allocator.allocate
"""


def test_cupys_memory_outlives_the_finalisers_of_its_cycle(python):
    code = """
        shelf = []
        class Lease:
            def __init__(self, memory):
                self.memory, self.cycle = memory, self
            def __del__(self):
                shelf.append(self.memory)
        Lease(allocate(512))
        gc.collect()
        print(len(shelf), pool.stats().live)
        shelf.clear()
        gc.collect()
        print(pool.stats().live)
    """
    assert python(SIMULATED_CUPY + code).stdout == "1 512\n0\n"


def test_cupys_drops_free_the_memory_and_swallow_no_interrupt(python):
    code = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(20):
            pointers = [allocate(512) for _ in range(2000)]
            assert pool.stats().live == 2000 * 512
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002)
                del pointers
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    pass
                (lambda: None)()
            except KeyboardInterrupt:
                print(end="!")
    """
    result = python(SIMULATED_CUPY + code)
    assert (result.stdout, result.stderr) == ("!" * 20, "")


def test_cupys_drops_leave_an_exception_alone_and_are_quiet_in_a_child_and_at_the_exit(python):
    code = """
        import os, sys
        try:
            [allocate(512), 1 / 0]
        except ZeroDivisionError:
            print(pool.stats().live, flush=True)
        kept = allocate(512)
        if os.fork() == 0:
            del kept
            sys.exit()
        print(os.wait()[1], pool.stats().live)
    """
    result = python(SIMULATED_CUPY + code)
    assert (result.stdout, result.stderr) == ("0\n0 512\n", "")


def test_an_arrays_label_is_the_line_that_asked_for_it(python):
    code = """
        import sys
        kept, line = allocate(512), sys._getframe().f_lineno
        print([buffer.label for buffer in pool.live_buffers()] == [f"{__file__}:{line}"])
    """
    assert python(SIMULATED_CUPY + code, PAGEPOOL_CONF="track_buffers=true").stdout == "True\n"


def test_the_default_pool_counts_limits_and_trims_cupys_arrays(python):
    code = """
        pagepool._shared.existing_pool = lambda device: pool
        fake = types.SimpleNamespace(cuda=cuda, get_default_memory_pool=lambda: earlier)
        pagepool._cupy_pool.replace_default_pool(fake, allocator)
        default, another_librarys = fake._default_memory_pool, pool.allocate(3000)
        small, large = default.malloc(100), allocate(8 << 20)
        print(default.used_bytes() - (8 << 20))
        default.set_limit(10 << 20)
        try:
            allocate(4 << 20)
        except cupy.cuda.memory.OutOfMemoryError as error:
            print("limit set to: 10,485,760" in str(error), default.get_limit())
        del large
        allocate(4 << 20)
        print(default.used_bytes(), default.free_bytes() >= 8 << 20)
        default.free_all_blocks()
        print(default.total_bytes() <= 2 << 20)
        for _ in range(2):
            with cupy.cuda.MemoryHook():
                default.n_free_blocks()
    """
    result = python(SIMULATED_CUPY + code, launcher=["-W", "always"])
    assert result.stdout == "512\nTrue 10485760\n512 True\nTrue\n"
    assert [result.stderr.count(words) for words in ("memory hooks", "free blocks")] == [1, 1]


@pytest.mark.parametrize(
    ("has_path", "source", "warnings"), [(1, "arena", 0), (0, "arena", 1), (0, "direct", 0)]
)
def test_a_device_that_cannot_be_a_peer_still_serves(python, stand_in, has_path, source, warnings):
    code = f"""
        import pagepool, types
        runtime = types.SimpleNamespace(deviceCanAccessPeer=lambda *_: {has_path})
        allocator = pagepool.cupy._Allocator(types.SimpleNamespace(runtime=runtime), None)
        print([allocator.pool_of(device).allocate(512) > 0 for device in (0, 1, 1)])
    """
    result = python(code, launcher=["-W", "always"], **stand_in, PAGEPOOL_CONF=f"source={source}")
    assert result.stdout == "[True, True, True]\n"
    assert result.stderr.count("cannot copy between device 1 and device 0") == warnings
