"""A port's table: one path to each other port, found by GID or by LID. A newer one merges in, removing nothing."""

from __future__ import annotations

import math
from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress

from acmd.paths.keys import CachedPath, PathKey
from acmd.wire.ib import NO_GID, UNICAST_LIDS, Gid
from acmd.wire.path import DGID, RECORD, dlid_of
from acmd.wire.question import Origin

_SIZE = RECORD.size
_SHARED = 0xFFFF  # in place of a number: alias GUIDs share this LID, and only the SA knows the port's own
MAX_PATHS = _SHARED - 1  # a subnet has fewer LIDs than that
_FEWEST_SLOTS = 64


class Table:
    """Flat arrays, since dictionaries of 48,000 paths take four times the memory, for each port and partition.

    Paths are numbered from 1. Number 0 is blank, and a forgotten path has DLID 0 in `_dlids`.
    """

    def __init__(self) -> None:
        self.used_at = -math.inf
        self.filled_at = -math.inf
        self._count = 0
        self._paths = bytearray(_SIZE)
        self._dlids = array("H", [0])
        self._given_at = array("d", [0])
        self._preloaded = array("B", [0])
        self._used = bytearray(1)  # since it was last filled
        self._by_lid = array("H")
        self._by_gid = array("H", bytes(2 * _FEWEST_SLOTS))  # a hash table, with linear probing

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bytes]:
        return (self._path(number) for number in range(len(self._dlids)) if self._dlids[number])

    @property
    def size_bytes(self) -> int:
        arrays = self._dlids, self._given_at, self._preloaded, self._by_lid, self._by_gid
        return len(self._paths) + len(self._used) + sum(len(each) * each.itemsize for each in arrays)

    @property
    def paths_used(self) -> int:
        return self._used.count(1)

    def _path(self, number: int) -> bytes:
        return bytes(self._paths[number * _SIZE : (number + 1) * _SIZE])

    def _slot(self, gid: Gid) -> int:
        """The GID's slot, or the free one where it belongs."""
        slots = self._by_gid
        slot = hash(gid) % len(slots)
        while (number := slots[slot]) and not self._paths.startswith(gid, number * _SIZE + DGID.start):
            slot = (slot + 1) % len(slots)
        return slot

    def reserve(self, count: int) -> None:
        """Make room for that many paths in all, so that `put` need not stop to."""
        if 2 * count > len(self._by_gid):
            self._by_gid = array("H", bytes(2 * 3 * count))
            for number in range(1, len(self._dlids)):
                self._by_gid[self._slot(self._path(number)[DGID])] = number

    def put(self, path: bytes, now: float, *, preloaded: bool = False) -> bool:
        """All paths of one reply come with the same `now`. Returns whether this one was taken.

        Of several to one GID the first counts, and one from a file never replaces another.
        """
        dlid = dlid_of(path)
        if dlid not in UNICAST_LIDS:
            return False
        number = self._by_gid[self._slot(path[DGID])] or self._append(path)
        if not number or (self._dlids[number] and (preloaded or self._given_at[number] == now)):
            return False
        self._index_lid(dlid, number, now)
        self._count += not self._dlids[number]
        self._paths[number * _SIZE : (number + 1) * _SIZE] = path
        self._dlids[number] = dlid
        self._given_at[number] = now
        self._preloaded[number] = preloaded
        self._used[number] = False
        return True

    def _append(self, path: bytes) -> int:
        """The number of a new, forgotten path; 0 if the table is full."""
        number = len(self._dlids)
        if number > MAX_PATHS:
            return 0
        self.reserve(number)
        self._by_gid[self._slot(path[DGID])] = number
        self._paths += path
        self._dlids.append(0)
        self._given_at.append(0)
        self._preloaded.append(0)
        self._used.append(0)
        return number

    def _index_lid(self, lid: int, number: int, now: float) -> None:
        if lid >= len(self._by_lid):
            self._by_lid.frombytes(bytes(2 * (lid + 1 - len(self._by_lid))))
        holder = self._by_lid[lid]
        shared = holder == _SHARED or (self._dlids[holder] == lid and self._given_at[holder] == now)
        self._by_lid[lid] = _SHARED if shared else number

    def find(self, key: PathKey, *, use: bool = False) -> CachedPath | None:
        """Under LMC a port has further LIDs, with paths of their own; the table does not answer for those."""
        if key.dgid != NO_GID:
            number = self._by_gid[self._slot(key.dgid)]
        else:
            number = self._by_lid[key.dlid] if key.dlid < len(self._by_lid) else 0
        if number == _SHARED or not self._dlids[number]:
            return None
        self._used[number] |= use
        path = self._path(number)
        origin = Origin.PRELOAD if self._preloaded[number] else Origin.TABLE
        return CachedPath(path, self._given_at[number], origin) if key.is_answered_by(path) else None

    def forget(self, gids: Collection[Gid], lids: Collection[int]) -> None:
        for gid in gids:
            self._forget(self._by_gid[self._slot(gid)])
        for lid in filter(None, lids):
            with suppress(ValueError):
                while True:
                    self._forget(self._dlids.index(lid))

    def _forget(self, number: int) -> None:
        self._count -= bool(self._dlids[number])
        self._dlids[number] = 0
