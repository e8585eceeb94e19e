"""Who has a device's memory: buffers, their holders, and other processes."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class LiveBuffer:
    """A buffer that has not been freed."""

    address: int
    bytes: int
    age: float
    """In seconds."""
    label: str
    """The file and line that asked for it."""


@dataclasses.dataclass(frozen=True)
class Holder:
    """The live buffers that have one label."""

    bytes: int
    buffers: int
    label: str


@dataclasses.dataclass(frozen=True)
class OtherProcess:
    """Another process that has memory on the device."""

    pid: int
    bytes: int
