"""The node's adapters as they come and go. One that fails or hangs leaves the others serving.

Each adapter is opened and served in a task of its own, which runs its ports and reads its events. The list of adapters
is read again whenever the kernel announces a change, and every few seconds while one has failed or there is none.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import closing
from typing import TypeAlias

import trio

from acmd.host.interfaces import Device, DeviceError, Host, PortInfo
from acmd.node.port import RETRY_S, Port

log = logging.getLogger(__name__)

MakePort: TypeAlias = Callable[[trio.Nursery, Device, PortInfo], Port]


class Adapter:
    """One open adapter and its ports."""

    def __init__(self) -> None:
        self.ports: list[Port] = []
        self.opening_since: float | None = trio.current_time()
        self.scope = trio.CancelScope()
        self._events = 0

    async def serve(self, device: Device, make_port: MakePort, on_open: Callable[[], None]) -> None:
        """Run the ports until the device raises DeviceError. Return at once if it has no InfiniBand port."""
        fault: DeviceError | None = None

        async def follow_events() -> None:
            nonlocal fault
            try:
                await self._follow_events(device)
            except DeviceError as error:
                fault = error
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(follow_events)
            try:
                infos = await device.ports()
                self.ports = [make_port(nursery, device, info) for info in infos]
                self.opening_since = None
                for port in self.ports:
                    port.restart(None if self._events else port.info)
                on_open()
                if any(info.infiniband for info in infos):
                    await trio.sleep_forever()
            except DeviceError as error:
                fault = error
            finally:
                self.stop()
                nursery.cancel_scope.cancel()
        if fault:
            raise fault

    async def _follow_events(self, device: Device) -> None:
        """Restart a port after any of its events. It reads its attributes anew, so their kind and order do not matter.

        No client is served while an event is unread, so this task must not wait for anything else.
        """
        while True:
            events = await device.events()
            self._events += len(events)
            for port in self.ports:
                kinds = [event.kind.name for event in events if event.port == port.info.number]
                if kinds and port.info.infiniband:
                    log.info("%s: %s", port.info.label, ", ".join(kinds))
                    port.restart()

    def stop(self) -> None:
        for port in self.ports:
            port.stop()


class Adapters:
    """Owns the adapters, each in a task of its own, and looks for new ones when the kernel announces any."""

    def __init__(self, host: Host, make_port: MakePort, on_change: Callable[[], None]) -> None:
        self._host = host
        self._make_port = make_port
        self._on_change = on_change
        self._names: list[str] = []
        self._open: dict[str, Adapter] = {}
        self.faults: dict[str, str] = {}
        self._rescan = trio.CancelScope()

    @property
    def by_device(self) -> list[list[Port]]:
        """Each adapter's ports, in the kernel's order of adapters."""
        return [self._open[name].ports for name in self._names if name in self._open]

    @property
    def ports(self) -> list[Port]:
        return [port for ports in self.by_device for port in ports]

    @property
    def starting_since(self) -> float | None:
        """When the last of the adapters and ports that are still starting began to, or None if all have started."""
        times = [each.opening_since for each in self._open.values()] + [port.starting_since for port in self.ports]
        return max((time for time in times if time is not None), default=None)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            self._scan(nursery)
            if not self._names:
                log.warning("there is no RDMA adapter; requests are refused until one appears")
            task_status.started()
            while True:
                # Wait for the kernel's announcement. While an adapter has failed or there is none, also poll.
                with trio.move_on_after(RETRY_S if self.faults or not self._open else math.inf) as self._rescan:
                    await self._host.devices_changed()
                self._scan(nursery)

    def _scan(self, nursery: trio.Nursery) -> None:
        try:
            self._names = self._host.device_names()
        except DeviceError as error:
            self._note_fault("verbs", error)
            return
        for name in self._open.keys() - self._names:  # removed, or renamed
            self._open[name].scope.cancel()
        self.faults = {name: fault for name, fault in self.faults.items() if name in self._names}
        for port in self.ports:
            port.look_for_umad()
        for name in self._names:
            if name not in self._open:
                self._open[name] = Adapter()
                nursery.start_soon(self._serve, name, self._open[name])

    def _note_fault(self, name: str, error: DeviceError) -> None:
        if self.faults.get(name) != str(error):
            log.warning("%s: %s", name, error)
        self.faults[name] = str(error)

    async def _serve(self, name: str, adapter: Adapter) -> None:
        def opened() -> None:
            self.faults.pop(name, None)

        try:
            with adapter.scope:
                with closing(await self._host.open_device(name)) as device:
                    await adapter.serve(device, self._make_port, opened)
                self._on_change()
                await trio.sleep_forever()  # with the device closed, or its Ethernet driver might not unload
        except DeviceError as error:
            self._note_fault(name, error)
        finally:
            del self._open[name]
            self._rescan.deadline = min(self._rescan.deadline, trio.current_time() + RETRY_S)
            self._on_change()
