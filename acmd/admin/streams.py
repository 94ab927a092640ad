"""Accepting and reading for the doors that are not hot: the control socket and metrics."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

IO_TIMEOUT_S = 60.0
_ACCEPT_PAUSE_S = 0.1


class Hangup(Exception):
    """The other end has gone, or has kept us waiting too long."""


class LineTooLong(Exception):
    pass


class LineStream:
    """A connection that is read in lines of bounded length."""

    def __init__(self, connected: trio.socket.SocketType, limit: int) -> None:
        self.socket = connected
        self._stream = trio.SocketStream(connected)
        self._limit = limit
        self._buffer = b""

    async def read_line(self) -> bytes:
        """Empty at the end."""
        with trio.move_on_after(IO_TIMEOUT_S), suppress(trio.BrokenResourceError):
            await trio.lowlevel.checkpoint()
            while b"\n" not in self._buffer[: self._limit]:
                if len(self._buffer) >= self._limit:
                    raise LineTooLong
                if not (data := await self._stream.receive_some(self._limit)):
                    return b""
                self._buffer += data
            line, _, self._buffer = self._buffer.partition(b"\n")
            return line + b"\n"
        raise Hangup

    async def send(self, data: bytes) -> None:
        with trio.move_on_after(IO_TIMEOUT_S), suppress(trio.BrokenResourceError):
            await self._stream.send_all(data)
            return
        raise Hangup


async def serve_lines(listener: socket.socket, limit: int, handle: Callable[[LineStream], Awaitable[None]]) -> None:
    async def serve(connected: trio.socket.SocketType) -> None:
        with connected, suppress(Hangup, LineTooLong):
            await handle(LineStream(connected, limit))

    with trio.socket.from_stdlib_socket(listener.dup()) as accepting:
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    connected, _ = await accepting.accept()
                except OSError:  # out of descriptors, for now
                    await trio.sleep(_ACCEPT_PAUSE_S)
                else:
                    nursery.start_soon(serve, connected)
