"""The rtnetlink messages for links, addresses, neighbours and routes."""

from __future__ import annotations

import errno
import math
import sys
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from struct import Struct
from typing import NamedTuple

from construct import Bytes, Int8un, Int16un, Int32un, Int64un

from acmd.wire.address import IPV4, IPV6, Address
from acmd.wire.format import Format
from acmd.wire.ib import Gid
from acmd.wire.netlink import CREATE, DUMP, EXCLUSIVE, REQUEST, AttributeReader, Message, attribute, attributes

NEW_LINK = 16
DEL_LINK = 17
GET_LINK = 18
NEW_ADDRESS = 20
DEL_ADDRESS = 21
GET_ADDRESS = 22
GET_ROUTE = 26
NEW_NEIGHBOUR = 28
DEL_NEIGHBOUR = 29
GET_NEIGHBOUR = 30
GET_NEIGHBOUR_TABLE = 66
NEIGHBOUR_KINDS = (NEW_NEIGHBOUR, DEL_NEIGHBOUR)

_GROUP_NUMBERS = {
    "links": 1,
    "neighbours": 3,
    "IPv4 addresses": 5,
    "IPv4 routes": 7,
    "IPv4 rules": 8,
    "IPv6 addresses": 9,
    "IPv6 routes": 11,
    "IPv6 rules": 19,
    "nexthop objects": 32,
}
GROUPS = sum(1 << (number - 1) for number in _GROUP_NUMBERS.values())

LINK = Format(
    "family" / Int8un, "pad" / Int8un, "type" / Int16un, "ifindex" / Int32un, "flags" / Int32un, "change" / Int32un
)
ADDRESS = Format("family" / Int8un, "prefix" / Int8un, "flags" / Int8un, "scope" / Int8un, "ifindex" / Int32un)
# A launch brings tens of thousands of neighbour messages, and construct would take several times as long for each.
_NEIGHBOUR = Struct("=BxxxIHBx")  # family, interface index, state and flags
_NEIGHBOUR_MESSAGE = Struct("=4xH10x" + _NEIGHBOUR.format[1:])  # the same, after the kind in the netlink header
_CONFIRMED_CS = Struct("=I")  # the start of NDA_CACHEINFO
TABLE = Format("family" / Int8un, "pad1" / Int8un, "pad2" / Int16un)
TABLE_CONFIG = Format("key_size" / Int16un, "entry_size" / Int16un, "entries" / Int32un)
TABLE_STATISTICS = Format("other_counts" / Bytes(10 * 8), "overflows" / Int64un)
ROUTE = Format(
    *(name / Int8un for name in ("family", "dest_bits", "source_bits", "tos", "table", "protocol", "scope", "type")),
    "flags" / Int32un,
    in_every_lookup=True,
)

GONE = (errno.ENOENT, errno.ENODEV)  # the errors for a neighbour that is not there, or whose interface is not

_FAMILY = {IPV4: 2, IPV6: 10}
_KIND = {family: kind for kind, family in _FAMILY.items()}

_IFF_UP = 0x1
_IFF_LOWER_UP = 0x10000

_IFA_ADDRESS = 1
_IFA_LOCAL = 2
_IFA_BROADCAST = 4
_IFA_F_DADFAILED = 0x08

_NDA_DST = 1
_NDA_LLADDR = 2
_NDA_CACHEINFO = 3
_NDA_PROTOCOL = 12
_NDA_FLAGS_EXT = 15
_OUR_MARK = bytes([197])  # NDA_PROTOCOL says who made an entry. The kernel's headers leave this number free.
_KERNELS_MARK = bytes([2])
_NTF_USE = 0x01
_NTF_PROXY = 0x08
_NTF_EXT_LEARNED = 0x10
_NTF_EXT_MANAGED = 0x01
_IPOIB_ADDRESS_SIZE = 20
_MULTICAST_GID = 0xFF
_NEIGHBOUR_ATTRIBUTES = AttributeReader(
    _NEIGHBOUR_MESSAGE.size, _NDA_DST, _NDA_LLADDR, _NDA_CACHEINFO, _NDA_FLAGS_EXT, _NDA_PROTOCOL
)

_NDTA_THRESH2 = 3
_NDTA_THRESH3 = 4
_NDTA_CONFIG = 5
_NDTA_STATS = 7

_RTA_DST = 1
_RTA_SRC = 2
_RTA_OIF = 4
_RTA_GATEWAY = 5
_RTA_PREFSRC = 7
_RTA_VIA = 18
_RTA_UID = 25
_RTN_UNICAST = 1
_RTN_LOCAL = 2

DUMP_LINKS = Message(GET_LINK, REQUEST | DUMP, 0, LINK.build())
DUMP_ADDRESSES = Message(GET_ADDRESS, REQUEST | DUMP, 0, ADDRESS.build())
DUMP_NEIGHBOURS = Message(GET_NEIGHBOUR, REQUEST | DUMP, 0, bytes(_NEIGHBOUR.size))


class LinkState(Enum):
    UP = auto()
    NO_CARRIER = auto()
    DOWN = auto()
    GONE = auto()


