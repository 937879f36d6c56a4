"""Text for a terminal. Nothing from the data can move its cursor or change its colours."""

from collections.abc import Iterable, Sequence
from typing import Any

import click

from dkmeans.formatting import printable, written

_MOST_NAMES, _LONGEST_CELL = 20, 80


def log(message: str) -> None:
    """Tell the user something, on stderr."""
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def listed(names: Sequence[Any]) -> str:
    shown = ", ".join(printable(name) for name in names[:_MOST_NAMES])
    return shown + (f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else "")


def table(
    heads: Iterable[Any], rows: Iterable[Iterable[Any]], left: Sequence[int] = ()
) -> list[str]:
    """Lines of columns, aligned right but for those in `left`."""
    cells = [[written(value, _LONGEST_CELL) for value in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if place in left else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def facts(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """A line for each name and its value."""
    return [f"{name:<19}{value}" for name, value in pairs]
