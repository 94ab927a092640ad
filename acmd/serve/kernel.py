"""Serves the kernel's path requests, which is how most lookups reach acmd.

Each request gets one reply. An error reply makes the kernel ask the SA at once, and so does silence after the kernel's
own timeout. A request that we hold delays no other.
"""

from __future__ import annotations

import errno
import logging
import select
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import trio

from acmd.host.os.askers import KERNEL, Process
from acmd.lookup.errors import ResolveError
from acmd.lookup.pending import Wait
from acmd.node.inquiry import Answer, Inquiry
from acmd.node.referrals import Referrals
from acmd.node.resolver import Resolver
from acmd.serve.memo import Memo
from acmd.serve.pauses import Pauses
from acmd.wire import kernel
from acmd.wire.format import Malformed
from acmd.wire.question import Question

log = logging.getLogger(__name__)

# rdma_cm's requests are held for as long as the SA answers ours. If all ranks of a large launch fell back on the SA
# together, their routes would fail. The path finder refuses early whenever the SA is not answering.
CONNECTION_WAIT_S = 60.0
# IPoIB cannot answer a peer's ARP without the path, and that peer gives up after three seconds.
IPOIB_WAIT_S = 1.0
# The kernel's timeout is raised once a request has used up half of the default, and then outlasts our own.
RAISE_AFTER_S = kernel.DEFAULT_TIMEOUT_S / 2
RAISED_TIMEOUT_S = CONNECTION_WAIT_S + 5
# Past this many, a miss is left to the kernel, unless its user holds only a small share of them.
MAX_HELD = 16384
_SMALL_SHARE = 1 / 32

_DATAGRAM_SIZE = 8192
_ANY_SERVICE = b"*"  # ends the memo's key in place of the service ID, where the SA has QoS off
_TURN_S = 0.003  # how long the kernel is served before other tasks get to run
_LINGER_MS = 1  # waiting in poll itself saves a trip through trio, which costs more than many hits


def kernel_inquiry(question: Question, now: float, *, for_ipoib: bool = False, asker: Process = KERNEL) -> Inquiry:
    """An inquiry with the deadline and the urgency of one of the kernel's requests."""
    wait_s = IPOIB_WAIT_S if for_ipoib else CONNECTION_WAIT_S
    return Inquiry(question, asker=asker, urgent=for_ipoib, deadline=now + wait_s)


@dataclass(slots=True, eq=False)
class _Request:
    datagram: bytes
    asked: tuple[bytes, bytes]  # the question and its service ID, as the memo's keys have them
    flags: int  # for the path in the reply
    inquiry: Inquiry
    read_at: float


