"""Matching the SA's replies to our requests, on any number of channels."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from acmd.host.interfaces import Channel, Remote
from acmd.wire.format import Malformed
from acmd.wire.sa import Method, SaMad

random_bits = random.SystemRandom().getrandbits
_TID_BITS = 32  # the kernel's MAD layer overwrites the upper half


class Reply(NamedTuple):
    mad: SaMad
    channel: Channel
    latency_s: float


@dataclass(slots=True)
class _Waiter:
    request: SaMad
    lid: int
    sent_at: dict[int, float] = field(default_factory=dict)  # by transaction ID
    answered: trio.Event = field(default_factory=trio.Event)
    reply: Reply | None = None


class Transactions:
    def __init__(self, on_report: Callable[[SaMad], None]) -> None:
        self._on_report = on_report
        self._waiters: dict[int, _Waiter] = {}

    async def exchange(
        self,
        request: SaMad,
        to: Remote,
        sends: Sequence[tuple[Channel, float]],
        deadline: float,
        on_resend: Callable[[], None] = lambda: None,
    ) -> Reply | None:
        """Send on each channel in turn, waiting the seconds beside it. A reply to any of them counts."""
        waiter = _Waiter(request, to.lid)
        try:
            for channel, wait_s in sends:
                now = trio.current_time()
                if waiter.reply or now >= deadline:
                    break
                if waiter.sent_at:
                    on_resend()
                # Unguessable, since any port may send to our queue pair; and new, since the kernel refuses one in use.
                while (tid := random_bits(_TID_BITS)) in self._waiters:
                    pass
                self._waiters[tid], waiter.sent_at[tid] = waiter, now
                channel.send(request._replace(tid=tid).encode(), to, deadline - now)
                with trio.move_on_at(min(deadline, now + wait_s)):
                    await waiter.answered.wait()
            return waiter.reply
        finally:
            for tid in waiter.sent_at:
                del self._waiters[tid]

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
                continue
            tid = mad.tid % (1 << _TID_BITS)
            waiter = self._waiters.get(tid)
            if waiter and not waiter.reply and sender.lid == waiter.lid and _answers(mad, waiter.request):
                waiter.reply = Reply(mad, channel, trio.current_time() - waiter.sent_at[tid])
                waiter.answered.set()


def _answers(reply: SaMad, request: SaMad) -> bool:
    # A refusal or a redirect may come as a plain GetResp, whatever was asked.
    if reply.status:
        return reply.method in (Method(request.method).response, Method.GET.response)
    return (reply.method, reply.attribute) == (Method(request.method).response, request.attribute)
