"""One ACM client's connection, and the bytes that are on their way in or out of it."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

import trio

from acmd.serve.memo import Replies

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
    __slots__ = ("events", "fd", "inbox", "librdmacm", "outbox", "pid", "replies", "requests", "socket", "waiting")

    def __init__(self, connected: socket.socket, replies: Replies, librdmacm: bool) -> None:
        self.socket, self.fd, self.replies, self.librdmacm = connected, connected.fileno(), replies, librdmacm
        self.pid = credentials(connected).pid
        self.inbox = self.outbox = b""
        self.waiting: tuple[bytes, trio.CancelScope] | None = None  # the request that is being looked up
        self.events = 0  # what epoll watches it for
        self.requests = 0
