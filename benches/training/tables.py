"""Markdown tables, printed a row at a time."""

from collections.abc import Iterable


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row("Workload", *columns)
    row("---", *["--:"] * len(columns))


def decimals(values: Iterable[float]) -> list[str]:
    return [f"{value:.3f}" for value in values]
