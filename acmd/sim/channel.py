"""The ends of the simulated links: a queue pair, and an agent of the kernel's MAD layer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from acmd.host.interfaces import DeviceError, Packet, Remote
from acmd.sim.inbox import Inbox
from acmd.sim.model import SimPort
from acmd.wire.ib import GSI_QPN, Gid
from acmd.wire.sa import RESPONSE, SA_CLASS

# How many requests one agent may have outstanding, from Linux 6.17.
SA_OUTSTANDING = 16
OTHER_OUTSTANDING = 128
_CLASS = 1
_METHOD = 3
_TID = slice(12, 16)


class Links(Protocol):
    channels: list[SimChannel]

    def carry(self, channel: SimChannel, data: bytes, to: Remote) -> None: ...


class SimChannel:
    """A queue pair. Its inbox holds packets, and functions that make one when their time has come."""

    def __init__(self, links: Links, port: SimPort, pkey: int, qpn: int) -> None:
        self._links = links
        self.port = port
        self.pkey = pkey
        self.qpn = qpn
        self.inbox: Inbox[Packet | Callable[[], Packet | None]] = Inbox()
        self.group: Gid | None = None
        self.reports = False
        self.broken = False
        links.channels.append(self)

    def send(self, data: bytes, to: Remote, reply_within_s: float = 0) -> None:
        if self.broken:
            raise DeviceError("the channel is closed, or has failed")
        self._transmit(data, to, reply_within_s)

    def _transmit(self, data: bytes, to: Remote, reply_within_s: float) -> None:
        self._links.carry(self, data, to)

    async def receive(self) -> Packet:
        while True:
            arrived = await self.inbox.get()
            packet = arrived if isinstance(arrived, Packet) else arrived()
            if packet and self._admits(packet):
                return packet

    def _admits(self, packet: Packet) -> bool:
        return True

    async def attach(self, mgid: Gid, mlid: int) -> None:
        self.group = mgid

    async def detach(self) -> None:
        self.group = None

    def close(self) -> None:
        self.broken = True
        self._links.channels.remove(self)


class SimAgent(SimChannel):
    """It holds each request until its reply or its timeout, and passes no later reply. Further requests wait."""

    def __init__(self, links: Links, port: SimPort, pkey: int, *, reports: bool = False) -> None:
        super().__init__(links, port, pkey, GSI_QPN)
        self.reports = reports
        self._outstanding: set[bytes] = set()
        self._backlog: deque[tuple[bytes, Remote, float]] = deque()

    def _transmit(self, data: bytes, to: Remote, reply_within_s: float) -> None:
        if not reply_within_s:
            self._links.carry(self, data, to)
            return
        self._backlog.append((data, to, reply_within_s))
        self._send_backlog()

    def _send_backlog(self) -> None:
        while self._backlog:
            data, to, timeout_s = self._backlog[0]
            if len(self._outstanding) >= (SA_OUTSTANDING if data[_CLASS] == SA_CLASS else OTHER_OUTSTANDING):
                return
            self._backlog.popleft()
            self._outstanding.add(data[_TID])
            self.inbox.put(partial(self._release, data[_TID]), timeout_s)
            self._links.carry(self, data, to)

    def _release(self, tid: bytes) -> None:
        self._outstanding.discard(tid)
        self._send_backlog()

    def _admits(self, packet: Packet) -> bool:
        if len(packet.data) < _TID.stop or not packet.data[_METHOD] & RESPONSE:
            return True
        awaited = packet.data[_TID] in self._outstanding
        self._release(packet.data[_TID])
        return awaited
