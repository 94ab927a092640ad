"""`cache`: the entries of all ports' caches that a command selects.

Eight rails on a large subnet hold 160,000 paths, and a report of each would take many seconds. So entries are selected
before any is described, and a table is described once for each class of paths, with a few numbers for each peer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import trio

from acmd.admin.caches import ENTRIES_PER_TURN, age_s, path_entry
from acmd.base.containers import batches
from acmd.node.active import ActivePort
from acmd.node.node import Node
from acmd.paths.keys import CachedPath, TableKey
from acmd.paths.table import PATHS_AT_A_TIME, Table
from acmd.wire.address import Address
from acmd.wire.control.entries import PEER_ROW, AddressEntry, AlikePaths, CacheEntry, PathEntry
from acmd.wire.ib import GUID, Gid, gid_text, partition
from acmd.wire.path import DGID, DLID, dlid_of, pkey_of
from acmd.wire.question import Origin

_DEST_GUID = slice(DGID.start + GUID.start, DGID.stop)
_ADDRESSES_PER_TURN = 256


@dataclass(frozen=True)
class Peers:
    """Some destinations, by all that they are known by."""

    addresses: set[Address]
    guids: set[bytes]
    lids: set[int]


@dataclass(frozen=True)
class Selection:
    """An entry must fit each of these that is given."""

    kind: str | None
    ports: set[tuple[str, int]] | None
    pkey: int
    origin: Origin | None
    peers: Peers | None

    def fits(self, pkey: int | None, origin: Origin) -> bool:
        return self.origin in (None, origin) and (not (self.pkey and pkey) or partition(pkey) == partition(self.pkey))

    def has_address(self, address: Address, gid: Gid) -> bool:
        return self.peers is None or address in self.peers.addresses or gid[GUID] in self.peers.guids

    def has_path(self, path: bytes) -> bool:
        return self.peers is None or path[_DEST_GUID] in self.peers.guids or dlid_of(path) in self.peers.lids


def listing(node: Node, selection: Selection, *, compact: bool) -> Iterator[list[CacheEntry | AlikePaths]]:
    """The entries in lists, each of which is little work and may be empty. The caches may change in between."""
    for port in node.directory.active:
        if selection.ports is None or (port.info.device, port.info.number) in selection.ports:
            if selection.kind != "path":
                yield from _addresses(port, selection)
            if selection.kind != "address":
                yield from _paths(port, selection, compact=compact)
    if selection.kind != "path" and selection.ports is None:
        for lines in batches(node.settings.hosts.entries(), _ADDRESSES_PER_TURN):
            yield [
                AddressEntry("address", None, None, pkey, str(address), gid_text(gid), Origin.HOSTS_FILE, None)
                for pkey, address, gid in lines
                if selection.has_address(address, gid) and selection.fits(pkey, Origin.HOSTS_FILE)
            ]


def _addresses(port: ActivePort, selection: Selection) -> Iterator[list[CacheEntry | AlikePaths]]:
    for endpoint in port.endpoints.values():
        place = port.info.device, port.info.number, endpoint.pkey
        for owners in batches(endpoint.finder.entries(endpoint.own.ifindexes), _ADDRESSES_PER_TURN):
            yield [
                AddressEntry(
                    "address", *place, str(address), gid_text(owner.gid), owner.origin, age_s(owner.confirmed_at)
                )
                for address, owner in owners
                if selection.has_address(address, owner.gid) and selection.fits(endpoint.pkey, owner.origin)
            ]


def _paths(port: ActivePort, selection: Selection, *, compact: bool) -> Iterator[list[CacheEntry | AlikePaths]]:
    """A question that has both a single answer and a table's is listed once, with the newer of the two."""
    cache = port.paths.cache
    listed: defaultdict[TableKey, set[Gid]] = defaultdict(set)
    for keys in batches(list(cache.singles.entries), ENTRIES_PER_TURN):
        for key in keys:
            if not key.dlid:
                listed[key.table].add(key.dgid)
        yield [
            path_entry(port, key, entry)
            for key in keys
            if (entry := cache.get(key))
            and selection.has_path(entry.path)
            and selection.fits(key.pkey or pkey_of(entry.path), entry.origin)
        ]
    for name, table in list(cache.tables.items()):
        if selection.fits(name.pkey, table.origin):
            yield from _table_paths(port, name, table, listed[name], selection, compact=compact)


def _table_paths(
    port: ActivePort, name: TableKey, table: Table, listed: set[Gid], selection: Selection, *, compact: bool
) -> Iterator[list[CacheEntry | AlikePaths]]:
    def describe(path: bytes) -> PathEntry | None:
        key = name.path_to(path[DGID])
        return path_entry(port, key, entry) if (entry := table.find(key)) else None

    for batch in batches(table, PATHS_AT_A_TIME if compact or selection.peers else ENTRIES_PER_TURN):
        paths = [path for path in batch if path[DGID] not in listed and selection.has_path(path)]
        if not compact:
            yield list(filter(None, map(describe, paths)))
            continue
        yield [
            AlikePaths("alike", first, b"".join(rows).hex())
            for path, rows in _alike(port, table, paths)
            if (first := describe(path))
        ]


def _alike(port: ActivePort, table: Table, paths: list[bytes]) -> list[tuple[bytes, list[bytes]]]:
    """Group the paths by all that a row leaves out. Each group is its first path, and a row for each of its paths."""
    now = trio.current_time()
    uses = port.paths.cache.uses
    latest = port.paths.confirmations.latest
    groups: dict[tuple[object, ...], tuple[bytes, list[bytes]]] = {}
    for path in paths:
        confirmation = latest(CachedPath(path, table.given_at, table.origin, table.needs_echo))
        is_echo = confirmation.by is Origin.ECHO
        key = path[: _DEST_GUID.start], path[DGID.stop : DLID.start], path[DLID.stop :], is_echo
        if key not in groups:
            groups[key] = path, []
        lid = dlid_of(path)
        groups[key][1].append(
            PEER_ROW.pack(path[_DEST_GUID], lid, uses[lid], now - (confirmation.at if is_echo else table.given_at))
        )
    return list(groups.values())
