"""One port's paths: answers to single queries, and whole tables. A path is kept as its 64 bytes."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from acmd.cache.bounded import Bounded
from acmd.cache.keys import PathKey, TableKey
from acmd.cache.table import Table
from acmd.wire.ib import UNICAST_LIDS, Gid
from acmd.wire.path import DGID, PathRecord, dlid_of
from acmd.wire.question import NO_QOS

MAX_SINGLE_PATHS = 65536
_REMEMBERED_INVALIDATIONS = 256


class CachedPath(NamedTuple):
    path: bytes
    confirmed_at: float
    origin: str


class PathCache:
    def __init__(self) -> None:
        self.singles: Bounded[PathKey, CachedPath] = Bounded(MAX_SINGLE_PATHS)
        self.tables: dict[TableKey, Table] = {}
        self.uses = array("Q", bytes(8 * UNICAST_LIDS.stop))  # by DLID
        self.highest_lid = 0
        self.invalidations = 0  # an answer asked for before this last grew may be out of date
        self._recently_forgotten: deque[set[Gid | int]] = deque(maxlen=_REMEMBERED_INVALIDATIONS)

    def __len__(self) -> int:
        return len(self.singles) + sum(map(len, self.tables.values()))

    def get(self, key: PathKey) -> CachedPath | None:
        if single := self.singles.get(key):
            return single
        table = self.tables.get(name) if (name := key.table) else None
        if table is not None and (path := table.find(key)):
            return CachedPath(path, table.confirmed_at, table.origin)
        return None

    def confirm(self, key: PathKey, path: bytes | None, now: float) -> bool:
        """Store the SA's answer, or that there is no path. Returns whether that contradicts the cache."""
        old = self.get(key)
        changed = old is not None and not (path and same_route(old.path, path))
        if old and changed:
            # LIDs are swapped as well as moved, so whatever leads to either is in doubt.
            both = [old.path, path or old.path]
            self.forget({each[DGID] for each in both}, {dlid_of(each) for each in both})
        if path:
            self.singles.put(key, CachedPath(path, now, "sa"))
            self.highest_lid = max(self.highest_lid, dlid_of(path))
        return changed

    def install(self, name: TableKey, table: Table) -> None:
        """The table replaces what was known before it was asked for."""
        self.tables[name] = table
        self.highest_lid = max(self.highest_lid, table.highest_lid)
        for key, single in list(self.singles.items()):
            if single.confirmed_at <= table.confirmed_at and key[:3] == name and key.qos == NO_QOS:
                del self.singles[key]

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        self.invalidations += 1
        self._recently_forgotten.appendleft({*gids, *lids})
        for key, (path, _, _) in list(self.singles.items()):
            if path[DGID] in gids or dlid_of(path) in lids:
                del self.singles[key]
        for table in self.tables.values():
            table.forget(gids, lids)

    def clear(self) -> None:
        self.invalidations += 1
        self._recently_forgotten.clear()
        self.singles.clear()
        self.tables.clear()

    def in_doubt_since(self, invalidations: int, key: PathKey, path: bytes | None) -> bool:
        """Whether an answer that was asked for at that count of invalidations may have been overtaken by one."""
        count = self.invalidations - invalidations
        ends: set[Gid | int] = {path[DGID], dlid_of(path)} if path else {key.dgid, key.dlid}
        return count > len(self._recently_forgotten) or any(
            ends & each for each in islice(self._recently_forgotten, count)
        )

    def entries(self) -> Iterator[tuple[PathKey, CachedPath]]:
        """Each entry once. The cache may change between one and the next."""
        yield from list(self.singles.items())
        for name, table in list(self.tables.items()):
            for path in table:
                key = PathKey(*name, path[DGID])
                if key not in self.singles and (entry := self.get(key)):
                    yield key, entry


def same_route(old: bytes, new: bytes) -> bool:
    """A preloaded path has no selector bits and only a guess at the lifetime, and is none the worse for that."""
    return old == new or _route(PathRecord.decode(old)) == _route(PathRecord.decode(new))


def _route(record: PathRecord) -> tuple[object, ...]:
    return record.dgid, record.dlid, record.slid, record.sl, record.mtu_bytes, record.rate_gbps, record.hop_limit
