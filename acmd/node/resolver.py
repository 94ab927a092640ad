"""From a question to a path. One synchronous attempt does it all; where that says "not yet", wait and attempt again."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from acmd.host.os.askers import Process
from acmd.lookup.context import Counters
from acmd.lookup.errors import PassedOn, ResolveError
from acmd.lookup.pending import Wait
from acmd.node.attempt import attempt
from acmd.node.inquiry import Answer, Inquiry, LookupObserver
from acmd.node.node import Node
from acmd.wire.acm import Status, question_of
from acmd.wire.address import Address
from acmd.wire.control.status import RequestCounts
from acmd.wire.ib import Gid
from acmd.wire.path import RECORD, PathRecord
from acmd.wire.question import Step
from acmd.wire.sa import INVALID_REQUEST, status_text, verbatim_path_query

# Any other request may wait for an address and then for a path, each for `timeout` x (`retries` + 1), and this more.
SLACK_S = 3.0

log = logging.getLogger(__name__)


class Resolver:
    """The doors' way to an answer. It bounds each request's wait, and counts each request once."""

    def __init__(self, node: Node, counters: Counters, observer: LookupObserver) -> None:
        self._node = node
        self._counters = counters
        self._observer = observer
        self._waiting = 0
        self.event_fd = node.event_fd  # readable while a port event has yet to take effect
        self.catch_up = node.catch_up

    @property
    def expects_replies(self) -> bool:
        """Whether anything is awaited from the fabric, which a door should then not keep waiting."""
        return bool(self._waiting or self._counters.lookups.pending)

    def begin(self, inquiry: Inquiry) -> Answer | Wait:
        """Answer from what is known, or raise ResolveError. After a Wait, the caller goes on with `finish`."""
        try:
            outcome = attempt(self._node, inquiry, trio.current_time())
            if isinstance(outcome, Answer):
                outcome.tally.add(1)
                return outcome
            self._counters_of(inquiry).address_hits += inquiry.owner is not None
            if not inquiry.may_wait:
                raise ResolveError(
                    Status.ENODATA, outcome.step, "not cached or not confirmed yet", "it is being looked up"
                )
        except ResolveError as error:
            self._counters_of(inquiry).others += 1
            self._failed(inquiry, error)
            raise
        self._counters_of(inquiry).others += 1
        return outcome

    def resume(self, inquiry: Inquiry, wait: Wait, since: float) -> Answer | Wait:
        """In place of `finish`, once a wait has called back. After a further Wait, the caller goes on with `finish`."""
        now = trio.current_time()
        inquiry.waited_s[wait.step] = now - since
        self._observer.waiting(inquiry)
        try:
            outcome = wait if self._node.has_events() else attempt(self._node, inquiry, now)
        except ResolveError as error:
            self._failed(inquiry, error)
            raise
        if isinstance(outcome, Answer):
            self._succeeded(inquiry, outcome)
        return outcome

    async def finish(self, inquiry: Inquiry, wait: Wait) -> Answer:
        begun = trio.current_time() - sum(inquiry.waited_s.values())
        deadline = begun
        outcome: Answer | Wait = wait
        self._waiting += 1
        self._observer.waiting(inquiry)
        try:
            while isinstance(outcome, Wait):
                wait = outcome
                deadline = max(deadline, self._deadline(inquiry, wait.step, begun))
                await self._wait(inquiry, wait, deadline)
                await self._node.catch_up()
                outcome = attempt(self._node, inquiry, trio.current_time())
        except ResolveError as error:
            self._failed(inquiry, error)
            raise
        except trio.Cancelled:
            self._observer.abandoned(inquiry, wait.step)
            raise
        finally:
            self._waiting -= 1
        self._succeeded(inquiry, outcome)
        return outcome

    async def resolve(self, inquiry: Inquiry) -> Answer:
        await self._node.catch_up()
        outcome = self.begin(inquiry)
        return await self.finish(inquiry, outcome) if isinstance(outcome, Wait) else outcome

    def _deadline(self, inquiry: Inquiry, step: Step, begun: float) -> float:
        """It may grow, as the port learns how long the SA's queue is."""
        longest_s = 2 * self._node.settings.options.sa_patience_s + SLACK_S
        return min(inquiry.deadline, begun + longest_s)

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
        if wait.lookup and wait.lookup.error:
            raise wait.lookup.error.copy()

    def _counters_of(self, inquiry: Inquiry) -> RequestCounts:
        return inquiry.source.endpoint.counters if inquiry.source else self._counters.unrouted

    def _succeeded(self, inquiry: Inquiry, answer: Answer) -> None:
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: resolved (%s)", inquiry.question.dest_text, answer.found.origin.value)
        answer.tally.uses[answer.tally.dlid] += 1
        self._observer.ended(inquiry, None)

    def _failed(self, inquiry: Inquiry, error: ResolveError) -> None:
        if isinstance(error, PassedOn):
            self._counters_of(inquiry).passed_on += 1
        else:
            _count_failure(self._counters_of(inquiry), error.status)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: %s", inquiry.question.dest_text, error.reason)
        self._observer.ended(inquiry, error)

    def count_refusal(self, status: Status | None) -> None:
        """Of a request that a door has refused by itself: as invalid, or with None on purpose."""
        unrouted = self._counters.unrouted
        unrouted.others += 1
        if status is None:
            unrouted.passed_on += 1
        else:
            _count_failure(unrouted, status)

    async def query_sa(self, record: PathRecord, asker: Process) -> bytes:
        """The SA's answer to the record as it stands, past the cache."""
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
        begun = trio.current_time()
        try:
            inquiry.source = self._node.directory.select(inquiry.question)
        finally:
            self._counters_of(inquiry).others += 1
        self._counters_of(inquiry).path_queries += 1
        with trio.move_on_at(self._deadline(inquiry, Step.PATH, begun)):
            reply = await inquiry.source.port.paths.ask(verbatim_path_query(record), inquiry)
            if reply.status:
                status = Status.EINVAL if reply.status == INVALID_REQUEST else Status.ENODATA
                raise ResolveError(status, Step.PATH, status_text(reply.status))
            return reply.data[: RECORD.size]
        raise ResolveError(Status.ETIMEDOUT, Step.PATH, "the query took too long", "see acmctl status")

    def gid_behind_gateway(self, ifindex: int, dest: Address) -> Gid | None:
        """Only if it is known: IPoIB may be waiting for the kernel, which is waiting for this."""
        endpoint = self._node.directory.by_ifindex.get(ifindex)
        return endpoint.finder.confirmed_gid(dest) if endpoint else None


def _count_failure(counts: RequestCounts, status: Status) -> None:
    if status is Status.ENODATA:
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
