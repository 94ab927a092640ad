"""The node's ports and counters, as frozen reports."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict, replace
from itertools import islice

import trio

from acmd.fabric.sa import SaClient
from acmd.lookup.context import Counters, perf_counters
from acmd.node.active import ActivePort, Endpoint
from acmd.node.node import PORT_WAIT_S, Node
from acmd.node.port import Port
from acmd.wire.control.status import (
    EndpointReport,
    LaunchLimit,
    OverhearingReport,
    PortReport,
    PortState,
    RequestCounts,
    RequestTotals,
    SaReport,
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

    def overhearing(self) -> OverhearingReport:
        overhearing = self._node.overhearing
        counts = overhearing.counts
        return OverhearingReport(
            enabled=self._node.settings.options.overhear_arp,
            launches=counts.launches,
            began_s=None if counts.began_at is None else trio.current_time() - counts.began_at,
            active_on=tuple(overhearing.active_on),
            neighbours=counts.neighbours,
            entries_added=counts.entries_added,
            entries_without_room=counts.entries_without_room,
        )

    def ports(self) -> tuple[PortReport, ...]:
        return tuple(_port_report(port) for port in self._node.adapters.ports)


def has_just_restarted(port: Port) -> bool:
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
        starting=has_just_restarted(port),
    )
    if not (active := port.active):
        return report
    return replace(
        report,
        sa=_sa_report(active.sa),
        echoes=_echo_state(active),
        paths=len(active.paths.cache),
        evictions=active.paths.cache.singles.evictions,
        table_evictions=active.paths.cache.table_evictions,
        endpoints=tuple(_endpoint_report(endpoint) for endpoint in active.endpoints.values()),
        qos_policy=active.paths.qos.verdict.value,
        switch_lid=active.switch.lid,
        launch_limits=tuple(LaunchLimit(*trouble) for trouble in active.paths.launch_limits()),
    )


def _sa_report(sa: SaClient) -> SaReport:
    was_heard = sa.pace.heard_at > -math.inf
    return SaReport(
        state=sa.state.value,
        transport=sa.transport,
        qos=sa.qos,
        latency_s=sa.pace.smoothed_s,
        window=sa.window.size,
        answers=not sa.trouble if was_heard or sa.trouble else None,
        heard_s=trio.current_time() - sa.pace.heard_at if was_heard else None,
    )


def _endpoint_report(endpoint: Endpoint) -> EndpointReport:
    return EndpointReport(
        pkey=endpoint.pkey,
        addresses=tuple(own.spelling for own in islice(endpoint.own.addresses.values(), _MOST_ADDRESSES_LISTED)),
        address_count=len(endpoint.own.addresses),
        joined=endpoint.peers.joined.is_set(),
        learned_addresses=len(endpoint.finder.learned),
    )
