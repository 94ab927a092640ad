"""A port's answers to single queries, by question and by where they lead."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from acmd.cache.entry import CachedPath
from acmd.cache.keys import PathKey
from acmd.wire.ib import Gid
from acmd.wire.path import DGID, dlid_of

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
