"""Turns one ACM request into its reply. This is where the resolver's errors become wire statuses."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import trio

from acmd.config.options import Options
from acmd.lookup.context import Counters, perf_counters
from acmd.lookup.errors import ResolveError
from acmd.lookup.pending import Wait
from acmd.node.inquiry import Answer, Inquiry
from acmd.node.node import Node
from acmd.node.resolver import Resolver
from acmd.serve.connection import Audience, Connection
from acmd.serve.memo import Memo
from acmd.wire import acm
from acmd.wire.acm import EndpointInfo, EndpointQuery, PerfCounters, PerfQuery, Status
from acmd.wire.address import Address
from acmd.wire.path import PathRecord
from acmd.wire.question import Question, Step

PROVIDER = "acmd"

Deferred: TypeAlias = Callable[[], Awaitable[bytes]]
Resume: TypeAlias = Callable[[float], bytes | Deferred]  # The argument is the current time.


@dataclass(slots=True)
class Paused:
    """A request whose wait is sure to end soon, and so needs no task."""

    callbacks: list[Callable[[], None]]  # called when it is time to resume
    resume: Resume


class EndpointQueries:
    """Shows the endpoints and their counters as ibacm does. None means that there is no such endpoint."""

    def __init__(self, node: Node, counters: Counters) -> None:
        self._node = node
        self._counters = counters

    def counters(self, query: PerfQuery) -> PerfCounters | None:
        try:
            if query.endpoint:
                return perf_counters([self._node.listed_endpoints()[query.endpoint - 1].counters])
            if query.source:
                return perf_counters([self._node.directory.owner(query.source).endpoint.counters])
        except (IndexError, ResolveError):
            return None
        return perf_counters(self._counters.all_requests)

    def is_assigned(self, address: Address) -> bool:
        """Whether it is an IP address that is ours only because the address file says so, and is on no interface."""
        try:
            return address.is_ip and self._node.directory.owner(address).outlet.bound_to is None
        except ResolveError:
            return False

    def endpoint(self, query: EndpointQuery) -> EndpointInfo | None:
        endpoints = self._node.listed_endpoints(query.port)
        if not 0 < query.endpoint <= len(endpoints):
            return None
        endpoint = endpoints[query.endpoint - 1]
        port = endpoint.info
        # A link-local address means nothing without its interface, for which the reply has no room.
        addresses = endpoint.own.addresses.items()
        texts = [own.spelling for address, own in addresses if not (own.interface and address.is_link_local)]
        return EndpointInfo(port.node_guid, port.number, port.port_count, endpoint.pkey, PROVIDER, tuple(texts))


class Requests:
    """Decodes a request, asks the resolver, encodes the reply, and leaves that in the memo."""

    def __init__(
        self, resolver: Resolver, endpoints: EndpointQueries, memo: Memo, options: Options, *, hears_kernel: bool
    ) -> None:
        self._resolver = resolver
        self._endpoints = endpoints
        self.memo = memo
        # These ask the kernel when they are refused, and the kernel then asks us without blocking their process.
        # A client on TCP may be ib_acme, or a librdmacm from before 2012.
        self._go_on_to_kernel = {Audience.LIBRDMACM, Audience.CONTAINED} if hears_kernel else set()
        # The socket unit listens for librdmacm whatever the options say, so hiding from it means refusing it.
        self._hidden_from: set[Audience] = set()
        if options.hide_from_librdmacm:
            self._hidden_from = {Audience.LIBRDMACM, Audience.CONTAINED}
            if options.server_mode not in ("loop", "open"):  # with these, ib_acme has only TCP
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
        if isinstance(request, PerfQuery):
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
        now = trio.current_time()
        try:
            outcome = self._resolver.begin(inquiry, now)
        except ResolveError as error:
            return _failure(message, error)
        if isinstance(outcome, Answer):
            return self._success(message, outcome, client, now)
        if outcome.callbacks is None:
            return partial(self._finish, message, inquiry, outcome, client)
        return Paused(outcome.callbacks, partial(self._resume, message, inquiry, client, now))

    def _resume(
        self, message: bytes, inquiry: Inquiry, client: Connection, since: float, now: float
    ) -> bytes | Deferred:
        try:
            outcome = self._resolver.resume(inquiry, since, now)
        except ResolveError as error:
            return _failure(message, error)
        if isinstance(outcome, Answer):
            return self._success(message, outcome, client, now)
        return partial(self._finish, message, inquiry, outcome, client)

    def _depends_on_host(self, question: Question) -> bool:
        """Whether the answer rests on the host's addresses and routes, which mean nothing inside a container.

        The address file can give a port to a container's own address, and that one does not.
        """
        if question.source:
            return not self._endpoints.is_assigned(question.source)
        return question.dest is not None

    async def _finish(self, message: bytes, inquiry: Inquiry, wait: Wait, client: Connection) -> bytes:
        try:
            answer = await self._resolver.finish(inquiry, wait)
        except ResolveError as error:
            return _failure(message, error)
        return self._success(message, answer, client, trio.current_time())

    def _success(self, message: bytes, answer: Answer, client: Connection, now: float) -> bytes:
        reply = acm.path_reply(message, answer.path, answer.chosen_source)
        self.memo.remember(client.audience, message, reply, answer, now)
        return reply

    async def _query_sa(self, message: bytes, record: PathRecord, client: Connection) -> bytes:
        try:
            return acm.sa_query_reply(message, Status.SUCCESS, await self._resolver.query_sa(record, client.process))
        except ResolveError as error:
            return acm.sa_query_reply(message, error.status)


def _failure(message: bytes, error: ResolveError) -> bytes:
    return acm.error_reply(message, error.status, ack=error.step is Step.ENDPOINT)
