"""cache: the cached addresses and paths.

There may be 160,000 paths, so the daemon sends groups of alike entries. What is the same in a group is formatted once,
and so is each value that many rows have, such as a peer's GID on every rail. A group is turned into text as it arrives,
while the daemon prepares the next. Only the peers' names are added at the end, when it is known which are needed.
"""

from __future__ import annotations

import gc
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache as memoised
from itertools import chain
from typing import NamedTuple

from acmd.ctl import units
from acmd.ctl.connection import Batches, Daemon, refuse_misspelt
from acmd.ctl.names import Names, with_name
from acmd.ctl.output import Block, GroupedTable, RowGroup, show
from acmd.wire.control.entries import (
    AddressEntry,
    AlikeAddresses,
    AlikePaths,
    CacheEntry,
    CacheItem,
    ListCache,
    PathEntry,
)
from acmd.wire.control.protocol import as_json
from acmd.wire.ib import PREFIX, gid_text, parse_gid
from acmd.wire.question import EPHEMERAL_PORTS, Origin

# Where a PathRecord in hexadecimal has the peer's GUID and LID.
_GUID_DIGITS = slice(32, 48)
_LID_DIGITS = slice(80, 84)
_ADDRESS_HEADINGS = ["ADDRESS", "PORT", "PKEY", "GID", "ORIGIN", "CONFIRMED"]
_PATH_HEADINGS = ["PATH TO", "PORT", "PKEY", "LID", "SL", "MTU", "RATE", "ORIGIN", "USES", "CONFIRMED"]

_decimal: Callable[[int], str] = memoised(str)
_guid_digits: Callable[[int], str] = memoised("{:016x}".format)
_lid_digits: Callable[[int], str] = memoised("{:04x}".format)


@memoised
def _gid_text_under(prefix: bytes) -> Callable[[int], str]:
    return memoised(lambda guid: gid_text(prefix + guid.to_bytes(8, "big")))


class _Paths(NamedTuple):
    """The columns of a group of alike paths. A path that came by itself is a group of one."""

    first: PathEntry
    gids: list[str]
    guids: Sequence[int]
    lids: Sequence[int]
    uses: Sequence[int]
    ages_s: Sequence[float]
    is_single: bool = False

    @classmethod
    def of(cls, item: PathEntry | AlikePaths) -> _Paths:
        if isinstance(item, PathEntry):
            guid = int(item.path.record[_GUID_DIGITS], 16)
            return cls(item, [item.path.dgid], [guid], [item.path.dlid], [item.uses], [item.age_s], is_single=True)
        guids, lids, uses, ages_s = item.columns()
        gids = list(map(_gid_text_under(parse_gid(item.first.path.dgid)[PREFIX]), guids))
        return cls(item.first, gids, guids, lids, uses, ages_s)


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


# ---- Tables ----


def _confirmed(by: Origin | None, ages_s: Sequence[float | None]) -> str | list[str]:
    if by is None:
        return "-"
    source = by.value
    texts = {age_s: "-" if age_s is None else f"{source}, {units.duration(age_s)}" for age_s in set(ages_s)}
    return texts[ages_s[0]] if len(texts) == 1 else [texts[age_s] for age_s in ages_s]


def _texts(*cells: object) -> list[str]:
    return ["-" if cell is None else str(cell) for cell in cells]


class _Tables:
    """The listing for people."""

    def __init__(self) -> None:
        self._addresses: list[RowGroup] = []
        self._paths: list[RowGroup] = []  # These lack their first column, which has the names.

    def add_addresses(self, alike: AlikeAddresses) -> None:
        _, port, pkey = _texts(*where(alike.first))
        origin = alike.first.origin
        confirmed = _confirmed(origin, alike.ages_s)
        self._addresses.append([list(alike.dests), port, pkey, list(alike.gids), origin.value, confirmed])

    def add_paths(self, paths: _Paths) -> None:
        first = paths.first
        _, port, pkey = _texts(*where(first))
        lids = list(map(_decimal, paths.lids))
        route = _texts(first.path.sl, first.path.mtu_bytes, units.rate(first.path.rate_gbps))
        uses = list(map(_decimal, paths.uses))
        confirmed = _confirmed(first.confirmed_by, paths.ages_s)
        self._paths.append([port, pkey, lids, *route, first.origin.value, uses, confirmed])

    def show(self, all_paths: list[_Paths], names: Names) -> None:
        named = memoised(lambda gid: with_name(gid, names.of(gid)))

        def dests(paths: _Paths) -> list[str]:
            if paths.is_single:  # It may have been asked for by LID.
                return _texts(where(paths.first, names.of(paths.gids[0]))[0])
            service = _service(paths.first)
            return [dest + service for dest in map(named, paths.gids)]

        of_paths = [[dests(paths), *others] for paths, others in zip(all_paths, self._paths, strict=True)]
        blocks: list[Block] = []
        if self._addresses:
            blocks += [GroupedTable(_ADDRESS_HEADINGS, self._addresses), ""]
        if of_paths:
            blocks += [GroupedTable(_PATH_HEADINGS, of_paths), ""]
        addresses = sum(len(group[0]) for group in self._addresses)
        show(*blocks, f"{addresses} address(es), {sum(len(paths.gids) for paths in all_paths)} path(s)")


