"""The one place where the parts are wired together."""

from __future__ import annotations

import gc
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import trio

from acmd import __version__
from acmd.admin.commands import all_handlers
from acmd.admin.health import Health
from acmd.admin.names import Names
from acmd.admin.recorder import Recorder
from acmd.admin.reports import Reporter
from acmd.admin.service import Admin
from acmd.admin.statistics import Statistics
from acmd.config.options import AT_RESTART, changed_options
from acmd.config.settings import Settings
from acmd.host.interfaces import Host
from acmd.host.os import logs
from acmd.host.os.systemd import Notifier
from acmd.lookup.context import Counters
from acmd.node.node import Node
from acmd.node.resolver import Resolver
from acmd.serve.clients import Clients
from acmd.serve.handover import NO_KEEPER, Handover, UncleanStop
from acmd.serve.kernel import KernelClients
from acmd.serve.listeners import Listeners, address_text
from acmd.serve.memo import Memo
from acmd.serve.reloads import Reloads
from acmd.serve.requests import EndpointQueries, Requests
from acmd.serve.statistics import ServingStatistics
from acmd.wire.text import Trouble, printable

log = logging.getLogger(__name__)

_STATUS_SETTLE_S = 1.0
_UNCLEAN_STOP = "the previous acmd did not stop cleanly"


@dataclass
class Resources:
    """What the process has prepared for the daemon."""

    listeners: Listeners
    read_settings: Callable[[], Settings]
    reopen_log: Callable[[Settings], None] = lambda settings: None
    notifier: Notifier = field(default_factory=Notifier)
    netlink: socket.socket | None = None
    handover: Handover = field(default_factory=Handover)
    unclean_stop: UncleanStop | None = None  # of the previous process
    notes: list[Trouble] = field(default_factory=list)
    simulated: bool = False


class Daemon:
    """Owns the node and every server, from the opening of the listeners until the connections are passed on."""

    def __init__(self, host: Host, settings: Settings, resources: Resources) -> None:
        self._resources = resources
        self._notifier = resources.notifier
        self._first_options = settings.options
        self._memo = Memo()
        self.reloads = Reloads(resources.read_settings, self._apply)
        self.counters = Counters()
        self.recorder = Recorder()
        if resources.unclean_stop:
            self.recorder.event(_UNCLEAN_STOP, resources.unclean_stop.at)
            log.log(logs.NOTICE, _UNCLEAN_STOP)
        self.node = Node(host, settings, self.counters, self.recorder, self._memo.clear)
        self.resolver = Resolver(self.node, self.counters, self.recorder)
        endpoints = EndpointQueries(self.node, self.counters)
        hears_kernel = resources.netlink is not None
        requests = Requests(self.resolver, endpoints, self._memo, settings.options, hears_kernel=hears_kernel)
        self._clients = Clients(self.resolver, requests, resources.listeners.clients)
        self._kernel = None
        if resources.netlink:
            self._kernel = KernelClients(self.resolver, self._memo, resources.netlink)
        addresses = [address_text(listener) for listener in resources.listeners.clients]
        for note in resources.notes + resources.listeners.failures:
            log.warning("%s", note)
        serving = ServingStatistics(self._clients, self._kernel)
        statistics = Statistics(self.node, self.counters)
        health = Health(self.node, host.network, self.counters, self._notes, resources.netlink)
        self.reporter = Reporter(statistics, health, serving, self.recorder, addresses, resources.simulated)
        self._names = Names(self.node)
        handlers = all_handlers(host.network, self.node, self.resolver, self._names, self.reporter, self.reloads.reload)
        self._admin = Admin(handlers, self.reporter, self.counters.count_fault)
        self._serving = trio.CancelScope()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve until `stop`. However it ends, waiting clients are answered and their connections passed on."""
        failed = True
        try:
            async with trio.open_nursery() as fabric:
                fabric.start_soon(self.recorder.run, self._names)
                await fabric.start(self.node.run)
                with self._serving:
                    await self._serve(task_status)
                await self.node.take_leave()
                fabric.cancel_scope.cancel()
            failed = False
        finally:
            self._resources.handover.end(self._clients.release(), failed=failed)

    async def _serve(self, task_status: trio.TaskStatus[None]) -> None:
        listeners = self._resources.listeners
        async with trio.open_nursery() as servers:
            servers.start_soon(self.resolver.run)
            await servers.start(self._clients.run)
            servers.start_soon(self._resources.handover.run, self._clients)
            servers.start_soon(self.reloads.run)
            servers.start_soon(self._admin.serve, listeners.control, listeners.metrics)
            if self._kernel:
                servers.start_soon(self._kernel.run)
            if self._notifier.listening:
                servers.start_soon(self._keep_systemd_informed)
            gc.freeze()  # a collection that walked every module would stall clients for milliseconds
            log.log(logs.NOTICE, "acmd %s serves %s", __version__, ", ".join(self.reporter.listeners))
            task_status.started()

    def stop(self) -> None:
        self._notifier.notify_nowait("STOPPING=1")
        self._serving.cancel()

    async def _apply(self, settings: Settings) -> list[str]:
        """Go on with new settings, dropping no client. Returns what is wrong with them."""
        later = changed_options(self._first_options, settings.options, AT_RESTART)
        notes = [f"{name} has changed, and takes effect when acmd is restarted" for name in later]
        settings = replace(settings, problems=settings.problems + notes)
        self._resources.reopen_log(settings)
        await self.node.apply(settings)
        log.log(logs.NOTICE, "the configuration was read again")
        return self.node.settings.problems

    def _notes(self) -> list[Trouble]:
        resources = self._resources
        return resources.notes + resources.listeners.failures + ([NO_KEEPER] if resources.handover.lacks_keeper else [])

    def _status_line(self) -> str:
        problems = self.reporter.problems()
        summary = f"{len(self.node.directory.active)} active port(s), {len(self._clients.connections)} client(s)"
        return "STATUS=" + summary + (f"; {printable(problems[0].text)}" if problems else "")

    async def _keep_systemd_informed(self) -> None:
        """This runs in the loop that serves clients, so that the watchdog notices when that loop hangs."""
        await self._notifier.notify("READY=1", self._status_line())
        while True:
            with trio.move_on_after(self._notifier.watchdog_s / 3 or float("inf")):
                await self.node.changed.wait()
                await trio.sleep(_STATUS_SETTLE_S)
            await self._notifier.notify("WATCHDOG=1", self._status_line())
