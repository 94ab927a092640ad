"""The Address Translation Service: IP addresses kept in the SA's ServiceRecords (IBA 15.2.5.14)."""

from __future__ import annotations

from typing import NamedTuple

from construct import Bytes, Int16ub, Int32ub, Int64ub

from acmd.wire.address import Address
from acmd.wire.format import Format
from acmd.wire.ib import FULL_MEMBER, Gid
from acmd.wire.sa import Attribute, Method, SaMad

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
