"""Who is at the other end of a TCP connection, for which the kernel gives no credentials."""

from __future__ import annotations

import socket

from acmd.wire.sock_diag import NETLINK_SOCK_DIAG, owner_in, tcp_query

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
