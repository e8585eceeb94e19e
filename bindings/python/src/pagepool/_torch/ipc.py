"""Sends and receives the pools' tensors, by any of PyTorch's routes.

PyTorch's sender keeps a tensor until the receiver has zeroed a counter in shared memory. A
*receipt* names that counter, so that the sender can zero it for a receiver that is killed.
"""

import contextlib
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

import _pagepool_receiver
from _pagepool_receiver import MARK, Handle
from pagepool._errors import Error, UnavailableError
from pagepool._native import Import

# `ipc.h` has both: what comes before a receipt and a ticket, and the layout of a receipt.
WITH_RECEIPT, RECEIPT = b"\x7freceipt", struct.Struct("<I60s")

# The size of the driver's handles.
HANDLE_BYTES = 64


def watch() -> None:
    _pagepool_receiver.watch()
    original: Any = torch.UntypedStorage._share_cuda_

    def share_cuda(storage: torch.UntypedStorage) -> Any:
        device, handle, *rest = original(storage)
        return device, Handle(handle) if (handle or b"").startswith(MARK) else handle, *rest

    setattr(torch.UntypedStorage, "_share_cuda_", share_cuda)  # noqa: B010


def receive(
    original: Callable[..., Any],
    device: int,
    ticket: bytes,
    size: int,
    offset: int,
    counters: bytes,
    counter: int,
    event: bytes,
    must_wait: bool,
) -> Any:
    """In place of `original`, which is PyTorch's `_new_shared_cuda`."""
    receipt = RECEIPT.pack(counter, counters)
    with _given_back_on_failure(counters, counter):
        must_wait = must_wait and not _has_passed(device, ticket, event, receipt)
        if torch.cuda.get_allocator_backend() == "pagepool":
            # The class zeroes the counter itself, once the work on every stream has passed.
            handle = WITH_RECEIPT + receipt + ticket
            return original(device, handle, size, offset, b"", 0, event, must_wait)
        # PyTorch's allocator takes this for the driver's handle, and a hook opens it.
        arguments = device, ticket[:HANDLE_BYTES], size, offset, counters, counter, event, must_wait
        return _with_receipt(device, ticket, receipt, lambda: original(*arguments))


@contextlib.contextmanager
def _given_back_on_failure(counters: bytes, counter: int) -> Iterator[None]:
    """There is then no storage whose drop would tell the sender to free the memory."""
    try:
        try:
            yield
        except Error as error:
            raise UnavailableError(f"pagepool cannot receive a CUDA tensor: {error}") from None
    except RuntimeError:
        torch.UntypedStorage._release_ipc_counter_cuda(counters, counter)
        raise


def _has_passed(device: int, ticket: bytes, event: bytes, receipt: bytes) -> bool:
    event = event.ljust(HANDLE_BYTES, b"\0")[:HANDLE_BYTES]
    return Import.await_event(device, ticket, event, receipt)


def _with_receipt(device: int, ticket: bytes, receipt: bytes, make: Callable[[], Any]) -> Any:
    """Keeps the ticket open for as long as the storage that another allocator makes of it."""
    opened = Import(device, ticket, receipt)
    try:
        storage = make()
    except RuntimeError as error:
        opened.close()
        remedy = "call pagepool.torch.install() here too, or start with `python -m pagepool run`"
        raise UnavailableError(f"{remedy}. PyTorch's allocator has said: {error}") from None
    weakref.finalize(storage, opened.close).atexit = False
    return storage
