"""The kernel's local-service protocol (RDMA_NL_LS), in which the kernel asks and the daemon replies."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import NamedTuple

from construct import Bytes, Int8un, Int16un, Int32un

from acmd.wire.address import Address
from acmd.wire.format import Format, Malformed
from acmd.wire.ib import NO_GID, Gid
from acmd.wire.netlink import HEADER, REQUEST, SEQUENCE, AttributeReader, Message, attribute, message_at
from acmd.wire.path import DGID, FOR_CONNECTION, FOR_DATAGRAMS, RECORD
from acmd.wire.question import Qos, Question

NETLINK_RDMA, GROUP_MASK = 20, 4
_LOCAL_SERVICE = 4
RESOLVE, SET_TIMEOUT, IP_RESOLVE = (_LOCAL_SERVICE << 10 | operation for operation in range(3))
FAILED = 0x100
DEFAULT_TIMEOUT_MS = 2000  # how long the kernel waits for a reply before it asks the SA itself
LONGEST_TIMEOUT_MS = 200_000

RESOLVE_HEADER = Format("device" / Bytes(64), "port" / Int8un, "path_use" / Int8un, "padding" / Int16un)
IP_RESOLVE_HEADER = Format("ifindex" / Int32un)
PATH_DATA = Format("flags" / Int32un, "reserved" / Int32un, "path" / Bytes(64))

_MANDATORY, _NUMBER_BITS = 0x2000, 0x1FFF
_PATH_RECORD, _TIMEOUT, _SERVICE_ID, _DGID, _SGID, _TCLASS, _PKEY, _QOS_CLASS, _IPV4, _IPV6 = range(1, 11)
_SIZES = {_SERVICE_ID: 8, _DGID: 16, _SGID: 16, _TCLASS: 1, _PKEY: 2, _QOS_CLASS: 2, _IPV4: 4, _IPV6: 16}
# A reply's flags for each path use: all, unidirectional and GMP. With others the kernel fails, or takes DLID 0.
_FLAGS_BY_USE = {0: FOR_CONNECTION, 1: FOR_DATAGRAMS, 2: FOR_CONNECTION}
_PADDING = RESOLVE_HEADER.span("padding")  # which the kernel does not clear
_BEFORE_PADDING = slice(HEADER.size, HEADER.size + _PADDING.start)
# rdma_cm's requests begin with the service ID.
_SERVICE_HEAD = attribute(_SERVICE_ID | _MANDATORY, bytes(8))[:4]
_SERVICE_AT = HEADER.size + RESOLVE_HEADER.size
_AFTER_SERVICE = _SERVICE_AT + len(_SERVICE_HEAD) + 8


class PathWanted(NamedTuple):
    question: Question
    flags: int  # for the path in the reply

    @property
    def for_ipoib(self) -> bool:
        """IPoIB asks for a path in one direction, and those that make connections ask for both."""
        return self.flags == FOR_DATAGRAMS


class GidWanted(NamedTuple):
    ifindex: int
    dest: Address


def _checked(kind: int, size: int) -> int:
    number = kind & _NUMBER_BITS
    if size != _SIZES.get(number) and (number in _SIZES or kind & _MANDATORY):
        raise Malformed(f"attribute {kind:#x} is unknown or of the wrong size")
    return number


_PATH_ATTRIBUTES = AttributeReader(
    RESOLVE_HEADER.size, _SGID, _DGID, _PKEY, _SERVICE_ID, _QOS_CLASS, _TCLASS, check=_checked
)
_IP_ATTRIBUTES = AttributeReader(IP_RESOLVE_HEADER.size, _IPV4, _IPV6, check=_checked)


@lru_cache(maxsize=256)
def _port_and_flags(before_padding: bytes) -> tuple[tuple[str, int], int | None]:
    """A header names only a local port and a use, so a node has few different ones."""
    header = RESOLVE_HEADER.parse(before_padding + bytes(_PADDING.stop - _PADDING.start))
    device = header.device.partition(b"\0")[0].decode(errors="replace")
    return (device, header.port), _FLAGS_BY_USE.get(header.path_use)


def _decode_resolve(payload: bytes) -> PathWanted:
    port, flags = _port_and_flags(payload[: _PADDING.start])
    sgid, dgid, pkey, service_id, qos_class, traffic_class = _PATH_ATTRIBUTES.read(payload)
    if not (dgid and flags):
        raise Malformed("a path request has no destination, or an unknown use")
    qos = Qos(
        int.from_bytes(service_id, sys.byteorder) if service_id else None,
        int.from_bytes(qos_class, sys.byteorder) & 0xFFF if qos_class else None,
        traffic_class[0] if traffic_class else None,
    )
    question = Question(sgid=sgid or NO_GID, dgid=dgid, pkey=int.from_bytes(pkey, sys.byteorder), qos=qos, port=port)
    return PathWanted(question, flags)


def decode_kernel_request(datagram: bytes) -> PathWanted | GidWanted | None:
    """The kernel sends each request in a datagram of its own. Any other message gives None."""
    try:
        message = message_at(datagram)
    except Malformed:
        return None
    if message.kind >> 10 != _LOCAL_SERVICE or not message.flags & REQUEST:
        return None
    payload = message.payload
    if message.kind == RESOLVE:
        return _decode_resolve(payload)
    if message.kind == IP_RESOLVE:
        ifindex = IP_RESOLVE_HEADER.parse(payload).ifindex
        ipv4, ipv6 = _IP_ATTRIBUTES.read(payload)
        if ipv4 or ipv6:
            return GidWanted(ifindex, Address.of_ip(ipv4 or ipv6))
    raise Malformed(f"request {message.kind:#x} is unknown or incomplete")


def question_bytes(request: bytes) -> tuple[bytes, bytes]:
    """What is the same whenever the kernel asks the same question: all but the service ID, and then that, if any."""
    rest = _AFTER_SERVICE if request.startswith(_SERVICE_HEAD, _SERVICE_AT) else _SERVICE_AT
    return request[_BEFORE_PADDING] + request[rest:], request[_SERVICE_AT:rest]


def path_data(path: bytes, flags: int = FOR_CONNECTION) -> bytes:
    """Encode a struct ibv_path_data, which is also what rdma_set_option and rsetsockopt take."""
    return PATH_DATA.build(flags=flags, path=path)


@lru_cache
def _before_path(flags: int) -> bytes:
    reply = Message(RESOLVE, 0, 0, attribute(_PATH_RECORD, path_data(bytes(RECORD.size), flags)))
    return reply.encode()[: -RECORD.size]


def path_reply(flags: int, path: bytes) -> bytes:
    """A reply that fits any request for that path, once `with_sequence_of` has numbered it."""
    return _before_path(flags) + path


def with_sequence_of(request: bytes, reply: bytes) -> bytes:
    return reply[: SEQUENCE.start] + request[SEQUENCE] + reply[SEQUENCE.stop :]


def connection_dgid(reply: bytes) -> Gid | None:
    """The destination in a `path_reply`, unless that is for IPoIB."""
    return reply[-RECORD.size :][DGID] if reply.startswith(_before_path(FOR_CONNECTION)) else None


def gid_reply(request: bytes, gid: Gid) -> bytes:
    return Message(IP_RESOLVE, 0, message_at(request).sequence, attribute(_DGID, gid)).encode()


def error_reply(request: bytes) -> bytes:
    message = message_at(request)
    return Message(message.kind, FAILED, message.sequence, b"").encode()


def timeout_request(timeout_ms: int) -> bytes:
    """This sets the kernel's wait for the whole host, for requests that wait already too, and outlives its sender."""
    milliseconds = timeout_ms.to_bytes(4, sys.byteorder)
    return Message(SET_TIMEOUT, REQUEST, 0, attribute(_TIMEOUT, milliseconds)).encode()
