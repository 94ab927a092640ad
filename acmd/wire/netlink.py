"""Netlink framing: messages and their attributes, in host order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from operator import itemgetter
from struct import Struct
from typing import NamedTuple

from construct import Int32sn

from acmd.wire.format import Format, Malformed

# Each path request and neighbour event passes through these two, and construct would take ten times as long.
HEADER = Struct("=IHHII")  # length, kind, flags, sequence and port ID
_ATTRIBUTE = Struct("=HH")  # length and kind
SEQUENCE = slice(8, 12)
ERROR_CODE = Format("code" / Int32sn)
_CODE = ERROR_CODE.span("code")

# Kinds of message:
ERROR = 2
DONE = 3
# Flags:
REQUEST = 0x01
ACKNOWLEDGE = 0x04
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


def error_number(payload: bytes) -> int:
    """The errno in the payload of an ERROR message, or 0 for an acknowledgement."""
    return -int.from_bytes(payload[_CODE], sys.byteorder, signed=True)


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


class _Layout(NamedTuple):
    heads: Struct  # It reads each attribute's length and kind.
    expected: tuple[int, ...]
    values: Callable[[bytes], tuple[bytes, ...]]


class AttributeReader:
    """Reads two or more chosen attributes from each of very many messages, several times faster than `attributes`.

    The kernel lays out messages of one length alike, so the places found in one are checked and used for the next.
    `check` is given each attribute's kind and size in a new layout. It returns the kind without its flags, or raises.
    """

    def __init__(self, at: int, *kinds: int, check: Callable[[int, int], int] = lambda kind, size: kind) -> None:
        self._at = at
        self._kinds = kinds
        self._check = check
        self._layouts: dict[int, _Layout] = {}

    def read(self, message: bytes) -> tuple[bytes, ...]:
        """The values in the order of `kinds`. That of an absent attribute is empty."""
        layout = self._layouts.get(len(message))
        if layout is None or layout.heads.unpack_from(message) != layout.expected:
            layout = self._layouts[len(message)] = self._layout_of(message)
        return layout.values(message)

    def _layout_of(self, message: bytes) -> _Layout:
        at = self._at
        codes = f"={at}x"
        places = dict.fromkeys(self._kinds, slice(0))
        while at + _ATTRIBUTE.size <= len(message):
            length, kind = _ATTRIBUTE.unpack_from(message, at)
            if not (length >= _ATTRIBUTE.size and at + _aligned(length) <= len(message)):
                raise Malformed("a netlink attribute overruns its message")
            places[self._check(kind, length - _ATTRIBUTE.size)] = slice(at + _ATTRIBUTE.size, at + length)
            codes += f"HH{_aligned(length) - _ATTRIBUTE.size}x"
            at += _aligned(length)
        if at != len(message):
            raise Malformed("a netlink attribute overruns its message")
        heads = Struct(codes)
        return _Layout(heads, heads.unpack_from(message), itemgetter(*(places[kind] for kind in self._kinds)))
