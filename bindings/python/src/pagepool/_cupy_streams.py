"""Tells the pools what happens to CuPy's streams: captures, and destruction."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pagepool import _shared
from pagepool._errors import Error
from pagepool._native import library
from pagepool._pool import Pool

# Lower handles name the legacy default stream, and higher ones real streams.
PER_THREAD_STREAM = 2


def is_borrowed(cuda: Any, stream: Any) -> bool:
    """Whether it is another library's stream, which may be destroyed without a word to CuPy."""
    return stream.ptr > PER_THREAD_STREAM and (
        not isinstance(stream, cuda.Stream)
        or getattr(stream, "_foreign_stream_ref", None) is not None
    )


def watch(cuda: Any, pool_of: Callable[[int], Pool]) -> None:
    """Wraps methods of the stream classes in `cupy.cuda`. Call it once."""
    captures = _Captures(cuda, pool_of)
    # CuPy 14 deprecates `ExternalStream`, so a later one may not have it.
    for stream_class in filter(None, [cuda.Stream, getattr(cuda, "ExternalStream", None)]):
        _wrap(stream_class, "begin_capture", captures.begin)
        _wrap(stream_class, "end_capture", captures.end)
        _clean_up_before_destruction(cuda, stream_class, captures)


def _wrap(stream_class: Any, name: str, around: Callable[..., Any]) -> None:
    method = getattr(stream_class, name)

    @functools.wraps(method)
    def wrapper(stream: Any, *arguments: Any, **keywords: Any) -> Any:
        return around(stream, functools.partial(method, stream, *arguments, **keywords))

    setattr(stream_class, name, wrapper)


class _Notice:
    """Keeps a pool from calls that would break a capture, until it is withdrawn or dropped."""

    def __init__(self, pool: Pool, stream: Any) -> None:
        library.pagepool_expect_capture(pool._handle, True)
        self.stream_id = id(stream)
        self.withdraw = weakref.finalize(self, self._take_back, pool)
        self.withdraw.atexit = False

    @staticmethod
    def _take_back(pool: Pool) -> None:
        # It fails only once the device is lost, as in a forked child.
        with contextlib.suppress(Error):
            library.pagepool_expect_capture(pool._handle, False)


class _Captures:
    """A notice for each running capture. Several objects may wrap a stream, so handles are keys."""

    def __init__(self, cuda: Any, pool_of: Callable[[int], Pool]) -> None:
        self.cuda, self.pool_of = cuda, pool_of
        self.of_process: dict[int, _Notice] = {}
        self.of_thread = threading.local()

    def notices(self, stream: Any) -> dict[int, _Notice]:
        if stream.ptr != PER_THREAD_STREAM:
            return self.of_process
        # This stream ends with its thread, and so does its notice.
        notices: dict[int, _Notice] = vars(self.of_thread).setdefault("notices", {})
        return notices

    def begin(self, stream: Any, begin_capture: Callable[[], None]) -> None:
        device = stream.device_id if stream.device_id >= 0 else self.cuda.runtime.getDevice()
        notice = _Notice(self.pool_of(device), stream)
        try:
            begin_capture()
        except BaseException:
            notice.withdraw()
            raise
        # An earlier capture may have been ended behind CuPy's back.
        self.forget(stream)
        self.notices(stream)[stream.ptr] = notice

    def end(self, stream: Any, end_capture: Callable[[], Any]) -> Any:
        try:
            graph = end_capture()
        except BaseException:
            # Most failures end the capture too, but not a call from the wrong thread.
            if not _is_capturing(stream):
                self.forget(stream)
            raise
        self.forget(stream)
        return graph

    def abandon(self, stream: Any) -> None:
        """For an object that is being dropped, and may have begun a capture."""
        notice = self.notices(stream).get(stream.ptr)
        if notice is None or notice.stream_id != id(stream):
            return
        if stream.ptr > PER_THREAD_STREAM and not is_borrowed(self.cuda, stream):
            # Nobody else can end it now, and a stream that is capturing cannot be retired.
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
        self.forget(stream)

    def forget(self, stream: Any) -> None:
        if notice := self.notices(stream).pop(stream.ptr, None):
            notice.withdraw()


def _is_capturing(stream: Any) -> bool:
    try:
        return bool(stream.is_capturing())
    except RuntimeError:
        # The capture is broken already, so there is nothing left to protect.
        return False


def _clean_up_before_destruction(cuda: Any, stream_class: Any, captures: _Captures) -> None:
    """CuPy destroys its own stream with the object, while the pool may still need a fence on it."""
    destroy = getattr(stream_class, "__del__", lambda _: None)

    def clean_up_and_destroy(stream: Any, is_finalizing: Any = sys.is_finalizing) -> None:
        # An object whose constructor failed may have no handle.
        if not is_finalizing() and getattr(stream, "ptr", 0) >= PER_THREAD_STREAM:
            captures.abandon(stream)
            if stream.ptr > PER_THREAD_STREAM and not is_borrowed(cuda, stream):
                try:
                    if pool := _shared.existing_pool(stream.device_id):
                        pool.retire_stream(stream.ptr)
                except Error:
                    # The pool still has the handle, so the stream has to stay.
                    return
        destroy(stream)

    stream_class.__del__ = clean_up_and_destroy
