"""What the daemon and the keeper say to each other: packets of a kind, a body and descriptors.

This is version 1. A keeper goes on running through upgrades, so kinds may be added but never changed, and each side
skips those that it does not know. The unix connection between the two is called the link.

A daemon opens with LISTENERS, sends a COPY of each connection that it already has, and says READY. The keeper then
sends a LEND for each connection, and the daemon answers TAKEN or LOST. To stop, the daemon sends a PARK for each
connection, and GOODBYE.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

KEEPER_SOCKET = "/run/acmd-keeper.sock"

# From the daemon.
LISTENERS = b"L"  # every listener, in place of those from before; the answer is WELCOME
COPY = b"C"  # a connection that the daemon serves and the keeper may not have
READY = b"R"  # the daemon serves: the keeper accepts, and lends it every connection
TAKEN = b"T"  # the body is the identities of lent connections, which the daemon will now begin to read
LOST = b"X"  # the body is the identity of a lent connection for which the daemon had no descriptor
PARK = b"P"  # a connection that nobody reads any more; the body is given to the next daemon
GOODBYE = b"G"  # every connection that was read has been parked; the body is FAILED or empty
# From the socket unit, as it stops. The keeper then closes the link.
RELEASE = b"E"
# From the keeper.
WELCOME = b"W"  # the body is when the last daemon ended uncleanly, in decimal seconds since 1970, or empty
LEND = b"N"  # a connection; the body is its identity, and then what it was parked with

FAILED = b"failed"
IDENTITY_SIZE = 8
_MAX_PACKET = 70_000  # holds the longest ACM reply and a request
_MAX_DESCRIPTORS = 253  # the kernel's limit


def identity(connection: socket.socket) -> bytes:
    """The socket's inode number, which is the same in every process that holds it."""
    return os.fstat(connection.fileno()).st_ino.to_bytes(IDENTITY_SIZE, "big")


def connect(path: str, timeout_s: float) -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        link.settimeout(timeout_s)
        link.connect(path)
    except OSError:
        link.close()
        raise
    return link


def send(link: socket.socket, kind: bytes, body: bytes = b"", sockets: Sequence[socket.socket] = ()) -> None:
    socket.send_fds(link, [kind + body], [each.fileno() for each in sockets])


def receive(link: socket.socket) -> tuple[bytes, bytes, list[socket.socket]]:
    """A kind, a body and the sockets that there was room for. The kind is empty once the other side has gone."""
    try:
        packet, fds, _, _ = socket.recv_fds(link, _MAX_PACKET, _MAX_DESCRIPTORS)
    except ConnectionResetError:  # the other side has gone, but the packets that it sent can still be read
        return receive(link)
    return packet[:1], packet[1:], [socket.socket(fileno=fd) for fd in fds]
