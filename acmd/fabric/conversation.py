"""Seeing one request through to the SA's reply: resends, BUSY and redirects.

Nothing is sent again merely because time has passed, as that lengthens the very queue that it waits in. After a
silence the port sends one cheap probe, as a witness. Whatever the SA then answers first tells a queue from a loss.
"""

from __future__ import annotations

import math
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack

import trio

from acmd.config.options import Options
from acmd.fabric.pace import Pace
from acmd.fabric.transactions import Exchange, Reply, Transactions
from acmd.fabric.window import Window
from acmd.host.interfaces import Channel, Remote
from acmd.host.os.askers import Process
from acmd.lookup.context import Observer
from acmd.wire.control.status import SaCounts
from acmd.wire.sa import BUSY, PROBE, REDIRECT, ClassPortInfo, Method, SaMad

_WITNESS_AFTER_S = 0.5
_TABLE_WITNESS_AFTER_S = 0.1  # some SAs drop every table request, and all misses wait meanwhile
_WITNESSES_PER_WAIT = 60  # at most about this many, however long the wait
_MARGIN_S = 0.05
_TABLE_MARGIN_S = 0.1
_TABLE_MARGIN_PER_PATH_S = 20e-6  # for the kernel to acknowledge its segments
# OpenSM drops what arrives once its queue is 10 s long. A table that is overtaken sooner was not wanted.
_OVERFLOW_S = 9.0
_LATE_TABLE_S = 5.0
_FIRST_BUSY_PAUSE_S = 0.05
_LONGEST_BUSY_PAUSE_S = 0.25  # a request keeps its slot meanwhile
_MOST_REDIRECTS = 2
# A daemon that wakes this late was stopped or starved. A reply may have lain unread, and a silence shows nothing.
_STALL_S = 1.0


class Errand:
    """One request, for whom, and until when. Its deadline grows with the evidence of a queue, and never shrinks."""

    def __init__(self, request: SaMad, asker: Process, patience_s: Callable[[float], float]) -> None:
        self.request = request
        self.asker = asker
        self.begun = trio.current_time()
        self._patience_s = patience_s
        self._deadline = self.begun

    @property
    def deadline(self) -> float:
        self._deadline = max(self._deadline, self.begun + self._patience_s(self.begun))
        return self._deadline

    @property
    def expired(self) -> bool:
        return trio.current_time() >= self.deadline


