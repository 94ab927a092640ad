"""The SA's NodeRecord (IBA 15.2.5.2), from which acmctl takes a peer's node description."""

from __future__ import annotations

from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub

from acmd.wire.format import Format
from acmd.wire.ib import Gid
from acmd.wire.sa import Attribute, Method, SaMad

NODE_RECORD = Format(
    "lid" / Int16ub,
    "reserved_and_versions" / Bytes(4),
    "node_type" / Int8ub,
    "port_count" / Int8ub,
    "system_guid" / Bytes(8),
    "node_guid" / Bytes(8),
    "port_guid" / Bytes(8),
    "rest_of_node_info" / Bytes(12),
    "description" / Bytes(64),
)
_SWITCH = 2
_BY_PORT_GUID = 1 << 8


class NodeRecord(NamedTuple):
    description: str  # the node sets it itself, so it may hold any character
    is_switch: bool

    @classmethod
    def decode(cls, data: bytes) -> NodeRecord:
        raw = NODE_RECORD.parse(data)
        description = raw.description.partition(b"\0")[0].decode(errors="replace").strip()
        return cls(description, raw.node_type == _SWITCH)


def node_query(gid: Gid) -> SaMad:
    return SaMad(Method.GET, Attribute.NODE_RECORD, NODE_RECORD.build(port_guid=gid[8:]), _BY_PORT_GUID)
