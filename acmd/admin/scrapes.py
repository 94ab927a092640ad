"""The HTTP door for metrics.

TCP does not say whose a connection is, so there are no shares. When the door is full the oldest connection makes
way for the newcomer: a scrape is over in milliseconds, so those that linger are the ones to go.
"""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable

import trio

from acmd.admin.streams import LineStream, serve_lines

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
SCRAPE_TIMEOUT_S = 10.0  # Prometheus's own default
_MAX_HEADER_LINE = 8192
_MAX_HEADER_LINES = 100


class MetricsServer:
    """Owns the scrapers' connections, each of which is good for one request."""

    def __init__(self, render: Callable[[], bytes], on_fault: Callable[[], None]) -> None:
        self._render = render
        self._on_fault = on_fault
        self._open: list[trio.CancelScope] = []  # the oldest first

    async def serve(self, listener: socket.socket) -> None:
        await serve_lines(listener, _MAX_HEADER_LINE, self._admit)

    async def _admit(self, stream: LineStream) -> None:
        if len(self._open) >= MAX_CONNECTIONS:
            self._open.pop(0).cancel()
        with trio.move_on_after(SCRAPE_TIMEOUT_S) as scope:
            self._open.append(scope)
            try:
                await self._scrape(stream)
            finally:
                if scope in self._open:
                    self._open.remove(scope)

    async def _scrape(self, stream: LineStream) -> None:
        request = (await stream.read_line()).replace(b"?", b" ").split()
        for _ in range(_MAX_HEADER_LINES):
            if not (await stream.read_line()).strip():
                break
        await stream.send(self._metrics() if request[:2] == [b"GET", b"/metrics"] else _response("404 Not Found"))

    def _metrics(self) -> bytes:
        try:
            return _response("200 OK", self._render())
        except Exception:
            log.exception("a scrape failed on an internal error")
            self._on_fault()
            return _response("500 Internal Server Error")


def _response(status: str, body: bytes = b"") -> bytes:
    head = [
        f"HTTP/1.1 {status}",
        "Content-Type: text/plain; version=0.0.4; charset=utf-8",
        f"Content-Length: {len(body)}",
        "Connection: close",
    ]
    return "\r\n".join(head).encode() + b"\r\n\r\n" + body
