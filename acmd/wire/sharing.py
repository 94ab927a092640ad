"""The packets by which ports share their path tables, in a multicast group of acmd's own.

A table is sent as the GUID at each base LID, in order, with zero for a LID that it does not list. Each part covers a
fixed range of LIDs, so it can be compared with the same part of other tables, whichever packets were lost.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int64ub

from acmd.wire.format import Format, Malformed
from acmd.wire.ib import UNICAST_LIDS, Gid
from acmd.wire.question import Qos

MAGIC = b"acmd"
VERSION = 1
GUID_SIZE = 8
LARGEST_PACKET = 2048
# Ports take notice of one another only if they have all of this in common.
TOPIC = Format(
    "pkey" / Int16ub,  # with the membership bit
    "mtu_code" / Int8ub,
    "rate_code" / Int8ub,
    "lmc" / Int8ub,
    "absent" / Int8ub,  # a bit for each of the next three fields that the question lacks
    "service_id" / Int64ub,
    "qos_class" / Int16ub,
    "traffic_class" / Int8ub,
    "reserved" / Bytes(3),
)
HEADER = Format(
    "magic" / Bytes(len(MAGIC)),
    "version" / Int8ub,
    "kind" / Int8ub,
    "sl" / Int8ub,
    "lifetime" / Int8ub,
    "part" / Int16ub,
    "parts" / Int16ub,
    "topic" / Bytes(TOPIC.size),
)


class Kind(IntEnum):
    ANNOUNCEMENT = 1  # The sender is about to fetch its table.
    TABLE = 2
    SECOND_SL = 3  # The sender has seen a second SL or packet lifetime, so no table holds for another port.
    PORTS_DIFFER = 4  # The sender has seen ephemeral TCP ports get different paths.


_KINDS = {kind.value: kind for kind in Kind}


class Message(NamedTuple):
    """Only a part of a table has the fields after `topic`."""

    kind: Kind
    topic: bytes
    sl: int = 0
    lifetime: int = 0
    part: int = 0
    parts: int = 0
    guids: bytes = b""

    def encode(self) -> bytes:
        return HEADER.build(magic=MAGIC, version=VERSION, **self._asdict()) + self.guids

    @classmethod
    def decode(cls, packet: bytes, lids_per_part: int) -> Message:
        raw = HEADER.parse(packet)
        if raw.magic != MAGIC or raw.version != VERSION or raw.kind not in _KINDS:
            raise Malformed("not a packet of this version of table sharing")
        if raw.kind != Kind.TABLE:
            return cls(_KINDS[raw.kind], raw.topic)
        guids = packet[HEADER.size :]
        most_parts = UNICAST_LIDS.stop // lids_per_part + 1
        if not raw.part < raw.parts <= most_parts or len(guids) != lids_per_part * GUID_SIZE:
            raise Malformed("a part of a table has an impossible number or size")
        return cls(Kind.TABLE, raw.topic, raw.sl, raw.lifetime, raw.part, raw.parts, guids)


def lids_in_part(mtu_bytes: int) -> int:
    return (min(mtu_bytes, LARGEST_PACKET) - HEADER.size) // GUID_SIZE


def topic_of(pkey: int, qos: Qos, mtu_code: int, rate_code: int, lmc: int) -> bytes:
    absent = sum((value is None) << bit for bit, value in enumerate(qos))
    fields = {name: value or 0 for name, value in qos._asdict().items()}
    return TOPIC.build(pkey=pkey, mtu_code=mtu_code, rate_code=rate_code, lmc=lmc, absent=absent, **fields)


def sharing_mgid(acm_mgid: Gid) -> Gid:
    """Stock ibacm cannot receive packets of over 256 bytes, so they go to another group than the one that it joins."""
    return acm_mgid[: -len(MAGIC)] + MAGIC
