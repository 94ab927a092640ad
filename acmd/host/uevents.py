"""The kernel's announcements of devices, so that an idle node need not poll for new adapters."""

from __future__ import annotations

import socket

import trio

_NETLINK_KOBJECT_UEVENT, _KERNEL_GROUP = 15, 1


class Uevents:
    def __init__(self) -> None:
        self._socket = trio.socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_KOBJECT_UEVENT)
        self._bound = False

    async def infiniband_changed(self) -> None:
        if not self._bound:
            await self._socket.bind((0, _KERNEL_GROUP))
            self._bound = True
            return  # anything may have happened before now
        try:
            while b"\0SUBSYSTEM=infiniband" not in await self._socket.recv(8192):
                pass
        except OSError:  # an overflow, which may have hidden one
            return
