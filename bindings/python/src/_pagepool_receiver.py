"""Lets a process receive pagepool's CUDA tensors, whichever allocator it has.

PyTorch calls `watch` as it is imported, wherever this package is installed. So this stands apart
from `pagepool`, which is imported only when such a tensor arrives.
"""

import codecs
import functools
from typing import Any, SupportsIndex

# How pagepool's handles begin.
MARK = b"\x7fpagepool"

# A pickled handle is text in an encoding of this name. Where pagepool is not installed, no code of
# ours can run, and PyTorch has no error that would repeat a message. Python's error for an unknown
# encoding does. The pickle names nothing of ours, so restricted unpicklers let it through.
ENCODING = (
    "pagepool has sent this CUDA tensor; to receive it, pip install pagepool for this process too, "
    "and import it"
)


class Handle(bytes):
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The older protocols write any bytes by this call, so `torch.load` allows it.
        return codecs.encode if int(protocol) < 3 else bytes, (self.decode("latin-1"), ENCODING)


def _encode(text: str, errors: str = "strict") -> tuple[bytes, int]:
    return Handle(text.encode("latin-1", errors)), len(text)


@codecs.register
def _find_encoding(name: str) -> codecs.CodecInfo | None:
    # Python has changed the spaces and the punctuation.
    is_ours = [*filter(str.isalpha, name)] == [*filter(str.isalpha, ENCODING.lower())]
    return codecs.CodecInfo(_encode, codecs.latin_1_decode, name=name) if is_ours else None


@functools.cache
def watch() -> None:
    """Every route by which a CUDA tensor arrives ends in `_new_shared_cuda`."""
    import torch

    original = torch.UntypedStorage._new_shared_cuda

    def new_shared_cuda(*arguments: Any) -> Any:
        if (
            len(arguments) == 8
            and isinstance(arguments[1], bytes)
            and arguments[1].startswith(MARK)
        ):
            from pagepool._torch import ipc

            return ipc.receive(original, *arguments)
        return original(*arguments)

    setattr(torch.UntypedStorage, "_new_shared_cuda", staticmethod(new_shared_cuda))  # noqa: B010
