"""One ACM request in, one reply out. This is where the resolver's errors become wire statuses."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from acmd.cache.paths import CachedPath
from acmd.resolve.context import perf_counters
from acmd.resolve.errors import ResolveError
from acmd.resolve.flights import Pending
from acmd.resolve.resolver import Inquiry, Resolver
from acmd.serve.memo import Account, Memo
from acmd.wire import acm
from acmd.wire.acm import Status
from acmd.wire.origins import Step
from acmd.wire.path import PathRecord, dlid_of

PROVIDER = "acmd"
Deferred: TypeAlias = Callable[[], Awaitable[bytes]]


class Requests:
    def __init__(self, resolver: Resolver, memo: Memo) -> None:
        self._resolver, self._node, self._context, self.memo = resolver, resolver.node, resolver.context, memo
        # The socket unit opens librdmacm's doors whatever the options say. With a TCP mode, TCP is ib_acme's only one.
        options = self._context.options
        self._hidden = options.hide_from_librdmacm and options.server_mode not in ("loop", "open")

    def answer(self, message: bytes, *, librdmacm: bool) -> bytes | Deferred:
        """The reply if it needs no waiting, or else the function that waits for it."""
        try:
            request = acm.decode_request(message)
        except acm.BadRequest as error:
            return self._refuse(message, error.status)
        if isinstance(request, acm.Resolve):
            inquiry = Inquiry(request.question, not request.nodelay, librdmacm and request.fits_librdmacm)
            if inquiry.librdmacm and self._hidden:
                return self._refuse(message, Status.ENODATA)
            return self._resolve(message, inquiry, librdmacm)
        if isinstance(request, acm.SaQuery):
            return lambda: self._query_sa(message, request.record)
        if isinstance(request, acm.PerfQuery):
            return self._perf(message, request)
        return self._endpoint(message, request)

    def _refuse(self, message: bytes, status: Status) -> bytes:
        self._context.unrouted.others += 1
        self._context.unrouted.count_failure(status)
        return acm.refusal(message, status)

    def _resolve(self, message: bytes, inquiry: Inquiry, librdmacm: bool) -> bytes | Deferred:
        try:
            found = self._resolver.begin(inquiry)
        except ResolveError as error:
            return _failure(message, error)
        except Pending as raised:
            pending = raised.with_traceback(None)
            return lambda: self._finish(message, inquiry, pending)
        reply = _success(message, inquiry, found)
        if inquiry.source:
            endpoint = inquiry.source.endpoint
            account = Account(endpoint.counters, endpoint.port.paths.cache.uses, dlid_of(found.path))
            self.memo.remember(message, reply, account, librdmacm=librdmacm)
        return reply

    async def _finish(self, message: bytes, inquiry: Inquiry, pending: Pending) -> bytes:
        try:
            return _success(message, inquiry, await self._resolver.finish(inquiry, pending))
        except ResolveError as error:
            return _failure(message, error)

    async def _query_sa(self, message: bytes, record: PathRecord) -> bytes:
        try:
            return acm.sa_query_reply(message, Status.SUCCESS, await self._resolver.query_sa(record))
        except ResolveError as error:
            return acm.sa_query_reply(message, error.status)

    def _perf(self, message: bytes, query: acm.PerfQuery) -> bytes:
        self.memo.settle()
        try:
            if query.endpoint:
                endpoint = self._node.listed_endpoints()[query.endpoint - 1]
            elif query.source:
                endpoint = self._node.directory.owner(query.source).endpoint
            else:
                return acm.perf_reply(message, self._context.totals)
        except (IndexError, ResolveError):
            return acm.error_reply(message, Status.ESRCADDR)
        return acm.perf_reply(message, perf_counters([endpoint.counters]))

    def _endpoint(self, message: bytes, query: acm.EndpointQuery) -> bytes:
        endpoints = self._node.listed_endpoints(query.port)
        if not 0 < query.endpoint <= len(endpoints):
            return acm.error_reply(message, Status.EINVAL)
        endpoint = endpoints[query.endpoint - 1]
        port = endpoint.port.info
        # A link-local address means nothing without its interface, for which the reply has no room.
        texts = [
            own.spelling for address, own in endpoint.addresses.items() if not (own.interface and address.is_link_local)
        ]
        info = acm.EndpointInfo(port.node_guid, port.number, port.port_count, endpoint.pkey, PROVIDER, tuple(texts))
        return acm.endpoint_reply(message, info)


def _success(message: bytes, inquiry: Inquiry, found: CachedPath) -> bytes:
    chosen = inquiry.source.address if inquiry.source and not inquiry.question.source else None
    return acm.path_reply(message, found.path, chosen)


def _failure(message: bytes, error: ResolveError) -> bytes:
    return acm.error_reply(message, error.status, ack=error.step is Step.ENDPOINT)
