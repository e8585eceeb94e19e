"""`python -m pagepool run`: an unchanged program, with pagepool as its allocator."""

import argparse
import os
import sys
from pathlib import Path

import pagepool


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pagepool")
    parser.add_argument("--version", action="version", version=pagepool.__version__)
    run = parser.add_subparsers(dest="command", required=True).add_parser(
        "run",
        help="run a program with pagepool as the allocator of PyTorch and CuPy",
        usage="%(prog)s [--set KEY=VALUE]... (SCRIPT | -m MODULE) [ARGUMENT]...",
        description="Runs a program, and the Python processes that it starts, with pagepool as "
        "the allocator of PyTorch and CuPy.",
    )
    run.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting such as limit=80%% or record=run.trace; it overrides PAGEPOOL_CONF",
    )
    ours, program = split(sys.argv[1:])
    settings = parser.parse_args(ours).set
    if not program:
        run.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        run.error("it needs PYTHONPATH and the site module, so no -I, -E or -S")
    if settings:
        os.environ["PAGEPOOL_CONF"] = ",".join([os.environ.get("PAGEPOOL_CONF", ""), *settings])
    try:
        pagepool.configure()
    except pagepool.ConfigError as error:
        run.error(str(error))
    # Python itself runs the program, so that it and its children see nothing unusual.
    startup = str(Path(__file__).with_name("_startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, *interpreter_options(), *program])


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our own arguments, and the program with its."""
    end = 1
    while end < len(words) and words[end].startswith("-") and words[end] != "-m":
        end += 2 if words[end] == "--set" else 1
    return words[:end], words[end:]


def interpreter_options() -> list[str]:
    """Those such as `-u` that came before `-m pagepool`."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if module == "pagepool":
        # The `-m` before it may be joined to others, as in `-um`.
        rest = options.pop().removesuffix("m")
        options += [rest] if rest != "-" else []
    return options


if __name__ == "__main__":
    main()
