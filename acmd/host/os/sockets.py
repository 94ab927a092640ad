"""What the socket module lacks: who is at the other end of a connection, and a buffer past the host's limit."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

import trio

from acmd.wire.sock_diag import NETLINK_SOCK_DIAG, owner_in, tcp_query

_CREDENTIALS = struct.Struct("iII")
_SO_RCVBUFFORCE = 33


def force_receive_buffer(receiver: socket.socket, size: int) -> None:
    """This ignores net.core.rmem_max, and so raises PermissionError without CAP_NET_ADMIN."""
    receiver.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)


class Credentials(NamedTuple):
    pid: int  # 0 over TCP
    uid: int


def credentials(connected: socket.socket | trio.socket.SocketType) -> Credentials:
    pid, uid, _ = _CREDENTIALS.unpack(connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return Credentials(pid, uid)


_SO_NETNS_COOKIE = 71  # Linux 5.14
_COOKIE_SIZE = 8


def _namespace_of(unix: socket.socket) -> bytes | None:
    try:
        return unix.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, _COOKIE_SIZE)
    except OSError:
        return None


def _our_namespace() -> bytes | None:
    with socket.socket(socket.AF_UNIX) as ours:
        return _namespace_of(ours)


_OURS = _our_namespace()  # now, while descriptors are plentiful


def shares_our_network(accepted: socket.socket) -> bool:
    """Whether a unix client is in our network namespace. Before Linux 5.14 every client seems to be.

    The kernel creates the accepted end of the connection in the client's namespace, so that end tells us.
    """
    return _namespace_of(accepted) == _OURS


_REPLY_SIZE = 8192


def _owner(family: int, own: tuple[str, int], peer: tuple[str, int]) -> int | None:
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, NETLINK_SOCK_DIAG) as kernel:
            kernel.send(tcp_query(family, own, peer))
            return owner_in(kernel.recv(_REPLY_SIZE))  # the kernel has answered within `send`
    except OSError:
        return None


def tcp_owner(connected: socket.socket) -> int | None:
    """The client's user, or None if it is on another machine, is in another network namespace, or has gone."""
    try:
        return _owner(connected.family, connected.getpeername(), connected.getsockname())
    except OSError:
        return None


def prepare_tcp_owners() -> None:
    """The first query may block while the kernel loads a module, so make it before clients are served."""
    _owner(socket.AF_INET, ("127.0.0.1", 0), ("127.0.0.1", 0))
