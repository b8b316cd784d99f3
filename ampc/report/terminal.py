"""Printing in which names from a model stay text: no markup and no control codes get through."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNWRAPPED_WIDTH = 200


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _UNWRAPPED_WIDTH
    return made


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(item: object, style: str = "") -> Text:
    return Text(printable(str(item)), style=style)


def say(line: object, style: str = "", stderr: bool = False) -> None:
    console(stderr).print(plain(line, style), soft_wrap=True)


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}", "yellow", stderr=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of integers are aligned to the right."""
    cells = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        numeric = all(isinstance(row[index], int) for row in cells)
        table.add_column(plain(header), justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*map(plain, row))
    console().print(table)
