"""Accepting and reading for the doors that are not hot: the control socket and metrics."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from acmd.serve.connection import credentials

MAX_PER_USER = 16
MAX_UNPRIVILEGED = 64
IO_PATIENCE_S = 60.0
_ACCEPT_PAUSE_S = 0.1


class LineTooLong(Exception):
    pass


class LineStream:
    def __init__(self, connected: trio.socket.SocketType, limit: int) -> None:
        self._stream, self._limit, self._buffer = trio.SocketStream(connected), limit, b""
        self.uid = credentials(connected).uid

    async def read_line(self) -> bytes:
        """Empty at the end."""
        with trio.fail_after(IO_PATIENCE_S):
            await trio.lowlevel.checkpoint()
            while b"\n" not in self._buffer[: self._limit]:
                if len(self._buffer) >= self._limit:
                    raise LineTooLong
                if not (data := await self._stream.receive_some(self._limit)):
                    return b""
                self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line + b"\n"

    async def send(self, data: bytes) -> None:
        with trio.fail_after(IO_PATIENCE_S):
            await self._stream.send_all(data)


async def serve_lines(
    listener: socket.socket, limit: int, handle: Callable[[LineStream], Awaitable[None]], busy: bytes
) -> None:
    """No user but root can hold more than a few connections; one too many is sent `busy`."""
    held: Counter[int] = Counter()

    async def serve(connected: trio.socket.SocketType) -> None:
        with connected, suppress(trio.BrokenResourceError, trio.TooSlowError, LineTooLong):
            stream = LineStream(connected, limit)
            if stream.uid and (held[stream.uid] >= MAX_PER_USER or held.total() - held[0] >= MAX_UNPRIVILEGED):
                await stream.send(busy)
                return
            held[stream.uid] += 1
            try:
                await handle(stream)
            finally:
                held[stream.uid] -= 1

    with trio.socket.from_stdlib_socket(listener.dup()) as accepting:
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    nursery.start_soon(serve, (await accepting.accept())[0])
                except OSError:  # out of descriptors, for now
                    await trio.sleep(_ACCEPT_PAUSE_S)
