"""QP 1 through libibumad, as a trio channel. The kernel reassembles tables for it."""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
from functools import cache, lru_cache, partial
from typing import NamedTuple

from acmd.host.interfaces import DeviceError, Packet, PortInfo, Remote
from acmd.host.os.threads import Worker
from acmd.host.verbs.channel import AdapterChannel
from acmd.host.verbs.libibverbs import load_library
from acmd.wire.echo import CM_CLASS, CM_VERSION
from acmd.wire.ib import NO_GID
from acmd.wire.sa import MAD_SIZE, SA_CLASS, SA_VERSION, Method
from acmd.wire.umad import UMAD_HEADER

_READ_BATCH = 32
_MOST_HEADERS = 64  # that differ in more than LID and GID
# Echoes go to thousands of ports, too quickly to build and parse whole headers.
_STATUS = UMAD_HEADER.span("status")
_QPN = UMAD_HEADER.span("qpn")
_LID = UMAD_HEADER.span("lid")
_GID = UMAD_HEADER.span("gid")
_SL_AT = UMAD_HEADER.span("sl").start
_HAS_GRH_AT = UMAD_HEADER.span("has_grh").start


class Agent(NamedTuple):
    """The MADs that a channel gets: replies to its own requests in one class, and perhaps Reports."""

    management_class: int
    class_version: int
    rmpp_version: int = 0
    reports: bool = False


SA_REPLIES = Agent(SA_CLASS, SA_VERSION, rmpp_version=1)
SA_REPORTS = SA_REPLIES._replace(reports=True)
CM_REPLIES = Agent(CM_CLASS, CM_VERSION)


@cache
def _library() -> ctypes.CDLL:
    return load_library("libibumad.so.3")


@lru_cache(_MOST_HEADERS)
def _header_parts(**fields: int) -> tuple[bytes, bytes, bytes]:
    """What stands before, between and after the LID and the GID."""
    header = UMAD_HEADER.build(**fields)
    return header[: _LID.start], header[_LID.stop : _GID.start], header[_GID.stop :]


class UmadChannel(AdapterChannel):
    """Owns one open umad device, with one agent."""

    def __init__(self, worker: Worker, port: PortInfo, pkey_index: int, agent: Agent) -> None:
        self._library = _library()
        self._pkey_index = pkey_index
        self._buffer = ctypes.create_string_buffer(UMAD_HEADER.size + MAD_SIZE)
        self._table_size = 0  # of the next MAD, if that is too large for the buffer
        fd = self._library.umad_open_port(port.device.encode(), port.number)
        if fd < 0:
            raise DeviceError(f"cannot open its umad device: {os.strerror(-fd)}; is ib_umad loaded?")
        super().__init__(worker, fd)
        methods = (ctypes.c_long * 2)(1 << Method.REPORT) if agent.reports else None
        self._agent = self._library.umad_register(
            fd, agent.management_class, agent.class_version, agent.rmpp_version, methods
        )
        if self._agent < 0:
            self.free()
            raise DeviceError(
                "another program receives its Reports" if agent.reports else "cannot register a umad agent"
            )

    def send(self, data: bytes, to: Remote, reply_within_s: float = 0) -> None:
        self._check_open()
        before, between, after = _header_parts(
            qpn=to.qpn,
            qkey=to.qkey,
            sl=to.sl,
            has_grh=to.gid != NO_GID,
            hop_limit=to.hop_limit,
            traffic_class=to.traffic_class,
            flow_label=to.flow_label,
            pkey_index=self._pkey_index,
        )
        self._buffer.raw = b"".join((before, to.lid.to_bytes(2, "big"), between, to.gid, after, data))
        if self._library.umad_send(self._fd, self._agent, self._buffer, len(data), math.ceil(reply_within_s * 1000), 0):
            raise DeviceError(f"umad_send: {os.strerror(ctypes.get_errno())}")

    def _read(self, buffer: ctypes.Array[ctypes.c_char]) -> memoryview | None:
        """The next header and its MAD. None means that there is none, or that `_table_size` says what it needs."""
        size = ctypes.c_int(len(buffer) - UMAD_HEADER.size)
        result = self._library.umad_recv(self._fd, buffer, ctypes.byref(size), 0)
        self._table_size = size.value if result == -errno.ENOSPC else 0
        if result in (-errno.EAGAIN, -errno.ENOSPC):
            return None
        if result < 0:
            raise DeviceError(f"umad_recv: {os.strerror(-result)}")
        return memoryview(buffer).cast("B")[: UMAD_HEADER.size + size.value]

    def _take(self, message: bytes | memoryview) -> None:
        header = bytes(message[: UMAD_HEADER.size])
        if any(header[_STATUS]):  # It is our own request, handed back unanswered.
            return
        lid = int.from_bytes(header[_LID], "big")
        qpn = int.from_bytes(header[_QPN], "big")
        gid = header[_GID] if header[_HAS_GRH_AT] else NO_GID
        self._arrived.append(Packet(message[UMAD_HEADER.size :], Remote(lid, qpn, header[_SL_AT], gid)))

    def _collect(self) -> bool:
        for _ in range(_READ_BATCH):
            message = self._read(self._buffer)
            if message is None:
                return not self._table_size
            self._take(bytes(message))
        return False

    async def _between_batches(self) -> None:
        """A table is read in the adapter's thread, since the kernel takes milliseconds to fill so much new memory."""
        if not self._table_size:
            await super()._between_batches()
            return
        size = UMAD_HEADER.size + self._table_size
        buffer = (ctypes.c_char * size).from_buffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        if message := await self._worker.run(partial(self._read, buffer)):
            self._take(message)

    def _note_readable(self) -> None:
        """The device is readable for as long as it holds anything."""

    def _free(self) -> None:
        self._library.umad_close_port(self._fd)
