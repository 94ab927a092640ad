"""One port's echoes. A reply proves that the peer is alive, at that LID, with that GID, in that partition.

A launch echoes thousands of peers, so an echo is no task: one timer serves them all.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Awaitable, Callable, Hashable
from functools import partial

import trio

from acmd.base.containers import FairQueue
from acmd.host.interfaces import Channel, DeviceError, Remote
from acmd.wire.control.status import EchoCounts
from acmd.wire.echo import TID_SIZE, echo_request, echoed_tid
from acmd.wire.ib import GSI_QPN, partition
from acmd.wire.path import DGID, DLID, PKEY, SL, dlid_of, grh_of, pkey_of

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 64  # the kernel's MAD layer takes twice as many from one agent
TRIES = 4  # at a loss of 30%, one peer in 120 is then left to the SA
# Try N waits N times this, or N times four round trips if that is longer. A busy peer's kernel needs the time.
_FIRST_WAIT_S = 0.01
_LONGEST_FIRST_WAIT_S = 0.1
_WAIT_FOR_CHANNEL_S = 0.25  # for each try, while the adapter is still making the queue pair
_TICK_S = 0.005
_REPLY_WITHIN_S = 0.25  # for the kernel's MAD layer, which holds each try that long


def peer_of(path: bytes) -> bytes:
    """What an echo confirms: the same for all paths that differ only by service or source."""
    return path[DGID] + path[DLID] + path[PKEY]


class Echo:
    __slots__ = ("callbacks", "confirmed_at", "done", "next_try_at", "path", "peer", "round_trip_s", "share", "tids")

    def __init__(self, path: bytes, peer: bytes, share: Hashable) -> None:
        self.path = path
        self.peer = peer
        self.share = share  # in whose turn it is sent
        self.done = trio.Event()
        self.callbacks: list[Callable[[], None]] = []  # called along with that
        self.confirmed_at: float | None = None  # when the try that was answered was sent
        self.round_trip_s = 0.0
        self.tids: list[bytes] = []
        self.next_try_at = math.inf

    def wake_waiters(self) -> None:
        self.done.set()
        while self.callbacks:
            self.callbacks.pop()()


class Echoes:
    """It owns the echoes that are queued or in flight, and a channel for each partition in which one was sent.

    `open_channel` takes a partition, and gives None where there is no way to send. `on_end` hears of each outcome.
    """

    def __init__(
        self,
        open_channel: Callable[[int], Awaitable[Channel | None]],
        spawn: Callable[[Callable[[], Awaitable[object]]], None],
        counters: EchoCounts,
        on_end: Callable[[Echo], None],
    ) -> None:
        self._open_channel = open_channel
        self._spawn = spawn
        self._counters = counters
        self._on_end = on_end
        self.running: dict[bytes, Echo] = {}  # by peer
        self._queued: FairQueue[Echo] = FairQueue()
        self._in_flight: set[Echo] = set()
        self._sent: dict[bytes, tuple[Echo, float]] = {}  # by transaction ID
        self._channels: dict[int, Channel | None] = {}  # by partition; None while there is none
        self._opening: set[int] = set()
        self._round_trip_s = 0.0  # smoothed
        self._work = trio.Event()
        self._is_timed = False

    def start(self, path: bytes, share: Hashable) -> Echo:
        """Or join the echo to that peer, which then goes in this share's turn if it has not gone yet."""
        peer = peer_of(path)
        echo = self.running.get(peer)
        if echo is None:
            echo = self.running[peer] = Echo(path, peer, share)
        elif echo in self._in_flight:
            return echo
        elif echo.share != share:
            self._queued.discard(echo.share, echo)
            echo.share = share
        self._queued.put(share, echo)
        self._fill()
        return echo

    def ends_soon(self, echo: Echo) -> bool:
        """Within its tries, which take a second at most."""
        return self._is_timed and echo in self._in_flight

    def _fill(self) -> None:
        while self._queued and len(self._in_flight) < MAX_IN_FLIGHT:
            echo = self._queued.take()
            self._in_flight.add(echo)
            self._work.set()
            self._try(echo)

    def _try(self, echo: Echo) -> None:
        now = trio.current_time()
        path = echo.path
        number = partition(pkey_of(path))
        if number not in self._channels:
            self._channels[number] = None
            self._opening.add(number)
            self._spawn(partial(self._serve, number))
        tid = os.urandom(TID_SIZE)  # unguessable, since any port may send to our queue pair
        echo.tids.append(tid)
        self._sent[tid] = echo, now
        first_wait_s = min(_LONGEST_FIRST_WAIT_S, max(_FIRST_WAIT_S, 4 * self._round_trip_s))
        echo.next_try_at = now + first_wait_s * len(echo.tids)
        if number in self._opening:
            echo.next_try_at = now + _WAIT_FOR_CHANNEL_S
        elif channel := self._channels[number]:
            traffic_class, flow_label, hop_limit = grh_of(path)
            peer = Remote(
                dlid_of(path),
                GSI_QPN,
                path[SL] & 0xF,
                path[DGID],
                traffic_class=traffic_class,
                flow_label=flow_label,
                hop_limit=hop_limit or 1,
            )
            self._counters.sent += 1
            self._send(channel, echo_request(tid), peer)

    def _send(self, channel: Channel, mad: bytes, peer: Remote) -> None:
        try:
            channel.send(mad, peer, _REPLY_WITHIN_S)
        except DeviceError as error:  # the caller may be serving a client; the echo goes unanswered
            log.info("cannot send an echo: %s", error)

    async def _serve(self, number: int) -> None:
        channel = self._channels[number] = await self._open_channel(number)
        self._opening.remove(number)
        for echo in self._in_flight:
            if partition(pkey_of(echo.path)) == number:
                self._forget_tries(echo)  # none of them was sent
                self._try(echo)
        while channel:
            mad, sender = await channel.receive()
            echo_and_time = self._sent.get(echoed_tid(mad) or b"")
            if echo_and_time:
                self._check_reply(*echo_and_time, sender)

    def _check_reply(self, echo: Echo, sent_at: float, sender: Remote) -> None:
        if sender.lid == dlid_of(echo.path) and sender.gid == echo.path[DGID]:
            echo.confirmed_at = sent_at
            echo.round_trip_s = trio.current_time() - sent_at
            self._round_trip_s += (min(_LONGEST_FIRST_WAIT_S, echo.round_trip_s) - self._round_trip_s) / 8
            self._counters.answered += 1
            self._end(echo)

    def _forget_tries(self, echo: Echo) -> None:
        while echo.tids:
            self._sent.pop(echo.tids.pop(), None)

    def _end(self, echo: Echo) -> None:
        self._forget_tries(echo)
        self._in_flight.remove(echo)
        del self.running[echo.peer]
        self._on_end(echo)
        echo.wake_waiters()
        self._fill()

    async def run(self) -> None:
        self._is_timed = True
        try:
            while True:
                await self._work.wait()
                await trio.sleep(_TICK_S)
                self._retry_overdue()
                if not self._in_flight:
                    self._work = trio.Event()
        finally:
            self._is_timed = False
            for echo in self.running.values():  # the port has changed, and those who wait will find that out
                echo.wake_waiters()

    def _retry_overdue(self) -> None:
        now = trio.current_time()
        for echo in [each for each in self._in_flight if each.next_try_at <= now]:
            if len(echo.tids) < TRIES:
                self._try(echo)
            else:
                self._counters.unanswered += 1
                self._end(echo)
