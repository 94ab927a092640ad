"""What the SA knows of a port's switch: the LinkRecord (IBA 15.2.5.10) and the SwitchInfoRecord (15.2.5.5)."""

from __future__ import annotations

from construct import Int8ub, Int16ub

from acmd.wire.format import Format
from acmd.wire.sa import Attribute, Method, SaMad

LINK_RECORD = Format("from_lid" / Int16ub, "from_port" / Int8ub, "to_port" / Int8ub, "to_lid" / Int16ub)
SWITCH_INFO_RECORD = Format(
    "lid" / Int16ub,
    "reserved" / Int16ub,
    "linear_fdb_cap" / Int16ub,
    "random_fdb_cap" / Int16ub,
    "multicast_fdb_cap" / Int16ub,
    "linear_fdb_top" / Int16ub,
)
_BY_FIRST_FIELD = 1


def link_query(lid: int) -> SaMad:
    return SaMad(Method.GET, Attribute.LINK_RECORD, LINK_RECORD.build(from_lid=lid), _BY_FIRST_FIELD)


def far_lid_in(reply: SaMad) -> int:
    """The LID at the other end of the link."""
    return int(LINK_RECORD.parse(reply.data).to_lid)


def switch_query(lid: int) -> SaMad:
    return SaMad(Method.GET, Attribute.SWITCH_INFO_RECORD, SWITCH_INFO_RECORD.build(lid=lid), _BY_FIRST_FIELD)


def highest_lid_in(reply: SaMad) -> int:
    """The highest LID that the switch forwards, which is the highest in the subnet."""
    return int(SWITCH_INFO_RECORD.parse(reply.data).linear_fdb_top)
