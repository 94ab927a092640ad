"""The daemon's one entry to the operators' side."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable

import trio

from acmd.admin.checkup import Checkup
from acmd.admin.commands import CacheCommands, LookupCommands, SettingsCommands, StateCommands, Targets
from acmd.admin.configuration import Configuration
from acmd.admin.control import ControlServer
from acmd.admin.doctor import Doctor
from acmd.admin.listing import Listing
from acmd.admin.metrics import render_metrics
from acmd.admin.reach import Reach
from acmd.admin.reports import Reporter
from acmd.admin.scrapes import MetricsServer
from acmd.admin.upkeep import Upkeep
from acmd.host.interfaces import Host
from acmd.node.node import Node
from acmd.node.resolver import Resolver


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
        configuration = Configuration(node.settings, lambda: node.settings)
        listing = Listing(node)
        upkeep = Upkeep(node)
        reach = Reach(node, resolver)
        targets = Targets(reporter.statistics, listing)
        doctor = Doctor(Checkup(node, host.network, reach), reporter, configuration, netlink)
        self._handlers = [
            *StateCommands(reporter, upkeep, targets).handlers(),
            *LookupCommands(resolver, reach, doctor, targets).handlers(),
            *CacheCommands(listing, upkeep, targets).handlers(),
            *SettingsCommands(configuration, reload).handlers(),
        ]

    async def serve(self, control: socket.socket, metrics: socket.socket | None, on_fault: Callable[[], None]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ControlServer(self._handlers, on_fault).serve, control)
            if metrics:
                scrapes = MetricsServer(lambda: render_metrics(self._reporter.status()), on_fault)
                nursery.start_soon(scrapes.serve, metrics)
