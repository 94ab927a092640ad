"""Takes a question to its answer. Every request that the memo cannot answer comes this way, from either server.

`ask` makes an attempt (see `attempt.py`), which never waits. Most attempts end in an answer or an error, and `ask`
returns that. Otherwise the attempt has started what is missing, such as an ARP, an echo or a query, and says what to
wait for. The request is then `Waiting`:

    ask --> attempt --> an answer or an error, which is returned
               |
               v
            Waiting --(it has happened, or its time is up)--> attempt --> an answer or an error, for `reply`
             |   ^                                               |
             |   +---------------- another wait -----------------+
             +--> abandon, when the client leaves

Whatever was waited for leaves its result in a cache, and the whole attempt is made again. So a reply always comes from
what holds at that moment, and nothing that was invalidated during the wait can be served.

A launch has thousands of requests waiting, and a task for each would cost a quarter of its time. So a waiting request
only leaves a callback, and one task makes all the further attempts. That is also what keeps a port's own tasks, which
end the waits, from ever serving a client.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import TypeAlias

import trio

from acmd.base.containers import batches
from acmd.base.tasks import Backlog
from acmd.lookup.context import Counters
from acmd.lookup.errors import PassedOn, PortChanged, ResolveError
from acmd.lookup.pending import Wait
from acmd.lookup.terms import Caller
from acmd.node.attempt import attempt
from acmd.node.inquiry import Answer, Inquiry, LookupObserver
from acmd.node.node import Node
from acmd.node.referrals import Referrals
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.control.status import RequestCounts
from acmd.wire.ib import Gid
from acmd.wire.question import Origin, Step

# A program may wait for an address and then for a path, each for `timeout` x (`retries` + 1), and this much more.
SLACK_S = 3.0
# The kernel's requests are held for as long as the SA answers ours, up to this. If all ranks of a large launch fell
# back on the SA together, their routes would fail. The path finder refuses early whenever the SA is not answering.
LONGEST_HOLD_S = 180.0
_ATTEMPTS_PER_TURN = 32
_SHORTEST_ALARM_GAP_S = 0.01  # Each alarm looks at every waiting request.

log = logging.getLogger(__name__)

Outcome: TypeAlias = Answer | ResolveError
Reply: TypeAlias = Callable[[Outcome, float], None]  # It is also told the time.


class Waiting:
    """A request between two attempts. It is its own callback, which has it attempted again."""

    __slots__ = ("_woken", "deadline", "inquiry", "reply", "since", "wait")
    wait: Wait
    since: float

    def __init__(self, inquiry: Inquiry, reply: Reply, deadline: float, woken: Backlog[Waiting]) -> None:
        self.inquiry = inquiry
        self.reply = reply
        self.deadline = deadline
        self._woken = woken

    def __call__(self) -> None:
        self._woken.add(self)


class Resolver:
    """Answers the servers' questions. It bounds each request's wait, and counts each request once, when it ends."""

    def __init__(self, node: Node, counters: Counters, observer: LookupObserver) -> None:
        self._node = node
        self._counters = counters
        self._observer = observer
        self._waiting: dict[Waiting, float] = {}  # with the time at which each is attempted again in any case
        self._woken: Backlog[Waiting] = Backlog()
        self._alarm = trio.CancelScope()
        self._alarm_at = math.inf
        self.referrals = Referrals(self._count_passed_on)
        self.event_fd = node.event_fd  # readable while a port event has yet to take effect

    @property
    def expects_replies(self) -> bool:
        """Whether something is about to come from the fabric or the kernel, which a server must not keep waiting."""
        return bool(self._waiting or self._counters.lookups.pending or self.referrals.expected)

    # ---- Asking ----

    def ask(self, inquiry: Inquiry, reply: Reply, now: float) -> Outcome | Waiting:
        """Return the outcome if it needs no waiting. Otherwise `reply` gets it later, unless it is abandoned.

        The caller must have let any port event take effect first.
        """
        try:
            outcome = attempt(self._node, inquiry, now)
        except ResolveError as error:
            return self._failed(inquiry, error)
        if isinstance(outcome, Answer):
            outcome.tally.add_hits(outcome.dlid, 1)
            return outcome
        if inquiry.owner and outcome.is_for_sa:
            self._counters_of(inquiry).address_hits += 1
        if not inquiry.terms.may_wait:
            cause = "not cached or not confirmed yet"
            return self._failed(inquiry, ResolveError(Status.ENODATA, outcome.step, cause, "it is being looked up"))
        longest_s = (
            LONGEST_HOLD_S if inquiry.terms.is_kernel else 2 * self._node.settings.options.sa_timeout_s + SLACK_S
        )
        waiting = Waiting(inquiry, reply, now + longest_s, self._woken)
        self._observer.waiting(inquiry)
        self._begin_wait(waiting, outcome, now)
        return waiting

    def abandon(self, waiting: Waiting) -> None:
        """The client has left. Its lookup goes on if another request waits for it, or if its query has been sent."""
        if waiting in self._waiting:
            self._end_wait(waiting, trio.current_time())
            self._counters_of(waiting.inquiry).others += 1
            self._observer.abandoned(waiting.inquiry, waiting.wait.step)

    async def resolve(self, inquiry: Inquiry) -> Answer:
        """`ask`, for a caller that has a task of its own. Raises ResolveError."""
        send, receive = trio.open_memory_channel[Outcome](1)
        await self._node.catch_up()
        outcome = self.ask(inquiry, lambda late, _: send.send_nowait(late), trio.current_time())
        if isinstance(outcome, Waiting):
            waiting = outcome
            try:
                outcome = await receive.receive()
            finally:
                self.abandon(waiting)
        if isinstance(outcome, ResolveError):
            raise outcome
        return outcome

    def gid_behind_gateway(self, ifindex: int, dest: Address) -> Gid | None:
        """The GID, if it is known already. A lookup could need IPoIB, which may itself be waiting for the kernel."""
        endpoint = self._node.directory.by_ifindex.get(ifindex)
        return endpoint.finder.confirmed_gid(dest) if endpoint else None

    # ---- Waiting ----

    async def run(self) -> None:
        """Make the further attempts. When this ends, the servers must refuse the requests that still wait."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_time)
                nursery.start_soon(self.referrals.run)
                while True:
                    for batch in batches(await self._woken.take(), _ATTEMPTS_PER_TURN):
                        await self._node.catch_up()
                        now = trio.current_time()
                        for waiting in batch:
                            self._attempt_again(waiting, now)
                        if len(batch) == _ATTEMPTS_PER_TURN:
                            await trio.lowlevel.checkpoint()
        finally:
            for waiting in list(self._waiting):
                self.abandon(waiting)

    def _begin_wait(self, waiting: Waiting, wait: Wait, now: float) -> None:
        waiting.wait = wait
        waiting.since = now
        waiting.inquiry.waited_for_sa |= wait.is_for_sa
        wait.done.callbacks[waiting] = None
        until = self._waiting[waiting] = min(wait.until, waiting.deadline)
        if until < self._alarm_at:
            self._alarm.deadline = self._alarm_at = until

    def _end_wait(self, waiting: Waiting, now: float) -> None:
        wait = waiting.wait
        inquiry = waiting.inquiry
        del self._waiting[waiting]
        del wait.done.callbacks[waiting]
        inquiry.waited_s[wait.step] = inquiry.waited_s.get(wait.step, 0) + now - waiting.since
        if wait.lookup and wait.lookup.has_uncounted_query:
            wait.lookup.has_uncounted_query = False
            inquiry.had_own_query = True

    async def _keep_time(self) -> None:
        while True:
            with trio.move_on_at(self._alarm_at) as self._alarm:
                await trio.sleep_forever()
            now = trio.current_time()
            for waiting in [each for each, until in self._waiting.items() if until <= now]:
                self._woken.add(waiting)
            next_at = min((until for until in self._waiting.values() if until > now), default=math.inf)
            self._alarm_at = max(next_at, now + _SHORTEST_ALARM_GAP_S)

    def _attempt_again(self, waiting: Waiting, now: float) -> None:
        if waiting not in self._waiting:  # It has been abandoned, or was woken twice.
            return
        inquiry = waiting.inquiry
        self._end_wait(waiting, now)
        try:
            _raise_failure_of(waiting.wait, inquiry)
            outcome = attempt(self._node, inquiry, now)
            if isinstance(outcome, Wait) and now >= waiting.deadline:
                raise _too_late(inquiry, outcome.step)
        except ResolveError as error:
            waiting.reply(self._failed(inquiry, error), now)
            return
        if isinstance(outcome, Wait):
            self._begin_wait(waiting, outcome, now)
        else:
            self._succeeded(inquiry, outcome)
            waiting.reply(outcome, now)

    # ---- Counting ----

    def _counters_of(self, inquiry: Inquiry) -> RequestCounts:
        return inquiry.source.endpoint.counters if inquiry.source else self._counters.unrouted

    def _succeeded(self, inquiry: Inquiry, answer: Answer) -> None:
        """Count an answer that came after a wait. It is still a hit if it waited only for an echo or an ARP."""
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: resolved (%s)", inquiry.question.dest_text, answer.found.origin.value)
        address_from_sa = inquiry.owner and inquiry.owner.origin is Origin.ATS and Step.ADDRESS in inquiry.waited_s
        if inquiry.waited_for_sa or address_from_sa:
            answer.tally.add_miss(answer.dlid, own_query=inquiry.had_own_query)
        else:
            answer.tally.add_hits(answer.dlid, 1)
        self._observer.ended(inquiry, None)

    def _failed(self, inquiry: Inquiry, error: ResolveError) -> ResolveError:
        if not isinstance(error, PassedOn):
            _count_refusal(self._counters_of(inquiry), error.status)
        elif inquiry.terms.caller is Caller.LIBRDMACM and inquiry.kernel_would_ask:
            self.referrals.add(inquiry)
        else:
            self._count_passed_on(inquiry)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: %s", inquiry.question.dest_text, error.reason)
        self._observer.ended(inquiry, error)
        return error

    def _count_passed_on(self, inquiry: Inquiry) -> None:
        _count_refusal(self._counters_of(inquiry), None)

    def count_refusal(self, status: Status | None) -> None:
        """Count a request that a server has refused by itself: with a status as invalid, or with None on purpose."""
        _count_refusal(self._counters.unrouted, status)


def _raise_failure_of(wait: Wait, inquiry: Inquiry) -> None:
    """Raise the error of the lookup that the request has waited for, if there is one and it counts."""
    error = wait.lookup.error if wait.lookup and not wait.survives_failure else None
    # The kernel's requests are attempted again after a port event. A failover raises one on every node at once,
    # and to refuse them would send all that the subnet holds to the new SA together.
    if error and not (inquiry.terms.is_kernel and isinstance(error, PortChanged)):
        raise error.copy()


def _too_late(inquiry: Inquiry, step: Step) -> ResolveError:
    if inquiry.terms.is_kernel:
        return PassedOn(Status.ENODATA, step, "the kernel cannot wait any longer, and asks the SA instead")
    return ResolveError(Status.ETIMEDOUT, step, "the lookup took too long", "see acmctl status")


def _count_refusal(counts: RequestCounts, status: Status | None) -> None:
    counts.others += 1
    if status is None:
        counts.passed_on += 1
    elif status is Status.ENODATA:
        counts.no_data += 1
    else:
        counts.errors += 1
