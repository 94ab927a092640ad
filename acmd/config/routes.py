"""The all-pairs dump of OpenSM's dump_pr plug-in.

It runs to gigabytes, so only the headings and one port's own section are parsed or kept.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from acmd.config.lines import MAX_LINE, Problems, open_text, words_of
from acmd.wire.ib import MTU_BYTES, RATE_GBPS, UNICAST_LIDS

_CHUNK = 1 << 18
# With a zero in front and no 0x, a number may be meant as decimal, octal or hexadecimal.
_LID = r"(?P<lid>0x[0-9a-f]{1,4}|[1-9][0-9]{0,4}|0)"
_HEADING = re.compile(
    r"\s*(?:switch|channel\s+adapter|router)\s+(?:0x)?(?P<guid>[0-9a-f]{1,16})\s*,"
    rf"\s*base\s+lid\s+{_LID}\s*(?:[,#]|$)",
    re.IGNORECASE,
)
_ROW = re.compile(rf"{_LID} ?: ?(?:unreachable|(?P<sl>\d\d?) ?: ?(?P<mtu>\d) ?: ?(?P<rate>\d\d?))", re.IGNORECASE)
_NOT_A_HEADING = "expected a heading, as in: Channel Adapter 0x0002c90300001a07, base LID 7"


class DumpedPath(NamedTuple):
    guid: int
    lid: int
    sl: int
    mtu_code: int
    rate_code: int


class _Row(NamedTuple):
    sl: int
    mtu_code: int
    rate_code: int


class _Piece(NamedTuple):
    """One line with a comma, which may be a heading, or a run of lines without one."""

    line: int
    text: str
    has_comma: bool


def _pieces(file: TextIO) -> Iterator[_Piece]:
    line = 1
    while chunk := file.read(_CHUNK) + file.readline(MAX_LINE):
        if "\0" in chunk:
            raise ValueError("this is not UTF-8 text; save the file as UTF-8")
        at = 0
        while at < len(chunk):
            comma = chunk.find(",", at)
            comma_line_at = len(chunk) if comma < 0 else chunk.rfind("\n", 0, comma) + 1
            has_comma = comma_line_at == at
            end = (chunk.find("\n", at) + 1 or len(chunk)) if has_comma else comma_line_at
            yield _Piece(line, chunk[at:end], has_comma)
            line += chunk.count("\n", at, end)
            at = end


class _Dump:
    """What has been read of a dump: the GUID at each LID, and the rows of one port's section."""

    def __init__(self, path: Path, problems: Problems, port: tuple[int, int] | None) -> None:
        self._path = path
        self._problems = problems
        self._port = port
        self._guids: dict[int, int | None] = {}  # None: the headings disagree
        self._rows: dict[int, _Row | None] = {}  # None: unreachable, or the rows disagree
        self._inside = False
        self._found = False

    def add(self, piece: _Piece) -> None:
        if piece.has_comma and (heading := _HEADING.match(piece.text)):
            self._begin_section(piece.line, int(heading["guid"], 16), int(heading["lid"], 0))
        elif piece.has_comma and "," in piece.text.partition("#")[0]:
            self._bad_heading(piece.line)
        elif self._inside or not self._guids:
            for line, text in enumerate(piece.text.split("\n"), piece.line):
                try:
                    self._add_line(line, words_of(text))
                except ValueError as error:
                    self._problems.add(self._path, line, error)

    def _begin_section(self, line: int, guid: int, lid: int) -> None:
        if self._guids.setdefault(lid, guid) != guid and lid in UNICAST_LIDS:
            self._problems.add(self._path, line, f"another port has LID {lid} above; the route to it is not used")
            self._guids[lid] = None
        self._port = self._port or (guid, lid)
        self._inside = self._port == (guid, lid)
        self._found |= self._inside

    def _bad_heading(self, line: int) -> None:
        """Report it and end the section: the rows below belong to some other port, and must not pass for ours."""
        self._problems.add(self._path, line, _NOT_A_HEADING)
        self._inside = False

    def _add_line(self, line: int, words: list[str]) -> None:
        if not words:
            return
        if not self._guids or words[0].isalpha():
            self._bad_heading(line)
        elif self._inside:
            lid, row = _read_row(" ".join(words))
            if self._rows.setdefault(lid, row) != row:
                self._rows[lid] = None
                raise ValueError(f"LID {lid} has another row above; neither is used")

    def finish(self) -> list[DumpedPath]:
        if self._port is None:
            self._problems.add(self._path, None, "has no section")
        elif not self._found:
            guid, lid = self._port
            self._problems.add(self._path, None, f"has no section for port {guid:#018x} at LID {lid}")
        # Under LMC, only a port's base LID has a heading.
        return [
            DumpedPath(owner, lid, *row) for lid, row in self._rows.items() if row and (owner := self._guids.get(lid))
        ]


def _read_row(text: str) -> tuple[int, _Row | None]:
    found = _ROW.fullmatch(text)
    if not found:
        raise ValueError("expected LID : SL : MTU : RATE, as in: 0x0007 : 0 : 5 : 16")
    lid = int(found["lid"], 0)
    if found["sl"] is None:
        return lid, None
    row = _Row(int(found["sl"]), int(found["mtu"]), int(found["rate"]))
    if lid not in UNICAST_LIDS or row.sl > 15 or row.mtu_code not in MTU_BYTES or row.rate_code not in RATE_GBPS:
        raise ValueError("the LID, SL, MTU code or rate code is out of range")
    return lid, row


def read_routes(path: Path, problems: Problems, port: tuple[int, int] | None) -> list[DumpedPath]:
    """The routes from the port with this GUID and base LID; with None, from the first port in the file."""
    dump = _Dump(path, problems, port)
    try:
        with open_text(path) as file:
            for piece in _pieces(file):
                dump.add(piece)
    except OSError as error:
        problems.add(path, None, f"cannot be read: {error.strerror}")
        return []
    except ValueError as error:
        problems.add(path, None, error)
        return []
    return dump.finish()
