"""The kernel's local-service protocol (RDMA_NL_LS), in which the kernel asks and the daemon replies."""

from __future__ import annotations

import sys
from typing import NamedTuple

from construct import Bytes, Int8un, Int16un, Int32un

from acmd.wire.address import Address
from acmd.wire.format import Format, Malformed
from acmd.wire.ib import Gid
from acmd.wire.netlink import REQUEST, Message, attribute, attributes
from acmd.wire.path import FOR_CONNECTION, FOR_DATAGRAMS
from acmd.wire.question import Qos, Question

NETLINK_RDMA, GROUP_MASK = 20, 4
_LOCAL_SERVICE = 4
RESOLVE, SET_TIMEOUT, IP_RESOLVE = (_LOCAL_SERVICE << 10 | operation for operation in range(3))
FAILED = 0x100
DEFAULT_TIMEOUT_S = 2.0  # how long the kernel waits for a reply before it asks the SA itself

RESOLVE_HEADER = Format("device" / Bytes(64), "port" / Int8un, "path_use" / Int8un, "padding" / Int16un)
IP_RESOLVE_HEADER = Format("ifindex" / Int32un)
PATH_DATA = Format("flags" / Int32un, "reserved" / Int32un, "path" / Bytes(64))

_MANDATORY, _NUMBER_BITS = 0x2000, 0x1FFF
_PATH_RECORD, _TIMEOUT, _SERVICE_ID, _DGID, _SGID, _TCLASS, _PKEY, _QOS_CLASS, _IPV4, _IPV6 = range(1, 11)
_SIZES = {_SERVICE_ID: 8, _DGID: 16, _SGID: 16, _TCLASS: 1, _PKEY: 2, _QOS_CLASS: 2, _IPV4: 4, _IPV6: 16}
# By path use: all, unidirectional, GMP. With any other flags the kernel fails, or succeeds with DLID 0.
_FLAGS_BY_USE = {0: FOR_CONNECTION, 1: FOR_DATAGRAMS, 2: FOR_CONNECTION}


class PathWanted(NamedTuple):
    question: Question
    flags: int


class GidWanted(NamedTuple):
    ifindex: int
    dest: Address


def is_request(message: Message) -> bool:
    return message.kind >> 10 == _LOCAL_SERVICE and bool(message.flags & REQUEST)


def _known_attributes(payload: bytes, at: int) -> dict[int, bytes]:
    known = {}
    for kind, value in attributes(payload, at).items():
        size = _SIZES.get(kind & _NUMBER_BITS)
        if size == len(value):
            known[kind & _NUMBER_BITS] = value
        elif size or kind & _MANDATORY:
            raise Malformed(f"attribute {kind:#x} is unknown or of the wrong size")
    return known


def decode_kernel_request(message: Message) -> PathWanted | GidWanted:
    if message.kind == IP_RESOLVE:
        ifindex = IP_RESOLVE_HEADER.parse(message.payload).ifindex
        found = _known_attributes(message.payload, IP_RESOLVE_HEADER.size)
        if packed := found.get(_IPV4) or found.get(_IPV6):
            return GidWanted(ifindex, Address.of_ip(packed))
    elif message.kind == RESOLVE:
        header = RESOLVE_HEADER.parse(message.payload)
        found = _known_attributes(message.payload, RESOLVE_HEADER.size)
        if _DGID in found and header.path_use in _FLAGS_BY_USE:
            numbers = {kind: int.from_bytes(value, sys.byteorder) for kind, value in found.items()}
            qos_class = numbers.get(_QOS_CLASS)
            question = Question(
                sgid=found.get(_SGID, bytes(16)),
                dgid=found[_DGID],
                pkey=numbers.get(_PKEY, 0),
                qos=Qos(numbers.get(_SERVICE_ID), qos_class and qos_class & 0xFFF, numbers.get(_TCLASS)),
                port=(header.device.partition(b"\0")[0].decode(errors="replace"), header.port),
            )
            return PathWanted(question, _FLAGS_BY_USE[header.path_use])
    raise Malformed(f"request {message.kind:#x} is unknown or incomplete")


def path_data(path: bytes, flags: int = FOR_CONNECTION) -> bytes:
    """An ibv_path_data, which rdma_set_option and rsetsockopt take too."""
    return PATH_DATA.build(flags=flags, path=path)


def kernel_path_reply(request: Message, flags: int, path: bytes) -> bytes:
    return Message(request.kind, 0, request.sequence, attribute(_PATH_RECORD, path_data(path, flags))).encode()


def kernel_gid_reply(request: Message, gid: Gid) -> bytes:
    return Message(request.kind, 0, request.sequence, attribute(_DGID, gid)).encode()


def timeout_request(timeout_s: float) -> bytes:
    """This sets the kernel's wait for the whole host, for requests that wait already too, and outlives its sender."""
    milliseconds = round(timeout_s * 1000).to_bytes(4, sys.byteorder)
    return Message(SET_TIMEOUT, REQUEST, 0, attribute(_TIMEOUT, milliseconds)).encode()


def kernel_error_reply(request: Message) -> bytes:
    return Message(request.kind, FAILED, request.sequence, b"").encode()
