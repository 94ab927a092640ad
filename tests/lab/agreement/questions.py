"""What each kind of client would ask the SA if there were no daemon, with the kernel's own component masks.

The lab has no RDMA netlink, so the kernel's questions reach acmd as PATH entries on ib_acme's socket. Such an entry
cannot say that a field is present but zero; the kernel tier covers that.
"""

import struct
from typing import NamedTuple

from tests.lab.client import REVERSIBLE_ONE_PATH

PATH_RECORD = 0x35
RECORD = struct.Struct(">Q16s16sHHIBBHHBBBB6x")

# Bits of the component mask
SERVICE = 3
DGID = 1 << 2
SGID = 1 << 3
DLID = 1 << 4
SLID = 1 << 5
TRAFFIC_CLASS = 1 << 10
REVERSIBLE = 1 << 11
COUNT = 1 << 12
PKEY = 1 << 13
QOS_CLASS = 1 << 14


class Record(NamedTuple):
    """Every byte of a path record."""

    service: int = 0
    dgid: bytes = bytes(16)
    sgid: bytes = bytes(16)
    dlid: int = 0
    slid: int = 0
    hops: int = 0
    traffic_class: int = 0
    count: int = 0
    pkey: int = 0
    sl: int = 0
    mtu: int = 0
    rate: int = 0
    lifetime: int = 0
    preference: int = 0

    @classmethod
    def parse(cls, data: bytes) -> "Record":
        return cls(*RECORD.unpack_from(data))

    def packed(self) -> bytes:
        return RECORD.pack(*self)


class Question(NamedTuple):
    mask: int
    record: Record


def from_rdma_cm(sgid: bytes, dgid: bytes, pkey: int, service: int) -> Question:
    record = Record(service, dgid, sgid, pkey=pkey, count=REVERSIBLE_ONE_PATH)
    return Question(DGID | SGID | PKEY | COUNT | REVERSIBLE | SERVICE | QOS_CLASS, record)


def from_ipoib(sgid: bytes, dgid: bytes, pkey: int) -> Question:
    return Question(DGID | SGID | COUNT | TRAFFIC_CLASS | PKEY, Record(dgid=dgid, sgid=sgid, pkey=pkey, count=1))


def by_lid(slid: int, dlid: int, pkey: int) -> Question:
    record = Record(dlid=dlid, slid=slid, pkey=pkey, count=REVERSIBLE_ONE_PATH)
    return Question(SLID | DLID | PKEY | COUNT | REVERSIBLE, record)
