"""Serves the kernel's path requests, which is how most lookups reach acmd.

The kernel offers each of its path queries on a netlink socket before it sends it to the SA. A request goes one of
these ways, and gets exactly one reply:

- Its bytes are in the memo, and `_take_turn` sends the reply from there.
- `_answer` decodes it and asks the resolver, which has an outcome at once.
- The resolver has to wait, and the request is *held* until `_reply` is called with its outcome. A request that we hold
  delays no other, and `lease.py` keeps the kernel from giving up on it.

An error reply makes the kernel ask the SA at once, and so does silence after the kernel's own timeout. So a refusal
here never fails a route by itself.
"""

from __future__ import annotations

import errno
import logging
import select
import socket
from collections import Counter
from functools import partial
from time import monotonic
from typing import NamedTuple

import trio

from acmd.base.tasks import Signal
from acmd.host.net.rdma_netlink import kernel_hz
from acmd.host.os.askers import KERNEL
from acmd.lookup.terms import Caller, Terms
from acmd.node.inquiry import Answer, Inquiry
from acmd.node.resolver import Outcome, Resolver, Waiting
from acmd.serve.lease import RENEWAL_S, Granted, Lease
from acmd.serve.memo import Memo
from acmd.wire import kernel
from acmd.wire.format import Malformed

log = logging.getLogger(__name__)

# Past this many, a miss is left to the kernel, unless its user holds only a small share of them.
MAX_HELD = 16384
_SMALL_SHARE = 1 / 32

_DATAGRAM_SIZE = 8192
_ANY_SERVICE = b"*"  # ends the memo's key in place of the service ID, where every service gets the same path
_TURN_S = 0.003  # how long the kernel is served before other tasks get to run
_LINGER_MS = 1  # waiting in poll itself saves a trip through trio, which costs more than many hits


class _Request(NamedTuple):
    datagram: bytes
    asked: tuple[bytes, bytes]  # the question and its service ID, as the memo's keys have them
    flags: int  # for the path in the reply
    inquiry: Inquiry


class KernelClients:
    """Owns the traffic on the netlink socket, the requests that are held, and the kernel's timeout."""

    def __init__(self, resolver: Resolver, memo: Memo, netlink: socket.socket) -> None:
        self._resolver = resolver
        self._referrals = resolver.referrals
        self._memo = memo
        self._socket = netlink
        self._poll = select.poll()
        self._poll.register(netlink, select.POLLIN)
        if resolver.event_fd is not None:
            self._poll.register(resolver.event_fd, select.POLLIN)
        self._lease = Lease(kernel_hz())
        self._held: dict[bytes, tuple[Granted, Waiting]] = {}  # by datagram
        self._held_by_user: Counter[int] = Counter()
        self._first_held = Signal()
        self.counts: Counter[str] = Counter(answered=0, refused=0, overflows=0)

    async def run(self) -> None:
        self._send_timeout()  # A daemon that crashed may have left it raised.
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_lease)
                while True:
                    await trio.lowlevel.wait_readable(self._socket)
                    self._take_turn()
        finally:
            self._refuse_all()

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
        # Waiting for the next request must not delay a lookup, or a program that goes back to the socket.
        linger_ms = 0 if self._resolver.expects_replies else _LINGER_MS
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
            elif waiting := self._answer(datagram, asked):
                linger_ms = 0
                # End the turn after a miss, so that its query is sent, the SA's replies are read and a table can come.
                is_over |= waiting.wait.is_for_sa
        memo.settle()

    def _answer(self, datagram: bytes, asked: tuple[bytes, bytes]) -> Waiting | None:
        """Reply to a request that is not in the memo, or else hold it and return it."""
        try:
            wanted = kernel.decode_kernel_request(datagram)
        except Malformed:
            self._send(kernel.error_reply(datagram), "refused")
            return None
        if isinstance(wanted, kernel.PathWanted):
            return self._ask(_Request(datagram, asked, wanted.flags, Inquiry(wanted.question, self._terms(wanted))))
        if wanted and (gid := self._resolver.gid_behind_gateway(*wanted)):
            self._send(kernel.gid_reply(datagram, gid), "answered")
        elif wanted:
            self._send(kernel.error_reply(datagram), "refused")
        return None

    def _terms(self, wanted: kernel.PathWanted) -> Terms:
        caller = Caller.IPOIB if wanted.for_ipoib else Caller.CONNECTION
        may_be_referred = self._referrals.expected and caller is Caller.CONNECTION
        asker = (self._referrals.claim(wanted.question.dgid) if may_be_referred else None) or KERNEL
        is_over_limit = len(self._held) >= MAX_HELD and self._held_by_user[asker.uid] >= MAX_HELD * _SMALL_SHARE
        return Terms(asker, caller, prefers_kernel=is_over_limit)

    def _ask(self, request: _Request) -> Waiting | None:
        now = trio.current_time()
        outcome = self._resolver.ask(request.inquiry, partial(self._reply, request), now)
        if not isinstance(outcome, Waiting):
            self._reply(request, outcome, now)
            return None
        if not self._held:
            self._first_held.notify()
        self._held[request.datagram] = self._lease.grant(now), outcome
        self._held_by_user[request.inquiry.terms.asker.uid] += 1
        return outcome

    def _reply(self, request: _Request, outcome: Outcome, now: float) -> None:
        datagram = request.datagram
        if self._held.pop(datagram, None):
            self._held_by_user[request.inquiry.terms.asker.uid] -= 1
        if isinstance(outcome, Answer):
            reply = kernel.path_reply(request.flags, outcome.path)
            self._send(kernel.with_sequence_of(datagram, reply), "answered")
            question, service = request.asked
            key = question + (service if request.inquiry.service_matters else _ANY_SERVICE)
            self._memo.remember(KERNEL, key, reply, outcome, now)
        else:
            self._send(kernel.error_reply(datagram), "refused")

    def _refuse_all(self) -> None:
        while self._held:
            datagram, (_, waiting) = self._held.popitem()
            self._resolver.abandon(waiting)
            self._send(kernel.error_reply(datagram), "refused")
        self._end_lease()

    async def _keep_lease(self) -> None:
        lease = self._lease
        while True:
            if not (self._held or lease.is_raised):
                await self._first_held.next.wait()
            await trio.sleep(RENEWAL_S)
            if self._held:
                before_ms = lease.timeout_ms
                lease.renew((granted for granted, _ in self._held.values()), trio.current_time())
                if lease.timeout_ms != before_ms:
                    self._send_timeout()
            elif not self._poll.poll(0):  # A request that lies unread would lose time too.
                self._end_lease()

    def _end_lease(self) -> None:
        if self._lease.is_raised:
            self._lease.end()
            self._send_timeout()

    def _send_timeout(self) -> None:
        self._send(kernel.timeout_request(self._lease.timeout_ms))

    def _send(self, message: bytes, outcome: str | None = None) -> None:
        if outcome:
            self.counts[outcome] += 1
        try:
            self._socket.send(message)
        except OSError as error:
            log.warning("cannot send to the kernel: %s", error.strerror)
