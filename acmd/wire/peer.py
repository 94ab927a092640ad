"""The messages by which ibacm daemons ask one another who owns an address."""

from __future__ import annotations

from typing import NamedTuple

from construct import Bytes, Int8ub, Int16ub, Int64ub

from acmd.wire.address import FIELD_SIZE, IPV6, NAME, Address
from acmd.wire.format import Format, Malformed
from acmd.wire.ib import Gid

_MOST_GROUPS = 6
MESSAGE = Format(
    "base_version" / Int8ub,
    "management_class" / Int8ub,
    "class_version" / Int8ub,
    "method" / Int8ub,
    "status" / Int16ub,
    "control" / Int16ub,
    "tid" / Int64ub,
    "dest_kind" / Int8ub,
    "dest_length" / Int8ub,
    "source_kind" / Int8ub,
    "source_length" / Int8ub,
    "group_count" / Int8ub,
    "reserved" / Bytes(3),
    "dest" / Bytes(FIELD_SIZE),
    "source" / Bytes(FIELD_SIZE),
    "groups" / Bytes(16 * _MOST_GROUPS),
    "padding" / Bytes(8),
)
_FIXED = {"base_version": 1, "management_class": 0x2C, "class_version": 1, "control": 1}
_GET, _GET_RESPONSE = 0x01, 0x81


class WhoHas(NamedTuple):
    """The request, which asks for the owner of `dest`."""

    tid: int
    dest: Address
    source: Address
    groups: tuple[Gid, ...]  # the asker's multicast groups, least preferred first

    def encode(self) -> bytes:
        return _build(
            _GET,
            self.tid,
            self.groups,
            dest_kind=self.dest.kind,
            dest_length=FIELD_SIZE,
            dest=self.dest.field,
            source_kind=self.source.kind,
            source_length=FIELD_SIZE,
            source=self.source.field,
        )


class IHave(NamedTuple):
    """The reply. It names neither the address nor a port: the owner is the port that sent it."""

    tid: int
    group: Gid

    def encode(self) -> bytes:
        return _build(_GET_RESPONSE, self.tid, (self.group,))


def _build(method: int, tid: int, groups: tuple[Gid, ...], **fields: object) -> bytes:
    packed = b"".join(groups).ljust(16 * _MOST_GROUPS, b"\0")
    return MESSAGE.build(**_FIXED, method=method, tid=tid, group_count=len(groups), groups=packed, **fields)


def decode_peer_message(data: bytes) -> WhoHas | IHave:
    raw = MESSAGE.parse(data)
    if any(raw[name] != value for name, value in _FIXED.items()) or raw.status or not raw.group_count:
        raise Malformed("not an ACM peer message")
    groups = tuple(raw.groups[16 * n : 16 * n + 16] for n in range(min(raw.group_count, _MOST_GROUPS)))
    if raw.method == _GET_RESPONSE:
        return IHave(raw.tid, groups[-1])
    if raw.method != _GET or not NAME <= raw.dest_kind <= IPV6:
        raise Malformed("not a request for a name or an IP address")
    dest, source = Address.from_field(raw.dest_kind, raw.dest), Address.from_field(raw.source_kind, raw.source)
    return WhoHas(raw.tid, dest, source, groups)
