"""The `pagepool` command, a Rust program that the package brings."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

PROGRAM = Path(__file__).parent / "_bin" / "pagepool"


def main() -> NoReturn:
    """Becomes that program, with this one's arguments."""
    # Python ignores these, and a program under `pagepool run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(PROGRAM, ["pagepool", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"error: cannot start {PROGRAM}: {error.strerror}; install the package with pip")
