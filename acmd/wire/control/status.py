"""What the daemon reports of its own state. Field names are the keys of `acmctl --json`: add, but never rename."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from acmd.wire.control.protocol import Command

SPEED = "speed"  # the test that guesses whether a link is slower than it should be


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
    text: str  # the next two in one line
    cause: str = ""
    remedy: str = ""
    check: str = ""  # the name of the test, as in `doctor`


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


@dataclass(slots=True)
class RequestCounts:
    """The daemon counts in this class and in the next two, and a report holds copies."""

    hits: int = 0  # answered without the SA
    others: int = 0  # all other requests, whatever became of them
    no_data: int = 0
    errors: int = 0
    passed_on: int = 0  # left to the kernel on purpose, which is no failure
    address_queries: int = 0
    address_hits: int = 0  # the GID was known, but not the path
    path_queries: int = 0
    # Answers that cost the SA no query of their own:
    spared_kernel: int = 0
    spared_programs: int = 0


@dataclass(slots=True)
class SaCounts:
    requests: int = 0
    resends: int = 0
    timeouts: int = 0
    busy: int = 0
    redirects: int = 0
    tables: int = 0
    table_failures: int = 0
    rechecks: int = 0  # cached paths that were put to the SA again, for their age
    changes: int = 0
    reports: int = 0
    tables_shared: int = 0  # sent to other ports
    shared_tables_used: int = 0  # launches that were served from other ports' tables


@dataclass(slots=True)
class EchoCounts:
    sent: int = 0  # packets, repeats included
    answered: int = 0
    unanswered: int = 0


@dataclass(frozen=True)
class SaReport:
    state: str  # unknown, up or silent
    transport: str
    qos: bool
    latency_s: float | None
    window: float
    answers: bool | None = None  # None: it has not been asked yet. False as soon as a reply is overdue.
    heard_s: float | None = None  # since its last reply; an idle port does not ask, so this is the age of `answers`


@dataclass(frozen=True)
class EndpointReport:
    pkey: int
    addresses: tuple[str, ...]  # only the first few, if there are many
    address_count: int
    joined: bool
    learned_addresses: int


@dataclass(frozen=True)
class LaunchLimit:
    """Why a launch gains little on a port, although nothing is wrong."""

    cause: str
    remedy: str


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
    echo_counters: EchoCounts
    starting: bool = False  # it is being read afresh, as after an SM failover, and is down for that moment
    # Only while it is active:
    sa: SaReport | None = None
    echoes: str | None = None  # on, off or unanswered
    paths: int = 0
    evictions: int = 0  # of single paths
    table_evictions: int = 0
    endpoints: tuple[EndpointReport, ...] = ()
    qos_policy: str | None = None  # off, untested, no policy or policy
    switch_lid: int | None = None
    launch_limits: tuple[LaunchLimit, ...] = ()


@dataclass(frozen=True)
class Waits:
    """A histogram of the waits of the lookups that were not answered at once."""

    bounds_s: tuple[float, ...]
    counts: tuple[int, ...]  # up to each bound from the one before, and then beyond the last
    total_s: float


@dataclass(frozen=True)
class OverhearingReport:
    """In a launch, the kernel is made to learn neighbours from the ARP requests that they send to others."""

    enabled: bool
    launches: int
    began_s: float | None  # how long ago the latest did
    active_on: tuple[str, ...]  # interfaces
    neighbours: int  # that it gave
    entries_added: int
    entries_without_room: int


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
    overhearing: OverhearingReport | None = None


@dataclass(frozen=True)
class Probed:
    status: StatusReport
    unanswered: tuple[str, ...]  # for each port whose SA did not answer just now
    was_probed: bool = True  # False: the caller had no budget left


class GetStatus(Command[StatusReport, None]):
    name = "status"


class GetMetrics(Command[str, None]):
    name = "metrics"


class Probe(Command[Probed, None]):
    name = "probe"
