"""An ACM client's connection with its unfinished request and reply, and reading or writing many of them at once."""

from __future__ import annotations

import os
import select
import socket
from enum import IntEnum, auto
from itertools import repeat
from typing import NamedTuple

from acmd.host.os.askers import Process
from acmd.host.os.sockets import Credentials, shares_our_network
from acmd.node.resolver import Waiting

LIBRDMACM_SOCKET = "ibacm.sock"
IB_ACME_SOCKET = "ibacm-unix.sock"
READ_SIZE = 479  # the largest bytes object that CPython allocates cheaply; stock clients' requests are shorter


class Audience(IntEnum):
    """Kinds of client that may get different replies to one request."""

    IB_ACME = auto()  # it has a socket of its own, and gets the host's answers even inside a container
    LIBRDMACM = auto()
    TCP = auto()  # either of those two, which cannot be told apart over TCP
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
        self.lookup: Waiting | None = None  # that request, at the resolver
        self.events = select.EPOLLIN  # what epoll watches it for


def read_each(fds: list[int]) -> list[bytes | None]:
    """Read once from each socket, giving b"" at its end and None after an error. `map` keeps the loop in C."""
    found: list[bytes | None] = []
    while len(found) < len(fds):
        try:
            found += map(os.read, fds[len(found) :], repeat(READ_SIZE))
        except OSError:
            found.append(None)
    return found


def write_each(fds: list[int], replies: list[bytes]) -> list[int]:
    """Write one reply to each socket, and return how many bytes each took."""
    sent: list[int] = []
    while len(sent) < len(fds):
        try:
            sent += map(os.write, fds[len(sent) :], replies[len(sent) :])
        except OSError:
            sent.append(0)
    return sent
