"""The node as a whole. It keeps the directory in step with the adapters, the IP addresses and the settings."""

from __future__ import annotations

import logging
import select
from collections.abc import Callable
from dataclasses import replace

import trio

from acmd.addresses.overhearing import Overhearing
from acmd.base.tasks import Latch, Signal
from acmd.config.addresses import Assignment
from acmd.config.options import RESTARTS_PORTS, changed_options
from acmd.config.settings import Settings
from acmd.host.interfaces import Device, Host, Interface, Neighbour, PortInfo
from acmd.lookup.context import Counters, Observer
from acmd.lookup.pending import Wait
from acmd.node.active import Endpoint
from acmd.node.adapters import Adapters
from acmd.node.directory import Directory
from acmd.node.port import Port
from acmd.wire.address import Address
from acmd.wire.ib import Gid, partition
from acmd.wire.question import Step
from acmd.wire.text import Trouble

log = logging.getLogger(__name__)

# A request that finds no port waits this long for one that is being read, as after an event.
PORT_WAIT_S = 1.0

_LEAVE_S = 0.5  # how long an exit waits for the SA to delete our records


def _fits(line: Assignment, port: PortInfo) -> bool:
    """Whether a line of the address file is for this port. The partitions of a port that is down are not known."""
    if (line.device, line.port) != (port.device.lower(), port.number):
        return False
    return line.pkey is None or not port.usable or partition(line.pkey) in port.partitions


def _address_file_trouble(lines: list[Assignment], ports: list[PortInfo]) -> Trouble | None:
    """One file may serve unlike nodes, so single lines that fit no port are normal. A whole file of them is not."""
    if not (lines and ports) or any(_fits(line, port) for line in lines for port in ports):
        return None
    labels = ", ".join(port.label for port in ports)
    return Trouble(
        f"no line of the address file fits a port and partition of this node ({labels}), so the node has no name",
        "correct ibacm_addr.cfg, or remove it to get the default names",
    )


class Node:
    """Owns the adapters, and the directory that says which endpoint has which address.

    `invalidate` is called at once whenever an answer that was given may no longer hold.
    """

    def __init__(
        self, host: Host, settings: Settings, counters: Counters, observer: Observer, invalidate: Callable[[], None]
    ) -> None:
        self._host = host
        self._counters = counters
        self._observer = observer
        self._invalidate = invalidate
        self.settings = settings  # its problems include those that only the adapters reveal
        self._file_problems = settings.problems
        self.adapters = Adapters(host, self._make_port, self._rebuild)
        self._interfaces: list[tuple[Address, Interface]] = []
        self.directory = Directory(host, settings, [], [])
        self.overhearing = Overhearing(host.network, observer)
        self._changes = Signal()
        self._addresses_known = trio.Event()
        self.event_fd = host.event_fd
        self._waiting_events = select.poll()
        if host.event_fd is not None:
            self._waiting_events.register(host.event_fd, select.POLLIN)

    @property
    def changed(self) -> Latch:
        """A latch that is set at the next change of ports, addresses or settings."""
        return self._changes.next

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
            if not self.settings.options.on_trial:  # A real daemon may be overhearing beside this one.
                nursery.start_soon(self.overhearing.run)
            await nursery.start(self.adapters.run)
            await self.settle()
            task_status.started()

    def _rebuild(self) -> None:
        self.directory = Directory(self._host, self.settings, self.adapters.ports, self._interfaces)
        for endpoint, addresses in self.directory.own_addresses.items():
            endpoint.assign(addresses, self.settings.hosts)
            endpoint.start()
        overhears = self.settings.options.overhear_arp
        self.overhearing.use_interfaces(interface for _, interface in self._interfaces if overhears)
        self._invalidate()
        if self.adapters.starting_since is None:
            self._check_address_file()
        self._changes.notify()

    def _check_address_file(self) -> None:
        ports = [port.info for port in self.adapters.ports if port.info.infiniband]
        problems = list(self._file_problems)
        if trouble := _address_file_trouble(self.settings.assignments or [], ports):
            problems.append(str(trouble))
            if str(trouble) not in self.settings.problems:
                log.warning("%s", trouble)
        self.settings = replace(self.settings, problems=problems)

    def _network_changed(self) -> None:
        """Called when an address, a link, a route or a routing rule has changed."""
        self._addresses_known.set()
        self._invalidate()
        if (interfaces := self._host.network.addresses()) != self._interfaces:
            self._interfaces = interfaces
            self._rebuild()
            gids = {gid for port in self.adapters.ports for gid in port.info.gids}
            if any(interface.gid not in gids for _, interface in interfaces):
                for port in self.adapters.ports:
                    port.read_again()

    def _neighbour_changed(self, ifindex: int, address: Address, old_gid: Gid | None, new: Neighbour | None) -> None:
        same_gid = new is not None and new.gid == old_gid
        if endpoint := self.directory.by_ifindex.get(ifindex):
            endpoint.finder.neighbour_changed(address, new, lost_old_gid=old_gid is not None and not same_gid)
        if new and not same_gid:
            self.overhearing.neighbour_found(ifindex, address, new)

    def is_broken(self, port: Port) -> bool:
        """Whether a port should serve and does not. One that was never active counts as unused, if another works."""
        return port.trouble is not None and bool(port.fault or port.was_active or not self.directory.active)

    async def catch_up(self) -> None:
        """Wait until every port event has taken effect."""
        while self._waiting_events.poll(0):
            await trio.lowlevel.checkpoint()

    def starting(self) -> Wait | None:
        """What to wait for while a port is being read, since it may be the one that a lookup needs."""
        since = self.adapters.starting_since
        if since is None or trio.current_time() >= since + PORT_WAIT_S:
            return None
        return Wait(Step.ENDPOINT, self.changed, since + PORT_WAIT_S)

    async def settle(self) -> None:
        while wait := self.starting():
            with trio.move_on_at(wait.until):
                await wait.done.wait()

    def listed_endpoints(self, port_number: int = 0) -> list[Endpoint]:
        """The endpoints that have an address, in ibacm's order: the last adapter and the last partition come first."""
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
        self._file_problems = settings.problems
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
