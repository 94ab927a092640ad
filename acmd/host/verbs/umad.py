"""QP 1 through libibumad, as a trio channel. The kernel reassembles tables for it.

The serving thread reads ordinary MADs. A table can have megabytes, and the kernel takes milliseconds to copy it into
new memory, so another thread reads that. It is not the adapter's thread, where a firmware command may be ahead of it.
"""

from __future__ import annotations

import ctypes
import errno
import math
import mmap
import os
import threading
from functools import cache, lru_cache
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
_TABLE_PATIENCE_S = 10  # Reading a table takes this long only if no thread can be started.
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
        self._table_reader = Worker(f"{port.device} tables", _TABLE_PATIENCE_S)
        self._reading_table = threading.Lock()  # It keeps the adapter's thread from closing the fd meanwhile.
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
        """The next header and its MAD, or None if nothing waits or the MAD does not fit. `_table_size` tells which."""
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

    async def _collect_large(self) -> None:
        if self._table_size and (message := await self._table_reader.run(self._read_table)):
            self._take(message)

    def _read_table(self) -> memoryview | None:
        size = UMAD_HEADER.size + self._table_size
        # Python would zero a buffer of its own while it holds the interpreter's lock. A mapping needs no such step.
        buffer = (ctypes.c_char * size).from_buffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        with self._reading_table:
            self._check_open()
            return self._read(buffer)

    def _note_readable(self) -> None:
        """The device is readable for as long as it holds anything."""

    def _free(self) -> None:
        with self._reading_table:
            self._library.umad_close_port(self._fd)
