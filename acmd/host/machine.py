"""The machine that the daemon runs on."""

from __future__ import annotations

import os
import select
import socket

from acmd.host import pyverbs
from acmd.host.device import VerbsDevice
from acmd.host.interfaces import Device
from acmd.host.libibverbs import PlainContext, device_names
from acmd.host.network import KernelNetwork
from acmd.host.uevents import Uevents


class Machine:
    def __init__(self) -> None:
        # Otherwise libibverbs refuses to free what a removed adapter leaves behind.
        os.environ["RDMAV_ALLOW_DISASSOC_DESTROY"] = "1"
        self.name = socket.gethostname().partition(".")[0]
        self.network = KernelNetwork()
        self._context = pyverbs.PyverbsContext if pyverbs.load() else PlainContext
        self._waiting_events = select.epoll()
        self._uevents = Uevents()
        self.event_fd = self._waiting_events.fileno()

    def device_names(self) -> list[str]:
        return device_names()

    def open_device(self, name: str) -> Device:
        return VerbsDevice(name, self._context(name), self._waiting_events)

    async def devices_changed(self) -> None:
        await self._uevents.infiniband_changed()
