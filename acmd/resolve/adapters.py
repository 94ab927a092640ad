"""The node's adapters as they come and go. A fault on one leaves the others serving."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress

import trio

from acmd.host.interfaces import Device, DeviceError
from acmd.resolve.context import Context
from acmd.resolve.port import RETRY_S, Port

log = logging.getLogger(__name__)


class Adapters:
    def __init__(self, context: Context, on_change: Callable[[], None]) -> None:
        self._context, self._on_change = context, on_change
        self._names: list[str] = []
        self._open: dict[str, list[Port]] = {}
        self._scopes: dict[str, trio.CancelScope] = {}
        self.faults: dict[str, str] = {}
        self._rescan = trio.CancelScope()

    @property
    def by_device(self) -> list[list[Port]]:
        """In the order in which verbs lists them."""
        return [self._open[name] for name in self._names if name in self._open]

    @property
    def ports(self) -> list[Port]:
        return [port for ports in self.by_device for port in ports]

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            await self._scan(nursery)
            if not self._names:
                log.warning("there is no RDMA adapter; requests are refused until one appears")
            task_status.started()
            while True:
                # A working node is woken by the kernel alone. One with nothing to serve also looks by itself.
                with trio.move_on_after(RETRY_S if self.faults or not self.ports else math.inf) as self._rescan:
                    await self._context.host.devices_changed()
                await self._scan(nursery)

    async def _scan(self, nursery: trio.Nursery) -> None:
        try:
            names = self._context.host.device_names()
        except DeviceError as error:
            self._note_fault("verbs", error)
            return
        self._names = names
        for name in self._scopes.keys() - names:  # removed, or renamed
            self._scopes[name].cancel()
        self.faults = {name: fault for name, fault in self.faults.items() if name in names}
        for port in self.ports:
            if port.active and port.active.sa.umad is None:  # ib_umad may have been loaded since
                with suppress(DeviceError):
                    port.device.open_umad(port.info).close()
                    port.restart(port.info)
        for name in names:
            if name not in self._open:
                try:
                    device = self._context.host.open_device(name)
                except DeviceError as error:
                    self._note_fault(name, error)
                else:
                    await nursery.start(self._serve, name, device)

    def _note_fault(self, name: str, error: DeviceError) -> None:
        if self.faults.get(name) != str(error):
            log.warning("%s: %s", name, error)
        self.faults[name] = str(error)

    async def _serve(self, name: str, device: Device, task_status: trio.TaskStatus[None]) -> None:
        with ExitStack() as opened:
            opened.callback(device.close)
            async with trio.open_nursery() as nursery:
                ports = self._open[name] = []
                self._scopes[name] = nursery.cancel_scope
                task_status.started()
                try:
                    ports += [Port(self._context, nursery, device, info, self._on_change) for info in device.ports()]
                    self.faults.pop(name, None)
                    for port in ports:
                        port.restart(port.info)
                    while any(port.info.infiniband for port in ports):
                        await self._follow(device, ports)
                    opened.close()  # some Ethernet drivers cannot be unloaded while their device is open
                    await trio.sleep_forever()
                except DeviceError as error:
                    self._note_fault(name, error)
                    self._rescan.deadline = trio.current_time() + RETRY_S
                finally:
                    del self._scopes[name]
                    for port in self._open.pop(name):
                        port.stop()
                    self._on_change()

    @staticmethod
    async def _follow(device: Device, ports: list[Port]) -> None:
        """Whatever the events were, and in whatever order, the port is as it now reads."""
        events = await device.events()
        for port, info in zip(ports, device.ports() if events else (), strict=False):
            if kinds := [event.kind.name for event in events if event.port == info.number and info.infiniband]:
                log.info("%s: %s", info.label, ", ".join(kinds))
                port.restart(info)
