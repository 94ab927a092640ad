"""Takes a question to its answer: attempt it, wait for whatever was missing, and attempt it again."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from acmd.host.os.askers import Process
from acmd.lookup.context import Counters
from acmd.lookup.errors import PassedOn, PortChanged, ResolveError
from acmd.lookup.pending import Wait
from acmd.node.attempt import attempt
from acmd.node.inquiry import Answer, Inquiry, LookupObserver
from acmd.node.node import Node
from acmd.node.referrals import Referrals
from acmd.wire.acm import Status, question_of
from acmd.wire.address import Address
from acmd.wire.control.status import RequestCounts
from acmd.wire.ib import Gid
from acmd.wire.path import RECORD, PathRecord
from acmd.wire.question import Origin, Step
from acmd.wire.sa import INVALID_REQUEST, status_text, verbatim_path_query

# A program may wait for an address and then for a path, each for `timeout` x (`retries` + 1), and this much more.
SLACK_S = 3.0

log = logging.getLogger(__name__)


class Resolver:
    """Answers the servers' questions. It bounds each request's wait, and counts each request once, when it ends."""

    def __init__(self, node: Node, counters: Counters, observer: LookupObserver) -> None:
        self._node = node
        self._counters = counters
        self._observer = observer
        self._waiting = 0
        self.referrals = Referrals(self._count_passed_on)
        self.event_fd = node.event_fd  # readable while a port event has yet to take effect
        self.catch_up = node.catch_up

    @property
    def expects_replies(self) -> bool:
        """Whether something is about to come from the fabric or the kernel, which a server must not keep waiting."""
        return bool(self._waiting or self._counters.lookups.pending or self.referrals.expected)

    def begin(self, inquiry: Inquiry, now: float) -> Answer | Wait:
        """Answer from what is known, or raise ResolveError. After a Wait, the caller goes on with `finish`."""
        try:
            outcome = attempt(self._node, inquiry, now)
            if isinstance(outcome, Answer):
                outcome.tally.add_hits(1)
                return outcome
            if inquiry.owner and inquiry.waited_for_sa:
                self._counters_of(inquiry).address_hits += 1
            if not inquiry.may_wait:
                cause = "not cached or not confirmed yet"
                raise ResolveError(Status.ENODATA, outcome.step, cause, "it is being looked up")
        except ResolveError as error:
            self._failed(inquiry, error)
            raise
        return outcome

    def resume(self, inquiry: Inquiry, since: float, now: float) -> Answer | Wait:
        """Attempt again after an echo's callback and `catch_up`. After a further Wait, go on with `finish`."""
        inquiry.waited_s[Step.PATH] = now - since
        try:
            outcome = attempt(self._node, inquiry, now)
        except ResolveError as error:
            self._failed(inquiry, error)
            raise
        if isinstance(outcome, Answer):
            self._succeeded(inquiry, outcome)
        return outcome

    async def finish(self, inquiry: Inquiry, wait: Wait) -> Answer:
        deadline = self._deadline(inquiry)
        outcome: Answer | Wait = wait
        self._waiting += 1
        self._observer.waiting(inquiry)
        try:
            while isinstance(outcome, Wait):
                wait = outcome
                await self._wait(inquiry, wait, deadline)
                await self._node.catch_up()
                outcome = attempt(self._node, inquiry, trio.current_time())
        except ResolveError as error:
            self._failed(inquiry, error)
            raise
        except trio.Cancelled:
            self._counters_of(inquiry).others += 1
            self._observer.abandoned(inquiry, wait.step)
            raise
        finally:
            self._waiting -= 1
        self._succeeded(inquiry, outcome)
        return outcome

    async def resolve(self, inquiry: Inquiry) -> Answer:
        await self._node.catch_up()
        outcome = self.begin(inquiry, trio.current_time())
        return await self.finish(inquiry, outcome) if isinstance(outcome, Wait) else outcome

    def _deadline(self, inquiry: Inquiry) -> float:
        """When the request stops waiting. The kernel's requests come with a deadline of their own."""
        if inquiry.falls_back_on_sa:
            return inquiry.deadline
        begun = trio.current_time() - sum(inquiry.waited_s.values())
        return begun + 2 * self._node.settings.options.sa_patience_s + SLACK_S

    async def _wait(self, inquiry: Inquiry, wait: Wait, deadline: float) -> None:
        now = trio.current_time()
        if now >= deadline:
            if inquiry.falls_back_on_sa:
                raise PassedOn(Status.ENODATA, wait.step, "the kernel cannot wait any longer, and asks the SA instead")
            raise ResolveError(Status.ETIMEDOUT, wait.step, "the lookup took too long", "see acmctl status")
        try:
            with trio.move_on_at(min(deadline, wait.until)):
                await wait.done.wait()
        finally:
            inquiry.waited_s[wait.step] = inquiry.waited_s.get(wait.step, 0) + trio.current_time() - now
        error = wait.lookup.error if wait.lookup else None
        # The kernel's requests are attempted again after a port event. A failover raises one on every node at once,
        # and to refuse them would send all that the subnet holds to the new SA together.
        if error and not (inquiry.falls_back_on_sa and isinstance(error, PortChanged)):
            raise error.copy()

    def _counters_of(self, inquiry: Inquiry) -> RequestCounts:
        return inquiry.source.endpoint.counters if inquiry.source else self._counters.unrouted

    def _succeeded(self, inquiry: Inquiry, answer: Answer) -> None:
        """Count an answer that came after a wait. It is still a hit if it waited only for an echo or an ARP."""
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: resolved (%s)", inquiry.question.dest_text, answer.found.origin.value)
        address_from_sa = inquiry.owner and inquiry.owner.origin is Origin.ATS and Step.ADDRESS in inquiry.waited_s
        if inquiry.waited_for_sa or address_from_sa:
            answer.tally.add_miss(own_query=inquiry.own_query)
        else:
            answer.tally.add_hits(1)
        self._observer.ended(inquiry, None)

    def _failed(self, inquiry: Inquiry, error: ResolveError) -> None:
        if not isinstance(error, PassedOn):
            _count_refusal(self._counters_of(inquiry), error.status)
        elif inquiry.librdmacm and inquiry.cached_only:
            self.referrals.add(inquiry)
        else:
            self._count_passed_on(inquiry)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: %s", inquiry.question.dest_text, error.reason)
        self._observer.ended(inquiry, error)

    def _count_passed_on(self, inquiry: Inquiry) -> None:
        _count_refusal(self._counters_of(inquiry), None)

    def count_refusal(self, status: Status | None) -> None:
        """Count a request that a server has refused by itself: with a status as invalid, or with None on purpose."""
        _count_refusal(self._counters.unrouted, status)

    async def query_sa(self, record: PathRecord, asker: Process) -> bytes:
        """Put the record to the SA as it stands, without reading or updating the cache."""
        inquiry = Inquiry(question_of(record), asker=asker)
        self._observer.waiting(inquiry)
        try:
            with _timed(inquiry, Step.PATH):
                path = await self._query_sa(record, inquiry)
        except ResolveError as error:
            self._observer.ended(inquiry, error)
            raise
        except trio.Cancelled:
            self._observer.abandoned(inquiry, Step.PATH)
            raise
        self._observer.ended(inquiry, None)
        return path

    async def _query_sa(self, record: PathRecord, inquiry: Inquiry) -> bytes:
        await self._node.settle()
        try:
            inquiry.source = self._node.directory.select(inquiry.question)
        finally:
            self._counters_of(inquiry).others += 1
        self._counters_of(inquiry).path_queries += 1
        with trio.move_on_at(self._deadline(inquiry)):
            reply = await inquiry.source.port.paths.ask(verbatim_path_query(record), inquiry)
            if reply.status:
                status = Status.EINVAL if reply.status == INVALID_REQUEST else Status.ENODATA
                raise ResolveError(status, Step.PATH, status_text(reply.status))
            return reply.data[: RECORD.size]
        raise ResolveError(Status.ETIMEDOUT, Step.PATH, "the query took too long", "see acmctl status")

    def gid_behind_gateway(self, ifindex: int, dest: Address) -> Gid | None:
        """The GID, if it is known already. A lookup could need IPoIB, which may itself be waiting for the kernel."""
        endpoint = self._node.directory.by_ifindex.get(ifindex)
        return endpoint.finder.confirmed_gid(dest) if endpoint else None


def _count_refusal(counts: RequestCounts, status: Status | None) -> None:
    counts.others += 1
    if status is None:
        counts.passed_on += 1
    elif status is Status.ENODATA:
        counts.no_data += 1
    else:
        counts.errors += 1


@contextmanager
def _timed(inquiry: Inquiry, step: Step) -> Iterator[None]:
    begun = trio.current_time()
    try:
        yield
    finally:
        inquiry.waited_s[step] = trio.current_time() - begun
