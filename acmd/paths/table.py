"""A table: one path from this port to each other port, found by GID or by LID."""

from __future__ import annotations

import random
import sys
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import compress
from operator import eq

from acmd.paths.keys import CachedPath, PathKey
from acmd.wire.ib import GUID, NO_GID, UNICAST_LIDS, Gid
from acmd.wire.path import DGID, DLID, RECORD, dlid_of, for_service
from acmd.wire.question import Origin

_SIZE = RECORD.size
_GUID_AT = DGID.start + GUID.start
_NONE = 0xFFFF  # This number means that there is no path. No subnet has so many ports.
PATHS_AT_A_TIME = 512  # A pass over a table lets clients be served after each batch of this size.


class Table:
    """It is kept in flat arrays, since dictionaries of 48,000 paths take four times the memory.

    `_guids` is sorted, and `_by_guid` has the number of each one's path. A forgotten path has DLID 0 in `_dlids`.
    """

    def __init__(
        self, origin: Origin, given_at: float, records: bytes, *, needs_checks: bool = False, needs_echo: bool = False
    ) -> None:
        self.origin = origin
        self.given_at = given_at
        self.used_at = given_at
        self.needs_checks = needs_checks
        self.needs_echo = needs_echo
        self.has_passed_checks = False  # in any burst
        self._index(records)

    def _index(self, paths: bytes) -> None:
        """Of several paths to one GUID, the first counts. No step but the one for bad LIDs loops in Python."""
        self._paths = paths = paths[: _NONE * _SIZE]
        guids = array("Q", paths)[_GUID_AT // 8 :: _SIZE // 8]
        self._dlids = dlids = array("H", paths)[DLID.start // 2 :: _SIZE // 2]
        if sys.byteorder == "little":
            guids.byteswap()
            dlids.byteswap()
        self._by_guid = array("H", sorted(range(len(guids)), key=guids.__getitem__))
        self._guids = array("Q", map(guids.__getitem__, self._by_guid))
        for repeated in compress(self._by_guid[1:], map(eq, self._guids, self._guids[1:])):
            dlids[repeated] = 0
        if self.highest_lid not in UNICAST_LIDS:
            self._dlids = array("H", (dlid if dlid in UNICAST_LIDS else 0 for dlid in dlids))
        self._count = len(dlids) - self._dlids.count(0)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[bytes]:
        return (self._path(number) for number, dlid in enumerate(self._dlids) if dlid)

    @property
    def size_bytes(self) -> int:
        return (_SIZE + self._guids.itemsize + 3 * self._dlids.itemsize) * len(self._guids)

    @property
    def highest_lid(self) -> int:
        return max(self._dlids, default=0)

    def _path(self, number: int) -> bytes:
        return self._paths[number * _SIZE : (number + 1) * _SIZE]

    def _number_of(self, gid: Gid) -> int:
        """Only the GUID counts."""
        guid = int.from_bytes(gid[GUID], "big")
        at = bisect_left(self._guids, guid)
        return self._by_guid[at] if at < len(self._guids) and self._guids[at] == guid else _NONE

    @cached_property
    def _by_lid(self) -> array[int]:
        """A LID that alias GUIDs share has no path here, since only the SA knows which is the port's own."""
        lids = [dlid_of(self._path(number)) for number in range(len(self._dlids))]
        numbers = array("H", [_NONE]) * (max(lids, default=0) + 1)
        seen = set()
        for number, lid in enumerate(lids):
            numbers[lid] = _NONE if lid in seen else number
            seen.add(lid)
        return numbers

    def find(self, key: PathKey) -> CachedPath | None:
        """Under LMC a port has further LIDs, with paths of their own. The table does not answer for those."""
        if key.dgid != NO_GID:
            number = self._number_of(key.dgid)
        else:
            number = self._by_lid[key.dlid] if key.dlid < len(self._by_lid) else _NONE
        if number == _NONE or not self._dlids[number]:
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
            if (number := self._number_of(gid)) != _NONE:
                self._forget(number)
        for lid in filter(None, lids):
            with suppress(ValueError):
                while True:
                    self._forget(self._dlids.index(lid))

    def _forget(self, number: int) -> None:
        self._count -= bool(self._dlids[number])
        self._dlids[number] = 0
