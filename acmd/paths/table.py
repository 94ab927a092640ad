"""A table: one path from this port to each other port, found by GID or by LID.

Most paths of a table differ only in their addresses, which are the peer's GUID and LID. Paths that agree in all else
form a class, and a subnet seldom has more than eight. So a table holds each peer's addresses and the number of its
class, and builds a path from that class's template when it is asked for.

If the SA gave the table to this very port for this very partition, each class is its own template. Any other table is
*inferred*: it came from another port of the same switch, or it names no partition. It then says only which peers are
alike, and the SA must say what they are like. The first lookup in each class goes to the SA, and that answer becomes
the template for the rest of the class. Switches forward by destination alone, so the peers that are alike for one port
of a switch are alike for all of them.

Nothing here awaits. A large table is filled in batches, so that its owner can serve clients in between.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from struct import Struct
from typing import TypeAlias

from acmd.paths.keys import CachedPath, PathKey
from acmd.wire.ib import GUID, NO_GID, UNICAST_LIDS, Gid, guid_of, partition
from acmd.wire.path import DGID, DLID, HOP_LIMIT, LIFETIME, MTU, RECORD, dlid_of, for_service, pkey_of, sl_of
from acmd.wire.question import Origin

PATHS_AT_A_TIME = 512  # A pass over a table lets clients be served after each batch of this size.

# This cuts a path at its two addresses. The three pieces around them are its class.
_PIECES = Struct(f">{DGID.start + GUID.start}sQ{DLID.start - DGID.stop}sH{RECORD.size - DLID.stop}s")
_Class: TypeAlias = tuple[bytes, bytes, bytes]
Entry: TypeAlias = tuple[int, int, int]  # A peer's GUID, its LID, and the number of its class.
# A dictionary grows by moving all its entries in one step, which for a whole subnet's would hold clients up. So a
# table keeps its peers in several dictionaries, called shards.
_PEERS_IN_A_SHARD = 16384
_LID_BITS = 16
_LID_MASK = (1 << _LID_BITS) - 1
_SEVERAL_GUIDS = (1 << 64) - 1  # No port has this GUID.


class Comparison(Enum):
    """What an answer of the SA means for an inferred table."""

    NOTHING_NEW = auto()
    NEW_TEMPLATE = auto()
    CONTRADICTION = auto()


def _class_of(path: bytes) -> _Class:
    before_guid, _, between, _, after_lid = _PIECES.unpack(path)
    return before_guid, between, after_lid


def _path_in(path_class: _Class, guid: int = 0, lid: int = 0) -> bytes:
    before_guid, between, after_lid = path_class
    return _PIECES.pack(before_guid, guid, between, lid, after_lid)


class Table:
    """`given_at` is when the SA was asked for it, by whichever port."""

    def __init__(self, origin: Origin, given_at: float, *, is_inferred: bool = False) -> None:
        self.origin = origin
        self.given_at = given_at
        self.used_at = given_at
        self.is_inferred = is_inferred
        # Only the SA's own answer to this port shows that a peer is in the partition, and at that LID.
        self.needs_echo = is_inferred or origin is Origin.PRELOAD
        self._classes: list[_Class] = []
        self._class_numbers: dict[_Class, int] = {}
        self._templates: list[_Class | None] = []
        # Each peer is in one shard. Its GUID is the key, and the value has its class's number above its LID.
        self._shards: list[dict[int, int]] = [{}]
        self._guid_at = array("Q")  # by LID

    # ---- Filling ----

    def add_class(self, path: bytes) -> int:
        """Return the number of this path's class, which is added if it is new."""
        return self._number_of(_class_of(path))

    def _number_of(self, path_class: _Class) -> int:
        number = self._class_numbers.get(path_class)
        if number is None:
            number = self._class_numbers[path_class] = len(self._classes)
            self._classes.append(path_class)
            self._templates.append(None if self.is_inferred else path_class)
        return number

    def add_paths(self, records: bytes) -> None:
        pieces = _PIECES.iter_unpack(records)
        self.add_entries((guid, lid, self._number_of((a, b, c))) for a, guid, b, lid, c in pieces)

    def add_entries(self, entries: Iterable[Entry]) -> None:
        """Of several entries for one GUID, the first counts. One with an impossible LID is left out."""
        if len(self._shards[-1]) >= _PEERS_IN_A_SHARD:
            self._shards.append({})
        peers = self._shards[-1]
        guid_at = self._guid_at
        for guid, lid, number in entries:
            if lid in UNICAST_LIDS and not self._class_and_lid(guid):
                peers[guid] = number << _LID_BITS | lid
                if lid >= len(guid_at):
                    guid_at.frombytes(bytes(guid_at.itemsize * (lid + PATHS_AT_A_TIME - len(guid_at))))
                guid_at[lid] = _SEVERAL_GUIDS if guid_at[lid] else guid

    # ---- Reading ----

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def _class_and_lid(self, guid: int) -> int:
        """The number of the peer's class above its LID, or 0 if the table does not list it."""
        for shard in self._shards:
            if guid in shard:
                return shard[guid]
        return 0

    def __iter__(self) -> Iterator[bytes]:
        """The paths that can be served. The table may change between one and the next."""
        for guid, lid, number in self.entries():
            if template := self._templates[number]:
                yield _path_in(template, guid, lid)

    def entries(self) -> Iterator[Entry]:
        for shard in self._shards:
            for guid in list(shard):
                if packed := shard.get(guid):
                    yield guid, packed & _LID_MASK, packed >> _LID_BITS

    @property
    def class_count(self) -> int:
        return len(self._classes)

    @property
    def classes(self) -> list[bytes]:
        """A path of each class, with no addresses."""
        return [_path_in(path_class) for path_class in self._classes]

    def lists(self, gid: Gid) -> bool:
        return bool(self._class_and_lid(guid_of(gid)))

    def _guid_with(self, lid: int) -> int:
        return self._guid_at[lid] if lid < len(self._guid_at) else 0

    def find(self, key: PathKey) -> CachedPath | None:
        """Under LMC a port has further LIDs, with paths of their own, and the table does not answer for those.

        Nor does it answer for a LID that alias GUIDs share, since only the SA knows which is the port's own.
        """
        guid = guid_of(key.dgid) if key.dgid != NO_GID else self._guid_with(key.dlid)
        packed = self._class_and_lid(guid)
        if not packed or (template := self._templates[packed >> _LID_BITS]) is None:
            return None
        path = _path_in(template, guid, packed & _LID_MASK)
        if not key.is_answered_by(path):
            return None
        if key.qos.service_id:
            path = for_service(path, key.qos.service_id)
        return CachedPath(path, self.given_at, self.origin, self.needs_echo)

    # ---- Changing ----

    def compare(self, answer: bytes) -> Comparison:
        """Compare the SA's answer with the class of its peer, and make it that class's template if it has none."""
        packed = self._class_and_lid(guid_of(answer[DGID]))
        if not self.is_inferred or not packed or packed & _LID_MASK != dlid_of(answer):
            return Comparison.NOTHING_NEW
        number = packed >> _LID_BITS
        listed = _path_in(self._classes[number])
        if answer[MTU : LIFETIME + 1] != listed[MTU : LIFETIME + 1] or answer[HOP_LIMIT] != listed[HOP_LIMIT]:
            return Comparison.CONTRADICTION
        # Each partition has an SL of its own. Within one, another SL is either a change that may concern this peer
        # alone, or was drawn at random, as under dfsssp. Either way a later answer makes a safer template.
        is_same_partition = partition(pkey_of(answer)) == partition(pkey_of(listed))
        if self._templates[number] or (is_same_partition and sl_of(answer) != sl_of(listed)):
            return Comparison.NOTHING_NEW
        self._templates[number] = _class_of(answer)
        return Comparison.NEW_TEMPLATE

    def clear(self) -> None:
        for shard in self._shards:
            shard.clear()

    def forget(self, gids: Collection[Gid], lids: Collection[int]) -> None:
        guids = [guid_of(gid) for gid in gids] + [self._guid_with(lid) for lid in lids]
        if _SEVERAL_GUIDS in guids:
            guids += [guid for shard in self._shards for guid, packed in shard.items() if packed & _LID_MASK in lids]
        for shard in self._shards:
            for guid in guids:
                shard.pop(guid, None)
