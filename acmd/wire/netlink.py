"""Netlink framing: messages and their attributes, in host order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from construct import Int16un, Int32sn, Int32un

from acmd.wire.format import Format, Malformed

HEADER = Format("length" / Int32un, "kind" / Int16un, "flags" / Int16un, "sequence" / Int32un, "port_id" / Int32un)
ATTRIBUTE = Format("length" / Int16un, "kind" / Int16un)
ERROR_CODE = Format("code" / Int32sn)

# Kinds of message, and then flags.
ERROR = 2
DONE = 3
REQUEST = 0x01
DUMP_INTERRUPTED = 0x10
DUMP = 0x300
CREATE = 0x400


class Message(NamedTuple):
    kind: int
    flags: int
    sequence: int
    payload: bytes

    def encode(self) -> bytes:
        return HEADER.build(**self._asdict(), length=HEADER.size + len(self.payload)) + self.payload


def _aligned(size: int) -> int:
    return size + 3 & ~3


def messages(datagram: bytes) -> Iterator[Message]:
    at = 0
    while at < len(datagram):
        raw = HEADER.parse(datagram, at)
        if not HEADER.size <= raw.length <= len(datagram) - at:
            raise Malformed("a netlink message overruns its datagram")
        yield Message(raw.kind, raw.flags, raw.sequence, datagram[at + HEADER.size : at + raw.length])
        at += _aligned(raw.length)


def attributes(payload: bytes, at: int) -> dict[int, bytes]:
    found = {}
    while at < len(payload):
        raw = ATTRIBUTE.parse(payload, at)
        if not ATTRIBUTE.size <= raw.length <= len(payload) - at:
            raise Malformed("a netlink attribute overruns its message")
        found[raw.kind] = payload[at + ATTRIBUTE.size : at + raw.length]
        at += _aligned(raw.length)
    return found


def attribute(kind: int, value: bytes) -> bytes:
    size = ATTRIBUTE.size + len(value)
    return (ATTRIBUTE.build(length=size, kind=kind) + value).ljust(_aligned(size), b"\0")
