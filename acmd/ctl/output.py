"""Colour and fitted lines on a terminal, plain whole ones in a pipe. No text from the daemon is taken for markup."""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from acmd.ctl.layout import Block, Line, lay_out, wrap
from acmd.wire.control.protocol import to_json
from acmd.wire.text import printable

if TYPE_CHECKING:
    from rich.text import Text

_MOST_LINES_IN_COLOUR = 1000  # rich is too slow for a large cache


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
    if not (lines := fitted(*blocks)):
        return
    if sys.stdout.isatty() and len(lines) <= _MOST_LINES_IN_COLOUR:
        from rich.console import Console

        Console().print(coloured(lines), soft_wrap=True)
    else:
        print("\n".join(plain(lines)), flush=True)


def show_json(value: object, *, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent, default=to_json), flush=True)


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
