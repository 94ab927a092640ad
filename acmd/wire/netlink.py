"""Netlink framing: messages and their attributes, in host order."""

from __future__ import annotations

from collections.abc import Iterator
from struct import Struct
from typing import NamedTuple

from construct import Int32sn

from acmd.wire.format import Format, Malformed

# Each of the kernel's path requests passes through these two, and construct would take ten times as long.
HEADER = Struct("=IHHII")  # length, kind, flags, sequence and port ID
_ATTRIBUTE = Struct("=HH")  # length and kind
SEQUENCE = slice(8, 12)
ERROR_CODE = Format("code" / Int32sn)

# Kinds of message:
ERROR = 2
DONE = 3
# Flags:
REQUEST = 0x01
DUMP_INTERRUPTED = 0x10
DUMP = 0x300
EXCLUSIVE = 0x200
CREATE = 0x400


class Message(NamedTuple):
    kind: int
    flags: int
    sequence: int
    payload: bytes

    def encode(self) -> bytes:
        return HEADER.pack(HEADER.size + len(self.payload), self.kind, self.flags, self.sequence, 0) + self.payload


def _aligned(size: int) -> int:
    return size + 3 & ~3


def message_at(datagram: bytes, at: int = 0) -> Message:
    if len(datagram) - at < HEADER.size:
        raise Malformed("a netlink header overruns its datagram")
    length, kind, flags, sequence, _ = HEADER.unpack_from(datagram, at)
    if not HEADER.size <= length <= len(datagram) - at:
        raise Malformed("a netlink message overruns its datagram")
    return Message(kind, flags, sequence, datagram[at + HEADER.size : at + length])


def messages(datagram: bytes) -> Iterator[Message]:
    at = 0
    while at < len(datagram):
        message = message_at(datagram, at)
        yield message
        at += _aligned(HEADER.size + len(message.payload))


def attributes(payload: bytes, at: int) -> dict[int, bytes]:
    """The values of the attributes from that offset on, by kind."""
    found = {}
    end = len(payload)
    head = _ATTRIBUTE.size
    while at + head <= end:
        length, kind = _ATTRIBUTE.unpack_from(payload, at)
        if not head <= length <= end - at:
            break
        found[kind] = payload[at + head : at + length]
        at += _aligned(length)
    if at < end:
        raise Malformed("a netlink attribute overruns its message")
    return found


def attribute(kind: int, value: bytes) -> bytes:
    size = _ATTRIBUTE.size + len(value)
    return (_ATTRIBUTE.pack(size, kind) + value).ljust(_aligned(size), b"\0")
