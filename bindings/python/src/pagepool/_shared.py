"""The pools that PyTorch, CuPy and any other library in the process share, one for each device."""

from pagepool import _native
from pagepool._arguments import Setting, document, unsigned
from pagepool._errors import warn_of_settings
from pagepool._pool import Pool, Stats


def configure(**settings: Setting) -> None:
    """Changes settings, over those in `PAGEPOOL_CONF`. It must come before the first allocation.

    For example: `configure(limit="80%", record="run.trace")`. A size may be a float, as in
    `limit=0.8 * total`, and a path may be `bytes`.
    """
    warn_of_settings(_native.configure(document(settings)))


def settings() -> str:
    """Every setting of the shared pools, as TOML."""
    return _native.settings_toml()


def shared_pool(device: int = 0) -> Pool:
    """The pool of a device. The first call makes it, and a CUDA context."""
    return Pool._of(_native.RawPool.shared(unsigned(device, 31)))


def existing_pool(device: int) -> Pool | None:
    raw = _native.RawPool.find_shared(device)
    return Pool._of(raw) if raw else None


def existing_pools() -> list[Pool]:
    return [pool for device in range(_native.MAX_DEVICES) if (pool := existing_pool(device))]


def stats(device: int | None = None) -> Stats:
    """The figures of a device's pool, by default of the only one. All are 0 until it is used."""
    if device is not None:
        pool = existing_pool(unsigned(device, 31))
        return pool.stats() if pool else Stats()
    pools = existing_pools()
    if len(pools) > 1:
        raise ValueError("several devices have a pool; say which one, as in stats(0)")
    return pools[0].stats() if pools else Stats()


def end_step() -> None:
    """Marks the end of a step in each file of the `record` setting."""
    for pool in existing_pools():
        pool.end_step()
