"""A port's whole table: one path to each other port, found by GID or by LID."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable, Iterator

from acmd.cache.keys import PathKey
from acmd.wire.ib import NO_GID, UNICAST_LIDS, Gid
from acmd.wire.path import DGID, DLID, RECORD, dlid_of

MAX_PATHS = 0xFFFF  # a subnet has fewer LIDs than that
_SLOTS = 1 << 17
_SIZE = RECORD.size


class Table:
    """Flat arrays, since dictionaries of 48,000 paths take four times the memory, for each port and partition.

    Paths are numbered from 1. Number 0 is blank, as is a forgotten path's DLID.
    """

    def __init__(self, confirmed_at: float, origin: str) -> None:
        self.confirmed_at, self.origin = confirmed_at, origin
        self.highest_lid = self._count = 0
        self._paths = bytearray(_SIZE)
        self._by_lid = array("H", bytes(2 * UNICAST_LIDS.stop))
        self._by_gid = array("H", bytes(2 * _SLOTS))  # a hash table, with linear probing

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bytes]:
        return filter(dlid_of, map(self._path, range(len(self._paths) // _SIZE)))

    def _path(self, number: int) -> bytes:
        return bytes(self._paths[number * _SIZE : (number + 1) * _SIZE])

    def _slot(self, gid: Gid) -> int:
        """The GID's slot, or the free one where it belongs."""
        slot = hash(gid) % _SLOTS
        while (number := self._by_gid[slot]) and not self._paths.startswith(gid, number * _SIZE + DGID.start):
            slot = (slot + 1) % _SLOTS
        return slot

    def extend(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            dlid, slot, number = dlid_of(path), self._slot(path[DGID]), len(self._paths) // _SIZE
            if dlid in UNICAST_LIDS and not self._by_gid[slot] and number <= MAX_PATHS:
                self._paths += path
                self._by_gid[slot] = number
                self._by_lid[dlid] = self._by_lid[dlid] or number
                self._count += 1
                if dlid > self.highest_lid:
                    self.highest_lid = dlid

    def _number(self, gid: Gid, lid: int) -> int:
        if gid != NO_GID:
            return self._by_gid[self._slot(gid)]
        return self._by_lid[lid] if lid in UNICAST_LIDS else 0

    def find(self, key: PathKey) -> bytes | None:
        """Under LMC a port has further LIDs, with paths of their own; the table does not answer for those."""
        path = self._path(self._number(key.dgid, key.dlid))
        return path if key.is_answered_by(path) else None

    def forget(self, gids: Collection[Gid], lids: Collection[int]) -> None:
        for number in [*(self._number(gid, 0) for gid in gids), *(self._number(NO_GID, lid) for lid in lids)]:
            self._count -= bool(dlid_of(self._path(number)))
            self._paths[number * _SIZE + DLID.start : number * _SIZE + DLID.stop] = bytes(2)