# ---- JSON ----


def _members(record: object, *, without: Sequence[str]) -> str:
    """A dataclass in JSON, without its braces and without some of its fields."""
    return as_json({key: value for key, value in vars(record).items() if key not in without})[1:-1]


def _addresses_json(alike: AlikeAddresses) -> list[str]:
    place = _members(alike.first, without=("dest", "gid", "origin", "age_s"))
    origin = as_json(alike.first.origin)
    return [
        f'{{{place}, "dest": {as_json(dest)}, "gid": "{gid}", "origin": {origin}, '
        f'"age_s": {"null" if age_s is None else age_s}}}'
        for dest, gid, age_s in zip(alike.dests, alike.gids, alike.ages_s, strict=True)
    ]


def _paths_json(paths: _Paths, name_json: Callable[[str], str]) -> list[str]:
    """The values that differ are put before those that the group has in common."""
    of_entry = _members(paths.first, without=("dest", "age_s", "uses", "path"))
    of_path = _members(paths.first.path, without=("dgid", "dlid", "record"))
    record = paths.first.path.record
    before = record[: _GUID_DIGITS.start]
    between = record[_GUID_DIGITS.stop : _LID_DIGITS.start]
    rest = f'{record[_LID_DIGITS.stop :]}", {of_path}}}, {of_entry}}}'
    age_json = memoised("{:.6f}".format)
    rows = zip(paths.gids, paths.guids, paths.lids, paths.uses, paths.ages_s, strict=True)
    return [
        f'{{"dest": "{gid}", "name": {name_json(gid)}, "age_s": {age_json(age_s)}, "uses": {_decimal(uses)}, '
        f'"path": {{"dgid": "{gid}", "dlid": {_decimal(lid)}, '
        f'"record": "{before}{_guid_digits(guid)}{between}{_lid_digits(lid)}{rest}'
        for gid, guid, lid, uses, age_s in rows
    ]


class _Json:
    """The listing for scripts: an array with an entry on each line, and the addresses first."""

    def __init__(self) -> None:
        self._addresses: list[list[str]] = []

    def add_addresses(self, alike: AlikeAddresses) -> None:
        self._addresses.append(_addresses_json(alike))

    def add_paths(self, paths: _Paths) -> None:
        """Nothing can be prepared, since each line begins with a name."""

    def show(self, all_paths: list[_Paths], names: Names) -> None:
        name_json = memoised(lambda gid: as_json(name) if (name := names.of(gid)) else "null")
        of_paths = (
            [as_json({**vars(paths.first), "name": names.of(paths.gids[0])})]
            if paths.is_single
            else _paths_json(paths, name_json)
            for paths in all_paths
        )
        separator = "[\n"
        for lines in chain(self._addresses, of_paths):
            sys.stdout.write(separator)
            sys.stdout.write(",\n".join(lines))
            separator = ",\n"
        print("\n]" if self._addresses or all_paths else "[]")


# ---- The command ----


def _identity(entry: CacheItem) -> object:
    assert isinstance(entry, CacheEntry)
    return *where(entry), entry.origin, entry.path if isinstance(entry, PathEntry) else entry.gid


def _receive(daemon: Daemon, arguments: Namespace, on_item: Callable[[CacheItem], None]) -> tuple[str, ...]:
    """Pass on each entry once, and return the names that are misspelt."""
    origin = Origin(arguments.origin.replace("-", " ")) if arguments.origin else None
    batches = Batches(arguments.dest)
    command = ListCache(None, arguments.kind, arguments.device, arguments.pkey, origin)
    if len(batches.each) == 1:
        return batches.misspelt([daemon.call(replace(command, dest=batches.each[0], grouped=True), on_item=on_item)])
    # Two batches of destinations may name the same entry, so the entries are fetched one by one and compared.
    received: list[CacheItem] = []
    results = [daemon.call(replace(command, dest=dests), on_item=received.append) for dests in batches.each]
    for entry in {_identity(entry): entry for entry in received}.values():
        on_item(entry)
    return batches.misspelt(results)


def _list(daemon: Daemon, arguments: Namespace) -> None:
    listing = _Json() if arguments.json else _Tables()
    all_paths: list[_Paths] = []
    is_empty = True

    def add(item: CacheItem) -> None:
        nonlocal is_empty
        is_empty = False
        if isinstance(item, AddressEntry | AlikeAddresses):
            listing.add_addresses(AlikeAddresses.of(item) if isinstance(item, AddressEntry) else item)
        else:
            all_paths.append(_Paths.of(item))
            listing.add_paths(all_paths[-1])

    unknown = _receive(daemon, arguments, add)
    if not (is_empty and unknown):
        gids = chain.from_iterable(paths.gids for paths in all_paths)
        listing.show(all_paths, Names.for_output(daemon, gids, as_json=arguments.json))
    refuse_misspelt(unknown)


def cache(daemon: Daemon, arguments: Namespace) -> int:
    gc.disable()  # The rows make no cycles, so it would be a waste of time to look for any.
    try:
        _list(daemon, arguments)
    finally:
        gc.enable()
    return 0
