"""Requests to rtnetlink. The kernel answers within the call, so none of them waits."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Iterator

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
