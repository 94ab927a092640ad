"""The SA's records other than paths: multicast membership, trap subscriptions and service records.

They are MCMemberRecord (IBA 15.2.5.17), InformInfo and Notice (13.4.8), and ServiceRecord (15.2.5.14), in which the
Address Translation Service (ATS) keeps IP addresses.
"""

from __future__ import annotations

from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int32ub, Int64ub

from acmd.wire.address import Address
from acmd.wire.format import Format
from acmd.wire.ib import EXACTLY, FULL_MEMBER, GSI_QKEY, GSI_QPN, Gid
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
_BY_JOIN_STATE = 1 << 16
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


def join_request(port_gid: Gid, pkey: int, rate_code: int, mtu_code: int, mgid: Gid | None = None) -> SaMad:
    """Join the ACM group for these values, or the group `mgid`."""
    record = MEMBER_RECORD.build(
        mgid=mgid or acm_mgid(pkey, rate_code, mtu_code),
        port_gid=port_gid,
        qkey=GSI_QKEY,
        mtu=EXACTLY | mtu_code,
        pkey=pkey | FULL_MEMBER,  # OpenSM admits no limited member to a group that was created with a limited key
        rate=EXACTLY | rate_code,
        scope_and_state=_SITE_LOCAL_FULL_MEMBER,
    )
    return SaMad(Method.SET, Attribute.MEMBER_RECORD, record, _JOIN_OR_CREATE)


def leave_request(mgid: Gid, port_gid: Gid) -> SaMad:
    record = MEMBER_RECORD.build(mgid=mgid, port_gid=port_gid, scope_and_state=_SITE_LOCAL_FULL_MEMBER)
    return SaMad(Method.DELETE, Attribute.MEMBER_RECORD, record, _BY_GROUP_AND_PORT | _BY_JOIN_STATE)


def membership_query(mgid: Gid, port_gid: Gid) -> SaMad:
    record = MEMBER_RECORD.build(mgid=mgid, port_gid=port_gid)
    return SaMad(Method.GET, Attribute.MEMBER_RECORD, record, _BY_GROUP_AND_PORT)


PORT_TRAPS = (64, 65)  # in service, out of service
INFORM_INFO = Format(
    "gid" / Bytes(16),
    "first_lid" / Int16ub,
    "last_lid" / Int16ub,
    "reserved" / Int16ub,
    "generic" / Int8ub,
    "subscribe" / Int8ub,
    "type" / Int16ub,
    "trap" / Int16ub,
    "qpn_and_time" / Int32ub,
    "producer" / Int32ub,
)
NOTICE = Format(
    "generic_type_producer" / Int32ub,
    "trap" / Int16ub,
    "issuer_lid" / Int16ub,
    "toggle_and_count" / Int16ub,
    "reserved" / Bytes(6),
    "gid" / Bytes(16),
)
_RESPONSE_TIME = 18  # about a second


def subscription(trap: int, *, subscribe: bool) -> SaMad:
    record = INFORM_INFO.build(
        first_lid=0xFFFF,
        generic=1,
        subscribe=subscribe,
        type=0xFFFF,
        trap=trap,
        qpn_and_time=GSI_QPN << 8 | _RESPONSE_TIME,
        producer=0xFFFFFF,
    )
    return SaMad(Method.SET, Attribute.INFORM_INFO, record)


def changed_port(report: SaMad) -> Gid | None:
    """The port that came or went, if that is what the Report says."""
    notice = NOTICE.parse(report.data)
    is_generic = notice.generic_type_producer >> 31
    return notice.gid if report.attribute == Attribute.NOTICE and is_generic and notice.trap in PORT_TRAPS else None


SERVICE_RECORD = Format(
    "service_id" / Int64ub,
    "gid" / Bytes(16),
    "pkey" / Int16ub,
    "reserved" / Int16ub,
    "lease_s" / Int32ub,
    "key" / Bytes(16),
    "name" / Bytes(64),
    "data8" / Bytes(16),
)
_FIRST_ID = 0x10000CE100415453
# A port needs one service ID for each address, and the last byte counts them.
SERVICE_IDS = [_FIRST_ID & ~0xFF | (_FIRST_ID + n) & 0xFF for n in range(256)]
_NAME = b"DAPL Address Translation Service".ljust(64, b"\0")
_IDENTITY, _PKEY, _LEASE, _NAME_AND_ADDRESS = 0x07, 0x04, 0x10, 0x7FFFC0


class Registration(NamedTuple):
    """What identifies a record to the SA."""

    service_id: int
    gid: Gid
    pkey: int

    @classmethod
    def decode(cls, data: bytes) -> Registration:
        raw = SERVICE_RECORD.parse(data)
        return cls(raw.service_id, raw.gid, raw.pkey)


def _request(method: Method, mask: int, address: Address, **fields: object) -> SaMad:
    record = SERVICE_RECORD.build(name=_NAME, data8=address.value.rjust(16, b"\0"), **fields)
    return SaMad(method, Attribute.SERVICE_RECORD, record, mask)


def find_request(address: Address, pkey: int) -> SaMad:
    return _request(Method.GET, _NAME_AND_ADDRESS | _PKEY, address, pkey=pkey | FULL_MEMBER)


def publish_request(address: Address, entry: Registration, lease_s: int) -> SaMad:
    return _request(Method.SET, _IDENTITY | _LEASE | _NAME_AND_ADDRESS, address, **entry._asdict(), lease_s=lease_s)


def withdraw_request(address: Address, entry: Registration) -> SaMad:
    return _request(Method.DELETE, _IDENTITY, address, **entry._asdict())
