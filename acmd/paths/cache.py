"""One port's cached paths: the answers to single queries, and tables. Nothing here awaits or reads a clock."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from acmd.paths.keys import CachedPath, PathKey, TableKey
from acmd.paths.table import Table
from acmd.wire.ib import UNICAST_LIDS, Gid
from acmd.wire.path import DGID, dlid_of
from acmd.wire.question import Origin

MAX_SINGLE_PATHS = 65536


class Singles:
    """It keeps the newest. A change to one peer costs only that peer's entries, however many there are in all."""

    def __init__(self) -> None:
        self.entries: dict[PathKey, CachedPath] = {}  # oldest first
        self.evictions = 0
        self._by_end: dict[Gid | int, list[PathKey]] = {}  # by DGID, and by DLID

    def put(self, key: PathKey, entry: CachedPath) -> None:
        if key in self.entries:
            self.remove(key)
        if len(self.entries) >= MAX_SINGLE_PATHS:
            # Many at a time: finding a dict's first key costs as much as the keys deleted before it.
            for old in list(islice(self.entries, MAX_SINGLE_PATHS // 64)):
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
    return entry.path[DGID], dlid_of(entry.path)


MAX_TABLE_BYTES = 8 << 20  # two tables of a full subnet, or fifty of 2,000 ports
MAX_TABLES = 256
_REMEMBERED_ENDS = 4096


class PathCache:
    """It knows what it has forgotten, so that an answer that a change has overtaken is not stored.

    Whoever asks the SA takes `mark` first, and shows it to `overtaken` with the answer.
    """

    def __init__(self) -> None:
        self.singles = Singles()
        self.tables: dict[TableKey, Table] = {}
        self.table_evictions = 0
        self.uses = array("Q", bytes(8 * UNICAST_LIDS.stop))  # by DLID
        self.mark = 0
        self._all_forgotten_at = 0
        self._forgotten_at: dict[Gid | int, int] = {}

    def __len__(self) -> int:
        return len(self.singles.entries) + sum(map(len, self.tables.values()))

    def get(self, key: PathKey, now: float | None = None) -> CachedPath | None:
        """With `now`, this counts as a use of the table."""
        single = self.singles.entries.get(key)
        table = self.tables.get(key.table)
        if table is None:
            return single
        if now is not None:
            table.used_at = now
        listed = table.find(key, use=now is not None)
        if single and listed and _replaces(listed, single):
            return listed
        return single or listed

    def put(self, key: PathKey, path: bytes, now: float) -> None:
        self.singles.put(key, CachedPath(path, now, Origin.SA))

    def table_to_fill(self, name: TableKey, now: float) -> Table:
        if name not in self.tables:
            self.tables[name] = Table()
        table = self.tables[name]
        table.used_at = table.filled_at = now
        return table

    def tidy(self, name: TableKey) -> None:
        """After a table was filled: drop the singles that it replaces, and the tables that there is no room for."""
        if table := self.tables.get(name):
            for key, single in list(self.singles.entries.items()):
                if key.table == name and (listed := table.find(key)) and _replaces(listed, single):
                    self.singles.remove(key)
        size = sum(each.size_bytes for each in self.tables.values())
        for other in sorted(self.tables.keys() - {name}, key=lambda each: self.tables[each].used_at):
            if size <= MAX_TABLE_BYTES and len(self.tables) <= MAX_TABLES:
                break
            size -= self.tables.pop(other).size_bytes
            self.table_evictions += 1

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        """Drop whatever leads to one of these GIDs or LIDs."""
        if len(self._forgotten_at) >= _REMEMBERED_ENDS:
            self._forgotten_at.clear()
            self._all_forgotten_at = self.mark
        self.mark += 1
        self._forgotten_at.update(dict.fromkeys(gids, self.mark))
        self._forgotten_at.update(dict.fromkeys(lids, self.mark))
        self.singles.forget(gids)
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
        return mark < max(self._all_forgotten_at, self._forgotten_at.get(gid, 0), self._forgotten_at.get(lid, 0))

    def entries(self) -> Iterator[tuple[PathKey, CachedPath]]:
        """Each entry once. The cache may change between one and the next."""
        yield from list(self.singles.entries.items())
        for name, table in list(self.tables.items()):
            for path in table:
                key = name.path_to(path[DGID])
                if key not in self.singles.entries and (entry := self.get(key)):
                    yield key, entry


def _replaces(listed: CachedPath, single: CachedPath) -> bool:
    return listed.given_at >= single.given_at and listed.origin is not Origin.PRELOAD
