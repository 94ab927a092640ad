"""The kernel's description of one TCP socket (NETLINK_SOCK_DIAG), of which we need the owner."""

from __future__ import annotations

from ipaddress import ip_address

from construct import Bytes, Int8un, Int16ub, Int32un

from acmd.wire.format import Format
from acmd.wire.netlink import REQUEST, Message, messages

NETLINK_SOCK_DIAG = 4
_BY_FAMILY = 20
_TCP = 6
_LISTENING = 10
_ANY_STATE = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8

_SOCKET_ID = (
    "own_port" / Int16ub,
    "peer_port" / Int16ub,
    "own_address" / Bytes(16),
    "peer_address" / Bytes(16),
    "interface" / Int32un,
    "cookie" / Bytes(8),
)
_QUERY = Format("family" / Int8un, "protocol" / Int8un, "unused" / Bytes(2), "states" / Int32un, *_SOCKET_ID)
_DESCRIPTION = Format(
    "family" / Int8un,
    "state" / Int8un,
    "timer" / Bytes(2),
    *_SOCKET_ID,
    "queues" / Bytes(12),
    "uid" / Int32un,
    "inode" / Int32un,
)


def tcp_query(family: int, own: tuple[str, int], peer: tuple[str, int]) -> bytes:
    """Asks for the socket that has the address and port `own`, and is connected to `peer`."""
    query = _QUERY.build(
        family=family,
        protocol=_TCP,
        states=_ANY_STATE,
        own_port=own[1],
        peer_port=peer[1],
        own_address=ip_address(own[0]).packed.ljust(16, b"\0"),
        peer_address=ip_address(peer[0]).packed.ljust(16, b"\0"),
        cookie=_NO_COOKIE,
    )
    return Message(_BY_FAMILY, REQUEST, 0, query).encode()


def owner_in(reply: bytes) -> int | None:
    """The socket's user ID, or None if the kernel found no connection and gave an error or a listener instead."""
    message = next(messages(reply))
    if message.kind != _BY_FAMILY:
        return None
    found = _DESCRIPTION.parse(message.payload)
    # A socket that its process has closed has no inode, and is said to be root's.
    return None if found.state == _LISTENING or not found.inode else int(found.uid)
