"""The daemon's entry to the operators' side: it accepts connections to the control socket and the metrics port."""

from __future__ import annotations

import math
import socket
from collections.abc import Callable

import trio

from acmd.admin.control import ControlServer, Handler
from acmd.admin.metrics import MetricsServer
from acmd.admin.reports import Reporter

_ACCEPT_PAUSE_S = 0.1


class Admin:
    """Serves the control socket and the metrics."""

    def __init__(self, handlers: list[Handler], reporter: Reporter, on_fault: Callable[[], None]) -> None:
        self._health = reporter.health
        self._control = ControlServer(handlers, on_fault)
        self._metrics = MetricsServer(reporter.fresh_status, on_fault)

    async def serve(self, control: socket.socket, metrics: socket.socket | None) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._health.look, math.inf)  # Later overflows are counted from this reading.
            nursery.start_soon(_accept, control, self._control)
            if metrics:
                nursery.start_soon(_accept, metrics, self._metrics)


async def _accept(listener: socket.socket, server: ControlServer | MetricsServer) -> None:
    async def serve(connected: trio.socket.SocketType) -> None:
        with connected:
            await server.serve(connected)

    with trio.socket.from_stdlib_socket(listener.dup()) as accepting:
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    connected, _ = await accepting.accept()
                except OSError:  # out of descriptors, for now
                    await trio.sleep(_ACCEPT_PAUSE_S)
                else:
                    nursery.start_soon(serve, connected)
