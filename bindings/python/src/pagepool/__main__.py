"""`python -m pagepool`: the `pagepool` command, with a `run` for Python programs."""

import argparse
import sys

import pagepool
from pagepool import _command, _run

COMMANDS = {
    "compare": "say what pagepool would gain on a recording",
    "tune": "search for the settings that suit a recording best",
    "replay": "run a recording through a pool",
    "config": "print every setting as TOML",
    "doctor": "show the driver, and what each device can do",
}


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        _command.main()
    parser = argparse.ArgumentParser(prog="python -m pagepool")
    parser.add_argument("--version", action="version", version=pagepool.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a program with pagepool under PyTorch and CuPy")
    _run.describe(run)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    ours, program = _run.split(sys.argv[1:])
    _run.start(run, parser.parse_args(ours), program)


if __name__ == "__main__":
    main()
