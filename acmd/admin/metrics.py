"""The Prometheus metrics, which are drawn from the status report, and the HTTP server for them."""

from __future__ import annotations

import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import accumulate
from typing import TYPE_CHECKING, Generic, TypeVar

import trio

from acmd.admin.control import Hangup, LineStream, LineTooLong
from acmd.host.os.threads import Worker
from acmd.wire.control.status import OverhearingReport, PortReport, PortState, Severity, StatusReport, Waits

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger(__name__)

Report = TypeVar("Report")


@dataclass(frozen=True)
class Measure(Generic[Report]):
    name: str  # one that ends in _total is a counter
    meaning: str
    read: Callable[[Report], float | None]  # None: there is no such figure just now

    def family(self, label_names: list[str], reports: list[tuple[list[str], Report]]) -> Metric:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        family = kind(f"acmd_{self.name}", self.meaning, labels=label_names)
        for labels, report in reports:
            if (value := self.read(report)) is not None:
                family.add_metric(labels, value)
        return family


def _problems(severity: Severity) -> Callable[[StatusReport], float]:
    return lambda status: sum(problem.severity is severity for problem in status.problems)


DAEMON_MEASURES: list[Measure[StatusReport]] = [
    Measure("uptime_seconds", "Time since the daemon started.", lambda s: s.uptime_s),
    Measure("critical_problems", "Faults of this node; see acmctl status.", _problems(Severity.CRITICAL)),
    Measure("warnings", "Things that the daemon goes without; see acmctl status.", _problems(Severity.WARNING)),
    Measure("internal_errors_total", "Errors of the daemon's own; each left a trace in its log.", lambda s: s.faults),
    Measure("log_lines_lost_total", "Lines that the log could not take.", lambda s: s.log_lines_lost),
    Measure("clients", "Connected ACM clients.", lambda s: s.clients.connected),
    Measure("clients_refused_total", "Clients turned away, beyond their user's share.", lambda s: s.clients.refused),
    Measure("clients_dropped_total", "Clients dropped for a malformed request.", lambda s: s.clients.dropped),
    Measure(
        "unrouted_requests_total",
        "Requests that were invalid or for no InfiniBand port.",
        lambda s: s.requests.unrouted,
    ),
    Measure("lookups_pending", "Lookups under way.", lambda s: s.requests.pending),
    Measure("lookups_shed_total", "Lookups refused because a limit was reached.", lambda s: s.requests.shed),
    Measure(
        "kernel_answered_total",
        "Kernel requests that got an answer.",
        lambda s: s.kernel.answered if s.kernel else None,
    ),
    Measure(
        "kernel_refused_total", "Kernel requests sent on to the SA.", lambda s: s.kernel.refused if s.kernel else None
    ),
    Measure(
        "kernel_overflows_total",
        "Times that kernel requests were lost.",
        lambda s: s.kernel.overflows if s.kernel else None,
    ),
]
OVERHEARING_MEASURES: list[Measure[OverhearingReport]] = [
    Measure("overhearing_launches_total", "Launches in which ARP requests were overheard.", lambda o: o.launches),
    Measure("overhearing_began_seconds", "Time since overhearing last began.", lambda o: o.began_s),
    Measure("overheard_neighbours_total", "Neighbours that overhearing gave.", lambda o: o.neighbours),
    Measure(
        "overhearing_without_room_total",
        "Entries for which the neighbour table had no room.",
        lambda o: o.entries_without_room,
    ),
]
PORT_MEASURES: list[Measure[PortReport]] = [
    Measure("port_up", "Whether the port is active and served.", lambda p: p.state is PortState.ACTIVE),
    Measure("sa_up", "Whether the SA answered when it was last asked.", lambda p: p.sa.answers if p.sa else None),
    Measure("sa_heard_seconds", "Time since the SA's last reply.", lambda p: p.sa.heard_s if p.sa else None),
    Measure("sa_latency_seconds", "The SA's smoothed response time.", lambda p: p.sa.latency_s if p.sa else None),
    Measure("sa_window", "How many SA requests may be in flight.", lambda p: p.sa.window if p.sa else None),
    Measure("echoes_on", "Whether echoes confirm paths.", lambda p: p.echoes == "on" if p.echoes else None),
    Measure(
        "launch_limits",
        "Causes for which a launch gains little; see acmctl status.",
        lambda p: len(p.launch_limits) if p.sa else None,
    ),
    Measure("cached_paths", "Paths in the cache.", lambda p: p.paths),
    Measure("hits_total", "Requests answered without waiting for the SA.", lambda p: p.requests.hits),
    Measure("misses_total", "Requests that waited for the SA or were refused.", lambda p: p.requests.others),
    Measure("no_data_total", "Requests refused because there was no path to give.", lambda p: p.requests.no_data),
    Measure("errors_total", "Requests that failed otherwise, as by a timeout.", lambda p: p.requests.errors),
    Measure("address_queries_total", "Multicast and ATS address queries.", lambda p: p.requests.address_queries),
    Measure("sa_requests_total", "Requests sent to the SA, repeats included.", lambda p: p.sa_counters.requests),
    Measure("sa_resends_total", "SA requests sent again for want of a reply.", lambda p: p.sa_counters.resends),
    Measure("sa_timeouts_total", "SA requests given up.", lambda p: p.sa_counters.timeouts),
    Measure("sa_busy_total", "BUSY replies from the SA.", lambda p: p.sa_counters.busy),
    Measure("echoes_total", "Echoes sent, repeats included.", lambda p: p.echo_counters.sent),
    Measure("echo_replies_total", "Echoes that were answered.", lambda p: p.echo_counters.answered),
    Measure("echo_failures_total", "Echoes given up.", lambda p: p.echo_counters.unanswered),
    Measure("passed_on_total", "Requests left to the kernel on purpose.", lambda p: p.requests.passed_on),
    Measure("table_evictions_total", "Tables freed to stay within the cap.", lambda p: p.table_evictions),
    Measure("tables_total", "Path tables asked for.", lambda p: p.sa_counters.tables),
    Measure(
        "table_failures_total", "Path tables refused, ignored or cut short.", lambda p: p.sa_counters.table_failures
    ),
    Measure("tables_shared_total", "Path tables sent to other ports.", lambda p: p.sa_counters.tables_shared),
    Measure(
        "shared_tables_used_total",
        "Launches served from other ports' tables.",
        lambda p: p.sa_counters.shared_tables_used,
    ),
    Measure("spared_kernel_total", "SA queries spared for the kernel.", lambda p: p.requests.spared_kernel),
    Measure("spared_programs_total", "SA queries spared for programs.", lambda p: p.requests.spared_programs),
    Measure(
        "rechecks_total",
        "Cached paths put to the SA again, for their age.",
        lambda p: p.sa_counters.rechecks,
    ),
    Measure("path_changes_total", "Cached paths that the SA contradicted.", lambda p: p.sa_counters.changes),
]


