"""The rtnetlink messages for addresses, neighbours and routes."""

from __future__ import annotations

import sys
from typing import NamedTuple

from construct import Int8un, Int16un, Int32un

from acmd.wire.address import IPV4, IPV6, Address
from acmd.wire.format import Format
from acmd.wire.ib import Gid
from acmd.wire.netlink import CREATE, DUMP, REPLACE, REQUEST, Message, attribute, attributes

NEW_LINK, DEL_LINK = 16, 17
NEW_ADDRESS, DEL_ADDRESS, GET_ADDRESS = 20, 21, 22
NEW_ROUTE, GET_ROUTE = 24, 26
NEW_NEIGHBOUR, DEL_NEIGHBOUR, GET_NEIGHBOUR = 28, 29, 30
GROUPS = 0x1 | 0x4 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 0x40000  # links, neighbours; addresses, routes and rules

ADDRESS = Format("family" / Int8un, "prefix" / Int8un, "flags" / Int8un, "scope" / Int8un, "ifindex" / Int32un)
NEIGHBOUR = Format(
    "family" / Int8un,
    "pad1" / Int8un,
    "pad2" / Int16un,
    "ifindex" / Int32un,
    "state" / Int16un,
    "flags" / Int8un,
    "type" / Int8un,
)
NEIGHBOUR_AGES = Format("confirmed_cs" / Int32un)
ROUTE = Format(
    *(name / Int8un for name in ("family", "dest_bits", "source_bits", "tos", "table", "protocol", "scope", "type")),
    "flags" / Int32un,
)

_FAMILY = {IPV4: 2, IPV6: 10}
_IFA_ADDRESS, _IFA_LOCAL, _IFA_F_DADFAILED = 1, 2, 0x08
_NDA_DST, _NDA_LLADDR, _NDA_CACHEINFO = 1, 2, 3
_NUD_PROBE, _NUD_PERMANENT = 0x10, 0x80
_NUD_USABLE = 0x02 | 0x04 | 0x08 | _NUD_PROBE | _NUD_PERMANENT  # also reachable, stale and delay
_NTF_USE, _NTF_PROXY = 0x01, 0x08
_RTA_DST, _RTA_OIF = 1, 4
_RTA_INDIRECT = {5, 9, 18}  # gateway, multipath, via
_RTN_UNICAST, _RTM_F_FIB_MATCH = 1, 0x2000
_IPOIB_ADDRESS_SIZE = 20

DUMP_ADDRESSES = Message(GET_ADDRESS, REQUEST | DUMP, 0, ADDRESS.build())
DUMP_NEIGHBOURS = Message(GET_NEIGHBOUR, REQUEST | DUMP, 0, NEIGHBOUR.build())


class AddressChange(NamedTuple):
    ifindex: int
    address: Address
    prefix: int  # one address may be on an interface twice, with different prefixes
    present: bool


class NeighbourChange(NamedTuple):
    ifindex: int
    address: Address
    gid: Gid | None  # None unless this is a usable IPoIB neighbour
    age_s: float  # since the neighbour last answered
    permanent: bool


def decode_address(message: Message) -> AddressChange | None:
    raw, found = ADDRESS.parse(message.payload), attributes(message.payload, ADDRESS.size)
    # Where there are both, IFA_ADDRESS is the far end's.
    packed = found.get(_IFA_LOCAL) or found.get(_IFA_ADDRESS)
    if raw.family not in _FAMILY.values() or not packed:
        return None
    present = message.kind == NEW_ADDRESS and not raw.flags & _IFA_F_DADFAILED
    return AddressChange(raw.ifindex, Address.of_ip(packed), raw.prefix, present)


def decode_neighbour(message: Message) -> NeighbourChange | None:
    raw = NEIGHBOUR.parse(message.payload)
    if raw.family not in _FAMILY.values() or raw.flags & _NTF_PROXY:
        return None
    found = attributes(message.payload, NEIGHBOUR.size)
    hardware = found.get(_NDA_LLADDR, b"")
    usable = message.kind == NEW_NEIGHBOUR and raw.state & _NUD_USABLE and len(hardware) == _IPOIB_ADDRESS_SIZE
    age_s = NEIGHBOUR_AGES.parse(found[_NDA_CACHEINFO]).confirmed_cs / 100 if _NDA_CACHEINFO in found else 0
    address = Address.of_ip(found[_NDA_DST])
    return NeighbourChange(raw.ifindex, address, hardware[4:] if usable else None, age_s, raw.state == _NUD_PERMANENT)


def _neighbour_request(ifindex: int, address: Address, message_flags: int, **fields: int) -> Message:
    payload = NEIGHBOUR.build(family=_FAMILY[address.kind], ifindex=ifindex, **fields)
    return Message(NEW_NEIGHBOUR, REQUEST | message_flags, 0, payload + attribute(_NDA_DST, address.value))


def solicit_request(ifindex: int, address: Address) -> Message:
    """Start ARP or neighbour discovery, as traffic to the address would."""
    return _neighbour_request(ifindex, address, CREATE | REPLACE, flags=_NTF_USE)


def probe_request(ifindex: int, address: Address) -> Message:
    """Have a known neighbour confirm itself by unicast; the entry fails if it does not."""
    return _neighbour_request(ifindex, address, REPLACE, state=_NUD_PROBE)


def route_request(ifindex: int, dest: Address) -> Message:
    # Without FIB_MATCH, IPv4 takes any destination to be on the link of a given interface.
    payload = ROUTE.build(family=_FAMILY[dest.kind], dest_bits=8 * len(dest.value), flags=_RTM_F_FIB_MATCH)
    payload += attribute(_RTA_DST, dest.value) + attribute(_RTA_OIF, ifindex.to_bytes(4, sys.byteorder))
    return Message(GET_ROUTE, REQUEST, 0, payload)


def is_direct_route(message: Message, ifindex: int) -> bool:
    if message.kind != NEW_ROUTE or ROUTE.parse(message.payload).type != _RTN_UNICAST:
        return False
    found = attributes(message.payload, ROUTE.size)
    return found.get(_RTA_OIF) == ifindex.to_bytes(4, sys.byteorder) and not _RTA_INDIRECT & found.keys()