class Conversations:
    """One port's requests on the wire. It owns their transactions, and knows where the SA wants them."""

    def __init__(
        self,
        sm: Remote,
        umad: Channel | None,
        options: Options,
        pace: Pace,
        window: Window,
        counters: SaCounts,
        observer: Observer,
        on_report: Callable[[SaMad], None],
    ) -> None:
        self.target = sm
        self.transactions = Transactions(umad, self._heard, on_report)
        self.next_reply = trio.Event()  # replaced each time that it is set
        self._options = options
        self._pace = pace
        self._window = window
        self._counters = counters
        self._observer = observer

    def _heard(self, reply: Reply) -> None:
        if reply.mad.status & REDIRECT:
            return  # an SA that only ever sends us elsewhere is as good as silent
        self._pace.heard_at = trio.current_time()
        if not reply.mad.status & BUSY and reply.mad.method != Method.GET_TABLE.response:
            self._pace.measured(reply.latency_s, reply.in_flight, self._pace.heard_at)
        self.next_reply.set()
        self.next_reply = trio.Event()

    def _send(self, exchange: Exchange, errand: Errand, channel: Channel, *, always_long: bool = False) -> None:
        now = trio.current_time()
        self._counters.requests += 1
        self._counters.resends += bool(exchange.order)
        self._observer.sa_request(errand.asker)
        short_s = max(_WITNESS_AFTER_S * (1 + len(exchange.tids)), 4 * self._pace.expected_s(now))
        self.transactions.send(exchange, channel, errand.deadline - now, math.inf if always_long else short_s)

    async def _follow(self, exchange: Exchange, errand: Errand, channel: Channel, witness_after_s: float) -> bool:
        """Wait for the reply. Returns whether the request was lost instead, with time left to send it again."""
        sent_at = trio.current_time()
        with ExitStack() as witnesses:
            while not (exchange.reply or errand.expired):
                now = trio.current_time()
                if now >= exchange.lost_at:
                    return True
                last_sent_at = self.transactions.last_sent_at  # any later request is a witness too
                quiet_s = last_sent_at - max(sent_at, self._pace.heard_at)
                longest_s = max(self._options.timeout_s, (errand.deadline - errand.begun) / _WITNESSES_PER_WAIT)
                gap_s = min(longest_s, max(witness_after_s, quiet_s)) + 1.25 * self._pace.expected_s(sent_at)
                if now < last_sent_at + gap_s:
                    until = min(errand.deadline, last_sent_at + gap_s)
                    await exchange.wait(until)
                    if (late_s := trio.current_time() - until) > _STALL_S:
                        self.transactions.void(exchange)
                        errand.begun += late_s
                        return True
                else:
                    witness = witnesses.enter_context(self.transactions.exchange(PROBE, self.target, _MARGIN_S))
                    self._send(witness, errand, channel)
        return False

    async def _pause(self, exchange: Exchange, until: float) -> None:
        """Wait for a late reply to a request that counts as lost."""
        while not exchange.reply and trio.current_time() < until:
            exchange.lost_at = math.inf
            await exchange.wait(until)

    async def _spread_out(self, exchange: Exchange, errand: Errand) -> None:
        """All that an overflowing SA has dropped must not come back at one moment."""
        now = trio.current_time()
        await self._pause(exchange, min(errand.deadline, now + random.uniform(0, self._pace.expected_s(now) / 2)))

    async def single(self, errand: Errand, channel: Channel, witness_channel: Channel) -> Reply | None:
        """`retries` bounds the resends to an SA with no queue. One that overflows is asked until the deadline."""
        retries = self._options.retries
        with self.transactions.exchange(errand.request, self.target, _MARGIN_S) as exchange:
            self._send(exchange, errand, channel)
            while await self._follow(exchange, errand, witness_channel, _WITNESS_AFTER_S):
                self._window.congested()
                if not (exchange.void or self._pace.is_queueing(trio.current_time())):
                    retries -= 1
                if retries < 0:
                    await self._pause(exchange, errand.deadline)
                    break
                await self._spread_out(exchange, errand)
                if not (exchange.reply or errand.expired):
                    self._send(exchange, errand, channel)
            return exchange.reply

    async def search(self, errand: Errand, sends: Sequence[tuple[Channel, float]]) -> Reply | None:
        """Send on each channel in turn, waiting the seconds beside it: for an SA that has not been found yet."""
        with self.transactions.exchange(errand.request, self.target, _MARGIN_S) as exchange:
            for channel, wait_s in sends:
                if not (exchange.reply or errand.expired):
                    self._send(exchange, errand, channel)
                    await self._pause(exchange, min(errand.deadline, trio.current_time() + wait_s))
            return exchange.reply

    async def table(
        self, errand: Errand, umad: Channel, witness_channel: Channel, ports: int, on_passed_over: Callable[[], None]
    ) -> Reply | None:
        """After `on_passed_over` the table is unlikely to come, but is still taken if it does."""
        margin_s = _TABLE_MARGIN_S + ports * _TABLE_MARGIN_PER_PATH_S
        with self.transactions.exchange(errand.request, self.target, margin_s) as exchange:
            with self._pace.table_asked():
                while not (exchange.reply or errand.expired):
                    sent_at = trio.current_time()
                    self._counters.tables += 1
                    self._send(exchange, errand, umad, always_long=True)
                    lost = await self._follow(exchange, errand, witness_channel, _TABLE_WITNESS_AFTER_S)
                    if not lost or exchange.overtaken_at - sent_at < _OVERFLOW_S:
                        break
                    await self._spread_out(exchange, errand)
            if not (exchange.reply or errand.expired):
                on_passed_over()
                await self._pause(exchange, trio.current_time() + _LATE_TABLE_S)
            return exchange.reply

    async def converse(self, errand: Errand, attempt: Callable[[], Awaitable[Reply | None]]) -> Reply | None:
        """The first reply that is neither BUSY nor a redirect."""
        pause_s = _FIRST_BUSY_PAUSE_S
        redirects = 0
        while not errand.expired and redirects <= _MOST_REDIRECTS and (reply := await attempt()):
            if reply.mad.status & BUSY:
                self._counters.busy += 1
                self._window.congested()
                await trio.sleep_until(min(errand.deadline, trio.current_time() + pause_s * random.uniform(0.5, 1.5)))
                pause_s = min(_LONGEST_BUSY_PAUSE_S, 2 * pause_s)
            elif reply.mad.status & REDIRECT:
                redirects += 1
                self._redirect(ClassPortInfo.decode(reply.mad.data))
            else:
                self._window.answered(reply.latency_s)
                return reply
        return None

    def _redirect(self, to: ClassPortInfo) -> None:
        self._counters.redirects += 1
        old = self.target
        self.target = old._replace(lid=to.lid or old.lid, sl=to.sl, qpn=to.qpn or old.qpn, qkey=to.qkey or old.qkey)