class InterfaceAddress(NamedTuple):
    ifindex: int
    address: Address
    prefix: int  # one address may be on an interface twice, with different prefixes
    broadcast: Address | None = None


class AddressChange(NamedTuple):
    own: InterfaceAddress
    present: bool


class NeighbourState(Enum):
    """The kernel's states, with its numbers."""

    NONE = 0x00
    INCOMPLETE = 0x01
    REACHABLE = 0x02
    STALE = 0x04
    DELAY = 0x08
    PROBE = 0x10
    FAILED = 0x20
    NOARP = 0x40
    PERMANENT = 0x80


# A program may set several of the state's bits, and the kernel goes by the highest.
_STATE_BY_BITS = [list(NeighbourState)[bits.bit_length()] for bits in range(256)]
_STATIC_BITS = NeighbourState.PERMANENT.value | NeighbourState.NOARP.value


class NeighbourEntry(NamedTuple):
    """An entry of the kernel's table. The daemon keeps one for each neighbour, so it holds no further objects."""

    ifindex: int
    ip: bytes
    gid: Gid | None  # None unless this is a usable IPoIB neighbour
    state: NeighbourState | None  # None: the entry is gone
    confirmed_at: float = -math.inf  # when the neighbour last answered
    static: bool = False  # an administrator or a program set it, and the kernel does not confirm it
    managed: bool = False  # an administrator has the kernel keep it resolved
    marked: bool = False  # acmd created it, empty


class NeighbourTable(NamedTuple):
    """The kernel has one for IPv4 and one for IPv6, which all interfaces and network namespaces share."""

    entries: int
    soft_limit: int  # gc_thresh2, above which the kernel evicts entries
    limit: int  # gc_thresh3
    overflows: int
    setting: str  # the sysctl that holds the limit
    permanent: int = 0  # those of the entries, in this namespace, that do not count against the limits


class NextHop(Enum):
    LOCAL = auto()
    ON_LINK = auto()
    GATEWAY = auto()


class IpRoute(NamedTuple):
    next_hop: NextHop
    ifindex: int
    source: Address | None


def _number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)


def _number_attribute(kind: int, value: int) -> bytes:
    return attribute(kind, value.to_bytes(4, sys.byteorder))


def decode_link(message: Message) -> tuple[int, LinkState] | None:
    """The interface's index and state. A message with a family is only about its part in a bridge or a protocol."""
    raw = LINK.parse(message.payload)
    if raw.family:
        return None
    if message.kind == DEL_LINK:
        return raw.ifindex, LinkState.GONE
    if not raw.flags & _IFF_UP:
        return raw.ifindex, LinkState.DOWN
    return raw.ifindex, LinkState.UP if raw.flags & _IFF_LOWER_UP else LinkState.NO_CARRIER


def decode_address(message: Message) -> AddressChange | None:
    raw = ADDRESS.parse(message.payload)
    found = attributes(message.payload, ADDRESS.size)
    # On a point-to-point link both are present, and IFA_ADDRESS is the far end's.
    packed = found.get(_IFA_LOCAL) or found.get(_IFA_ADDRESS)
    if raw.family not in _KIND or not packed:
        return None
    present = message.kind == NEW_ADDRESS and not raw.flags & _IFA_F_DADFAILED
    broadcast = Address.of_ip(found[_IFA_BROADCAST]) if _IFA_BROADCAST in found else None
    return AddressChange(InterfaceAddress(raw.ifindex, Address.of_ip(packed), raw.prefix, broadcast), present)


def decode_neighbour(message: bytes, as_of: float = 0) -> NeighbourEntry | None:
    """Decode a whole message, or return None if it is about no IP neighbour. Its ages count back from `as_of`."""
    if len(message) < _NEIGHBOUR_MESSAGE.size:
        return None
    kind, family, ifindex, state_bits, flags = _NEIGHBOUR_MESSAGE.unpack_from(message)
    if kind not in NEIGHBOUR_KINDS or family not in _KIND or flags & _NTF_PROXY:
        return None
    ip, hardware, ages, more_flags, mark = _NEIGHBOUR_ATTRIBUTES.read(message)
    if kind == DEL_NEIGHBOUR:
        return NeighbourEntry(ifindex, ip, None, None)
    # The kernel gives a hardware address only in the states in which it would use it.
    is_port = len(hardware) == _IPOIB_ADDRESS_SIZE and hardware[4] != _MULTICAST_GID
    return NeighbourEntry(
        ifindex,
        ip,
        hardware[4:] if is_port else None,
        _STATE_BY_BITS[state_bits & 0xFF],
        as_of - _CONFIRMED_CS.unpack_from(ages)[0] / 100,
        bool(state_bits & _STATIC_BITS or flags & _NTF_EXT_LEARNED),
        bool(more_flags and _number(more_flags) & _NTF_EXT_MANAGED),
        mark == _OUR_MARK,
    )


def _neighbour_payload(ifindex: int, ip: bytes, *, state: int = 0, flags: int = 0) -> bytes:
    return _NEIGHBOUR.pack(_FAMILY[Address.of_ip(ip).kind], ifindex, state, flags) + attribute(_NDA_DST, ip)


