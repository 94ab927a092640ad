"""The machine that the daemon runs on."""

from __future__ import annotations

import os
import select
import socket
from collections.abc import Callable
from functools import partial

from acmd.host import pyverbs
from acmd.host.binding import Binding
from acmd.host.ctypes_binding import CtypesBinding
from acmd.host.device import VerbsDevice
from acmd.host.interfaces import Device
from acmd.host.libibverbs import device_names
from acmd.host.network import KernelNetwork
from acmd.host.uevents import Uevents
from acmd.host.worker import Worker


class Machine:
    """The real `Host`. It chooses the binding, and owns each adapter's worker, which outlasts a failed opening."""

    def __init__(self) -> None:
        # Otherwise libibverbs refuses to free what a removed adapter leaves behind.
        os.environ["RDMAV_ALLOW_DISASSOC_DESTROY"] = "1"
        self.name = socket.gethostname().partition(".")[0]
        self.network = KernelNetwork()
        self._bind: Callable[[str], Binding] = pyverbs.PyverbsBinding if pyverbs.load() else CtypesBinding
        self._workers: dict[str, Worker] = {}
        self._waiting_events = select.epoll()
        self._uevents = Uevents()
        self.event_fd = self._waiting_events.fileno()

    def device_names(self) -> list[str]:
        """From what the kernel has noted, which asks nothing of an adapter."""
        names = device_names()
        self._workers = {name: worker for name, worker in self._workers.items() if name in names or worker.busy}
        return names

    async def open_device(self, name: str) -> Device:
        worker = self._workers.setdefault(name, Worker(name))
        binding = await worker.run(partial(self._bind, name), lambda binding: binding.close())
        return VerbsDevice(name, binding, worker, self._waiting_events)

    async def devices_changed(self) -> None:
        await self._uevents.infiniband_changed()
