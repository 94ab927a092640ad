"""Subscribing to the SM's notices of ports that come and go (InformInfo and Notice, IBA 13.4.8)."""

from __future__ import annotations

from construct import Bytes, Int8ub, Int16ub, Int32ub

from acmd.wire.format import Format
from acmd.wire.ib import GSI_QPN, Gid
from acmd.wire.sa import Attribute, Method, SaMad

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
