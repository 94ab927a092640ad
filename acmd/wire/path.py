"""The SA's PathRecord (IBA 15.2.5.16), which clients and the kernel get in the same 64 bytes."""

from __future__ import annotations

from itertools import compress
from operator import ne
from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int32ub, Int64ub

from acmd.wire.format import Format
from acmd.wire.ib import CODE_BITS, MTU_BYTES, NO_GID, RATE_GBPS, Gid
from acmd.wire.question import Qos

# Whole words, split below: a BitStruct would stay interpreted, at seven times the cost.
RECORD = Format(
    "service_id" / Int64ub,
    "dgid" / Bytes(16),
    "sgid" / Bytes(16),
    "dlid" / Int16ub,
    "slid" / Int16ub,
    "flow_and_hops" / Int32ub,
    "traffic_class" / Int8ub,
    "reversible_and_count" / Int8ub,
    "pkey" / Int16ub,
    "class_and_sl" / Int16ub,
    "mtu" / Int8ub,
    "rate" / Int8ub,
    "lifetime" / Int8ub,
    "preference" / Int8ub,
    "reserved" / Bytes(6),
    in_every_lookup=True,
)
_SERVICE_ID = RECORD.span("service_id")
DGID = RECORD.span("dgid")
SGID = RECORD.span("sgid")
DLID = RECORD.span("dlid")
SLID = RECORD.span("slid")
_DLID_AT: int = DLID.start
PKEY = RECORD.span("pkey")
_FIELDS = RECORD.only(*RECORD.names[:-1])
_ADDRESSING = RECORD.only("dgid", "dlid", "flow_and_hops", "traffic_class", "pkey", "class_and_sl")
# Single bytes. The SL is the lower half of its own.
HOP_LIMIT: int = RECORD.span("flow_and_hops").stop - 1
SL: int = RECORD.span("class_and_sl").stop - 1
MTU: int = RECORD.span("mtu").start
RATE: int = RECORD.span("rate").start
LIFETIME: int = RECORD.span("lifetime").start

# The flags of an ibv_path_data. The kernel takes a connection's path only with exactly FOR_CONNECTION.
FOR_CONNECTION = 0x2B
FOR_DATAGRAMS = 0x0A

MASK_BITS = {
    "service_id": 0b11, "dgid": 1 << 2, "sgid": 1 << 3, "dlid": 1 << 4, "slid": 1 << 5, "flow_label": 1 << 8,
    "hop_limit": 1 << 9, "traffic_class": 1 << 10, "reversible": 1 << 11, "pkey": 1 << 13, "qos_class": 1 << 14,
    "sl": 1 << 15,
}  # fmt: skip
_SELECTOR_BITS = {"mtu": 16, "rate": 18, "lifetime": 20}
COUNT_BIT = 1 << 12


class PathRecord(NamedTuple):
    """A path. `mtu`, `rate` and `lifetime` are the wire's bytes: a selector and a code."""

    dgid: Gid = NO_GID
    sgid: Gid = NO_GID
    dlid: int = 0
    slid: int = 0
    pkey: int = 0
    sl: int = 0
    mtu: int = 0
    rate: int = 0
    lifetime: int = 0
    reversible: bool = False
    paths: int = 0  # how many a query asks for
    service_id: int = 0
    qos_class: int = 0
    traffic_class: int = 0
    flow_label: int = 0
    hop_limit: int = 0
    preference: int = 0

    @classmethod
    def decode(cls, data: bytes) -> PathRecord:
        raw = RECORD.parse(data)  # Its fields are several times quicker to read by key than by attribute.
        qos_class, sl = divmod(raw["class_and_sl"], 1 << 4)
        reversible, paths = divmod(raw["reversible_and_count"], 1 << 7)
        flow_label, hop_limit = divmod(raw["flow_and_hops"], 1 << 8)
        return cls(
            raw["dgid"], raw["sgid"], raw["dlid"], raw["slid"], raw["pkey"], sl, raw["mtu"], raw["rate"],
            raw["lifetime"], bool(reversible), paths, raw["service_id"], qos_class, raw["traffic_class"],
            flow_label & 0xFFFFF, hop_limit, raw["preference"],
        )  # fmt: skip

    def encode(self) -> bytes:
        return _FIELDS.pack(
            self.service_id, self.dgid, self.sgid, self.dlid, self.slid, self.flow_label << 8 | self.hop_limit,
            self.traffic_class, self.reversible << 7 | self.paths, self.pkey, self.qos_class << 4 | self.sl,
            self.mtu, self.rate, self.lifetime, self.preference,
        )  # fmt: skip

    @property
    def mask(self) -> int:
        """The component mask that asks for each field that is set, apart from the number of paths."""
        mask = sum(compress(_FIELD_BITS, map(ne, self, _BLANK)))
        for name, bit in _SELECTOR_BITS.items():
            byte = getattr(self, name)
            mask |= (byte > CODE_BITS) << bit | bool(byte & CODE_BITS) << bit + 1
        return mask

    @property
    def qos(self) -> Qos:
        return Qos(self.service_id or None, self.qos_class or None, self.traffic_class or None)

    @property
    def mtu_bytes(self) -> int | None:
        return MTU_BYTES.get(self.mtu & CODE_BITS)

    @property
    def rate_gbps(self) -> float | None:
        return RATE_GBPS.get(self.rate & CODE_BITS)

    @property
    def lifetime_s(self) -> float:
        return 4.096e-6 * (1 << (self.lifetime & CODE_BITS))


_BLANK = PathRecord()
_FIELD_BITS = [MASK_BITS.get(name, 0) for name in PathRecord._fields]


def dlid_of(path: bytes) -> int:
    return path[_DLID_AT] << 8 | path[_DLID_AT + 1]


def slid_of(path: bytes) -> int:
    return int.from_bytes(path[SLID], "big")


def sl_of(path: bytes) -> int:
    return path[SL] & 0xF


def pkey_of(path: bytes) -> int:
    return int.from_bytes(path[PKEY], "big")


def is_routed(path: bytes) -> bool:
    """Whether the path leaves the subnet. The SA gives such a path the highest hop limit there is."""
    return path[HOP_LIMIT] == 0xFF


def pkeys_in(records: bytes) -> set[int]:
    """The P_Keys that occur in these records."""
    pairs = set(zip(records[PKEY.start :: RECORD.size], records[PKEY.start + 1 :: RECORD.size], strict=True))
    return {high << 8 | low for high, low in pairs}


def for_service(path: bytes, service_id: int | None) -> bytes:
    """The path as the SA gives it for another service, if this SA repeats the service ID in its answers."""
    return service_id.to_bytes(8, "big") + path[_SERVICE_ID.stop :] if service_id and any(path[_SERVICE_ID]) else path


def addressing_of(path: bytes) -> tuple[Gid, int, int, int, int, int, int]:
    """What a packet on this path carries: the DGID, DLID, P_Key, SL, traffic class, flow label and hop limit."""
    dgid, dlid, flow_and_hops, traffic_class, pkey, class_and_sl = _ADDRESSING.unpack_from(path)
    return dgid, dlid, pkey, class_and_sl & 0xF, traffic_class, flow_and_hops >> 8 & 0xFFFFF, flow_and_hops & 0xFF


def with_grh(path: bytes) -> bytes:
    """The kernel gives a connection a GRH only if the hop limit is above 0. 1 still keeps it inside the subnet."""
    return path if path[HOP_LIMIT] else path[:HOP_LIMIT] + b"\1" + path[HOP_LIMIT + 1 :]
