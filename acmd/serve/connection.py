"""One ACM client's connection, and the bytes that are on their way in or out of it."""

from __future__ import annotations

import select
import socket
import struct
from functools import cached_property
from typing import NamedTuple

import trio

LIBRDMACM_SOCKET, IB_ACME_SOCKET = "ibacm.sock", "ibacm-unix.sock"
_CREDENTIALS = struct.Struct("iII")


class Credentials(NamedTuple):
    pid: int  # 0 over TCP
    uid: int


def credentials(connected: socket.socket | trio.socket.SocketType) -> Credentials:
    pid, uid, _ = _CREDENTIALS.unpack(connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return Credentials(pid, uid)


def may_be_librdmacm(ours: socket.socket) -> bool:
    """Only ib_acme's own socket is known not to be librdmacm's. Over TCP the two cannot be told apart."""
    return not (ours.family == socket.AF_UNIX and str(ours.getsockname()).endswith(IB_ACME_SOCKET))


class Connection:
    def __init__(self, connected: socket.socket, librdmacm: bool) -> None:
        self.socket, self.fd, self.librdmacm = connected, connected.fileno(), librdmacm
        self.inbox = self.outbox = b""
        self.waiting: tuple[bytes, trio.CancelScope] | None = None  # the request that is being looked up
        self.events = select.EPOLLIN  # what epoll watches it for

    @cached_property
    def pid(self) -> int:
        return credentials(self.socket).pid