class KernelClients:
    """Owns the traffic on the netlink socket, the requests that are held, and the kernel's timeout."""

    def __init__(self, resolver: Resolver, referrals: Referrals, memo: Memo, netlink: socket.socket) -> None:
        self._resolver = resolver
        self._referrals = referrals
        self._memo = memo
        self._socket = netlink
        self._poll = select.poll()
        self._poll.register(netlink, select.POLLIN)
        if resolver.event_fd is not None:
            self._poll.register(resolver.event_fd, select.POLLIN)
        self._pauses = Pauses(self._resume, resolver.catch_up)
        self._held: dict[bytes, _Request] = {}  # by datagram, oldest first
        self._held_by_user: Counter[int] = Counter()
        self._tasks = 0  # how many requests have been given a task
        self._is_raised = False
        self._some_held = trio.Event()
        self.counts: Counter[str] = Counter(answered=0, refused=0, overflows=0)

    async def run(self) -> None:
        self._set_timeout(kernel.DEFAULT_TIMEOUT_S)  # a daemon that crashed may have left it raised
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._pauses.run)
                self._nursery.start_soon(self._raise_timeout_when_needed)
                while True:
                    await trio.lowlevel.wait_readable(self._socket)
                    self._take_turn()
        finally:
            for request in list(self._held.values()):
                self._reply(request, None, trio.current_time())

    def _take_turn(self) -> None:
        """The hit path. Measure any change with the benchmark."""
        memo = self._memo
        replies = memo.replies(KERNEL)
        poll = self._poll.poll
        receive = self._socket.recvfrom
        event_fd = self._resolver.event_fd
        request_alone = [(self._socket.fileno(), select.POLLIN)]
        memo.expire(trio.current_time() + _TURN_S)  # so that a hit within the turn need not look at its reply's age
        end = monotonic() + _TURN_S
        is_over = False
        tasks = self._tasks
        # Waiting for the next request must not delay a lookup, or a program that goes back to the socket.
        linger_ms = 0 if self._held or self._resolver.expects_replies else _LINGER_MS
        while not is_over and (events := poll(linger_ms)):
            # A port event takes effect before any more is served, since IPoIB asks again on the very same events.
            if events != request_alone and event_fd in dict(events):
                break
            try:
                datagram, (sender, _) = receive(_DATAGRAM_SIZE)
            except OSError as error:
                if error.errno not in (errno.ENOBUFS, errno.EAGAIN):
                    raise
                self.counts["overflows"] += error.errno == errno.ENOBUFS
                break
            if is_over := monotonic() > end:
                memo.expire(trio.current_time())
            if sender:  # only the kernel has port ID 0
                continue
            question, service = asked = kernel.question_bytes(datagram)
            if reply := replies.get(question + service) or replies.get(question + _ANY_SERVICE):
                self._send(kernel.with_sequence_of(datagram, reply), "answered")
                memo.served.append(reply)
                if self._referrals.expected and (dgid := kernel.connection_dgid(reply)):
                    self._referrals.claim(dgid)
            else:
                self._answer(datagram, asked)
                linger_ms = 0 if self._held else linger_ms
                # End the turn after a miss, so that the SA's replies are read and a table can come.
                is_over |= self._tasks > tasks
        memo.settle()

    def _answer(self, datagram: bytes, asked: tuple[bytes, bytes]) -> None:
        try:
            wanted = kernel.decode_kernel_request(datagram)
        except Malformed:
            self._send(kernel.error_reply(datagram), "refused")
            return
        if isinstance(wanted, kernel.PathWanted):
            self._begin(datagram, asked, wanted)
        elif wanted and (gid := self._resolver.gid_behind_gateway(*wanted)):
            self._send(kernel.gid_reply(datagram, gid), "answered")
        elif wanted:
            self._send(kernel.error_reply(datagram), "refused")

    def _begin(self, datagram: bytes, asked: tuple[bytes, bytes], wanted: kernel.PathWanted) -> None:
        now = trio.current_time()
        question = wanted.question
        for_ipoib = wanted.for_ipoib
        referred = self._referrals.claim(question.dgid) if self._referrals.expected and not for_ipoib else None
        inquiry = kernel_inquiry(question, now, for_ipoib=for_ipoib, asker=referred or KERNEL)
        if len(self._held) >= MAX_HELD:
            inquiry.cached_only = self._held_by_user[inquiry.asker.uid] >= MAX_HELD * _SMALL_SHARE
        request = _Request(datagram, asked, wanted.flags, inquiry, now)
        try:
            outcome = self._resolver.begin(inquiry, now)
        except ResolveError:
            self._reply(request, None, now)
            return
        if isinstance(outcome, Answer):
            self._reply(request, outcome, now)
            return
        self._held[datagram] = request
        self._held_by_user[inquiry.asker.uid] += 1
        self._some_held.set()
        if outcome.callbacks is None:
            self._tasks += 1
            self._nursery.start_soon(self._finish, request, outcome)
        else:
            self._pauses.add(request, outcome.callbacks)

    def _resume(self, batch: list[_Request], now: float) -> None:
        for request in batch:
            try:
                outcome = self._resolver.resume(request.inquiry, request.read_at, now)
            except ResolveError:
                self._reply(request, None, now)
                continue
            if isinstance(outcome, Answer):
                self._reply(request, outcome, now)
            else:
                self._nursery.start_soon(self._finish, request, outcome)

    async def _finish(self, request: _Request, wait: Wait) -> None:
        answer = None
        with suppress(ResolveError):
            answer = await self._resolver.finish(request.inquiry, wait)
        self._reply(request, answer, trio.current_time())

    def _reply(self, request: _Request, answer: Answer | None, now: float) -> None:
        datagram = request.datagram
        if held := self._held.pop(datagram, None):
            self._held_by_user[held.inquiry.asker.uid] -= 1
        # The timeout is put back just before the reply to the last request that is held. Any earlier, others would
        # expire, because the kernel takes the difference off them as ticks and not as milliseconds. Any later, it would
        # have no effect for minutes, because the kernel resets its timer only while it has a request waiting.
        if held and not self._held and self._is_raised:
            self._set_timeout(kernel.DEFAULT_TIMEOUT_S)
        if answer:
            reply = kernel.path_reply(request.flags, answer.path)
            self._send(kernel.with_sequence_of(datagram, reply), "answered")
            question, service = request.asked
            key = question + (service if request.inquiry.service_matters else _ANY_SERVICE)
            self._memo.remember(KERNEL, key, reply, answer, now)
        else:
            self._send(kernel.error_reply(datagram), "refused")

    async def _raise_timeout_when_needed(self) -> None:
        """Keep the kernel from giving up on a request that we hold."""
        while True:
            await self._some_held.wait()
            # IPoIB's requests are refused in time for the default, and so are no reason to raise it.
            oldest = next((each for each in self._held.values() if not each.inquiry.urgent), None)
            await trio.sleep_until((oldest.read_at if oldest else trio.current_time()) + RAISE_AFTER_S)
            if oldest and oldest.datagram in self._held and not self._is_raised:
                self._set_timeout(RAISED_TIMEOUT_S)
            if self._is_raised or not self._held:
                self._some_held = trio.Event()

    def _set_timeout(self, timeout_s: float) -> None:
        self._is_raised = timeout_s > kernel.DEFAULT_TIMEOUT_S
        self._send(kernel.timeout_request(timeout_s))

    def _send(self, message: bytes, outcome: str | None = None) -> None:
        if outcome:
            self.counts[outcome] += 1
        try:
            self._socket.send(message)
        except OSError as error:
            log.warning("cannot send to the kernel: %s", error.strerror)
