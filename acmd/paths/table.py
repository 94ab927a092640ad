"""A table: one path from this port to each other port, found by GID or by LID."""

from __future__ import annotations

import random
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from acmd.paths.keys import CachedPath, PathKey
from acmd.wire.ib import GUID, NO_GID, UNICAST_LIDS, Gid
from acmd.wire.path import DGID, DLID, RECORD, for_service
from acmd.wire.question import Origin

_SIZE = RECORD.size
_AMBIGUOUS = 0xFFFF  # It stands for a LID that alias GUIDs share. Only the SA knows which is the port's own.
MAX_PATHS = _AMBIGUOUS - 1  # A subnet has fewer LIDs than that.
PATHS_AT_A_TIME = 512  # A pass over a table lets clients be served after each batch of this size.


class Table:
    """It is kept in flat arrays, since dictionaries of 48,000 paths take four times the memory.

    Paths are numbered from 1. Number 0 is blank, and a forgotten path has DLID 0 in `_dlids`.
    """

    def __init__(
        self, origin: Origin, given_at: float, room: int, *, needs_checks: bool = False, needs_echo: bool = False
    ) -> None:
        self.origin = origin
        self.given_at = given_at
        self.used_at = given_at
        self.needs_checks = needs_checks
        self.needs_echo = needs_echo
        self.has_passed_checks = False  # in any burst
        self._room = min(room, MAX_PATHS)
        self._count = 0
        self._paths = bytearray(_SIZE)
        self._dlids = array("H", [0])
        self._by_lid = array("H")
        self._by_gid = array("H", bytes(2 * (2 * self._room + 1)))  # a hash table, with linear probing

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bytes]:
        return (self._path(number) for number, dlid in enumerate(self._dlids) if dlid)

    @property
    def size_bytes(self) -> int:
        return len(self._paths) + 2 * (len(self._dlids) + len(self._by_lid) + len(self._by_gid))

    @property
    def highest_lid(self) -> int:
        return max(self._dlids)

    def _path(self, number: int) -> bytes:
        return bytes(self._paths[number * _SIZE : (number + 1) * _SIZE])

    def _slot(self, gid: Gid) -> int:
        """The GID's slot in the hash table, or the free one where it belongs. Only its GUID counts."""
        guid = gid[GUID]
        slots = self._by_gid
        slot = hash(guid) % len(slots)
        while (number := slots[slot]) and not self._paths.startswith(guid, number * _SIZE + DGID.start + GUID.start):
            slot = (slot + 1) % len(slots)
        return slot

    def extend(self, paths: Iterable[bytes]) -> None:
        """Of several paths to one GID, the first counts."""
        by_lid = self._by_lid
        for path in paths:
            dlid = int.from_bytes(path[DLID], "big")
            slot = self._slot(path[DGID])
            number = len(self._dlids)
            if dlid not in UNICAST_LIDS or self._by_gid[slot] or number > self._room:
                continue
            if dlid >= len(by_lid):
                by_lid.frombytes(bytes(2 * (dlid + 256 - len(by_lid))))
            by_lid[dlid] = _AMBIGUOUS if by_lid[dlid] else number
            self._by_gid[slot] = number
            self._dlids.append(dlid)
            self._paths += path
            self._count += 1

    def find(self, key: PathKey) -> CachedPath | None:
        """Under LMC a port has further LIDs, with paths of their own. The table does not answer for those."""
        if key.dgid != NO_GID:
            number = self._by_gid[self._slot(key.dgid)]
        else:
            number = self._by_lid[key.dlid] if key.dlid < len(self._by_lid) else 0
        if number == _AMBIGUOUS or not self._dlids[number]:
            return None
        path = self._path(number)
        if not key.is_answered_by(path):
            return None
        if self.needs_checks:
            path = for_service(path, key.qos.service_id)
        return CachedPath(path, self.given_at, self.origin, self.needs_checks, self.needs_echo)

    def draw(self) -> Gid:
        """The GID of a port at random. The table must not be empty."""
        return self._path(random.choice([number for number, dlid in enumerate(self._dlids) if dlid]))[DGID]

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
