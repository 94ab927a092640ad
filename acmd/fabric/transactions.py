"""One port's requests on their way to the SA: the window that admits them, and the matching of replies to them.

The window bounds how many requests are in flight, so that thousands of ports together do not flood the SA. `pace.py`
sets its size. A request that finds it full waits for its turn, and the users take turns.

An admitted request is a transaction. Each time that it is sent it gets a new transaction ID, so that a reply shows
which send it answers, and with that the SA's latency. A reply counts only if it comes from the LID that was asked.
`sa.py` decides when to send again.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import trio

from acmd.base.containers import FairQueue
from acmd.fabric.pace import Pace
from acmd.host.interfaces import Channel, DeviceError, Remote
from acmd.wire.format import Malformed
from acmd.wire.sa import Method, SaMad

random_bits = random.SystemRandom().getrandbits
_TID_BITS = 32  # the kernel's MAD layer overwrites the upper half


URGENT = "urgent"


class Turn:
    """One request's place in the queue for a window.

    Each user has a queue, and `URGENT` is one that goes before all of theirs. A request that several users are waiting
    for stands in the queue of each, so that nobody waits behind another user's flood.
    """

    __slots__ = ("granted", "queues")

    def __init__(self, queue: Hashable) -> None:
        self.queues = {queue}
        self.granted: trio.Event | None = None  # while the request waits


class Window:
    """Admits as many requests as `pace` allows. Urgent ones go first, and the others user by user in turn."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._urgent: FairQueue[Turn] = FairQueue()
        self._others: FairQueue[Turn] = FairQueue()
        self._in_flight = 0
        self._waiting = 0

    @property
    def size(self) -> int:
        return self._pace.window(trio.current_time())

    @property
    def requests(self) -> int:
        """How many are in flight or waiting."""
        return self._in_flight + self._waiting

    def _queue(self, name: Hashable) -> FairQueue[Turn]:
        return self._urgent if name is URGENT else self._others

    def add_to_queue(self, turn: Turn, name: Hashable) -> None:
        """Let the request stand in that queue too."""
        turn.queues.add(name)
        if turn.granted is not None:
            self._queue(name).put(name, turn)

    async def acquire(self, turn: Turn) -> None:
        if not self._waiting and self._in_flight < self.size:
            self._in_flight += 1
            return
        granted = turn.granted = trio.Event()
        self._waiting += 1
        for name in turn.queues:
            self._queue(name).put(name, turn)
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():
                self.release()
            else:
                self._leave_queues(turn)
            raise

    def _leave_queues(self, turn: Turn) -> None:
        turn.granted = None
        self._waiting -= 1
        for name in turn.queues:
            self._queue(name).discard(name, turn)

    def release(self) -> None:
        self._in_flight -= 1
        while self._waiting and self._in_flight < self.size:
            self._in_flight += 1
            turn = (self._urgent or self._others).take()
            assert turn.granted is not None
            turn.granted.set()
            self._leave_queues(turn)


class Reply(NamedTuple):
    mad: SaMad
    channel: Channel
    latency_s: float


class Transaction:
    """One request and its resends. A reply to any of them counts."""

    def __init__(self, request: SaMad) -> None:
        self.request = request
        self.tids: list[int] = []
        self._reply: Reply | None = None
        self._waiting = trio.CancelScope()

    def settle(self, reply: Reply) -> None:
        self._reply = reply
        self._waiting.cancel()

    async def reply_by(self, deadline: float) -> Reply | None:
        if self._reply is None:
            with trio.move_on_at(deadline) as self._waiting:
                await trio.sleep_forever()
        reply = self._reply
        self._reply = None
        return reply


class _Sent(NamedTuple):
    transaction: Transaction
    lid: int
    at: float


class Transactions:
    """One port's open transactions, on any number of channels. `on_report` hears of the SM's notices."""

    def __init__(self, sm_lid: int, on_report: Callable[[SaMad], None]) -> None:
        self._sm_lid = sm_lid
        self._on_report = on_report
        self._sent: dict[int, _Sent] = {}  # by transaction ID

    @contextmanager
    def open(self, request: SaMad) -> Iterator[Transaction]:
        transaction = Transaction(request)
        try:
            yield transaction
        finally:
            for tid in transaction.tids:
                del self._sent[tid]

    def send(self, transaction: Transaction, channel: Channel, to: Remote, reply_within_s: float) -> None:
        # The ID is unguessable, as any port may send to our queue pair, and new, as the kernel refuses one in use.
        while (tid := random_bits(_TID_BITS)) in self._sent:
            pass
        self._sent[tid] = _Sent(transaction, to.lid, trio.current_time())
        transaction.tids.append(tid)
        channel.send(transaction.request._replace(tid=tid).encode(), to, reply_within_s)

    async def receive(self, channel: Channel) -> None:
        while True:
            self._take(channel, *await channel.receive())

    def _take(self, channel: Channel, data: bytes | memoryview, sender: Remote) -> None:
        """This stands apart from the loop, whose variables would keep a table's megabytes until the next packet."""
        try:
            mad = SaMad.decode(data)
        except Malformed:
            return
        sent = self._sent.get(mad.tid % (1 << _TID_BITS))
        if mad.method == Method.REPORT and sender.lid == self._sm_lid:
            with suppress(DeviceError):  # The SM sends a report again if the response is lost.
                channel.send(mad._replace(method=Method.REPORT.response).encode(), sender)
            self._on_report(mad)
        elif sent and sender.lid == sent.lid and _answers(mad, sent.transaction.request):
            sent.transaction.settle(Reply(mad, channel, trio.current_time() - sent.at))


def _answers(reply: SaMad, request: SaMad) -> bool:
    response = Method(request.method).response
    if reply.status:  # A refusal or a redirect may come as a plain GetResp, whatever was asked.
        return reply.method in (response, Method.GET.response)
    return reply.method == response and reply.attribute == request.attribute
