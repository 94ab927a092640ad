"""cache: the cached addresses and paths.

A table comes as groups of alike paths. What is the same in a group is formatted once, since there may be 160,000 paths.
"""

from __future__ import annotations

import gc
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache as memoised
from itertools import chain

from acmd.ctl import units
from acmd.ctl.connection import Batches, Daemon, refuse_misspelt
from acmd.ctl.names import Names, with_name
from acmd.ctl.output import Block, Table, show
from acmd.wire.control.entries import AddressEntry, AlikePaths, CacheEntry, ListCache, PathEntry
from acmd.wire.control.protocol import as_json
from acmd.wire.ib import PREFIX, gid_text, parse_gid
from acmd.wire.question import EPHEMERAL_PORTS, Origin

# Where a PathRecord in hexadecimal has the peer's GUID and LID.
_GUID_DIGITS = slice(32, 48)
_LID_DIGITS = slice(80, 84)
_gid_text = memoised(gid_text)  # Each rail has the same peers.


def _service(entry: CacheEntry) -> str:
    if not (isinstance(entry, PathEntry) and entry.service_id):
        return ""
    is_of_table = entry.origin in (Origin.TABLE, Origin.SHARED_TABLE)
    # A table that serves many TCP ports is kept under the service ID of the first of them.
    if is_of_table and entry.service_id & 0xFFFF == EPHEMERAL_PORTS.start:
        return f" service {entry.service_id:#x} and up"
    return f" service {entry.service_id:#x}"


def where(entry: CacheEntry, name: str | None = None) -> list[object]:
    return [with_name(entry.dest, name) + _service(entry), units.port(entry), units.pkey(entry.pkey)]


def _confirmed(by: Origin | None, age_s: float | None) -> str:
    return f"{by.value}, {units.duration(age_s)}" if by and age_s is not None else "-"


def _texts(*cells: object) -> list[str]:
    return ["-" if cell is None else str(cell) for cell in cells]


def _address_row(entry: AddressEntry) -> list[str]:
    return _texts(*where(entry), entry.gid, entry.origin.value, _confirmed(entry.origin, entry.age_s))


def _path_row(entry: PathEntry, names: Names) -> list[str]:
    path = entry.path
    route = [path.dlid, path.sl, path.mtu_bytes, units.rate(path.rate_gbps)]
    confirmed = _confirmed(entry.confirmed_by, entry.age_s)
    return _texts(*where(entry, names.of(path.dgid)), *route, entry.origin.value, entry.uses, confirmed)


def _gids(paths: PathEntry | AlikePaths) -> list[str]:
    if isinstance(paths, PathEntry):
        return [paths.path.dgid]
    prefix = parse_gid(paths.first.path.dgid)[PREFIX]
    return [_gid_text(prefix + guid) for guid, _, _, _ in paths.peers()]


def _path_rows(paths: PathEntry | AlikePaths, gids: list[str], names: Names) -> list[Sequence[str]]:
    if isinstance(paths, PathEntry):
        return [_path_row(paths, names)]
    first = paths.first
    _, port, pkey, _, sl, mtu, rate, origin, _, _ = _path_row(first, names)
    service = _service(first)
    confirmed = memoised(lambda age_s: _confirmed(first.confirmed_by, age_s))
    return [
        (
            with_name(gid, names.of(gid)) + service,
            port,
            pkey,
            str(lid),
            sl,
            mtu,
            rate,
            origin,
            str(uses),
            confirmed(age),
        )
        for gid, (_, lid, uses, age) in zip(gids, paths.peers(), strict=True)
    ]


def _path_json(paths: PathEntry | AlikePaths, gids: list[str], names: Names) -> Iterator[str]:
    if isinstance(paths, PathEntry):
        yield as_json({**vars(paths), "name": names.of(paths.path.dgid)})
        return
    # The values that differ are put before those that the group has in common.
    first = paths.first
    of_entry = as_json(
        {key: value for key, value in vars(first).items() if key not in ("dest", "age_s", "uses", "path")}
    )
    of_path = as_json({key: value for key, value in vars(first.path).items() if key not in ("dgid", "dlid", "record")})
    record = first.path.record
    before, between, after = (
        record[: _GUID_DIGITS.start],
        record[_GUID_DIGITS.stop : _LID_DIGITS.start],
        record[_LID_DIGITS.stop :],
    )
    for gid, (guid, lid, uses, age_s) in zip(gids, paths.peers(), strict=True):
        name = as_json(name) if (name := names.of(gid)) else "null"
        yield (
            f'{{"dest": "{gid}", "name": {name}, "age_s": {age_s:.6f}, "uses": {uses}, "path": {{"dgid": "{gid}", '
            f'"dlid": {lid}, "record": "{before}{guid.hex()}{between}{lid:04x}{after}", {of_path[1:]}, {of_entry[1:]}'
        )


def _identity(entry: CacheEntry | AlikePaths) -> object:
    """Two batches of destinations may name the same entry."""
    assert not isinstance(entry, AlikePaths)
    return *where(entry), entry.origin, entry.path if isinstance(entry, PathEntry) else entry.gid


def _entries(daemon: Daemon, arguments: Namespace) -> tuple[list[CacheEntry | AlikePaths], tuple[str, ...]]:
    """The entries, and the names that are misspelt."""
    received: list[CacheEntry | AlikePaths] = []
    origin = Origin(arguments.origin.replace("-", " ")) if arguments.origin else None
    batches = Batches(arguments.dest)
    command = ListCache(None, arguments.kind, arguments.device, arguments.pkey, origin, compact=len(batches.each) == 1)
    results = [daemon.call(replace(command, dest=dests), on_item=received.append) for dests in batches.each]
    entries = received if command.compact else list({_identity(entry): entry for entry in received}.values())
    return entries, batches.misspelt(results)


def cache(daemon: Daemon, arguments: Namespace) -> int:
    gc.disable()  # The rows make no cycles, and to look for any would take a sixth of the time.
    try:
        entries, unknown = _entries(daemon, arguments)
        if entries or not unknown:
            _show(daemon, arguments, entries)
    finally:
        gc.enable()
    refuse_misspelt(unknown)
    return 0


def _show(daemon: Daemon, arguments: Namespace, entries: list[CacheEntry | AlikePaths]) -> None:
    addresses = [entry for entry in entries if isinstance(entry, AddressEntry)]
    groups = [(entry, _gids(entry)) for entry in entries if not isinstance(entry, AddressEntry)]
    names = Names.for_output(daemon, (gid for _, gids in groups for gid in gids), as_json=arguments.json)
    if arguments.json:
        parts = [list(map(as_json, addresses))] if addresses else []
        separator = "[\n"
        for lines in chain(parts, (_path_json(*group, names) for group in groups)):
            sys.stdout.write(separator + ",\n".join(lines))
            separator = ",\n"
        print("\n]" if entries else "[]")
        return
    paths = [row for group in groups for row in _path_rows(*group, names)]
    blocks: list[Block] = []
    if addresses:
        headings = ["ADDRESS", "PORT", "PKEY", "GID", "ORIGIN", "CONFIRMED"]
        blocks += [Table(headings, list(map(_address_row, addresses))), ""]
    if paths:
        headings = ["PATH TO", "PORT", "PKEY", "LID", "SL", "MTU", "RATE", "ORIGIN", "USES", "CONFIRMED"]
        blocks += [Table(headings, paths), ""]
    show(*blocks, f"{len(addresses)} address(es), {len(paths)} path(s)")
