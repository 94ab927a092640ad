"""One ACM client's connection, and the bytes that are on their way in or out of it."""

from __future__ import annotations

import select
import socket
from functools import cached_property

import trio

from acmd.host.credentials import credentials
from acmd.host.processes import Process

LIBRDMACM_SOCKET, IB_ACME_SOCKET = "ibacm.sock", "ibacm-unix.sock"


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
    def process(self) -> Process:
        return Process(*credentials(self.socket))

    @property
    def pid(self) -> int:
        return self.process.pid
