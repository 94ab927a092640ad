"""The node's ports, counters and problems, as frozen reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice

import trio

from acmd.lookup.context import Counters, perf_counters
from acmd.node.active import ActivePort, Endpoint
from acmd.node.node import PORT_WAIT_S, Node
from acmd.node.port import Port
from acmd.wire.control.status import (
    EndpointReport,
    PortReport,
    PortState,
    Problem,
    RequestCounts,
    RequestTotals,
    SaReport,
    Severity,
)
from acmd.wire.ib import MTU_BYTES, RATE_GBPS, gid_text

_MOST_ADDRESSES_LISTED = 64


class Statistics:
    """Reads the node, and changes nothing."""

    def __init__(self, node: Node, counters: Counters) -> None:
        self._node = node
        self._counters = counters

    def faults(self) -> int:
        return self._counters.faults

    def requests(self) -> RequestTotals:
        counters = self._counters
        totals = perf_counters(counters.all_requests)
        return RequestTotals(
            total=totals.resolves,
            hits=totals.route_cache_hits,
            failed=totals.errors + totals.no_data,
            unrouted=counters.unrouted.others,
            shed=counters.lookups.shed,
            pending=counters.lookups.pending,
        )

    def hosts_file_entries(self) -> int:
        return len(self._node.settings.hosts)

    def subnet_prefixes(self) -> set[bytes]:
        return {port.info.gids[0][:8] for port in self._node.directory.active}

    def ports(self) -> tuple[PortReport, ...]:
        return tuple(_port_report(port) for port in self._node.adapters.ports)

    def problems(self) -> Iterator[Problem]:
        node = self._node
        ports = [port for port in node.adapters.ports if port.info.infiniband]
        for name, fault in node.adapters.faults.items():
            yield Problem(Severity.CRITICAL, f"{name}: {fault}")
        if not ports and not node.starting():
            yield Problem(Severity.CRITICAL, "there is no InfiniBand port; check the adapter's driver with ibstat")
        for port in ports:
            if port.active:
                yield from (Problem(Severity.WARNING, text) for text in _warnings(port.active))
            elif node.is_broken(port) and not _has_just_restarted(port):
                yield Problem(Severity.CRITICAL, f"{port.info.label}: {port.trouble}")
        for text in node.settings.problems:
            yield Problem(Severity.WARNING, text)


def _warnings(port: ActivePort) -> Iterator[str]:
    for trouble in (*port.paths.troubles(), *port.channels.troubles.values()):
        yield f"{port.info.label}: {trouble}"
    for endpoint in port.endpoints.values():
        if endpoint.own.addresses and endpoint.peers.refusal:
            yield f"{endpoint.label}: no ACM multicast: {endpoint.peers.refusal}"


def _has_just_restarted(port: Port) -> bool:
    since = port.starting_since
    return since is not None and not port.fault and trio.current_time() - since < PORT_WAIT_S


def _echo_state(port: ActivePort) -> str:
    confirmations = port.paths.confirmations
    if not confirmations.enabled:
        return "off"
    return "on" if confirmations.by_echo else "unanswered"


def _state(port: Port) -> PortState:
    if port.active:
        return PortState.ACTIVE
    if port.fault:
        return PortState.FAILED
    return PortState.DOWN if port.info.infiniband else PortState.ETHERNET


def _port_report(port: Port) -> PortReport:
    info = port.info
    requests: Counter[str] = Counter()
    for counters in port.counters.by_partition.values():
        requests.update(asdict(counters))
    report = PortReport(
        device=info.device,
        port=info.number,
        state=_state(port),
        gid=gid_text(info.gids[0]) if info.gids else None,
        lid=info.lid,
        lmc=info.lmc,
        sm_lid=info.sm_lid,
        rate_gbps=RATE_GBPS.get(info.rate_code),
        mtu_bytes=MTU_BYTES.get(info.mtu_code),
        requests=RequestCounts(**requests),
        sa_counters=replace(port.counters.sa),
        echo_counters=replace(port.counters.echoes),
        starting=_has_just_restarted(port),
    )
    if not (active := port.active):
        return report
    sa = active.sa
    return replace(
        report,
        sa=SaReport(sa.state.value, sa.transport, sa.qos, sa.pace.smoothed_s, sa.window.size),
        echoes=_echo_state(active),
        paths=len(active.paths.cache),
        evictions=active.paths.cache.singles.evictions,
        table_evictions=active.paths.cache.table_evictions,
        endpoints=tuple(_endpoint_report(endpoint) for endpoint in active.endpoints.values()),
    )


def _endpoint_report(endpoint: Endpoint) -> EndpointReport:
    return EndpointReport(
        pkey=endpoint.pkey,
        addresses=tuple(own.spelling for own in islice(endpoint.own.addresses.values(), _MOST_ADDRESSES_LISTED)),
        address_count=len(endpoint.own.addresses),
        joined=endpoint.peers.joined.is_set(),
        learned_addresses=len(endpoint.finder.learned),
    )
