"""cache: the cached addresses and paths.

There may be 160,000 paths, so the daemon sends groups of alike entries. What is the same in a group is formatted once,
and so is each value that many rows have, such as a peer's GID on every rail. A group is turned into text as it arrives,
while the daemon prepares the next. Only the peers' names are added at the end, when it is known which are needed.
"""

from __future__ import annotations

import gc
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache as memoised
from itertools import chain
from operator import add
from typing import NamedTuple

from acmd.ctl import units
from acmd.ctl.connection import Batches, Daemon, refuse_misspelt
from acmd.ctl.names import Names, gid_from_hex, with_name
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
from acmd.wire.question import EPHEMERAL_PORTS, Origin

# Where a PathRecord in hexadecimal has the peer's subnet prefix, GUID and LID.
_PREFIX_DIGITS = slice(16, 32)
_GUID_DIGITS = slice(32, 48)
_LID_DIGITS = slice(80, 84)
_BETWEEN_LINES = ",\n"  # of JSON
_ADDRESS_HEADINGS = ["ADDRESS", "PORT", "PKEY", "GID", "ORIGIN", "CONFIRMED"]
_PATH_HEADINGS = ["PATH TO", "PORT", "PKEY", "LID", "SL", "MTU", "RATE", "ORIGIN", "USES", "CONFIRMED"]

_decimal: Callable[[int], str] = memoised(str)
_guid_digits: Callable[[int], str] = memoised("{:016x}".format)
_lid_digits: Callable[[int], str] = memoised("{:04x}".format)


@memoised
def _gid_text_under(prefix: str) -> Callable[[int], str]:
    return memoised(lambda guid: gid_from_hex(prefix + _guid_digits(guid)))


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
        gids = list(map(_gid_text_under(item.first.path.record[_PREFIX_DIGITS]), guids))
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
        gids = list(map(gid_from_hex, alike.gids))
        self._addresses.append([list(alike.dests), port, pkey, gids, origin.value, confirmed])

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
        f'{{{place}, "dest": {as_json(dest)}, "gid": "{gid_from_hex(gid)}", "origin": {origin}, '
        f'"age_s": {"null" if age_s is None else age_s}}}'
        for dest, gid, age_s in zip(alike.dests, alike.gids, alike.ages_s, strict=True)
    ]


def _middles_json(paths: _Paths) -> list[str]:
    """For each path, the part of its line from after the peer's name to the last value that differs in a group."""
    record = paths.first.path.record
    before = record[: _GUID_DIGITS.start]
    between = record[_GUID_DIGITS.stop : _LID_DIGITS.start]
    ages = {age_s: f"{age_s:.6f}" for age_s in set(paths.ages_s)}
    rows = zip(paths.gids, paths.guids, paths.lids, paths.uses, paths.ages_s, strict=True)
    return [
        f'"age_s": {ages[age_s]}, "uses": {uses}, "path": {{"dgid": "{gid}", "dlid": {lid}, '
        f'"record": "{before}{_guid_digits(guid)}{between}{_lid_digits(lid)}'
        for gid, guid, lid, uses, age_s in rows
    ]


def _end_json(first: PathEntry) -> str:
    """The rest of the line, which is the same for all paths of a group."""
    of_path = _members(first.path, without=("dgid", "dlid", "record"))
    of_entry = _members(first, without=("dest", "age_s", "uses", "path"))
    return f'{first.path.record[_LID_DIGITS.stop :]}", {of_path}}}, {of_entry}}}'


class _Json:
    """The listing for scripts: an array with an entry on each line, and the addresses first."""

    def __init__(self) -> None:
        self._addresses: list[str] = []
        self._middles: list[list[str]] = []

    def add_addresses(self, alike: AlikeAddresses) -> None:
        self._addresses.append(_BETWEEN_LINES.join(_addresses_json(alike)))

    def add_paths(self, paths: _Paths) -> None:
        self._middles.append([] if paths.is_single else _middles_json(paths))

    def show(self, all_paths: list[_Paths], names: Names) -> None:
        @memoised
        def start(gid: str) -> str:
            name = names.of(gid)
            return f'{{"dest": "{gid}", "name": {as_json(name) if name else "null"}, '

        def lines(paths: _Paths, middles: list[str]) -> str:
            if paths.is_single:
                return as_json({**vars(paths.first), "name": names.of(paths.gids[0])})
            end = _end_json(paths.first)
            return (end + _BETWEEN_LINES).join(map(add, map(start, paths.gids), middles)) + end

        separator = "[\n"
        for text in chain(self._addresses, map(lines, all_paths, self._middles)):
            print(separator, text, sep="", end="")
            separator = _BETWEEN_LINES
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

    def take(item: CacheItem) -> None:
        nonlocal is_empty
        is_empty = False
        if isinstance(item, AddressEntry | AlikeAddresses):
            listing.add_addresses(AlikeAddresses.of(item) if isinstance(item, AddressEntry) else item)
        else:
            all_paths.append(_Paths.of(item))
            listing.add_paths(all_paths[-1])

    unknown = _receive(daemon, arguments, take)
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
