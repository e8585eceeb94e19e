"""Keeps NCCL from registering the pool's memory for graphs."""

import os
import warnings

VARIABLE = "NCCL_GRAPH_REGISTER"

_is_done = False


def avoid_registration() -> None:
    """NCCL registers the buffers of a captured collective, unless its variable says otherwise.

    In 2.28 that can hang on NVSwitch when one rank's buffer spans two chunks. The pool hides
    its chunks only where it sees the driver's calls, and that is untried on NVSwitch.
    """
    global _is_done
    if os.environ.setdefault(VARIABLE, "0").strip() != "0" and not _is_done:
        warnings.warn(
            f"with {VARIABLE} on, a collective in a CUDA graph may hang on pagepool's memory; "
            "unset it",
            RuntimeWarning,
            stacklevel=3,
        )
    _is_done = True
