"""The machine that the daemon runs on."""

from __future__ import annotations

import os
import select
import socket
from collections.abc import Callable
from functools import partial

import trio

from acmd.host.interfaces import Device
from acmd.host.net.network import KernelNetwork
from acmd.host.os.threads import Worker
from acmd.host.verbs import pyverbs
from acmd.host.verbs.binding import Binding
from acmd.host.verbs.ctypes_binding import CtypesBinding
from acmd.host.verbs.device import VerbsDevice
from acmd.host.verbs.libibverbs import device_names

# A firmware command takes milliseconds, and reading a whole port takes a few hundred commands.
ADAPTER_PATIENCE_S = 10
_NETLINK_KOBJECT_UEVENT = 15
_KERNEL_GROUP = 1


class Uevents:
    """The kernel's announcements of devices that come and go."""

    def __init__(self) -> None:
        self._socket = trio.socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_KOBJECT_UEVENT)
        self._bound = False

    async def infiniband_changed(self) -> None:
        if not self._bound:
            await self._socket.bind((0, _KERNEL_GROUP))
            self._bound = True
            return  # an adapter may have appeared before the socket was bound
        try:
            while b"\0SUBSYSTEM=infiniband" not in await self._socket.recv(8192):
                pass
        except OSError:  # the socket overflowed, and may have lost such an announcement
            return


class Machine:
    """The real `Host`. It uses pyverbs if that is installed, and ctypes otherwise.

    Each adapter keeps one worker through all attempts to open it, so that a hung adapter costs only one thread.
    """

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
        """This sends no command to any adapter, so a hung one cannot block it."""
        names = device_names()
        self._workers = {name: worker for name, worker in self._workers.items() if name in names or worker.busy}
        return names

    async def open_device(self, name: str) -> Device:
        worker = self._workers.setdefault(name, Worker(name, ADAPTER_PATIENCE_S))
        binding = await worker.run(partial(self._bind, name), lambda binding: binding.close())
        return VerbsDevice(name, binding, worker, self._waiting_events)

    async def devices_changed(self) -> None:
        await self._uevents.infiniband_changed()
