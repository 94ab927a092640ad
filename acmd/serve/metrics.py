"""Prometheus metrics, drawn from the status report at scrape time, and the HTTP door for them."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

from acmd.serve.reports import Json, Reporter
from acmd.serve.streams import LineStream, serve_lines
from acmd.wire.control import CRITICAL, WARNING

if TYPE_CHECKING:
    from prometheus_client import Metric

_MAX_HEADER_LINE, _MAX_HEADER_LINES = 8192, 100


class Measure(NamedTuple):
    name: str  # one that ends in _total is a counter
    meaning: str
    read: Callable[[Json], float | None]


def _at(section: str, name: str) -> Callable[[Json], float | None]:
    return lambda report: None if report[section] is None else report[section].get(name, 0)


def _problems(severity: str) -> Callable[[Json], float]:
    return lambda status: sum(problem["severity"] == severity for problem in status["problems"])


DAEMON_MEASURES = [
    Measure("uptime_seconds", "Time since the daemon started.", itemgetter("uptime_s")),
    Measure("critical_problems", "Faults that stop lookups; see acmctl status.", _problems(CRITICAL)),
    Measure("warnings", "Things that the daemon goes without; see acmctl status.", _problems(WARNING)),
    Measure("clients", "Connected ACM clients.", _at("clients", "connected")),
    Measure("clients_refused_total", "Clients turned away for want of descriptors.", _at("clients", "refused")),
    Measure("clients_dropped_total", "Clients dropped for a malformed request.", _at("clients", "dropped")),
    Measure(
        "unrouted_requests_total", "Requests that were invalid or for no InfiniBand port.", _at("requests", "unrouted")
    ),
    Measure("lookups_pending", "Lookups under way.", _at("requests", "pending")),
    Measure("lookups_shed_total", "Lookups refused because a limit was reached.", _at("requests", "shed")),
    Measure("kernel_answered_total", "Kernel requests that got an answer.", _at("kernel", "answered")),
    Measure("kernel_refused_total", "Kernel requests sent on to the SA.", _at("kernel", "refused")),
    Measure("kernel_overflows_total", "Times that kernel requests were lost.", _at("kernel", "overflows")),
]
PORT_MEASURES = [
    Measure("port_up", "Whether the port is active and served.", lambda port: port["state"] == "active"),
    Measure("sa_up", "Whether the SA answers.", lambda port: port["sa"] and port["sa"]["state"] != "silent"),
    Measure("sa_latency_seconds", "The SA's smoothed response time.", _at("sa", "latency_s")),
    Measure("sa_window", "How many SA requests may be in flight.", _at("sa", "window")),
    Measure("cached_paths", "Paths in the cache.", itemgetter("paths")),
    Measure("hits_total", "Requests answered at once.", _at("requests", "hits")),
    Measure("misses_total", "Requests that waited or were refused.", _at("requests", "others")),
    Measure("no_data_total", "Requests refused because there was no path to give.", _at("requests", "no_data")),
    Measure("errors_total", "Requests that failed otherwise, as by a timeout.", _at("requests", "errors")),
    Measure("address_queries_total", "Multicast and ATS address queries.", _at("requests", "address_queries")),
    Measure("sa_requests_total", "Requests sent to the SA, repeats included.", _at("sa_counters", "requests")),
    Measure("sa_resends_total", "SA requests sent again for want of a reply.", _at("sa_counters", "resends")),
    Measure("sa_timeouts_total", "SA requests given up.", _at("sa_counters", "timeouts")),
    Measure("sa_busy_total", "BUSY replies from the SA.", _at("sa_counters", "busy")),
    Measure("tables_total", "Path tables asked for.", _at("sa_counters", "tables")),
    Measure("table_failures_total", "Path tables refused, ignored or cut short.", _at("sa_counters", "table_failures")),
    Measure("rechecks_total", "Cached paths put to the SA again.", _at("sa_counters", "rechecks")),
    Measure("path_changes_total", "Cached paths that the SA contradicted.", _at("sa_counters", "changes")),
]


class _Snapshot(NamedTuple):
    status: Json

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        info = GaugeMetricFamily("acmd_info", "The daemon's version.", labels=["version"])
        info.add_metric([self.status["version"]], 1)
        yield info
        ports = [port for port in self.status["ports"] if port["state"] != "ethernet"]
        for measures, labels, reports in (
            (DAEMON_MEASURES, [], [self.status]),
            (PORT_MEASURES, ["device", "port"], ports),
        ):
            for name, meaning, read in measures:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"acmd_{name}", meaning, labels=labels)
                for report in reports:
                    if (value := read(report)) is not None:
                        family.add_metric([str(report[label]) for label in labels], value)
                yield family


def render_metrics(status: Json) -> bytes:
    from prometheus_client import generate_latest  # 3 MiB, so only for those who ask

    return generate_latest(_Snapshot(status))


def _response(status: str, body: bytes = b"") -> bytes:
    headers = (
        f"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {len(body)}\r\nConnection: close"
    )
    return f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n".encode() + body


async def serve_metrics(listener: socket.socket, reporter: Reporter) -> None:
    async def scrape(stream: LineStream) -> None:
        request = (await stream.read_line()).replace(b"?", b" ").split()
        for _ in range(_MAX_HEADER_LINES):
            if not (await stream.read_line()).strip():
                break
        found = request[:2] == [b"GET", b"/metrics"]
        await stream.send(
            _response("200 OK", render_metrics(reporter.status())) if found else _response("404 Not Found")
        )

    await serve_lines(listener, _MAX_HEADER_LINE, scrape, _response("503 Service Unavailable"))
