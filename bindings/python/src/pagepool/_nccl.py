"""Keeps NCCL from registering memory that may move."""

import os
import warnings

VARIABLE = "NCCL_GRAPH_REGISTER"

_is_done = False


def avoid_registration() -> None:
    """NCCL registers the buffers of a captured collective, unless its variable says otherwise.

    In 2.28 that can hang on NVSwitch when one rank's buffer spans two chunks, and a registration
    goes stale when other chunks come to lie at its addresses.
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
