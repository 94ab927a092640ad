"""Matching the SA's replies to our requests, on any number of channels, and telling a lost request from a queued one.

The SA serves in order of arrival. So a request is lost once a later one has been answered, and not before.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import trio

from acmd.host.interfaces import Channel, Remote
from acmd.wire.format import Malformed
from acmd.wire.sa import BUSY, REDIRECT, Method, SaMad

random_bits = random.SystemRandom().getrandbits
_TID_BITS = 32  # the kernel's MAD layer overwrites the upper half
# The kernel's MAD layer holds a request until its reply or its timeout, and from Linux 6.17 sends no more while it
# holds 16. So at most this many get a long timeout, and lost ones can never keep a resend back for long.
_MOST_HELD_LONG = 8


class Reply(NamedTuple):
    mad: SaMad
    channel: Channel
    latency_s: float
    in_flight: int  # how many of the port's requests were at the SA once it was sent


class Exchange:
    """One request and its resends. A reply to any of them counts."""

    def __init__(self, request: SaMad, to: Remote, margin_s: float) -> None:
        self.request = request
        self.to = to
        self.margin_s = margin_s  # the SA has several threads, so a later reply may come this much sooner
        self.tids: list[int] = []
        self.order = 0  # of its latest send, among all the port's
        self.lost_at = math.inf
        self.overtaken_at = math.inf  # when a request later than its latest send was first answered
        self.void = False  # its sends so far no longer count
        self.reply: Reply | None = None
        self._sleep = trio.CancelScope()

    def settle(self, reply: Reply) -> None:
        self.reply = reply
        self._sleep.cancel()

    def lose(self, at: float) -> None:
        self.lost_at = min(self.lost_at, at)
        self._sleep.deadline = min(self._sleep.deadline, at)

    async def wait(self, until: float) -> None:
        """For the reply, or for the request to count as lost."""
        if self.reply is None:
            with trio.move_on_at(min(until, self.lost_at)) as self._sleep:
                await trio.sleep_forever()


class _Sent(NamedTuple):
    exchange: Exchange
    at: float
    order: int
    in_flight: int


class Transactions:
    """One port's open exchanges. `on_reply` hears of every reply to one, and `on_report` of the SM's notices."""

    def __init__(
        self, umad: Channel | None, on_reply: Callable[[Reply], None], on_report: Callable[[SaMad], None]
    ) -> None:
        self._umad = umad
        self._on_reply = on_reply
        self._on_report = on_report
        self.open: set[Exchange] = set()
        self.last_sent_at = -math.inf
        self._sends = 0
        self._sent: dict[int, _Sent] = {}  # by transaction ID
        self._held_until: dict[int, float] = {}  # by transaction ID: the requests that umad holds for long

    @contextmanager
    def exchange(self, request: SaMad, to: Remote, margin_s: float) -> Iterator[Exchange]:
        exchange = Exchange(request, to, margin_s)
        self.open.add(exchange)
        try:
            yield exchange
        finally:
            self.open.remove(exchange)
            for tid in exchange.tids:
                del self._sent[tid]

    def void(self, exchange: Exchange) -> None:
        """Take no reply to what has been sent so far."""
        while exchange.tids:
            del self._sent[exchange.tids.pop()]
        exchange.reply = None
        exchange.overtaken_at = math.inf
        exchange.void = True

    def send(self, exchange: Exchange, channel: Channel, long_s: float, short_s: float) -> None:
        """A reply passes for `long_s`; where the kernel has no room to wait so long, for `short_s`."""
        now = trio.current_time()
        # Unguessable, since any port may send to our queue pair; and new, since the kernel refuses one in use.
        while (tid := random_bits(_TID_BITS)) in self._sent:
            pass
        self._sends += 1
        self.last_sent_at = now
        self._sent[tid] = _Sent(exchange, now, self._sends, len(self.open))
        exchange.tids.append(tid)
        exchange.order = self._sends
        exchange.overtaken_at = math.inf
        exchange.void = False
        timeout_s = long_s
        if channel is self._umad and short_s < long_s and not self._hold(tid, now, now + long_s):
            timeout_s = short_s
        exchange.lost_at = now + timeout_s if channel is self._umad else math.inf
        channel.send(exchange.request._replace(tid=tid).encode(), exchange.to, timeout_s)

    def _hold(self, tid: int, now: float, until: float) -> bool:
        self._held_until = {each: end for each, end in self._held_until.items() if end > now}
        if len(self._held_until) >= _MOST_HELD_LONG:
            return False
        self._held_until[tid] = until
        return True

    async def receive(self, channel: Channel, sm_lid: int) -> None:
        while True:
            data, sender = await channel.receive()
            try:
                mad = SaMad.decode(data)
            except Malformed:
                continue
            if mad.method == Method.REPORT and sender.lid == sm_lid:
                channel.send(mad._replace(method=Method.REPORT.response).encode(), sender)
                self._on_report(mad)
            else:
                self._match(mad, sender, channel)

    def _match(self, mad: SaMad, sender: Remote, channel: Channel) -> None:
        tid = mad.tid % (1 << _TID_BITS)
        self._held_until.pop(tid, None)
        sent = self._sent.get(tid)
        if sent is None or sent.exchange.reply or not _answers(mad, sender, sent.exchange):
            return
        now = trio.current_time()
        reply = Reply(mad, channel, now - sent.at, sent.in_flight)
        sent.exchange.settle(reply)
        self._on_reply(reply)
        if not mad.status & (BUSY | REDIRECT):  # those pass the queue
            for other in self.open:
                if other.order < sent.order and not other.reply:
                    other.overtaken_at = min(other.overtaken_at, now)
                    other.lose(now + other.margin_s + reply.latency_s / 8)


def _answers(reply: SaMad, sender: Remote, exchange: Exchange) -> bool:
    request = exchange.request
    response = Method(request.method).response
    if sender.lid != exchange.to.lid:
        return False
    if reply.status:  # a refusal or a redirect may come as a plain GetResp, whatever was asked
        return reply.method in (response, Method.GET.response)
    return reply.method == response and reply.attribute == request.attribute
