"""The packets by which the ports of one switch share a path table.

A port multicasts that it is FETCHING its table, and later that it OFFERS it. A port that wants the table sends WANT,
with the numbers of some parts, and gets each PART. Those two go by unicast.

The parts, joined in order, are the number of classes, a PathRecord for each class, and then an entry for each peer.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int32ub, Int64ub

from acmd.wire.format import Format, Malformed
from acmd.wire.ib import Gid
from acmd.wire.path import RECORD
from acmd.wire.question import Qos

MAGIC = b"acmd"
VERSION = 2
LARGEST_PACKET = 2048
# Ports take notice of one another only if they have all of this in common.
TOPIC = Format(
    "switch_lid" / Int16ub,
    "pkey" / Int16ub,
    "pkeys_digest" / Int32ub,
    "mtu_code" / Int8ub,
    "rate_code" / Int8ub,
    "lmc" / Int8ub,
    "grh_required" / Int8ub,  # A virtual function's paths all have a hop limit, which hides that of its peers.
    "service_id" / Int64ub,
    "qos_class" / Int16ub,
    "traffic_class" / Int8ub,
    "absent" / Int8ub,  # This has a bit for each of the last three fields that the question lacks.
)
HEADER = Format(
    "magic" / Bytes(len(MAGIC)),
    "version" / Int8ub,
    "kind" / Int8ub,
    "serial" / Int16ub,
    "number" / Int16ub,
    "age_ms" / Int16ub,
    "topic" / Bytes(TOPIC.size),
)
_TOPIC = HEADER.span("topic")
PART_NUMBER = Format("number" / Int16ub).only("number")
ENTRY = Format("guid" / Int64ub, "lid" / Int16ub, "class" / Int8ub).only("guid", "lid", "class")
MAX_CLASSES = 255
MAX_ENTRIES = 65536
MAX_TABLE_BYTES = 1 + MAX_CLASSES * RECORD.size + MAX_ENTRIES * ENTRY.size
OLDEST_TABLE_S = 60


class Kind(IntEnum):
    FETCHING = 1
    OFFER = 2
    WANT = 3
    PART = 4


_KINDS = {kind.value: kind for kind in Kind}


class Message(NamedTuple):
    kind: Kind
    topic: bytes
    serial: int = 0  # It tells one table of a port from its next.
    number: int = 0  # An offer has the number of parts here, and a part its own number.
    age_ms: int = 0  # A part says how long ago the SA was asked for the table.
    data: bytes = b""

    def encode(self) -> bytes:
        return HEADER.build(magic=MAGIC, version=VERSION, **self._asdict()) + self.data

    @classmethod
    def decode(cls, packet: bytes) -> Message:
        raw = HEADER.parse(packet)
        if raw.magic != MAGIC or raw.version != VERSION or raw.kind not in _KINDS:
            raise Malformed("not a packet of this version of table sharing")
        data = packet[HEADER.size :]
        if raw.kind == Kind.WANT and len(data) % PART_NUMBER.size:
            raise Malformed("a list of parts is cut short")
        return cls(_KINDS[raw.kind], raw.topic, raw.serial, raw.number, raw.age_ms, data)


def topic_in(packet: bytes) -> bytes:
    """Most packets in the group are for other switches, and this is all that is read of them."""
    return packet[_TOPIC]


def part_size(mtu_bytes: int) -> int:
    return min(mtu_bytes, LARGEST_PACKET) - HEADER.size


def topic_of(pkeys: Iterable[int], qos: Qos, **fields: int) -> bytes:
    """`pkeys` are all of the port's, in order, since the order decides which one a table gives for a peer."""
    digest = zlib.crc32(b"".join(pkey.to_bytes(2, "big") for pkey in pkeys))
    absent = sum((value is None) << bit for bit, value in enumerate(qos))
    fields |= {name: value or 0 for name, value in qos._asdict().items()}
    return TOPIC.build(pkeys_digest=digest, absent=absent, **fields)


def encode_classes(classes: list[bytes]) -> bytes:
    return bytes([len(classes)]) + b"".join(classes)


def split_table(data: bytes) -> tuple[list[bytes], bytes]:
    """Return the classes of a whole table, and its entries."""
    entries_at = 1 + RECORD.size * data[0] if data else 1
    if len(data) < entries_at or (len(data) - entries_at) % ENTRY.size:
        raise Malformed("a table is cut short")
    classes = [data[at : at + RECORD.size] for at in range(1, entries_at, RECORD.size)]
    entries = data[entries_at:]
    if max(entries[ENTRY.size - 1 :: ENTRY.size], default=0) >= len(classes):
        raise Malformed("a table lacks a class")
    return classes, entries


def sharing_mgid(acm_mgid: Gid) -> Gid:
    """Stock ibacm has no use for these packets, so they go to another group than the one that it joins."""
    return acm_mgid[: -len(MAGIC)] + MAGIC
