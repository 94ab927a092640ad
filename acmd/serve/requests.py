"""One ACM request in, one reply out. This is where the resolver's errors become wire statuses."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import trio

from acmd.config.options import Options
from acmd.lookup.errors import ResolveError
from acmd.lookup.pending import Wait
from acmd.node.endpoint_queries import EndpointQueries
from acmd.node.inquiry import Answer, Inquiry
from acmd.node.resolver import Resolver
from acmd.serve.connection import Audience, Connection
from acmd.serve.memo import Asked, Memo
from acmd.wire import acm
from acmd.wire.acm import Status
from acmd.wire.path import PathRecord
from acmd.wire.question import Question, Step

Deferred: TypeAlias = Callable[[], Awaitable[bytes]]


class Paused(NamedTuple):
    """A request whose wait is sure to end soon, and so needs no task."""

    callbacks: list[Callable[[], None]]  # called when it is time to resume
    resume: Callable[[], bytes | Deferred]


class Requests:
    """It decodes a request, asks the resolver, encodes the reply, and leaves that in the memo."""

    def __init__(
        self, resolver: Resolver, endpoints: EndpointQueries, memo: Memo, options: Options, *, hears_kernel: bool
    ) -> None:
        self._resolver = resolver
        self._endpoints = endpoints
        self.memo = memo
        # These ask the kernel when they are refused, and the kernel then asks us without blocking their process.
        # A client on TCP may be ib_acme, or a librdmacm from before 2012.
        self._go_on_to_kernel = {Audience.LIBRDMACM, Audience.CONTAINED} if hears_kernel else set()
        # The socket unit opens librdmacm's doors whatever the options say.
        self._hidden_from: set[Audience] = set()
        if options.hide_from_librdmacm:
            self._hidden_from = {Audience.LIBRDMACM, Audience.CONTAINED}
            if options.server_mode not in ("loop", "open"):  # with these, TCP is ib_acme's door
                self._hidden_from.add(Audience.TCP)

    def answer(self, message: bytes, client: Connection) -> bytes | Paused | Deferred:
        """The reply if it needs no waiting, or else the way to wait for it."""
        try:
            request = acm.decode_request(message)
        except acm.BadRequest as error:
            self._resolver.count_refusal(error.status)
            return acm.refusal(message, error.status)
        if isinstance(request, acm.Resolve):
            return self._resolve(message, request, client)
        if isinstance(request, acm.SaQuery):
            return partial(self._query_sa, message, request.record, client)
        if isinstance(request, acm.PerfQuery):
            self.memo.settle()
            counters = self._endpoints.counters(request)
            return acm.perf_reply(message, counters) if counters else acm.error_reply(message, Status.ESRCADDR)
        endpoint = self._endpoints.endpoint(request)
        return acm.endpoint_reply(message, endpoint) if endpoint else acm.error_reply(message, Status.EINVAL)

    def _resolve(self, message: bytes, request: acm.Resolve, client: Connection) -> bytes | Paused | Deferred:
        librdmacm = request.fits_librdmacm and client.audience is not Audience.IB_ACME
        hidden = librdmacm and client.audience in self._hidden_from
        if hidden or (client.audience is Audience.CONTAINED and self._depends_on_host(request.question)):
            self._resolver.count_refusal(None)
            return acm.refusal(message, Status.ENODATA)
        inquiry = Inquiry(
            request.question,
            asker=client.process,
            may_wait=not request.nodelay,
            cached_only=librdmacm and client.audience in self._go_on_to_kernel and not request.has_hint,
            librdmacm=librdmacm,
        )
        try:
            outcome = self._resolver.begin(inquiry)
        except ResolveError as error:
            return _failure(message, error)
        if isinstance(outcome, Wait) and outcome.callbacks is not None:
            resume = partial(self._resume, message, inquiry, outcome, client, trio.current_time())
            return Paused(outcome.callbacks, resume)
        return self._reply_to(message, inquiry, outcome, client)

    def _resume(
        self, message: bytes, inquiry: Inquiry, wait: Wait, client: Connection, since: float
    ) -> bytes | Deferred:
        try:
            outcome = self._resolver.resume(inquiry, wait, since)
        except ResolveError as error:
            return _failure(message, error)
        return self._reply_to(message, inquiry, outcome, client)

    def _reply_to(
        self, message: bytes, inquiry: Inquiry, outcome: Answer | Wait, client: Connection
    ) -> bytes | Deferred:
        if isinstance(outcome, Wait):
            return partial(self._finish, message, inquiry, outcome, client)
        return self._success(message, outcome, client)

    def _depends_on_host(self, question: Question) -> bool:
        """On its addresses and routes. The address file can give a container's own address a port."""
        if question.source:
            return not self._endpoints.is_assigned(question.source)
        return question.dest is not None

    async def _finish(self, message: bytes, inquiry: Inquiry, wait: Wait, client: Connection) -> bytes:
        try:
            return self._success(message, await self._resolver.finish(inquiry, wait), client)
        except ResolveError as error:
            return _failure(message, error)

    def _success(self, message: bytes, answer: Answer, client: Connection) -> bytes:
        reply = acm.path_reply(message, answer.path, answer.chosen_source)
        self.memo.remember(Asked(client.audience, message), reply, answer, trio.current_time())
        return reply

    async def _query_sa(self, message: bytes, record: PathRecord, client: Connection) -> bytes:
        try:
            return acm.sa_query_reply(message, Status.SUCCESS, await self._resolver.query_sa(record, client.process))
        except ResolveError as error:
            return acm.sa_query_reply(message, error.status)


def _failure(message: bytes, error: ResolveError) -> bytes:
    return acm.error_reply(message, error.status, ack=error.step is Step.ENDPOINT)