def marked_request(ifindex: int, ip: bytes, *, solicit: bool = False) -> Message:
    """Create an empty entry with our mark. It fails with EEXIST if the address has an entry."""
    payload = _neighbour_payload(ifindex, ip, flags=_NTF_USE if solicit else 0)
    return Message(NEW_NEIGHBOUR, REQUEST | CREATE | EXCLUSIVE, 0, payload + attribute(_NDA_PROTOCOL, _OUR_MARK))


def unmark_request(ifindex: int, ip: bytes) -> Message:
    """Put the kernel's mark in place of ours, since a mark cannot be removed. Otherwise this acts as traffic would."""
    payload = _neighbour_payload(ifindex, ip, flags=_NTF_USE)
    return Message(NEW_NEIGHBOUR, REQUEST, 0, payload + attribute(_NDA_PROTOCOL, _KERNELS_MARK))


def solicit_request(ifindex: int, ip: bytes, *, managed: bool = False) -> Message:
    """Start ARP or neighbour discovery, as traffic to the address would. This also sets or clears `managed`."""
    payload = _neighbour_payload(ifindex, ip, flags=_NTF_USE)
    if managed:
        payload += _number_attribute(_NDA_FLAGS_EXT, _NTF_EXT_MANAGED)
    return Message(NEW_NEIGHBOUR, REQUEST | CREATE, 0, payload)


def probe_request(ifindex: int, ip: bytes) -> Message:
    """Have a known neighbour confirm itself by unicast; the entry fails if it does not."""
    # With REPLACE, the kernel would also forget that the neighbour is a router.
    return Message(NEW_NEIGHBOUR, REQUEST, 0, _neighbour_payload(ifindex, ip, state=NeighbourState.PROBE.value))


def neighbour_request(ifindex: int, ip: bytes) -> Message:
    return Message(GET_NEIGHBOUR, REQUEST, 0, _neighbour_payload(ifindex, ip))


def delete_request(ifindex: int, ip: bytes) -> Message:
    return Message(DEL_NEIGHBOUR, REQUEST, 0, _neighbour_payload(ifindex, ip))


def encoded(request: Callable[[int, bytes], Message], ifindex: int, ip: bytes) -> bytes:
    """The same as `request(ifindex, ip).encode()`, for neighbour requests that are made by the thousand."""
    before, after = _around_address(request, ifindex, len(ip))
    return before + ip + after


@lru_cache(maxsize=256)
def _around_address(request: Callable[[int, bytes], Message], ifindex: int, size: int) -> tuple[bytes, bytes]:
    message = request(ifindex, bytes(size)).encode()
    at = _NEIGHBOUR_MESSAGE.size + len(attribute(_NDA_DST, b""))
    return message[:at], message[at + size :]


def table_request(kind: int) -> Message:
    return Message(GET_NEIGHBOUR_TABLE, REQUEST | DUMP, 0, TABLE.build(family=_FAMILY[kind]))


def decode_table(kind: int, message: Message) -> NeighbourTable:
    """Decode the first reply to `table_request`. The later replies are about single interfaces."""
    found = attributes(message.payload, TABLE.size)
    return NeighbourTable(
        entries=TABLE_CONFIG.parse(found[_NDTA_CONFIG]).entries,
        soft_limit=_number(found[_NDTA_THRESH2]),
        limit=_number(found[_NDTA_THRESH3]),
        overflows=TABLE_STATISTICS.parse(found[_NDTA_STATS]).overflows,
        setting=table_setting(kind),
    )


def table_setting(kind: int) -> str:
    return f"net.{'ipv4' if kind == IPV4 else 'ipv6'}.neigh.default.gc_thresh3"


def route_request(dest: Address, source: Address | None, ifindex: int) -> Message:
    """The lookup that rdma_resolve_addr makes: from the bound address and its interface, if any, and as user 0."""
    bits = 8 * len(dest.value)
    payload = ROUTE.build(family=_FAMILY[dest.kind], dest_bits=bits, source_bits=bits if source else 0)
    payload += attribute(_RTA_DST, dest.value) + _number_attribute(_RTA_UID, 0)
    if source:
        payload += attribute(_RTA_SRC, source.value)
    if ifindex:
        payload += _number_attribute(_RTA_OIF, ifindex)
    return Message(GET_ROUTE, REQUEST, 0, payload)


def decode_route(message: Message, source: Address | None) -> IpRoute | None:
    """The one next hop that the kernel chose, however the route is written. None for broadcast and multicast."""
    kind = ROUTE.parse(message.payload).type
    found = attributes(message.payload, ROUTE.size)
    if kind == _RTN_LOCAL:
        next_hop = NextHop.LOCAL
    elif kind != _RTN_UNICAST:
        return None
    elif _RTA_GATEWAY in found or _RTA_VIA in found:
        next_hop = NextHop.GATEWAY
    else:
        next_hop = NextHop.ON_LINK
    if source is None and _RTA_PREFSRC in found:
        source = Address.of_ip(found[_RTA_PREFSRC])
    return IpRoute(next_hop, _number(found.get(_RTA_OIF, b"")), source)
