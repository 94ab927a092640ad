"""The daemon's entry to the operators' side. It accepts connections, and loads the commands at the first one.

Most nodes never run a command, so their daemon neither starts more slowly nor holds memory for them. The code of these
modules is read at the start all the same, and only run later. So a package upgrade under a running daemon cannot
mix two releases, and the first command does not block on a disk. Clients are served between one module and the next.
"""

from __future__ import annotations

import socket
import sys
from collections.abc import Awaitable, Callable
from functools import cached_property
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import CodeType
from typing import TYPE_CHECKING

import trio

from acmd.admin.reports import Reporter
from acmd.host.interfaces import Host
from acmd.node.node import Node
from acmd.node.resolver import Resolver

if TYPE_CHECKING:
    from acmd.admin.control import ControlServer
    from acmd.admin.metrics import MetricsServer

# Each imports only those before it, and modules that the daemon has loaded anyway.
LATE_MODULES = (
    "acmd.wire.node_record",
    "acmd.wire.control.entries",
    "acmd.wire.control.diagnosis",
    "acmd.admin.control",
    "acmd.admin.metrics",
    "acmd.admin.caches",
    "acmd.admin.names",
    "acmd.admin.explain",
    "acmd.admin.doctor",
    "acmd.admin.commands",
)
_ACCEPT_PAUSE_S = 0.1


def _read_code(name: str) -> tuple[ModuleSpec, CodeType]:
    spec = find_spec(name)
    assert spec and spec.loader
    return spec, spec.loader.get_code(name)  # type: ignore[attr-defined]


class Admin:
    """Serves the control socket and the metrics."""

    def __init__(
        self,
        host: Host,
        node: Node,
        resolver: Resolver,
        reporter: Reporter,
        reload: Callable[[], Awaitable[list[str]]],
        netlink: socket.socket | None,
    ) -> None:
        self._reporter = reporter
        self._for_commands = host.network, node, node.settings, resolver, reporter, reload, netlink
        self._on_fault: Callable[[], None] = lambda: None
        self._unloaded = [_read_code(name) for name in LATE_MODULES if name not in sys.modules]

    async def serve(self, control: socket.socket, metrics: socket.socket | None, on_fault: Callable[[], None]) -> None:
        self._on_fault = on_fault
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._accept, control, lambda: self._control)
            if metrics:
                nursery.start_soon(self._accept, metrics, lambda: self._metrics)

    @cached_property
    def _control(self) -> ControlServer:
        from acmd.admin.commands import all_handlers
        from acmd.admin.control import ControlServer

        return ControlServer(all_handlers(*self._for_commands), self._on_fault)

    @cached_property
    def _metrics(self) -> MetricsServer:
        from acmd.admin.metrics import MetricsServer

        return MetricsServer(lambda: self._reporter.status(), self._on_fault)

    async def _load(self) -> None:
        while self._unloaded:
            spec, code = self._unloaded.pop(0)
            if spec.name not in sys.modules:
                module = sys.modules[spec.name] = module_from_spec(spec)
                exec(code, vars(module))
                package, _, name = spec.name.rpartition(".")
                setattr(sys.modules[package], name, module)
            await trio.lowlevel.checkpoint()

    async def _accept(self, listener: socket.socket, server: Callable[[], ControlServer | MetricsServer]) -> None:
        async def serve(connected: trio.socket.SocketType) -> None:
            with connected:
                await self._load()
                await server().serve(connected)

        with trio.socket.from_stdlib_socket(listener.dup()) as accepting:
            async with trio.open_nursery() as nursery:
                while True:
                    try:
                        connected, _ = await accepting.accept()
                    except OSError:  # out of descriptors, for now
                        await trio.sleep(_ACCEPT_PAUSE_S)
                    else:
                        nursery.start_soon(serve, connected)
