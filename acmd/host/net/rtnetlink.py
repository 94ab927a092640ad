"""Requests to rtnetlink. The kernel answers each one before the call that sends it returns.

A route lookup takes no lock, and may be made on the serving thread. Every other request takes the RTNL lock, which
the driver of a hung adapter may hold for a minute, so it must be made through `RtnetlinkThread`.
"""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from acmd.base.containers import batches
from acmd.host.os.threads import Worker
from acmd.wire.netlink import ACKNOWLEDGE, DONE, DUMP, DUMP_INTERRUPTED, ERROR, HEADER, Message, error_number, messages

DATAGRAM_SIZE = 1 << 16
_DUMP_ATTEMPTS = 5
_REQUESTS_PER_SEND = 64  # Their replies must fit the socket's buffer.

T = TypeVar("T")


def _check(code: int, expected: Collection[int] = ()) -> None:
    if code and code not in expected:
        raise OSError(code, os.strerror(code))


class Rtnetlink:
    """One rtnetlink socket, for use by one thread at a time."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
        self._sequence = 0

    def _exchange(self, request: Message) -> Iterator[Message]:
        self._sequence = self._sequence % 0xFFFFFFFF + 1
        flags = request.flags if request.flags & DUMP == DUMP else request.flags | ACKNOWLEDGE
        self._socket.send(request._replace(flags=flags, sequence=self._sequence).encode())
        while True:
            for reply in messages(self._socket.recv(DATAGRAM_SIZE)):
                if reply.sequence != self._sequence:
                    continue
                if reply.kind == ERROR:
                    _check(error_number(reply.payload))
                if reply.kind in (ERROR, DONE):
                    return
                yield reply

    def ask(self, request: Message) -> list[Message]:
        """Return the replies. A dump that was interrupted by a change may have skipped entries, so it is repeated."""
        for _ in range(_DUMP_ATTEMPTS):
            replies = list(self._exchange(request))
            if not any(reply.flags & DUMP_INTERRUPTED for reply in replies):
                return replies
        raise OSError(errno.EINTR, "the table kept changing")

    def ask_each(self, requests: Iterable[bytes], expected: Collection[int]) -> list[bytes]:
        """Make many encoded requests with few system calls. Return the replies, and each expected failure's ERROR."""
        received = []
        for batch in batches(requests, _REQUESTS_PER_SEND):
            self._socket.send(b"".join(batch))
            with suppress(BlockingIOError):
                while True:
                    received.append(self._socket.recv(DATAGRAM_SIZE))
        replies = []
        for reply in received:
            _, kind, _, sequence, _ = HEADER.unpack_from(reply)
            if not sequence:  # Any other is what remains of an exchange that failed.
                replies.append(reply)
                if kind == ERROR:
                    _check(error_number(reply[HEADER.size :]), expected)
        return replies


class RtnetlinkThread:
    """Makes requests in order, on a worker thread and a socket of its own."""

    def __init__(self) -> None:
        self._kernel = Rtnetlink()
        # A launch brings thousands of requests, and a new thread costs more than one of them.
        self._worker = Worker("rtnetlink", linger_s=1)

    async def ask(self, request: Message) -> list[Message]:
        return await self._worker.run(partial(self._kernel.ask, request))

    async def run(self, work: Callable[[Rtnetlink], T]) -> T:
        return await self._worker.run(partial(work, self._kernel))
