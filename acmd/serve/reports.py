"""The daemon's state as JSON values, from which acmctl and the metrics both draw."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import trio

from acmd import __version__
from acmd.fabric.sa import SaState
from acmd.host import logs
from acmd.resolve.active import ActivePort
from acmd.resolve.endpoint import Endpoint
from acmd.resolve.node import Node
from acmd.resolve.port import Port
from acmd.serve.admission import MAX_CLIENTS
from acmd.serve.clients import Clients
from acmd.serve.kernel import KernelClients
from acmd.wire.control import CRITICAL, WARNING
from acmd.wire.ib import MTU_BYTES, RATE_GBPS, gid_text
from acmd.wire.path import PathRecord

Json: TypeAlias = dict[str, Any]
_MOST_ADDRESSES_LISTED, _MOST_PROCESSES_LISTED = 64, 32


def path_report(path: bytes) -> Json:
    record = PathRecord.decode(path)
    plain = ("slid", "dlid", "pkey", "sl", "mtu_bytes", "rate_gbps", "lifetime_s", "reversible", "hop_limit")
    return {
        "sgid": gid_text(record.sgid),
        "dgid": gid_text(record.dgid),
        **{name: getattr(record, name) for name in (*plain, "traffic_class", "flow_label")},
        "record": path.hex(),
    }


def place_report(endpoint: Endpoint) -> Json:
    return {"device": endpoint.port.info.device, "port": endpoint.port.info.number, "pkey": endpoint.pkey}


def _endpoint_report(endpoint: Endpoint) -> Json:
    return {
        "pkey": endpoint.pkey,
        "addresses": [own.spelling for own in list(endpoint.addresses.values())[:_MOST_ADDRESSES_LISTED]],
        "address_count": len(endpoint.addresses),
        "joined": bool(endpoint.peers and endpoint.peers.joined.is_set()),
        "learned_addresses": len(endpoint.finder.learned),
    }


def _active_report(port: ActivePort) -> Json:
    sa, cache = port.sa, port.paths.cache
    return {
        "sa": {
            "state": sa.state.value,
            "transport": sa.transport,
            "qos": sa.qos,
            "latency_s": sa.window.latency_s,
            "window": sa.window.slots.total_tokens,
        },
        "paths": len(cache),
        "evictions": cache.singles.evictions,
        "endpoints": [_endpoint_report(endpoint) for endpoint in port.endpoints.values()],
    }


def _port_report(port: Port) -> Json:
    info, context = port.info, port.context
    requests: Counter[str] = Counter()
    for (device, number, _), counters in context.endpoint_counters.items():
        if (device, number) == (info.device, info.number):
            requests.update(asdict(counters))
    return {
        "device": info.device,
        "port": info.number,
        "state": "active" if port.active else "failed" if port.fault else "down" if info.infiniband else "ethernet",
        "gid": gid_text(info.gids[0]) if info.gids else None,
        "lid": info.lid,
        "lmc": info.lmc,
        "sm_lid": info.sm_lid,
        "rate_gbps": RATE_GBPS.get(info.rate_code),
        "mtu_bytes": MTU_BYTES.get(info.mtu_code),
        "requests": dict(requests),
        "sa_counters": asdict(context.sa_counters[info.device, info.number]),
        **(_active_report(port.active) if port.active else {"sa": None, "paths": 0, "evictions": 0, "endpoints": []}),
    }


def _process_name(pid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").rstrip("\n")
    return "?" if pid else "(TCP)"


@dataclass
class Reporter:
    node: Node
    clients: Clients
    kernel: KernelClients | None
    listeners: list[str]
    notes: list[str]  # what the daemon as a whole goes without
    simulated: bool = False
    started_at: float = field(default_factory=trio.current_time)

    def problems(self) -> list[tuple[str, str]]:
        """Each with its severity. A port that was never active is taken to be unused, not broken."""
        node, found = self.node, []
        ports = [port for port in node.adapters.ports if port.info.infiniband]
        found += [(CRITICAL, f"{name}: {fault}") for name, fault in node.adapters.faults.items()]
        if not ports:
            found.append((CRITICAL, "there is no InfiniBand port; check the adapter's driver with ibstat"))
        for port in ports:
            if active := port.active:
                if active.sa.state is SaState.SILENT:
                    found.append((CRITICAL, f"{port.info.label}: {active.sa.silence}"))
                found += [(WARNING, f"{port.info.label}: {trouble}") for trouble in active.troubles.values()]
                for endpoint in active.endpoints.values():
                    if endpoint.addresses and (not endpoint.peers or endpoint.peers.refusal):
                        found.append((WARNING, f"{endpoint.label}: no ACM multicast: {endpoint.peer_trouble}"))
            elif port.fault or port.was_active or not node.directory.active:
                found.append((CRITICAL, f"{port.info.label}: {port.trouble}"))
        return found + [(WARNING, text) for text in (*self.notes, *node.context.settings.problems)]

    def status(self) -> Json:
        context = self.node.context
        totals = context.totals
        return {
            "version": __version__,
            "pid": os.getpid(),
            "simulated": self.simulated,
            "uptime_s": trio.current_time() - self.started_at,
            "log_level": logs.current_level(),
            "listeners": self.listeners,
            "clients": {
                "connected": len(self.clients.connections),
                "limit": MAX_CLIENTS,
                "accepted": self.clients.admission.accepted,
                "refused": self.clients.admission.refused,
                "dropped": self.clients.dropped,
            },
            "kernel": dict(self.kernel.counts) if self.kernel else None,
            "requests": {
                "total": totals.resolves,
                "hits": totals.route_cache_hits,
                "failed": totals.errors + totals.no_data,
                "unrouted": context.unrouted.others,
                "shed": context.lookups_shed,
                "pending": context.lookups_pending,
            },
            "hosts_file_entries": len(context.settings.hosts),
            "ports": [_port_report(port) for port in self.node.adapters.ports],
            "problems": [{"severity": severity, "text": text} for severity, text in self.problems()],
        }

    def processes(self) -> list[Json]:
        """The connected processes that have asked most."""
        requests: Counter[int] = Counter()
        for client in self.clients.connections.values():
            requests[client.pid] += self.clients.requests_by_fd[client.fd]
        busiest = requests.most_common(_MOST_PROCESSES_LISTED)
        return [{"pid": pid, "name": _process_name(pid), "requests": count} for pid, count in busiest]
