"""One port's echoes. A reply proves that the peer is alive, at that LID, with that GID, in that partition.

An echo is a Get of the connection manager's ClassPortInfo, sent to QP 1 at the path's LID, on its SL and P_Key, with a
GRH that names its GID. The peer's kernel answers "unsupported", so the peer needs no daemon.

QP 1 has only 512 receive buffers, and the peer's connection requests arrive in them too. When thousands of nodes turn
to one server at once, some echoes are lost there. So a peer has at most one echo under way from this port, and each
retry comes after a longer and random wait, which keeps the nodes that lost an echo together from retrying together.

A launch echoes thousands of peers, so an echo has no task of its own: one timer serves them all.
"""

from __future__ import annotations

import logging
import math
import os
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import trio

from acmd.base.containers import FairQueue
from acmd.base.tasks import Backlog, Latch, Signal
from acmd.host.interfaces import Channel, DeviceError, Remote
from acmd.lookup.context import PortContext
from acmd.wire.echo import TID_SIZE, echo_request, echoed_tid
from acmd.wire.ib import GSI_QKEY, GSI_QPN, partition
from acmd.wire.path import DGID, DLID, PKEY, addressing_of

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 64  # The kernel's MAD layer takes twice as many from one agent.
TRIES = 4  # at most
# Try N waits about N times twice the usual round trip, within these bounds. A busy kernel needs a few milliseconds.
_SHORTEST_WAIT_S = 0.015
_LONGEST_WAIT_S = 0.3
_LATE_REPLY_S = 0.5  # A reply still counts for this long after its try.
_WAIT_FOR_CHANNEL_S = 0.25  # for each try, while the adapter is still making the queue pair
_REOPEN_AFTER_S = 2.0
_TICK_S = 0.005


def peer_of(path: bytes) -> bytes:
    """What an echo confirms. It is the same for all paths that differ only by service or source."""
    return path[DGID] + path[DLID] + path[PKEY]


def _unguessable_tids() -> Iterator[bytes]:
    """Any port may send to our queue pair, so a reply's transaction ID must be unguessable."""
    while True:
        drawn = os.urandom(64 * TID_SIZE)
        yield from [drawn[at : at + TID_SIZE] for at in range(0, len(drawn), TID_SIZE)]


class Echo:
    """It ends at the first reply, or when the last try has waited long enough."""

    def __init__(self, path: bytes, peer: bytes, tries: int) -> None:
        gid, lid, pkey, sl, traffic_class, flow_label, hop_limit = addressing_of(path)
        self.to = Remote(lid, GSI_QPN, sl, gid, GSI_QKEY, 0, traffic_class, flow_label, hop_limit or 1)
        self.partition = partition(pkey)
        self.peer = peer
        self.tries = tries
        self.ended = Latch()
        self.confirmed_at: float | None = None  # when the try that was answered was sent
        self.round_trip_s = 0.0
        self.tids: list[bytes] = []
        self.next_try_at = math.inf


