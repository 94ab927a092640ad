"""The ends of the simulated links: a queue pair, an agent of the kernel's MAD layer, and the inbox of each."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Generic, Protocol, TypeVar

import trio

from acmd.host.interfaces import DeviceError, Packet, Remote
from acmd.sim.model import SimPort
from acmd.wire.ib import GSI_QPN, Gid
from acmd.wire.sa import MAD_SIZE, RESPONSE, SA_CLASS

# Since Linux 6.17, an agent may have only this many requests outstanding.
SA_OUTSTANDING = 16
OTHER_OUTSTANDING = 128
_CLASS = 1
_METHOD = 3
_TID = slice(12, 16)

T = TypeVar("T")


class Inbox(Generic[T]):
    """Things that arrive after a delay, for one task to receive."""

    def __init__(self) -> None:
        self._queue: list[tuple[float, int, T]] = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()

    def put(self, item: T, delay_s: float = 0) -> None:
        heapq.heappush(self._queue, (trio.current_time() + delay_s, next(self._order), item))
        self._sleep.deadline = self._queue[0][0]

    async def get(self) -> T:
        await trio.lowlevel.checkpoint()
        while not self._queue or self._queue[0][0] > trio.current_time():
            with trio.move_on_at(self._queue[0][0] if self._queue else math.inf) as self._sleep:
                await trio.sleep_forever()
        return heapq.heappop(self._queue)[2]


class Links(Protocol):
    """What a channel needs of the subnet."""

    channels: list[SimChannel]

    def carry(self, channel: SimChannel, data: bytes, to: Remote) -> None: ...


class SimChannel:
    """A queue pair. Its inbox holds packets, and functions that are called on arrival and may return one."""

    def __init__(self, links: Links, port: SimPort, pkey: int, qpn: int, packet_size: float = MAD_SIZE) -> None:
        self._links = links
        self.port = port
        self.pkey = pkey
        self.qpn = qpn
        self.packet_size = packet_size
        self.inbox: Inbox[Packet | Callable[[], Packet | None]] = Inbox()
        self.group: tuple[Gid, int] | None = None  # The MGID and MLID that it is attached to.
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
        self.group = (mgid, mlid)

    def close(self) -> None:
        self.broken = True
        self._links.channels.remove(self)


class SimAgent(SimChannel):
    """An agent on QP 1. A request is outstanding until its reply or its timeout, and a later reply is dropped.

    Requests beyond the kernel's limit wait their turn.
    """

    def __init__(self, links: Links, port: SimPort, pkey: int, *, reports: bool = False) -> None:
        super().__init__(links, port, pkey, GSI_QPN, packet_size=math.inf)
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
        tid = bytes(packet.data[_TID])
        awaited = tid in self._outstanding
        self._release(tid)
        return awaited
