"""`python -m pagepool run`: an unchanged program, with pagepool as its allocator."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

import pagepool
from pagepool import _native


def describe(run: argparse.ArgumentParser) -> None:
    run.usage = "%(prog)s [--config FILE] [--set KEY=VALUE]... (SCRIPT | -m MODULE) [ARGUMENT]..."
    run.description = (
        "Runs a program, and the Python processes that it starts, with pagepool as the allocator "
        "of PyTorch and CuPy."
    )
    run.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="settings in a TOML file, such as tune writes; they override PAGEPOOL_CONF",
    )
    run.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting such as limit=80%% or record=run.trace; it overrides the file",
    )


def start(
    run: argparse.ArgumentParser, arguments: argparse.Namespace, program: list[str]
) -> NoReturn:
    if not program:
        run.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        run.error("it needs PYTHONPATH and the site module, so no -I, -E or -S")
    try:
        settings = resolve(arguments.config, ",".join(arguments.set))
    except pagepool.Error as error:
        run.error(str(error))
    if settings:
        os.environ["PAGEPOOL_CONF"] = ",".join([os.environ.get("PAGEPOOL_CONF", ""), *settings])
    # Python itself runs the program, so that it and its children see nothing unusual.
    startup = str(Path(__file__).with_name("_startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.getenv("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, *interpreter_options(), *program])


def resolve(file: Path | None, keys: str) -> list[str]:
    """What `PAGEPOOL_CONF` must end with, for a file and then a list to apply over it."""
    # The program gets the list and the variable as they were typed, and warns of them itself.
    _native.configure(b"")
    before = _native.settings()
    if file:
        for line in _native.configure(_native.read_config(str(file)).encode()):
            print(f"pagepool: warning: {line}", file=sys.stderr)
    _native.configure(os.fsencode(keys))
    after = _native.settings()
    changes = [as_item(key, value) for key, value in after.items() if value != before[key]]
    # A pool that is not shared has other defaults, and so needs keys that changed nothing here.
    return [*changes, keys] if keys else changes


def as_item(key: str, value: object) -> str:
    """A setting as an item of a list, which has no way to quote its separators."""
    if set(str(value)) & set(",;\n"):
        raise pagepool.ConfigError(f"setting `{key}`: choose a path with no comma or semicolon")
    return f"{key}={value}"


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our own arguments, and the program with its."""
    end = 1
    while end < len(words) and words[end].startswith("-") and words[end] != "-m":
        end += 2 if words[end] in ("--config", "--set") else 1
    return words[:end], words[end:]


def interpreter_options() -> list[str]:
    """Those such as `-u` that came before `-m pagepool`."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if module == "pagepool":
        # The `-m` before it may be joined to others, as in `-um`.
        rest = options.pop().removesuffix("m")
        options += [rest] if rest != "-" else []
    return options
