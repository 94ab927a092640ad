"""Requests to rtnetlink, which the kernel answers within the call.

It looks a route up without locks. For all else it takes the RTNL lock, which the driver of a hung adapter may hold
for a minute, so those requests are made on a thread.
"""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

import trio

from acmd.host.os.threads import start_thread
from acmd.wire.netlink import DONE, DUMP, DUMP_INTERRUPTED, ERROR, ERROR_CODE, Message, messages

DATAGRAM_SIZE = 1 << 16
_ACKNOWLEDGE = 0x04
_DUMP_ATTEMPTS = 5


class Rtnetlink:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
        self._sequence = 0

    def _exchange(self, request: Message) -> Iterator[Message]:
        self._sequence = (self._sequence + 1) % (1 << 32)
        flags = request.flags if request.flags & DUMP == DUMP else request.flags | _ACKNOWLEDGE
        self._socket.send(request._replace(flags=flags, sequence=self._sequence).encode())
        while True:
            for reply in messages(self._socket.recv(DATAGRAM_SIZE)):
                if reply.sequence != self._sequence:
                    continue
                if reply.kind == ERROR and (code := -ERROR_CODE.parse(reply.payload).code):
                    raise OSError(code, os.strerror(code))
                if reply.kind in (ERROR, DONE):
                    return
                yield reply

    def ask(self, request: Message) -> list[Message]:
        """The replies. A dump that a change interrupted may have skipped entries, and is made again."""
        for _ in range(_DUMP_ATTEMPTS):
            replies = list(self._exchange(request))
            if not any(reply.flags & DUMP_INTERRUPTED for reply in replies):
                return replies
        raise OSError(errno.EINTR, "the table kept changing")


class RtnetlinkThread:
    """It owns a thread and a socket, on which requests are made in order."""

    def __init__(self) -> None:
        self._kernel = Rtnetlink()
        self._jobs: SimpleQueue[tuple[Message, Future[list[Message]]]] = SimpleQueue()
        start_thread("rtnetlink", self._work)

    def _work(self) -> None:
        while True:
            request, future = self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._kernel.ask(request))
                except Exception as error:
                    future.set_exception(error)

    async def ask(self, request: Message) -> list[Message]:
        future: Future[list[Message]] = Future()
        done = trio.Event()
        token = trio.lowlevel.current_trio_token()

        def wake(_: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        future.add_done_callback(wake)
        self._jobs.put((request, future))
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()
