"""One ACM client's connection, and the bytes that are on their way in or out of it."""

from __future__ import annotations

import select
import socket
from enum import IntEnum, auto
from typing import NamedTuple

import trio

from acmd.host.os.askers import Process
from acmd.host.os.sockets import Credentials, shares_our_network

LIBRDMACM_SOCKET = "ibacm.sock"
IB_ACME_SOCKET = "ibacm-unix.sock"


class Audience(IntEnum):
    """Kinds of client that may get different replies to one request."""

    IB_ACME = auto()  # on its own socket, where it asks what the host would be told, from wherever it runs
    LIBRDMACM = auto()
    TCP = auto()  # where the two cannot be told apart
    CONTAINED = auto()  # librdmacm in another network namespace, where the host's addresses and routes mean nothing


def audience_of(connected: socket.socket) -> Audience:
    if connected.family != socket.AF_UNIX:
        return Audience.TCP
    if str(connected.getsockname()).endswith(IB_ACME_SOCKET):
        return Audience.IB_ACME
    return Audience.LIBRDMACM if shares_our_network(connected) else Audience.CONTAINED


class Parked(NamedTuple):
    """A connection that nobody serves at the moment, with what was read from it and what is yet to be sent."""

    socket: socket.socket
    inbox: bytes = b""
    outbox: bytes = b""


class Connection:
    """A client that is being served. It owns the socket."""

    def __init__(self, parked: Parked, owner: Credentials) -> None:
        self.socket = parked.socket
        self.fd = parked.socket.fileno()
        self.pid = owner.pid
        self.uid = owner.uid
        self.process = Process(owner.pid, owner.uid)
        self.audience = audience_of(parked.socket)
        self.inbox = parked.inbox
        self.outbox = parked.outbox
        self.waiting = b""  # the request that is being looked up
        self.task_scope: trio.CancelScope | None = None  # of the latest lookup that needed a task
        self.events = select.EPOLLIN  # what epoll watches it for
