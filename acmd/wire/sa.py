"""Subnet Administration MADs (IBA 15.2.1), and the questions that acmd puts in them."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int32ub, Int64ub

from acmd.wire.format import Format, Malformed
from acmd.wire.path import COUNT_BIT, MASK_BITS, PathRecord, dlid_of, slid_of
from acmd.wire.question import NO_QOS, Qos

MAD_SIZE = 256
SA_CLASS, SA_VERSION = 3, 2
RESPONSE = 0x80

HEADER = Format(
    "base_version" / Int8ub,
    "management_class" / Int8ub,
    "class_version" / Int8ub,
    "method" / Int8ub,
    "status" / Int16ub,
    "class_specific" / Int16ub,
    "tid" / Int64ub,
    "attribute" / Int16ub,
    "reserved" / Bytes(6),
    "rmpp" / Bytes(12),
    "sm_key" / Int64ub,
    "stride_words" / Int16ub,
    "padding" / Int16ub,
    "mask" / Int64ub,
)
_USED = HEADER.only(
    "base_version", "management_class", "class_version", "method", "status", "tid", "attribute", "stride_words", "mask"
)
CLASS_PORT_INFO = Format(
    "base_version" / Int8ub,
    "class_version" / Int8ub,
    "capabilities" / Int16ub,
    "capabilities2_and_time" / Int32ub,
    "gid" / Bytes(16),
    "class_sl_flow" / Int32ub,
    "lid" / Int16ub,
    "pkey" / Int16ub,
    "qpn" / Int32ub,
    "qkey" / Int32ub,
)
QOS_SUPPORTED = 1 << 1 << 5  # bit 1 of the second capability mask, above the response time


class Method(IntEnum):
    GET = 0x01
    SET = 0x02
    REPORT = 0x06
    GET_TABLE = 0x12
    DELETE = 0x15

    @property
    def response(self) -> int:
        return RESPONSE | (Method.GET if self is Method.SET else self)


_TABLE = Method.GET_TABLE.response


class Attribute(IntEnum):
    CLASS_PORT_INFO = 0x01
    NOTICE = 0x02
    INFORM_INFO = 0x03
    NODE_RECORD = 0x11
    SWITCH_INFO_RECORD = 0x14
    LINK_RECORD = 0x20
    SERVICE_RECORD = 0x31
    PATH_RECORD = 0x35
    MEMBER_RECORD = 0x38


BUSY, REDIRECT = 0x01, 0x02
INVALID_REQUEST, NO_RECORDS, TOO_MANY_RECORDS, INVALID_GID = 0x200, 0x300, 0x400, 0x500
_STATUS_TEXT = {
    0x100: "no resources",
    INVALID_REQUEST: "invalid request",
    NO_RECORDS: "no records",
    TOO_MANY_RECORDS: "too many records",
    INVALID_GID: "invalid GID",
    0x600: "insufficient components",
    0x700: "request denied",
}


def status_text(status: int) -> str:
    return _STATUS_TEXT.get(status, f"status {status:#06x}")


class SaMad(NamedTuple):
    method: int
    attribute: int
    data: bytes = b""
    mask: int = 0
    tid: int = 0
    status: int = 0
    stride: int = 0  # from one record of a table to the next, in bytes
    table: memoryview = memoryview(b"")  # its records

    @classmethod
    def decode(cls, mad: bytes | memoryview) -> SaMad:
        if len(mad) < HEADER.size:
            raise Malformed("too short for an SA MAD")
        version, management_class, _, method, status, tid, attribute, stride_words, mask = _USED.unpack_from(mad)
        if (version, management_class) != (1, SA_CLASS):
            raise Malformed("not an SA MAD")
        # Some SAs send no more than the record.
        data = bytes(mad[HEADER.size : MAD_SIZE]).ljust(MAD_SIZE - HEADER.size, b"\0")
        if method == _TABLE:
            return cls(method, attribute, data, mask, tid, status, stride_words * 8, memoryview(mad)[HEADER.size :])
        return cls(method, attribute, data, mask, tid, status)

    def encode(self) -> bytes:
        method, attribute, data, mask, tid, status, stride, table = self
        header = _USED.pack(1, SA_CLASS, SA_VERSION, method, status, tid, attribute, stride // 8, mask)
        return header + table if method == _TABLE and not status else (header + data).ljust(MAD_SIZE, b"\0")


class ClassPortInfo(NamedTuple):
    """What the SA supports and, in a redirect, where it wants its requests. Zero means as before."""

    qos: bool
    lid: int
    sl: int
    qpn: int
    qkey: int

    @classmethod
    def decode(cls, data: bytes) -> ClassPortInfo:
        raw = CLASS_PORT_INFO.parse(data)
        qos = bool(raw.capabilities2_and_time & QOS_SUPPORTED)
        return cls(qos, raw.lid, raw.class_sl_flow >> 20 & 0xF, raw.qpn & 0xFFFFFF, raw.qkey)


PROBE = SaMad(Method.GET, Attribute.CLASS_PORT_INFO)


def path_query(ends: PathRecord, qos: Qos = NO_QOS, method: Method = Method.GET) -> SaMad:
    """One reversible path for each pair of ports that fits, as the kernel's rdma_cm asks."""
    present = {name: value for name, value in qos._asdict().items() if value is not None}
    record = ends._replace(reversible=True, paths=1, **present)
    mask = record.mask | COUNT_BIT | sum(MASK_BITS[name] for name in present)
    return SaMad(method, Attribute.PATH_RECORD, record.encode(), mask)


def demanding_sl(query: SaMad, answer: bytes, sl: int) -> SaMad:
    """The path query again, but for this SL only. It names both LIDs, or under LMC the SA would try each pair."""
    record = PathRecord.decode(query.data)._replace(dlid=dlid_of(answer), slid=slid_of(answer), sl=sl)
    return query._replace(data=record.encode(), mask=query.mask | record.mask | MASK_BITS["sl"])


def verbatim_path_query(record: PathRecord) -> SaMad:
    return SaMad(Method.GET, Attribute.PATH_RECORD, record.encode(), record.mask)
