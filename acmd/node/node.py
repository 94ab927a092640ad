"""The node as a whole: adapters, addresses and settings, kept in step."""

from __future__ import annotations

import select
from collections.abc import Callable

import trio

from acmd.config.options import RESTARTS_PORTS, changed_options
from acmd.config.settings import Settings
from acmd.host.interfaces import Device, Host, Interface, PortInfo
from acmd.lookup.context import Counters, Observer
from acmd.lookup.pending import Wait
from acmd.node.active import Endpoint
from acmd.node.adapters import Adapters
from acmd.node.directory import Directory
from acmd.node.port import Port
from acmd.wire.address import Address
from acmd.wire.question import Step

# A request that finds no port waits this long for one that is being read, as after an event.
PORT_WAIT_S = 1.0

_LEAVE_S = 0.5  # how long an exit waits for the SA


class Node:
    """It owns the adapters, and the directory that says which endpoint has which address.

    `invalidate` is called at once whenever an answer that was given may no longer hold.
    """

    def __init__(
        self, host: Host, settings: Settings, counters: Counters, observer: Observer, invalidate: Callable[[], None]
    ) -> None:
        self._host = host
        self._counters = counters
        self._observer = observer
        self._invalidate = invalidate
        self.settings = settings
        self.adapters = Adapters(host, self._make_port, self._rebuild)
        self._interfaces: list[tuple[Address, Interface]] = []
        self.directory = Directory(host, settings, [], [])
        self.changed = trio.Event()  # replaced each time that it is set
        self._addresses_known = trio.Event()
        self.event_fd = host.event_fd
        self._waiting_events = select.poll()
        if host.event_fd is not None:
            self._waiting_events.register(host.event_fd, select.POLLIN)

    def _make_port(self, nursery: trio.Nursery, device: Device, info: PortInfo) -> Port:
        return Port(
            nursery,
            device,
            info,
            self.settings.options,
            self._host.network,
            self._counters,
            self._observer,
            self._rebuild,
            self._invalidate,
        )

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._host.network.watch, self._network_changed, self._neighbour_changed)
            await self._addresses_known.wait()
            await nursery.start(self.adapters.run)
            await self.settle()
            task_status.started()

    def _rebuild(self) -> None:
        self.directory = Directory(self._host, self.settings, self.adapters.ports, self._interfaces)
        self._invalidate()
        self.changed.set()
        self.changed = trio.Event()

    def _network_changed(self) -> None:
        """Addresses, links, routes or rules."""
        self._addresses_known.set()
        self._invalidate()
        if (interfaces := self._host.network.addresses()) != self._interfaces:
            self._interfaces = interfaces
            self._rebuild()
            gids = {gid for port in self.adapters.ports for gid in port.info.gids}
            if any(interface.gid not in gids for _, interface in interfaces):
                for port in self.adapters.ports:
                    port.read_again()

    def _neighbour_changed(self, ifindex: int, address: Address, no_longer_holds: bool) -> None:
        if endpoint := self.directory.by_ifindex.get(ifindex):
            endpoint.finder.neighbour_changed(ifindex, address, no_longer_holds)

    def is_broken(self, port: Port) -> bool:
        """Whether a port should serve and does not. One that was never active counts as unused, if another works."""
        return port.trouble is not None and bool(port.fault or port.was_active or not self.directory.active)

    def has_events(self) -> bool:
        """Whether a port event has yet to take effect."""
        return bool(self._waiting_events.poll(0))

    async def catch_up(self) -> None:
        while self.has_events():
            await trio.lowlevel.checkpoint()

    def starting(self) -> Wait | None:
        """A port that is being read may be the one that a question needs. One that hangs is not waited for long."""
        since = self.adapters.starting_since
        if since is None or trio.current_time() >= since + PORT_WAIT_S:
            return None
        return Wait(Step.ENDPOINT, self.changed, since + PORT_WAIT_S)

    async def settle(self) -> None:
        while wait := self.starting():
            with trio.move_on_at(wait.until):
                await wait.done.wait()

    def listed_endpoints(self, port_number: int = 0) -> list[Endpoint]:
        """Those that have an address, numbered as ibacm does: devices and partitions last first."""
        return [
            endpoint
            for ports in reversed(self.adapters.by_device)
            for port in ports
            if port.active and port_number in (0, port.info.number)
            for endpoint in reversed(port.active.endpoints.values())
            if endpoint.own.addresses
        ]

    async def apply(self, settings: Settings) -> None:
        restart = changed_options(self.settings.options, settings.options, RESTARTS_PORTS)
        if restart:
            await self.take_leave()
        self.settings = settings
        for port in self.adapters.ports:
            if restart and port.info.infiniband:
                port.reconfigure(settings.options)
        self._rebuild()
        await self.settle()

    async def take_leave(self) -> None:
        with trio.move_on_after(_LEAVE_S):
            async with trio.open_nursery() as nursery:
                for port in self.directory.active:
                    nursery.start_soon(port.take_leave)
