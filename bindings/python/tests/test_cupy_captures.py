"""The notices that CuPy's captures give a pool, with streams that only pretend to capture."""

import threading
import types

import pytest

import pagepool
from pagepool import _cupy_streams
from pagepool._native import library


@pytest.fixture
def pool():
    return pagepool.Pool.simulated(1 << 30)


@pytest.fixture
def cuda(pool):
    running, destroyed = set(), []

    class Base:
        def __init__(self, ptr):
            self.ptr, self.device_id = ptr, 0

        def begin_capture(self, mode=None):
            if self.is_capturing():
                raise RuntimeError("capturing already")
            running.add(self.ptr)

        def end_capture(self, failure=None):
            if failure != "wrong thread":
                running.discard(self.ptr)
            if failure:
                raise RuntimeError(failure)
            return "graph"

        def is_capturing(self):
            return self.ptr in running

    class Stream(Base):
        def __del__(self):
            destroyed.append((self.ptr, self.is_capturing()))

    class ExternalStream(Base):
        pass

    cuda = types.SimpleNamespace(Stream=Stream, ExternalStream=ExternalStream, destroyed=destroyed)
    _cupy_streams.watch(cuda, lambda device: pool)
    return cuda


def is_expected(pool):
    try:
        library.pagepool_expect_capture(pool._handle, False)
    except pagepool.Error:
        return False
    library.pagepool_expect_capture(pool._handle, True)
    return True


def test_a_notice_lasts_as_long_as_the_capture(cuda, pool):
    stream = cuda.Stream(16)
    stream.begin_capture(mode=2)
    with pytest.raises(RuntimeError, match="already"):
        cuda.ExternalStream(16).begin_capture()
    with pytest.raises(RuntimeError, match="wrong thread"):
        stream.end_capture("wrong thread")
    assert is_expected(pool)
    assert cuda.ExternalStream(16).end_capture() == "graph" and not is_expected(pool)

    stream.begin_capture()
    with pytest.raises(RuntimeError, match="broken"):
        stream.end_capture("broken")
    assert not is_expected(pool)


@pytest.mark.parametrize(("kind", "destroyed"), [("Stream", [(16, False)]), ("ExternalStream", [])])
def test_a_notice_goes_with_its_stream(cuda, pool, kind, destroyed):
    stream = getattr(cuda, kind)(16)
    stream.begin_capture()
    cuda.ExternalStream(16)
    assert is_expected(pool)
    del stream
    assert not is_expected(pool) and cuda.destroyed == destroyed


def test_a_notice_for_the_per_thread_stream_goes_with_its_thread(cuda, pool):
    stream, seen = cuda.Stream(2), []
    thread = threading.Thread(
        target=lambda: seen.append(stream.begin_capture() or is_expected(pool))
    )
    thread.start()
    thread.join()
    assert seen == [True] and not is_expected(pool)


def test_cupys_own_classes_are_wrapped(python):
    code = """
        import cupy, pagepool
        pool, notices = pagepool.Pool.simulated(1 << 30), []
        pagepool._shared.shared_pool = lambda device: pool
        pagepool._native.library.pagepool_expect_capture = lambda _, on: notices.append(on)
        pagepool.cupy.install()
        cupy.cuda.Stream.null.device_id = 0
        for stream in (cupy.cuda.Stream.null, cupy.cuda.ExternalStream(0, 0)):
            try:
                stream.begin_capture()
            except RuntimeError as error:
                print("legacy" in str(error), notices)
    """
    assert python(code).stdout == "True [True, False]\nTrue [True, False, True, False]\n"
