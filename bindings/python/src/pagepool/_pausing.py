"""Pausing, resuming and rebalancing the shared pools of all devices."""

from pagepool import _regions, _shared

keeps_backups = False


def pause(*names: str) -> None:
    """Gives the memory of these regions to the device; with no names, all memory.

    It waits for queued work. Addresses stay as they are, and contents go to the host unless the
    region discards them. Until the resume its tensors may be dropped, but any use of one is an
    illegal access. No other thread may use them or allocate in the region during the call.

    Pausing twice does no harm. It raises during a graph capture, if the host has no room, or if
    another process or library has some of the memory. Devices are paused one after another,
    so the earlier ones then stay paused.
    """
    _regions.find(names)
    for pool in _shared.existing_pools():
        if keeps_backups:
            pool.keep_backups(True)
        pool.pause(*names)


def resume(*names: str) -> None:
    """Undoes the pause of these regions; with no names, of all that is paused.

    After an error the contents are whole, and the call can be tried again.
    """
    _regions.find(names)
    for pool in _shared.existing_pools():
        pool.resume(*names)


def rebalance() -> None:
    """Under `spill`, puts cold memory on the host in place of the rest. Call it once in each step.

    No other thread may use the device during the call. Memory that another process or library has
    stays where it is.
    """
    for pool in _shared.existing_pools():
        pool.rebalance()


def keep_backups(keep: bool = True) -> None:
    """Whether the host memory of a pause stays after the resume, to make the next pause quicker."""
    global keeps_backups
    keeps_backups = bool(keep)
    for pool in _shared.existing_pools():
        pool.keep_backups(keeps_backups)
