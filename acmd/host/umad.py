"""QP 1 through libibumad, as a trio channel. The kernel reassembles tables for it."""

from __future__ import annotations

import ctypes
import errno
import math
import os
from typing import NamedTuple

import trio

from acmd.host.interfaces import DeviceError, Packet, PortInfo, Remote
from acmd.host.libibverbs import load_library
from acmd.wire.ib import NO_GID
from acmd.wire.sa import MAD_SIZE, SA_CLASS, SA_VERSION, Method
from acmd.wire.umad import UMAD_HEADER


class Agent(NamedTuple):
    """The MADs that a channel gets: replies to its own requests in one class, and perhaps Reports."""

    management_class: int
    class_version: int
    rmpp_version: int = 0
    reports: bool = False


SA_REPLIES = Agent(SA_CLASS, SA_VERSION, rmpp_version=1)
SA_REPORTS = SA_REPLIES._replace(reports=True)
CM_REPLIES = Agent(management_class=0x07, class_version=2)


class UmadChannel:
    def __init__(self, port: PortInfo, pkey_index: int, agent: Agent) -> None:
        self._library = load_library("libibumad.so.3")
        self._pkey_index = pkey_index
        self._fd = self._library.umad_open_port(port.device.encode(), port.number)
        if self._fd < 0:
            raise DeviceError(f"cannot open its umad device: {os.strerror(-self._fd)}; is ib_umad loaded?")
        methods = (ctypes.c_long * 2)(1 << Method.REPORT) if agent.reports else None
        self._agent = self._library.umad_register(
            self._fd, agent.management_class, agent.class_version, agent.rmpp_version, methods
        )
        if self._agent < 0:
            self._library.umad_close_port(self._fd)
            raise DeviceError(
                "another program receives its Reports" if agent.reports else "cannot register a umad agent"
            )

    def send(self, data: bytes, to: Remote, reply_within_s: float = 0) -> None:
        header = UMAD_HEADER.build(**to._asdict(), has_grh=to.gid != NO_GID, pkey_index=self._pkey_index)
        buffer = ctypes.create_string_buffer(header + data)
        if self._library.umad_send(self._fd, self._agent, buffer, len(data), math.ceil(reply_within_s * 1000), 0):
            raise DeviceError(f"umad_send: {os.strerror(ctypes.get_errno())}")

    def _read(self) -> Packet | None:
        size = ctypes.c_int(MAD_SIZE)
        while True:
            buffer = ctypes.create_string_buffer(UMAD_HEADER.size + size.value)
            result = self._library.umad_recv(self._fd, buffer, ctypes.byref(size), 0)
            if result != -errno.ENOSPC:  # a table stays queued, and `size` is now what it needs
                break
        if result == -errno.EAGAIN:
            return None
        if result < 0:
            raise DeviceError(f"umad_recv: {os.strerror(-result)}")
        header = UMAD_HEADER.parse(ctypes.string_at(buffer, UMAD_HEADER.size))
        if header.status:  # our own request, handed back unanswered
            return None
        mad = ctypes.string_at(ctypes.addressof(buffer) + UMAD_HEADER.size, size.value)
        return Packet(mad, Remote(header.lid, header.qpn, header.sl, header.gid if header.has_grh else NO_GID))

    async def receive(self) -> Packet:
        while self._fd >= 0:
            await trio.lowlevel.wait_readable(self._fd)
            if self._fd >= 0 and (packet := self._read()):
                return packet
        raise DeviceError("the umad device is closed")

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._fd)
        self._library.umad_close_port(self._fd)
        self._fd = -1  # a task that was already awake must fail, not use whatever gets this number next
