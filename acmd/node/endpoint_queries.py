"""The endpoints and their counters as ibacm's own queries show them."""

from __future__ import annotations

from acmd.lookup.context import Counters, perf_counters
from acmd.lookup.errors import ResolveError
from acmd.node.node import Node
from acmd.wire.acm import EndpointInfo, EndpointQuery, PerfCounters, PerfQuery
from acmd.wire.address import Address

PROVIDER = "acmd"


class EndpointQueries:
    """Reads the node, and changes nothing. None means that there is no such endpoint."""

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
