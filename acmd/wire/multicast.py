"""The SA's MCMemberRecord (IBA 15.2.5.17), as the ACM groups use it."""

from __future__ import annotations

from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int32ub

from acmd.wire.format import Format
from acmd.wire.ib import EXACTLY, FULL_MEMBER, GSI_QKEY, Gid
from acmd.wire.sa import Attribute, Method, SaMad

MEMBER_RECORD = Format(
    "mgid" / Bytes(16),
    "port_gid" / Bytes(16),
    "qkey" / Int32ub,
    "mlid" / Int16ub,
    "mtu" / Int8ub,
    "traffic_class" / Int8ub,
    "pkey" / Int16ub,
    "rate" / Int8ub,
    "lifetime" / Int8ub,
    "sl_flow_hops" / Int32ub,
    "scope_and_state" / Int8ub,
)
_SITE_LOCAL_FULL_MEMBER = 0x51
_BY_GROUP_AND_PORT = 0b11
_JOIN_OR_CREATE = 0x1B3F7  # every field that creating the group needs, so the first comer creates it


class Group(NamedTuple):
    mgid: Gid
    mlid: int
    pkey: int
    sl: int
    mtu: int
    rate: int
    lifetime: int
    traffic_class: int
    flow_label: int
    hop_limit: int

    @classmethod
    def decode(cls, data: bytes) -> Group:
        raw = MEMBER_RECORD.parse(data)
        sl, flow_label, hop_limit = raw.sl_flow_hops >> 28, raw.sl_flow_hops >> 8 & 0xFFFFF, raw.sl_flow_hops & 0xFF
        return cls(
            raw.mgid, raw.mlid, raw.pkey, sl, raw.mtu, raw.rate, raw.lifetime, raw.traffic_class, flow_label, hop_limit
        )


def acm_mgid(pkey: int, rate_code: int, mtu_code: int) -> Gid:
    """The group in which ibacm looks for the peers that share these three values."""
    return b"\xff\x15\x40\x01" + (pkey | FULL_MEMBER).to_bytes(2, "big") + bytes([0, rate_code, mtu_code]) + bytes(7)


def join_request(port_gid: Gid, pkey: int, rate_code: int, mtu_code: int) -> SaMad:
    record = MEMBER_RECORD.build(
        mgid=acm_mgid(pkey, rate_code, mtu_code),
        port_gid=port_gid,
        qkey=GSI_QKEY,
        mtu=EXACTLY | mtu_code,
        pkey=pkey | FULL_MEMBER,  # OpenSM admits no limited member to a group that was created with a limited key
        rate=EXACTLY | rate_code,
        scope_and_state=_SITE_LOCAL_FULL_MEMBER,
    )
    return SaMad(Method.SET, Attribute.MEMBER_RECORD, record, _JOIN_OR_CREATE)


def membership_query(mgid: Gid, port_gid: Gid) -> SaMad:
    record = MEMBER_RECORD.build(mgid=mgid, port_gid=port_gid)
    return SaMad(Method.GET, Attribute.MEMBER_RECORD, record, _BY_GROUP_AND_PORT)
