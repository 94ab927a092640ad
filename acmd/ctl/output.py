"""Tables and colour on a terminal, plain columns in a pipe. No text from the daemon is ever taken for markup."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from acmd.wire.codec import to_json
from acmd.wire.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

GOOD, DOUBTFUL, BAD, QUIET = "green", "yellow", "bold red", "dim"


class Styled(NamedTuple):
    text: str
    style: str = ""


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


Block: TypeAlias = Table | Styled | str


def _styled(cell: object) -> Styled:
    text, style = cell if isinstance(cell, Styled) else ("-", QUIET) if cell is None else (str(cell), "")
    return Styled(printable(text), style)


def plain_lines(block: Block) -> list[str]:
    if not isinstance(block, Table):
        return [_styled(block).text]
    rows = [[_styled(cell).text for cell in row] for row in (block.headings, *block.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def renderable(*blocks: Block) -> RenderableType:
    from rich.console import Group
    from rich.table import Column
    from rich.table import Table as RichTable
    from rich.text import Text

    def render(block: Block) -> RenderableType:
        if not isinstance(block, Table):
            return Text(*_styled(block))
        columns = [Column(heading, overflow="fold") for heading in block.headings]  # a GID cut short is of no use
        table = RichTable(*columns, box=None, pad_edge=False, header_style="bold underline")
        for row in block.rows:
            table.add_row(*(Text(*_styled(cell)) for cell in row))
        return table

    return Group(*map(render, blocks))


def show(*blocks: Block) -> None:
    # rich lays out about 2,000 rows a second, too few for a large cache.
    if sys.stdout.isatty() and all(not isinstance(block, Table) or len(block.rows) < 500 for block in blocks):
        from rich.console import Console

        Console().print(renderable(*blocks))
    elif blocks:
        print("\n".join(line for block in blocks for line in plain_lines(block)), flush=True)


def show_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, default=to_json), flush=True)


def complain(text: str) -> None:
    print(f"acmctl: {printable(text)}", file=sys.stderr)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
