"""Tables and JSON for the commands that ask. Text from a cluster is never read as markup."""

import json
import sys
from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from controller.model.fields import printable

output_option = click.option(
    "-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True
)

_MOST_ROWS = 60
_MOST_NAMES = 4


def console() -> Console:
    """Returns a console that does not wrap piped output, so that grep finds whole lines."""
    width = None if sys.stdout.isatty() else 10_000
    return Console(markup=False, highlight=False, emoji=False, width=width)


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))


def print_line(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_line(f"Warning: {warning}", "yellow")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    rows = list(rows)
    built = Table(box=None, pad_edge=False, header_style="bold")
    for column, header in enumerate(headers):
        numeric = bool(rows) and isinstance(rows[0][column], int)
        built.add_column(header, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        built.add_row(*(c if isinstance(c, Text) else Text(printable(str(c))) for c in row))
    return built


def print_table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    output = console()
    with output.capture() as captured:
        output.print(table(headers, rows[:_MOST_ROWS]))
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))
    if len(rows) > _MOST_ROWS:
        print_line(f"... and {len(rows) - _MOST_ROWS} more rows; -o json has them all")


def some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
