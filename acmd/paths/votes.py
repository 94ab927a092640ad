"""What a port puts into a shared table, and what it takes from those of others. Nothing here does I/O.

A shared table lists only the peers that its fetcher reaches at the full MTU and rate of its own link, so an entry can
never throttle a connection. A listener takes the entries that most tables agree on, so no one port can mislead it.
An entry that some table lacks is disputed: a slow link or a QoS rule limits that table's port, and may limit this one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from acmd.host.interfaces import PortInfo
from acmd.wire.ib import CODE_BITS, GUID, PREFIX, UNICAST_LIDS
from acmd.wire.path import DGID, DLID, LIFETIME, MTU, RATE, SGID, dlid_of, sl_of
from acmd.wire.sharing import GUID_SIZE, Message

MAX_SENDERS = 24  # Each may hold 0.4 MB of a listener's memory.
_FEWEST_COPIES = 3
_NO_GUID = bytes(GUID_SIZE)

Entry: TypeAlias = tuple[int, bytes]  # a port's LID and GUID


def sl_and_lifetime(path: bytes) -> tuple[int, int]:
    return sl_of(path), path[LIFETIME] & CODE_BITS


def is_at_full_speed(path: bytes, port: PortInfo) -> bool:
    return path[MTU] & CODE_BITS == port.mtu_code and path[RATE] & CODE_BITS == port.rate_code


class TableToShare:
    """The GUIDs that a port shares. The port lists itself too, so that the tables of all ports are the same bytes."""

    def __init__(self, port: PortInfo) -> None:
        self._port = port
        self._guids = {port.lid >> port.lmc: port.gids[0][GUID]}

    def add(self, path: bytes) -> None:
        """The path must lead to another port. Alias GUIDs are left to the SA."""
        number, further = divmod(dlid_of(path), 1 << self._port.lmc)
        gid = path[DGID]
        if is_at_full_speed(path, self._port) and not further and gid[PREFIX] == path[SGID][PREFIX]:
            self._guids[number] = _NO_GUID if number in self._guids else gid[GUID]

    def parts(self, lids_per_part: int) -> list[bytes]:
        guids = self._guids
        firsts = range(0, max(guids) + 1, lids_per_part)
        return [b"".join([guids.get(n, _NO_GUID) for n in range(first, first + lids_per_part)]) for first in firsts]


class Votes:
    """The parts of the tables that other ports have shared in one launch. Each port has one vote on each LID."""

    def __init__(self) -> None:
        # For each part's number, each distinct content and who sent it.
        self._copies: defaultdict[int, dict[bytes, set[int]]] = defaultdict(dict)
        self._lengths: dict[int, int] = {}  # how many parts each sender's table has

    def add(self, sender: int, message: Message) -> None:
        if sender not in self._lengths and len(self._lengths) >= MAX_SENDERS:
            return
        if message.parts == self._lengths.setdefault(sender, message.parts):
            copies = self._copies[message.part]
            if not any(sender in senders for senders in copies.values()):
                copies.setdefault(message.guids, set()).add(sender)

    def entries_by_part(self, lmc: int) -> Iterator[dict[frozenset[int], list[Entry]]]:
        """The entries that more than half of the tables have, grouped by the senders whose tables lack them."""
        for part, copies in self._copies.items():
            # A table that ends before this part lists none of its ports. One whose packet was lost abstains.
            ended = frozenset(sender for sender, length in self._lengths.items() if length <= part)
            voters = ended.union(*copies.values())
            if len(voters) < _FEWEST_COPIES:
                continue
            columns = list(zip(*map(_split, copies), strict=True))
            groups = defaultdict(list)
            for number, column in enumerate(columns, part * len(columns)):
                guid, others = (column[0], ended) if len(copies) == 1 else _winner(column, copies.values(), voters)
                if 2 * len(others) < len(voters) and guid != _NO_GUID and number << lmc in UNICAST_LIDS:
                    groups[others].append((number << lmc, guid))
            yield groups


def _split(part: bytes) -> list[bytes]:
    return [part[at : at + GUID_SIZE] for at in range(0, len(part), GUID_SIZE)]


def _winner(
    guids: Sequence[bytes], senders: Iterable[set[int]], voters: frozenset[int]
) -> tuple[bytes, frozenset[int]]:
    """The GUID that most voters give for one LID, and the voters that do not give it."""
    others: dict[bytes, frozenset[int]] = {}
    for guid, ports in zip(guids, senders, strict=True):
        others[guid] = others.get(guid, voters) - ports
    return min(others.items(), key=lambda each: len(each[1]))


def paths_like(model: bytes, entries: Iterable[Entry]) -> Iterator[bytes]:
    """A path for each LID and GUID, with every other field from `model`, which is one of the port's own answers."""
    before_guid = model[: DGID.stop - GUID_SIZE]
    between = model[DGID.stop : DLID.start]
    after_lid = model[DLID.stop :]
    return (b"".join((before_guid, guid, between, lid.to_bytes(2, "big"), after_lid)) for lid, guid in entries)
