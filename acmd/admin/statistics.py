"""The node's ports, counters and problems, as frozen reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice

import trio

from acmd.config.options import Options
from acmd.host.interfaces import PortInfo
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
from acmd.wire.text import Trouble

CHECK_THE_LINK = "check this port's cable and its switch port with iblinkinfo"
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

    def ports(self) -> tuple[PortReport, ...]:
        return tuple(_port_report(port) for port in self._node.adapters.ports)

    def problems(self) -> Iterator[Problem]:
        yield from (Problem.of(Severity.CRITICAL, trouble) for trouble in self._faults_of_the_node())
        options = self._node.settings.options
        for port in self._node.directory.active:
            for trouble in _troubles(port, options):
                yield Problem.of(Severity.WARNING, trouble.of(port.info.label))
        for text in self._node.settings.problems:
            yield Problem.of(Severity.WARNING, Trouble(text))

    def _faults_of_the_node(self) -> Iterator[Trouble]:
        node = self._node
        ports = [port for port in node.adapters.ports if port.info.infiniband]
        for name, fault in node.adapters.faults.items():
            yield Trouble(fault).of(name)
        if not ports and not node.starting():
            yield Trouble("there is no InfiniBand port", "check the adapter's driver with ibstat")
        for port in ports:
            if port.trouble and node.is_broken(port) and not _has_just_restarted(port):
                yield port.trouble.of(port.info.label)


def _troubles(port: ActivePort, options: Options) -> Iterator[Trouble]:
    """These are only warnings. When the SA fails, every node sees it at once, and none of them should be drained."""
    yield from port.paths.troubles()
    yield from map(Trouble, port.channels.troubles.values())
    for endpoint in port.endpoints.values():
        if endpoint.own.addresses and endpoint.peers.refusal:
            trouble = too_slow_for_group(port.info, options) or endpoint.peers.refusal
            yield trouble.of(f"no ACM multicast in partition {endpoint.pkey:#06x}")


def too_slow_for_group(port: PortInfo, options: Options) -> Trouble | None:
    """The SA keeps a port out of a multicast group that is faster than its link. The link is then the likely fault."""
    own = RATE_GBPS.get(port.rate_code)
    needed = RATE_GBPS[options.min_rate_code]
    if own and own < needed:
        return Trouble(f"the link runs at only {own:g} Gb/s, and the group at {needed:g}", CHECK_THE_LINK)
    return None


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
