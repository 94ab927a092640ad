"""One port's cached paths: the answers to single queries, and tables. Nothing here awaits or reads a clock.

The cache does not judge how old a path may be; `finder.py` does. Its own rule is that nothing forgotten comes back. An
answer can be on its way while a peer is forgotten, because a trap has come or another answer has shown that its LID has
changed. So the cache numbers each act of forgetting. Whoever asks the SA takes the present number, `mark`, first, and
shows it to `overtaken` or `prune` with the answer.
"""

from __future__ import annotations

import mmap
from collections.abc import Collection, Iterable, Iterator

from acmd.base.containers import oldest_keys
from acmd.paths.keys import CachedPath, PathKey, TableKey
from acmd.paths.table import Table
from acmd.wire.ib import GUID, LINK_LOCAL_PREFIX, UNICAST_LIDS, Gid
from acmd.wire.path import DGID, dlid_of
from acmd.wire.question import Origin

MAX_SINGLE_PATHS = 65536


class Singles:
    """The newest answers to single queries. They are indexed by peer, so that forgetting one peer is cheap."""

    def __init__(self) -> None:
        self.entries: dict[PathKey, CachedPath] = {}  # oldest first
        self.evictions = 0
        self._by_end: dict[Gid | int, list[PathKey]] = {}  # by the DGID's GUID, and by DLID

    def put(self, key: PathKey, entry: CachedPath) -> None:
        if key in self.entries:
            self.remove(key)
        if len(self.entries) >= MAX_SINGLE_PATHS:
            for old in oldest_keys(self.entries):
                self.remove(old)
                self.evictions += 1
        self.entries[key] = entry
        for end in _ends(entry):
            self._by_end.setdefault(end, []).append(key)

    def remove(self, key: PathKey) -> None:
        for end in _ends(self.entries.pop(key)):
            self._by_end[end].remove(key)
            if not self._by_end[end]:
                del self._by_end[end]

    def forget(self, ends: Iterable[Gid | int]) -> None:
        for end in ends:
            for key in list(self._by_end.get(end, ())):
                self.remove(key)

    def clear(self) -> None:
        self.entries.clear()
        self._by_end.clear()


def _ends(entry: CachedPath) -> tuple[Gid | int, ...]:
    return entry.path[DGID][GUID], dlid_of(entry.path)


MAX_TABLE_PATHS = 100_000  # two tables of a full subnet, or fifty of 2,000 ports
MAX_TABLES = 256
_REMEMBERED_ENDS = 4096


class PathCache:
    """Where both a single answer and a table have a path, the newer of the two counts."""

    def __init__(self, *, ephemeral_ports_are_alike: bool) -> None:
        self._ephemeral_ports_are_alike = ephemeral_ports_are_alike
        self.singles = Singles()
        self.tables: dict[TableKey, Table] = {}
        self.table_evictions = 0
        # A count for each DLID. A mapping takes memory only where it is written, and most subnets use few LIDs.
        self.uses = memoryview(mmap.mmap(-1, 8 * UNICAST_LIDS.stop, mmap.MAP_PRIVATE)).cast("Q")
        self.mark = 0
        self._all_forgotten_at = 0
        self._forgotten_at: dict[Gid | int, int] = {}

    def __len__(self) -> int:
        return len(self.singles.entries) + sum(map(len, self.tables.values()))

    def table_name(self, key: PathKey) -> TableKey:
        """The name of the table that would hold this path."""
        return key.table.for_all_ephemeral_ports() if self._ephemeral_ports_are_alike else key.table

    def get(self, key: PathKey, now: float | None = None) -> CachedPath | None:
        """With `now`, this counts as a use of the path's table."""
        single = self.singles.entries.get(key)
        table = self.tables.get(self.table_name(key)) if self.tables else None
        if table is None or (single and single.given_at >= table.given_at):
            return single
        if now is not None:
            table.used_at = now
        return table.find(key) or single

    def put(self, key: PathKey, path: bytes, asked_at: float) -> None:
        self.singles.put(key, CachedPath(path, asked_at, Origin.SA))

    def put_table(self, name: TableKey, table: Table) -> None:
        """If there is no room for it, the tables that have gone unused for longest are dropped."""
        self.tables[name] = table
        paths = sum(map(len, self.tables.values()))
        for other in sorted(self.tables.keys() - {name}, key=lambda each: self.tables[each].used_at):
            if paths <= MAX_TABLE_PATHS and len(self.tables) <= MAX_TABLES:
                break
            paths -= len(self.tables.pop(other))
            self.table_evictions += 1

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        """Drop whatever leads to one of these GIDs or LIDs."""
        if len(self._forgotten_at) >= _REMEMBERED_ENDS:
            self._forgotten_at.clear()
            self._all_forgotten_at = self.mark
        self.mark += 1
        guids = [gid[GUID] for gid in gids]  # A port may also be named by its fe80:: GID.
        self._forgotten_at.update(dict.fromkeys(guids, self.mark))
        self._forgotten_at.update(dict.fromkeys(lids, self.mark))
        self.singles.forget(guids)
        self.singles.forget(lids)
        for table in self.tables.values():
            table.forget(gids, lids)

    def clear(self) -> None:
        self.mark += 1
        self._all_forgotten_at = self.mark
        self._forgotten_at.clear()
        self.singles.clear()
        self.tables.clear()

    def overtaken(self, mark: int, gid: Gid, lid: int) -> bool:
        """Whether what the SA says of this port, asked at `mark`, may be older than something forgotten since."""
        if mark == self.mark:
            return False
        return mark < max(self._all_forgotten_at, self._forgotten_at.get(gid[GUID], 0), self._forgotten_at.get(lid, 0))

    def prune(self, table: Table, mark: int) -> None:
        """Take out of a table that was asked for at `mark` whatever has been forgotten since."""
        if mark < self._all_forgotten_at:
            table.clear()
        ends = [end for end, forgotten_at in self._forgotten_at.items() if forgotten_at > mark]
        gids = [LINK_LOCAL_PREFIX + end for end in ends if isinstance(end, bytes)]
        table.forget(gids, {end for end in ends if isinstance(end, int)})

    def entries(self) -> Iterator[tuple[PathKey, CachedPath]]:
        """Each entry once. The cache may change between one and the next."""
        for key in list(self.singles.entries):
            if entry := self.get(key):
                yield key, entry
        for name, table in list(self.tables.items()):
            for path in table:
                key = name.path_to(path[DGID])
                if key not in self.singles.entries and (entry := table.find(key)):
                    yield key, entry
