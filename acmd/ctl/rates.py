"""Rates, from the difference between one report and the next. Field names are the keys of `top --json`."""

from __future__ import annotations

from dataclasses import dataclass

from acmd.wire.status import Activity, PortReport, PortState, Problem, SaReport, StatusReport

_PROCESSES_SHOWN = 10


@dataclass(frozen=True)
class PortRates:
    device: str
    port: int
    state: PortState
    sa: SaReport | None
    paths: int
    hits_per_s: float
    misses_per_s: float
    sa_requests_per_s: float


@dataclass(frozen=True)
class ProcessRates:
    pid: int
    name: str
    requests: int
    requests_per_s: float


@dataclass(frozen=True)
class Rates:
    version: str
    pid: int
    simulated: bool
    uptime_s: float
    problems: tuple[Problem, ...]
    total_per_s: float
    hits_per_s: float
    failed_per_s: float
    kernel_per_s: float
    clients: int
    ports: list[PortRates]
    processes: list[ProcessRates]


def rates(earlier: Activity, later: Activity) -> Rates:
    if earlier.status.pid != later.status.pid:  # restarted, so the counters began again
        earlier = later
    old = earlier.status
    new = later.status
    seconds = new.uptime_s - old.uptime_s or 1
    old_ports = {(port.device, port.port): port for port in old.ports}
    return Rates(
        version=new.version,
        pid=new.pid,
        simulated=new.simulated,
        uptime_s=new.uptime_s,
        problems=new.problems,
        total_per_s=(new.requests.total - old.requests.total) / seconds,
        hits_per_s=(new.requests.hits - old.requests.hits) / seconds,
        failed_per_s=(new.requests.failed - old.requests.failed) / seconds,
        kernel_per_s=(_kernel_requests(new) - _kernel_requests(old)) / seconds,
        clients=new.clients.connected,
        ports=[_port_rates(old_ports.get((port.device, port.port), port), port, seconds) for port in new.ports],
        processes=_process_rates(earlier, later, seconds),
    )


def _kernel_requests(status: StatusReport) -> int:
    return status.kernel.answered + status.kernel.refused if status.kernel else 0


def _port_rates(old: PortReport, new: PortReport, seconds: float) -> PortRates:
    return PortRates(
        device=new.device,
        port=new.port,
        state=new.state,
        sa=new.sa,
        paths=new.paths,
        hits_per_s=(new.requests.hits - old.requests.hits) / seconds,
        misses_per_s=(new.requests.others - old.requests.others) / seconds,
        sa_requests_per_s=(new.sa_counters.requests - old.sa_counters.requests) / seconds,
    )


def _process_rates(old: Activity, new: Activity, seconds: float) -> list[ProcessRates]:
    before = {each.pid: each.requests for each in old.processes}
    found = [
        ProcessRates(each.pid, each.name, each.requests, max(0, each.requests - before.get(each.pid, 0)) / seconds)
        for each in new.processes
    ]
    return sorted(found, key=lambda each: (-each.requests_per_s, -each.requests))[:_PROCESSES_SHOWN]
