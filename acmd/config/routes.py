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
_NUMBER = r"(0x[0-9a-f]{1,4}|\d{1,5})"
_HEADING = re.compile(
    rf"\s*(?:switch|channel\s+adapter|router)\s+(?:0x)?([0-9a-f]{{1,16}})\s*,\s*base\s+lid\s+{_NUMBER}\b", re.IGNORECASE
)
_ROW = re.compile(rf"{_NUMBER} ?: ?(?:unreachable|(\d\d?) ?: ?(\d) ?: ?(\d\d?))", re.IGNORECASE)


class Route(NamedTuple):
    guid: int
    lid: int
    sl: int
    mtu_code: int
    rate_code: int


def _number(text: str) -> int:
    return int(text, 16 if text[:2].lower() == "0x" else 10)


def _pieces(file: TextIO) -> Iterator[tuple[int, str, bool]]:
    """The file as lines with a comma, which may be headings, and runs of other lines, each with its first number."""
    number = 1
    while chunk := file.read(_CHUNK) + file.readline(MAX_LINE):
        if "\0" in chunk:
            raise ValueError("this is not UTF-8 text; save the file as UTF-8")
        at = 0
        while at < len(chunk):
            comma = chunk.find(",", at)
            start = len(chunk) if comma < 0 else max(at, chunk.rfind("\n", at, comma) + 1)
            end = start if start > at else chunk.find("\n", start) + 1 or len(chunk)
            yield number, chunk[at:end], start == at
            number += chunk.count("\n", at, end)
            at = end


def read_routes(path: Path, problems: Problems, port: tuple[int, int] | None) -> list[Route]:
    """The routes from the port with this GUID and base LID; with None, from the first port in the file."""
    guids: dict[int, int] = {}
    rows: dict[int, tuple[int, int, int]] = {}
    inside = found = False
    try:
        with open_text(path) as file:
            for number, text, has_comma in _pieces(file):
                if has_comma and (heading := _HEADING.match(text)):
                    guid, lid = int(heading[1], 16), _number(heading[2])
                    guids.setdefault(lid, guid)
                    port = port or (guid, lid)
                    inside = port == (guid, lid)
                    found |= inside
                elif has_comma and "," in text.partition("#")[0]:
                    # The rows below it are some other port's, and must not pass for ours.
                    problems.add(
                        path, number, "expected a heading, as in: Channel Adapter 0x0002c90300001a07, base LID 7"
                    )
                    inside = False
                elif inside:
                    for line, row in enumerate(text.split("\n"), number):
                        try:
                            _add_row(rows, row)
                        except ValueError as error:
                            problems.add(path, line, error)
    except OSError as error:
        problems.add(path, None, f"cannot be read: {error.strerror}")
    except ValueError as error:
        problems.add(path, None, error)
    else:
        if not found:
            problems.add(
                path, None, f"has no section for port {port[0]:#018x} at LID {port[1]}" if port else "is empty"
            )
    return [Route(guids[lid], lid, *row) for lid, row in rows.items() if lid in guids]


def _add_row(rows: dict[int, tuple[int, int, int]], text: str) -> None:
    if not (words := words_of(text)):
        return
    row = _ROW.fullmatch(" ".join(words))
    if not row:
        raise ValueError("expected LID : SL : MTU : RATE, as in: 0x0007 : 0 : 5 : 16")
    if row[2]:
        lid, sl, mtu, rate = map(_number, row.groups())
        if lid not in UNICAST_LIDS or sl > 15 or mtu not in MTU_BYTES or rate not in RATE_GBPS:
            raise ValueError("the LID, SL, MTU code or rate code is out of range")
        rows.setdefault(lid, (sl, mtu, rate))
