"""What acmctl prints: colour and fitted lines on a terminal, and plain whole lines in a pipe.

No word is ever broken, since half a GID can be neither read nor copied. A table that is too wide first gives up the
columns that say the same in every row, which are stated once above it. If that is not enough, each row goes on in
further lines. Text from the daemon is never taken for markup, and its control characters are escaped.
"""

from __future__ import annotations

import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple, TextIO, TypeAlias

from acmd.wire.control.protocol import to_json
from acmd.wire.text import printable

if TYPE_CHECKING:
    from rich.text import Text

_MOST_LINES_IN_COLOUR = 1000  # rich is too slow for a large cache, and so is fitting it to the width

GOOD = "green"
DOUBTFUL = "yellow"
BAD = "bold red"
QUIET = "dim"
STRONG = "bold"

_HEADING = "bold underline"
_GAP = 2
_INDENT = 4
_NARROWEST_PROSE = 24
_OFTEN_ALIKE = ("PORT", "PKEY", "RATE", "MTU", "SL", "QOS", "VIA")


class Styled(NamedTuple):
    text: str
    style: str = ""


class Table(NamedTuple):
    """The last cell of a row is prose, and may be wrapped. In a short row it runs on under the other headings."""

    headings: Sequence[str]
    rows: Sequence[Sequence[object]]


RowGroup: TypeAlias = Sequence[str | list[str]]


class GroupedTable(NamedTuple):
    """A table of alike rows, which is far quicker to make and to show than a `Table` if there are very many.

    For each heading, a group has either a list with a text for each of its rows, or the one text that they all have.
    The first is always a list.
    """

    headings: Sequence[str]
    groups: Sequence[RowGroup]


Block: TypeAlias = Table | GroupedTable | Styled | str
Line: TypeAlias = list[Styled]


def _width(stream: TextIO) -> int:
    return shutil.get_terminal_size().columns if stream.isatty() else sys.maxsize


def fitted(*blocks: Block) -> list[Line]:
    width = _width(sys.stdout)
    return [line for block in blocks for line in lay_out(block, width)]


def plain(lines: list[Line]) -> list[str]:
    return ["".join(part.text for part in line).rstrip() for line in lines]


def coloured(lines: list[Line]) -> Text:
    from rich.text import Text

    return Text("\n").join(Text.assemble(*line) for line in lines)


def show(*blocks: Block) -> None:
    if any(_row_count(block) > _MOST_LINES_IN_COLOUR for block in blocks):
        for block in blocks:
            for some_lines in _whole_lines(block):
                print("\n".join(some_lines))
        sys.stdout.flush()
        return
    if not (lines := fitted(*blocks)):
        return
    if sys.stdout.isatty() and len(lines) <= _MOST_LINES_IN_COLOUR:
        from rich.console import Console

        Console().print(coloured(lines), soft_wrap=True)
    else:
        print("\n".join(plain(lines)), flush=True)


def _row_count(block: Block) -> int:
    if isinstance(block, GroupedTable):
        return sum(len(group[0]) for group in block.groups)
    return len(block.rows) if isinstance(block, Table) else 0


def _whole_lines(block: Block) -> Iterator[Iterable[str]]:
    """Lay a block out with no regard to the terminal, a group of lines at a time. This works on columns, for speed."""
    if isinstance(block, Table) and block.rows and all(len(row) == len(block.headings) for row in block.rows):
        texts = [[_styled(cell).text for cell in column] for column in zip(*block.rows, strict=True)]
        block = GroupedTable(block.headings, [texts])
    if not isinstance(block, GroupedTable):
        yield plain(lay_out(block, sys.maxsize))
        return
    headings = [[heading] for heading in block.headings]
    groups = [list(map(_printable_cells, group)) for group in (headings, *block.groups)]
    widths = [max(map(_longest, column)) + _GAP for column in zip(*groups, strict=True)]
    widths[-1] = 0
    for group in groups:
        yield map("".join, zip(*map(_padded, group, widths), strict=False))


def _printable_cells(cells: str | list[str]) -> str | list[str]:
    if isinstance(cells, str):
        return printable(cells)
    return cells if "".join(cells).isprintable() else list(map(printable, cells))


