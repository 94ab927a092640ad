"""The node as a whole: adapters, addresses and settings, kept in step."""

from __future__ import annotations

import select

import trio

from acmd.config.options import RESTARTS_PORTS, changed_options
from acmd.config.settings import Settings
from acmd.host.interfaces import Interface
from acmd.resolve.adapters import Adapters
from acmd.resolve.context import Context
from acmd.resolve.directory import Directory
from acmd.resolve.endpoint import Endpoint
from acmd.wire.address import Address

_LEAVE_S = 0.5  # how long an exit waits for the SA


class Node:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.adapters = Adapters(context, self._rebuild)
        self._interfaces: list[tuple[Address, Interface]] = []
        self.directory = Directory(context, [], [])
        self.changed = trio.Event()  # replaced each time that it is set
        self._addresses_known = trio.Event()
        self._waiting_events = select.poll()
        if context.host.event_fd is not None:
            self._waiting_events.register(context.host.event_fd, select.POLLIN)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.context.host.network.watch, self._addresses_changed, self._neighbour_changed)
            await self._addresses_known.wait()
            await nursery.start(self.adapters.run)
            task_status.started()

    def _rebuild(self) -> None:
        self.directory = Directory(self.context, self.adapters.ports, self._interfaces)
        self.context.on_invalidation()
        self.changed.set()
        self.changed = trio.Event()

    def _addresses_changed(self) -> None:
        self._addresses_known.set()
        if (interfaces := self.context.host.network.addresses()) != self._interfaces:
            self._interfaces = interfaces
            self._rebuild()

    def _neighbour_changed(self, ifindex: int, address: Address, no_longer_holds: bool) -> None:
        if endpoint := self.directory.by_ifindex.get(ifindex):
            endpoint.finder.neighbour_changed(ifindex, address, no_longer_holds)

    async def catch_up(self) -> None:
        """Return once every port event that is waiting has taken effect."""
        while self._waiting_events.poll(0):
            await trio.lowlevel.checkpoint()

    def listed_endpoints(self, port_number: int = 0) -> list[Endpoint]:
        """Those that have an address, numbered as ibacm does: devices and partitions last first."""
        return [
            endpoint
            for ports in reversed(self.adapters.by_device)
            for port in ports
            if port.active and port_number in (0, port.info.number)
            for endpoint in reversed(port.active.endpoints.values())
            if endpoint.addresses
        ]

    async def apply(self, settings: Settings) -> None:
        if restart := changed_options(self.context.options, settings.options, RESTARTS_PORTS):
            await self.take_leave()
        self.context.settings = settings
        for port in self.adapters.ports if restart else ():
            port.restart(port.info, reconfigured=True)
        self._rebuild()

    async def take_leave(self) -> None:
        with trio.move_on_after(_LEAVE_S):
            async with trio.open_nursery() as nursery:
                for port in self.directory.active:
                    nursery.start_soon(port.take_leave)
