"""`cache`: the entries of all ports' caches that a command selects.

Eight rails on a large subnet hold 160,000 paths, and a report of each would take many seconds. So entries are selected
before any is described, and a table is described once for each class of paths, with a few numbers for each peer.
Addresses are grouped too, since a hosts file or the kernel may have several for each peer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import TypeAlias

import trio

from acmd.admin.caches import ENTRIES_PER_TURN, path_entry
from acmd.base.containers import batches
from acmd.node.active import ActivePort
from acmd.node.node import Node
from acmd.paths.cache import PathCache
from acmd.paths.keys import CachedPath, PathKey, TableKey
from acmd.paths.table import PATHS_AT_A_TIME, Entry, Table
from acmd.wire.address import Address
from acmd.wire.control.entries import PEER_ROW, AddressEntry, AlikeAddresses, AlikePaths, CacheItem, PathEntry
from acmd.wire.ib import LINK_LOCAL_PREFIX, Gid, gid_text, guid_of, partition
from acmd.wire.path import DGID, dlid_of, pkey_of
from acmd.wire.question import Origin

_ADDRESSES_PER_TURN = 256

_Source: TypeAlias = tuple[str | None, int | None, int | None, Origin]  # A device, a port, a P_Key and an origin.
_Owned: TypeAlias = tuple[_Source, Address, Gid, float | None]  # The last is when the address was confirmed.


@dataclass(frozen=True)
class Peers:
    """Some destinations, by all that they are known by."""

    addresses: set[Address]
    guids: set[int]
    lids: set[int]

    def has_path(self, path: bytes) -> bool:
        return guid_of(path[DGID]) in self.guids or dlid_of(path) in self.lids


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
        return self.peers is None or address in self.peers.addresses or guid_of(gid) in self.peers.guids

    def has_path(self, path: bytes) -> bool:
        return self.peers is None or self.peers.has_path(path)

    def among(self, entries: list[Entry]) -> list[Entry]:
        """Those of a table's entries that lead to the selected peers."""
        if not (peers := self.peers):
            return entries
        return [(guid, lid, number) for guid, lid, number in entries if guid in peers.guids or lid in peers.lids]


def listing(node: Node, selection: Selection, *, grouped: bool) -> Iterator[list[CacheItem]]:
    """The entries in lists, each of which is little work and may be empty. The caches may change in between."""
    for port in node.directory.active:
        if selection.ports is None or (port.info.device, port.info.number) in selection.ports:
            if selection.kind != "path":
                yield from _addresses(_known_to(port), selection, grouped=grouped)
            if selection.kind != "address":
                yield from _paths(port, selection, grouped=grouped)
    if selection.kind != "path" and selection.ports is None:
        yield from _addresses(_in_hosts_file(node), selection, grouped=grouped)


# ---- Addresses ----


def _known_to(port: ActivePort) -> Iterator[_Owned]:
    for endpoint in list(port.endpoints.values()):
        for address, owner in endpoint.finder.entries(endpoint.own.ifindexes):
            source = port.info.device, port.info.number, endpoint.pkey, owner.origin
            yield source, address, owner.gid, owner.confirmed_at


def _in_hosts_file(node: Node) -> Iterator[_Owned]:
    for pkey, address, gid in node.settings.hosts.entries():
        yield (None, None, pkey, Origin.HOSTS_FILE), address, gid, None


def _addresses(owned: Iterable[_Owned], selection: Selection, *, grouped: bool) -> Iterator[list[CacheItem]]:
    for batch in batches(owned, _ADDRESSES_PER_TURN):
        items: list[CacheItem] = []
        for (device, number, pkey, origin), run in groupby(batch, itemgetter(0)):
            rows = [(address, gid, at) for _, address, gid, at in run if selection.has_address(address, gid)]
            if rows and selection.fits(pkey, origin):
                now = trio.current_time()
                dests = tuple(str(address) for address, _, _ in rows)
                gids = tuple(gid.hex() for _, gid, _ in rows)
                ages_s = tuple(None if at is None else now - at for _, _, at in rows)
                first = AddressEntry("address", device, number, pkey, dests[0], gid_text(rows[0][1]), origin, ages_s[0])
                alike = AlikeAddresses("alike addresses", first, dests, gids, ages_s)
                items += [alike] if grouped else alike.entries()
        yield items