class Echoes:
    """Owns the echoes that are queued or in flight, and a channel for each partition in which one was sent.

    `open_channel` takes a partition, and gives None if there is no way to send. `on_outcome` hears of each echo that
    is answered or given up, and once more if the reply to one that was given up comes late.
    """

    def __init__(
        self,
        context: PortContext,
        open_channel: Callable[[int], Awaitable[Channel | None]],
        on_outcome: Callable[[Echo, float], None],
    ) -> None:
        self._open_channel = open_channel
        self._lifetime = context.lifetime
        self._counters = context.counters.echoes
        self._on_outcome = on_outcome
        self._running: dict[bytes, Echo] = {}  # by peer
        self._queued: FairQueue[Echo] = FairQueue()
        self._in_flight: set[Echo] = set()
        self._unsent: Backlog[Echo] = Backlog()  # those in flight that have yet to get their first try
        self._tids = _unguessable_tids()
        self._given_up: deque[Echo] = deque()  # Their replies may still come.
        self._sent: dict[bytes, tuple[Echo, float]] = {}  # by transaction ID
        self._channels: dict[int, Channel | None] = {}  # by partition; None while it is being opened
        self._wait_s = _SHORTEST_WAIT_S  # It follows a slower reply at once, and faster ones gradually.
        self._started = Signal()
        self.unavailable_until = -math.inf  # after a channel has failed to open
        self._lifetime.spawn(self._send)
        self._lifetime.spawn(self._keep_time)

    def start(self, path: bytes, uid: int, tries: int = TRIES) -> Echo:
        """Start an echo to the path's peer, or join the one that is under way."""
        peer = peer_of(path)
        echo = self._running.get(peer)
        if echo is None:
            echo = self._running[peer] = Echo(path, peer, tries)
        if len(self._in_flight) < MAX_IN_FLIGHT:
            self._launch(echo)
        elif echo not in self._in_flight:
            self._queued.put(uid, echo)  # It joins each asker's queue, so that none waits behind another's flood.
        return echo

    def _launch(self, echo: Echo) -> None:
        if not (echo in self._in_flight or echo.ended.is_set):  # It may have been sent in another user's turn.
            self._in_flight.add(echo)
            self._unsent.add(echo)

    async def _send(self) -> None:
        """Echoes are sent together, once the requests that came together have been read. That is cheaper."""
        while True:
            echoes = await self._unsent.take()
            self._started.notify()
            now = trio.current_time()
            for echo in echoes:
                self._try(echo, now)

    def _try(self, echo: Echo, now: float) -> None:
        number = echo.partition
        if number not in self._channels:
            self._channels[number] = None
            self._lifetime.spawn(partial(self._serve, number))
        tid = next(self._tids)
        echo.tids.append(tid)
        channel = self._channels[number]
        if channel is None:
            echo.next_try_at = now + _WAIT_FOR_CHANNEL_S
            return
        self._sent[tid] = echo, now
        self._counters.sent += 1
        echo.next_try_at = now + self._wait_s * (len(echo.tids) + random.uniform(-0.5, 0.5))
        try:
            channel.send(echo_request(tid), echo.to, _LATE_REPLY_S)
        except DeviceError as error:  # Any packet may be lost, so the echo just goes unanswered.
            log.info("cannot send an echo: %s", error)

    async def _serve(self, number: int) -> None:
        channel = self._channels[number] = await self._open_channel(number)
        if channel is None:
            self.unavailable_until = trio.current_time() + _REOPEN_AFTER_S
        for echo in [each for each in self._in_flight if each.partition == number and each.tids]:
            echo.tids.clear()  # None of its tries was sent.
            if channel:
                self._try(echo, trio.current_time())
            else:
                self._end(echo)
        if channel is None:
            del self._channels[number]
            return
        while True:
            mad, sender = await channel.receive()
            if echo_and_time := self._sent.get(echoed_tid(bytes(mad)) or b""):
                self._take_reply(*echo_and_time, sender)

    def _take_reply(self, echo: Echo, sent_at: float, sender: Remote) -> None:
        if sender.lid != echo.to.lid or sender.gid != echo.to.gid:
            return
        echo.confirmed_at = sent_at
        now = trio.current_time()
        echo.round_trip_s = now - sent_at
        sample_s = min(_LONGEST_WAIT_S, 2 * echo.round_trip_s)
        self._wait_s = max(_SHORTEST_WAIT_S, sample_s, self._wait_s + (sample_s - self._wait_s) / 16)
        self._counters.answered += 1
        self._forget_tries(echo)
        self._on_outcome(echo, now)
        if echo in self._in_flight:
            self._end(echo)

    def _forget_tries(self, echo: Echo) -> None:
        while echo.tids:
            self._sent.pop(echo.tids.pop(), None)

    def _end(self, echo: Echo) -> None:
        self._in_flight.remove(echo)
        del self._running[echo.peer]
        echo.ended.set()
        while self._queued and len(self._in_flight) < MAX_IN_FLIGHT:
            self._launch(self._queued.take())

    async def _keep_time(self) -> None:
        try:
            while True:
                await self._started.wait_for(lambda: self._in_flight)
                await trio.sleep(_TICK_S)
                now = trio.current_time()
                for echo in [each for each in self._in_flight if each.next_try_at <= now]:
                    self._try_again_or_give_up(echo, now)
                while self._given_up and self._given_up[0].next_try_at < now - _LATE_REPLY_S:
                    self._forget_tries(self._given_up.popleft())
        finally:
            for echo in self._running.values():  # The port has changed, and those who wait will find that out.
                echo.ended.set()

    def _try_again_or_give_up(self, echo: Echo, now: float) -> None:
        if len(echo.tids) < echo.tries:
            self._try(echo, now)
            return
        self._counters.unanswered += 1
        self._given_up.append(echo)
        self._on_outcome(echo, now)
        self._end(echo)
