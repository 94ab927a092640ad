"""Turns one ACM request into its reply. This is where the resolver's errors become wire statuses.

A resolve goes to the resolver. Requests for counters and endpoints are answered here, in ibacm's terms.

A request does not say who sent it, and librdmacm must be treated differently from a tool such as ib_acme: it blocks its
program while it waits, but asks the kernel when it is refused. So a request counts as librdmacm's if it has that form
and did not come on ib_acme's own socket. Two kinds are refused without a lookup: librdmacm's under the option
`hide_from_librdmacm`, and a container's if the answer would rest on the host's addresses or routes.
"""

from __future__ import annotations

from collections.abc import Callable

import trio

from acmd.config.options import Options
from acmd.lookup.context import Counters, perf_counters
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Caller, Terms
from acmd.node.inquiry import Answer, Inquiry
from acmd.node.node import Node
from acmd.node.resolver import Outcome, Resolver, Waiting
from acmd.serve.connection import Audience, Connection
from acmd.serve.memo import Memo
from acmd.wire import acm
from acmd.wire.acm import EndpointInfo, EndpointQuery, PerfCounters, PerfQuery, Status
from acmd.wire.address import Address
from acmd.wire.question import Question, Step

PROVIDER = "acmd"

Send = Callable[[Connection, bytes], None]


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

    def answer(self, message: bytes, client: Connection, send_later: Send) -> bytes | Waiting:
        """Return the reply if it needs no waiting. Otherwise it goes to `send_later`."""
        try:
            request = acm.decode_request(message)
        except acm.BadRequest as error:
            self._resolver.count_refusal(error.status)
            return acm.refusal(message, error.status)
        if isinstance(request, acm.Resolve):
            inquiry = self._inquiry(request, client)
            if inquiry is None:
                self._resolver.count_refusal(None)
                return acm.refusal(message, Status.ENODATA)
            return self._ask(message, inquiry, client, send_later)
        if isinstance(request, acm.SaQuery):
            inquiry = Inquiry(acm.question_of(request.record), Terms(client.process), verbatim=request.record)
            return self._ask(message, inquiry, client, send_later)
        if isinstance(request, PerfQuery):
            self.memo.settle()
            counters = self._endpoints.counters(request)
            return acm.perf_reply(message, counters) if counters else acm.error_reply(message, Status.ESRCADDR)
        endpoint = self._endpoints.endpoint(request)
        return acm.endpoint_reply(message, endpoint) if endpoint else acm.error_reply(message, Status.EINVAL)

    def _inquiry(self, request: acm.Resolve, client: Connection) -> Inquiry | None:
        """None means that this client is not served such a request."""
        audience = client.audience
        is_librdmacm = request.fits_librdmacm and audience is not Audience.IB_ACME
        if is_librdmacm and audience in self._hidden_from:
            return None
        if audience is Audience.CONTAINED and self._depends_on_host(request.question):
            return None
        caller = Caller.LIBRDMACM if is_librdmacm else Caller.TOOL
        prefers_kernel = is_librdmacm and audience in self._go_on_to_kernel and not request.has_hint
        return Inquiry(request.question, Terms(client.process, caller, not request.nodelay, prefers_kernel))

    def _depends_on_host(self, question: Question) -> bool:
        """Whether the answer rests on the host's addresses and routes, which mean nothing inside a container.

        The address file can give a port to a container's own address, and that one does not.
        """
        if question.source:
            return not self._endpoints.is_assigned(question.source)
        return question.dest is not None

    def _ask(self, message: bytes, inquiry: Inquiry, client: Connection, send_later: Send) -> bytes | Waiting:
        def reply_later(outcome: Outcome, now: float) -> None:
            send_later(client, self._reply(message, inquiry, client, outcome, now))

        now = trio.current_time()
        outcome = self._resolver.ask(inquiry, reply_later, now)
        return outcome if isinstance(outcome, Waiting) else self._reply(message, inquiry, client, outcome, now)

    def _reply(self, message: bytes, inquiry: Inquiry, client: Connection, outcome: Outcome, now: float) -> bytes:
        if isinstance(outcome, Answer):
            if inquiry.verbatim:
                return acm.sa_query_reply(message, Status.SUCCESS, outcome.path)
            reply = acm.path_reply(message, outcome.path, outcome.chosen_source)
            self.memo.remember(client.audience, message, reply, outcome, now)
            return reply
        if inquiry.verbatim:
            return acm.sa_query_reply(message, outcome.status)
        return acm.error_reply(message, outcome.status, ack=outcome.step is Step.ENDPOINT)