# ---- Paths ----


def _paths(port: ActivePort, selection: Selection, *, grouped: bool) -> Iterator[list[CacheItem]]:
    """A question that has both a single answer and a table's is listed once, with the newer of the two."""
    cache = port.paths.cache
    listed: defaultdict[TableKey, set[int]] = defaultdict(set)
    for keys in batches(list(cache.singles.entries), ENTRIES_PER_TURN):
        for key in _as_a_table_asks(cache, keys):
            listed[key.table].add(guid_of(key.dgid))
        yield [
            path_entry(port, key, entry)
            for key in keys
            if (entry := cache.get(key))
            and selection.has_path(entry.path)
            and selection.fits(key.pkey or pkey_of(entry.path), entry.origin)
        ]
    for name, table in list(cache.tables.items()):
        if selection.fits(name.pkey, table.origin):
            yield from _table_paths(port, name, table, listed[name], selection, grouped=grouped)


def _as_a_table_asks(cache: PathCache, keys: list[PathKey]) -> list[PathKey]:
    """Those keys of single answers that name their peer as a table does: by the GID that is in the path, and no LID."""
    singles = cache.singles.entries
    return [key for key in keys if not key.dlid and (single := singles.get(key)) and single.path[DGID] == key.dgid]


def _table_paths(
    port: ActivePort, name: TableKey, table: Table, listed: set[int], selection: Selection, *, grouped: bool
) -> Iterator[list[CacheItem]]:
    def describe(guid: int) -> PathEntry | None:
        entry = _path_to(guid, name, table)
        return path_entry(port, name.path_to(entry.path[DGID]), entry) if entry else None

    for batch in batches(table.entries(), PATHS_AT_A_TIME if grouped or selection.peers else ENTRIES_PER_TURN):
        entries = [entry for entry in selection.among(batch) if entry[0] not in listed]
        if not grouped:
            yield [path for guid, _, _ in entries if (path := describe(guid))]
            continue
        yield [
            AlikePaths("alike paths", first, rows.hex())
            for guid, rows in _alike(port, name, table, entries)
            if (first := describe(guid))
        ]


def _path_to(guid: int, name: TableKey, table: Table) -> CachedPath | None:
    """None if the table is inferred, and the SA has yet to say what the paths of that peer's class are like."""
    return table.find(name.path_to(LINK_LOCAL_PREFIX + guid.to_bytes(8, "big")))


def _alike(port: ActivePort, name: TableKey, table: Table, entries: list[Entry]) -> list[tuple[int, bytes]]:
    """Group entries by their class, and by whether an echo confirmed them. A group is its first GUID and its rows."""
    classes: defaultdict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        classes[entry[2]].append(entry)
    now = trio.current_time()
    uses = port.paths.cache.uses
    groups: dict[Entry, list[bytes]] = {}  # by their first entry
    for members in classes.values():
        if not (sample := _path_to(members[0][0], name, table)):
            continue
        by_echo: dict[bool, list[bytes]] = {}
        for entry, echoed_at in zip(members, port.paths.confirmations.echoed_at(sample, members), strict=True):
            guid, lid, _ = entry
            is_echo = echoed_at is not None
            if is_echo not in by_echo:
                by_echo[is_echo] = groups[entry] = []
            confirmed_at = table.given_at if echoed_at is None else echoed_at
            by_echo[is_echo].append(PEER_ROW.pack(guid, lid, uses[lid], now - confirmed_at))
    return [(first[0], b"".join(groups[first])) for first in sorted(groups, key=entries.index)]
