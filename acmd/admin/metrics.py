"""Prometheus metrics, drawn from the status report at scrape time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Generic, TypeVar

from acmd.wire.control.status import PortReport, PortState, Severity, StatusReport, Waits

if TYPE_CHECKING:
    from prometheus_client import Metric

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
PORT_MEASURES: list[Measure[PortReport]] = [
    Measure("port_up", "Whether the port is active and served.", lambda p: p.state is PortState.ACTIVE),
    Measure("sa_up", "Whether the SA answers.", lambda p: p.sa.state != "silent" if p.sa else None),
    Measure("sa_latency_seconds", "The SA's smoothed response time.", lambda p: p.sa.latency_s if p.sa else None),
    Measure("sa_window", "How many SA requests may be in flight.", lambda p: p.sa.window if p.sa else None),
    Measure("echoes_on", "Whether echoes confirm paths.", lambda p: p.echoes == "on" if p.echoes else None),
    Measure("cached_paths", "Paths in the cache.", lambda p: p.paths),
    Measure("hits_total", "Requests answered at once.", lambda p: p.requests.hits),
    Measure("misses_total", "Requests that waited or were refused.", lambda p: p.requests.others),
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
        "Cached paths put to the SA again, for their age or as a check of a table.",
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
        if status.waits:
            yield _histogram(status.waits)
        ports = [([port.device, str(port.port)], port) for port in status.ports if port.state is not PortState.ETHERNET]
        for of_port in PORT_MEASURES:
            yield of_port.family(["device", "port"], ports)


def render_metrics(status: StatusReport) -> bytes:
    from prometheus_client import generate_latest  # 3 MiB, so only for those who ask

    return generate_latest(_Snapshot(status))
