"""Regions: names for some of the memory, on whichever device it is."""

import contextlib
import dataclasses
import gc
import threading
from collections.abc import Callable, Iterator, Sequence

from pagepool._native import RawRegion

MAX_REGIONS = 255
# pagepool's own regions. The first counts as part of the rest, as the program put it in no region.
OPTIMIZER_STATE = "pagepool: optimizer state"
# All graphs share these, and so they are never left paused.
GRAPH_SEEDS = "pagepool: graph seeds"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RegionStats:
    """Where the memory of one region is, in bytes."""

    live: int = 0
    """Asked for by its buffers, wherever they lie."""
    reserved: int = 0
    """On the device."""
    spilled: int = 0
    """In host memory that stands in for the device's."""
    paused: int = 0
    """What a resume has to take from the device again."""
    backup: int = 0
    """The host memory that holds its contents, or is kept for the next pause."""
    is_paused: bool = False


@dataclasses.dataclass(frozen=True)
class _Declared:
    raw: RawRegion
    discard: bool
    cold: bool


# The empty name stands for the memory that is in no region.
_declared = {"": _Declared(RawRegion("", False, False), False, False)}
_declaring = threading.RLock()
# Whether the program has entered any region of its own.
are_used = False

# What the frameworks do before a pause, given whether it is for the memory that is in no region.
before_pause: list[Callable[[bool], None]] = []
# They free what a framework keeps apart from the pools, when a resume has found no room.
make_room: list[Callable[[], object]] = [gc.collect]


def declare(name: str, discard: bool | None = None, cold: bool | None = None) -> RawRegion:
    """The region of that name, made now if it is new. `None` accepts whichever option it has."""
    if not isinstance(name, str):
        raise TypeError(f"a region's name is a str, not {type(name).__name__}")
    with _declaring:
        if name not in _declared:
            if len(_declared) > MAX_REGIONS:
                raise ValueError(f"a process has no more than {MAX_REGIONS} regions")
            options = bool(discard), bool(cold)
            _declared[name] = _Declared(RawRegion(name, *options), *options)
    known = _declared[name]
    if discard not in (None, known.discard) or cold not in (None, known.cold):
        raise ValueError(
            f"the region {name!r} exists, with discard={known.discard} and cold={known.cold}"
        )
    return known.raw


def names() -> list[str]:
    return list(_declared)


def find(wanted: Sequence[str]) -> list[RawRegion] | None:
    """The regions of these names, or for no names `None`, which stands for everything."""
    for name in wanted:
        if name not in _declared:
            known = ", ".join(repr(each) for each in _declared if each) or "none"
            raise ValueError(f"there is no region {name!r}; there are: {known}")
    also = [OPTIMIZER_STATE] if "" in wanted and OPTIMIZER_STATE in _declared else []
    return [_declared[name].raw for name in [*wanted, *also]] or None


@contextlib.contextmanager
def current(buffers: RawRegion | None, pools: RawRegion | None) -> Iterator[None]:
    """Sets where this thread's buffers go, and the private pools that PyTorch begins on it."""
    before = RawRegion.current()
    try:
        RawRegion.make_current(buffers, pools)
        yield
    finally:
        RawRegion.make_current(*before)


@contextlib.contextmanager
def region(name: str, *, discard: bool | None = None, cold: bool | None = None) -> Iterator[None]:
    """Puts this thread's new tensors, arrays and CUDA graphs into the region of that name.

    With `discard` a pause lets the contents go. With `cold` the memory is the first to lie on the
    host under `spill`. The first use of a name sets both, and by default neither holds.

    The empty name stands for the memory that is in no region. Enter the region before you make a
    `MemPool` or begin a graph's first capture. Their tensors stay in that region whichever is
    current, and `torch.cuda.empty_cache` frees their memory once the pool is deleted. If you send
    one of them to another process, the region cannot be paused until that memory is freed.
    """
    global are_used
    raw = declare(name, discard, cold)
    are_used = True
    with current(raw, raw):
        yield
