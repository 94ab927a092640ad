"""What the daemon reports of its own state. Field names are the keys of `acmctl --json`: add, but never rename."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from acmd.wire.commands import Command


class Severity(Enum):
    WARNING = "warning"
    CRITICAL = "critical"  # only for a fault of this node: health checks drain it


class PortState(Enum):
    ACTIVE = "active"
    FAILED = "failed"
    DOWN = "down"
    ETHERNET = "ethernet"


@dataclass(frozen=True)
class Problem:
    severity: Severity
    text: str


@dataclass(frozen=True)
class ClientCounts:
    connected: int
    limit: int
    accepted: int
    refused: int
    dropped: int


@dataclass(frozen=True)
class KernelCounts:
    answered: int
    refused: int
    overflows: int


@dataclass(frozen=True)
class RequestTotals:
    total: int
    hits: int
    failed: int
    unrouted: int
    shed: int
    pending: int


@dataclass(frozen=True)
class RequestCounts:
    hits: int = 0
    others: int = 0  # all but the hits
    no_data: int = 0
    errors: int = 0
    passed_on: int = 0  # left to the kernel on purpose
    address_queries: int = 0
    address_hits: int = 0
    path_queries: int = 0


@dataclass(frozen=True)
class SaCounts:
    requests: int
    resends: int
    timeouts: int
    busy: int
    redirects: int
    tables: int
    table_failures: int
    rechecks: int
    changes: int
    reports: int


@dataclass(frozen=True)
class EchoCounts:
    sent: int  # packets, repeats included
    answered: int
    unanswered: int


@dataclass(frozen=True)
class SaReport:
    state: str  # unknown, up or silent
    transport: str
    qos: bool
    latency_s: float | None
    window: float


@dataclass(frozen=True)
class EndpointReport:
    pkey: int
    addresses: tuple[str, ...]  # the first of them
    address_count: int
    joined: bool
    learned_addresses: int


@dataclass(frozen=True)
class PortReport:
    device: str
    port: int
    state: PortState
    gid: str | None
    lid: int
    lmc: int
    sm_lid: int
    rate_gbps: float | None
    mtu_bytes: int | None
    requests: RequestCounts
    sa_counters: SaCounts
    echo_counters: EchoCounts = EchoCounts(0, 0, 0)
    starting: bool = False  # it is being read afresh, as after an SM failover, and is down for that moment
    # Only while it is active:
    sa: SaReport | None = None
    echoes: str | None = None  # on, off or unanswered
    paths: int = 0
    evictions: int = 0  # of single paths
    table_evictions: int = 0
    endpoints: tuple[EndpointReport, ...] = ()


@dataclass(frozen=True)
class Waits:
    """Of the lookups that were not answered at once."""

    bounds_s: tuple[float, ...]
    counts: tuple[int, ...]  # up to each bound from the one before, and then beyond the last
    total_s: float


@dataclass(frozen=True)
class StatusReport:
    version: str
    pid: int
    simulated: bool
    uptime_s: float
    log_level: int
    listeners: tuple[str, ...]
    clients: ClientCounts
    kernel: KernelCounts | None
    requests: RequestTotals
    hosts_file_entries: int
    ports: tuple[PortReport, ...]
    problems: tuple[Problem, ...]
    faults: int = 0  # errors of the daemon's own that it has outlived
    log_lines_lost: int = 0
    waits: Waits | None = None


@dataclass(frozen=True)
class Probed:
    status: StatusReport
    unanswered: tuple[str, ...]  # for each port whose SA did not answer just now


class GetStatus(Command[StatusReport, None]):
    name = "status"


class GetMetrics(Command[str, None]):
    name = "metrics"


class Probe(Command[Probed, None]):
    name = "probe"