def _histogram(waits: Waits) -> Metric:
    from prometheus_client.core import HistogramMetricFamily

    buckets = list(zip([*map(str, waits.bounds_s), "+Inf"], accumulate(waits.counts), strict=True))
    meaning = "The waits of the lookups that were not answered at once."
    return HistogramMetricFamily("acmd_wait_seconds", meaning, buckets=buckets, sum_value=waits.total_s)


@dataclass(frozen=True)
class _Snapshot:
    status: StatusReport

    def collect(self) -> Iterator[Metric]:
        status = self.status
        info: Measure[StatusReport] = Measure("info", "The daemon's version.", lambda _: 1)
        yield info.family(["version"], [([status.version], status)])
        for of_daemon in DAEMON_MEASURES:
            yield of_daemon.family([], [([], status)])
        for of_overhearing in OVERHEARING_MEASURES:
            yield of_overhearing.family([], [([], status.overhearing)] if status.overhearing else [])
        if status.waits:
            yield _histogram(status.waits)
        ports = [([port.device, str(port.port)], port) for port in status.ports if port.state is not PortState.ETHERNET]
        for of_port in PORT_MEASURES:
            yield of_port.family(["device", "port"], ports)


async def render_metrics(status: Callable[[], Awaitable[StatusReport]]) -> bytes:
    # The library takes 3 MiB, so only a node that is scraped loads it. A thread does that, while clients are served.
    if "prometheus_client.core" not in sys.modules:
        await Worker("import").run(partial(import_module, "prometheus_client.core"))
    from prometheus_client import generate_latest

    return generate_latest(_Snapshot(await status()))


MAX_CONNECTIONS = 32
SCRAPE_TIMEOUT_S = 10.0  # Prometheus's own default
_MAX_HEADER_LINE = 8192
_MAX_HEADER_LINES = 100


class MetricsServer:
    """Serves one request on each connection.

    TCP does not say who is connecting, so there is no limit for each user. When there are too many connections, the
    oldest is closed: a scrape is over in milliseconds, so one that lingers is no scrape.
    """

    def __init__(self, status: Callable[[], Awaitable[StatusReport]], on_fault: Callable[[], None]) -> None:
        self._status = status
        self._on_fault = on_fault
        self._open: list[trio.CancelScope] = []  # the oldest first

    async def serve(self, connected: trio.socket.SocketType) -> None:
        if len(self._open) >= MAX_CONNECTIONS:
            self._open.pop(0).cancel()
        with trio.move_on_after(SCRAPE_TIMEOUT_S) as scope, suppress(Hangup, LineTooLong):
            self._open.append(scope)
            try:
                await self._scrape(LineStream(connected, _MAX_HEADER_LINE))
            finally:
                if scope in self._open:
                    self._open.remove(scope)

    async def _scrape(self, stream: LineStream) -> None:
        request = (await stream.read_line()).replace(b"?", b" ").split()
        for _ in range(_MAX_HEADER_LINES):
            if not (await stream.read_line()).strip():
                break
        is_scrape = request[:2] == [b"GET", b"/metrics"]
        await stream.send(await self._metrics() if is_scrape else _response("404 Not Found"))

    async def _metrics(self) -> bytes:
        try:
            return _response("200 OK", await render_metrics(self._status))
        except Exception:
            log.exception("a scrape failed on an internal error")
            self._on_fault()
            return _response("500 Internal Server Error")


def _response(status: str, body: bytes = b"") -> bytes:
    head = [
        f"HTTP/1.1 {status}",
        "Content-Type: text/plain; version=0.0.4; charset=utf-8",
        f"Content-Length: {len(body)}",
        "Connection: close",
    ]
    return "\r\n".join(head).encode() + b"\r\n\r\n" + body