def _longest(cells: str | list[str]) -> int:
    return len(cells) if isinstance(cells, str) else max(map(len, cells))


def _padded(cells: str | list[str], width: int) -> Iterator[str]:
    return repeat(cells.ljust(width)) if isinstance(cells, str) else map(str.ljust, cells, repeat(width))


def _rows(group: RowGroup) -> Iterator[Sequence[str]]:
    return zip(*(repeat(cells) if isinstance(cells, str) else cells for cells in group), strict=False)


def show_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, default=to_json), flush=True)


def show_either(as_json: bool, value: object, *blocks: Block) -> None:
    if as_json:
        show_json(value)
    else:
        show(*blocks)


def complain(text: str) -> None:
    print(*wrap(f"acmctl: {printable(text)}", _width(sys.stderr)), sep="\n", file=sys.stderr)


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


# ---- Fitting to a width ----


def lay_out(block: Block, width: int) -> list[Line]:
    if isinstance(block, GroupedTable):
        block = Table(block.headings, [row for group in block.groups for row in _rows(group)])
    if not isinstance(block, Table):
        text, style = _styled(block)
        return [[Styled(line, style)] for line in wrap(text, width)]
    rows = [[Styled(heading, _HEADING) for heading in block.headings]]
    rows += [[_styled(cell) for cell in row] for row in block.rows]
    lifted = _lift_alike(rows, width)
    lines = lay_out("For all: " + ", ".join(lifted), width) if lifted else []
    starts = _starts(_widths(rows), width)
    return lines + [line for row in rows for line in _row_lines(row, starts, width)]


def wrap(text: str, width: int) -> list[str]:
    if len(text) <= width:
        return [text]
    return textwrap.wrap(text, max(1, width), break_long_words=False, break_on_hyphens=False)


def _styled(cell: object) -> Styled:
    if cell is None:
        return Styled("-", QUIET)
    if isinstance(cell, Styled):
        return Styled(printable(cell.text), cell.style)
    return Styled(printable(str(cell)))


def _widths(rows: list[Line]) -> list[int]:
    """The least width that each column needs."""
    widths = [0] * len(rows[0])
    for *cells, last in rows:
        for column, cell in enumerate(cells):
            widths[column] = max(widths[column], len(cell.text))
        if len(cells) + 1 == len(widths):
            widths[-1] = max(widths[-1], min(len(last.text), _NARROWEST_PROSE), *map(len, last.text.split()))
    return widths


def _lift_alike(rows: list[Line], width: int) -> list[str]:
    """Take out columns that are the same in every row until the table fits, and return what each said."""
    lifted = []
    excess = sum(each + _GAP for each in _widths(rows)) - _GAP - width
    if any(len(row) < len(rows[0]) for row in rows):
        return []
    for heading in _OFTEN_ALIKE:
        headings = [cell.text for cell in rows[0]]
        if excess > 0 and heading in headings[1:-1]:
            column = headings.index(heading)
            if len({row[column] for row in rows[1:]}) == 1:
                taken = [row.pop(column).text for row in rows]
                excess -= max(map(len, taken)) + _GAP
                lifted.append(f"{heading} {taken[1]}")
    return lifted


def _starts(widths: list[int], width: int) -> list[int]:
    """Where each column begins. One that begins no further right than the last is on a new line."""
    starts: list[int] = []
    position = 0
    for needed in widths:
        if position and position + needed > width:
            position = min(_INDENT, starts[-1])
        starts.append(position)
        position += needed + _GAP
    return starts


def _row_lines(row: Line, starts: list[int], width: int) -> Iterator[Line]:
    *cells, last = row
    placed = list(zip(starts, cells, strict=False))
    start = starts[len(cells)]
    if start + max(map(len, last.text.split()), default=0) > width:
        start = _INDENT
    placed += [(start, Styled(text, last.style)) for text in wrap(last.text, width - start)]
    line: Line = []
    length = 0
    for start, cell in placed:
        if start < length:
            yield line
            line = []
            length = 0
        line += [Styled(" " * (start - length)), cell]
        length = start + len(cell.text)
    yield line
