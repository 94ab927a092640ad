"""Rates, from the difference between one report and the next. Field names are the keys of `top --json`."""

from __future__ import annotations

from dataclasses import dataclass

from acmd.wire.control.activity import MOST_PROCESSES, Activity, SaAccount
from acmd.wire.control.status import PortReport, PortState, Problem, SaReport, StatusReport

_MOST_SHOWN = 10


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
class AccountRates(SaAccount):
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
    sa_accounts: list[AccountRates]


def rates(earlier: Activity, later: Activity) -> Rates:
    has_restarted = earlier.status.pid != later.status.pid or earlier.status.uptime_s > later.status.uptime_s
    if has_restarted:  # so the counters began again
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
        sa_accounts=_account_rates(earlier, later, seconds),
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
    before = {(each.pid, each.name): each.requests for each in old.processes}
    # One that a full list left out may have had as many requests as the last on it.
    unlisted = old.processes[MOST_PROCESSES - 1].requests if len(old.processes) >= MOST_PROCESSES else 0
    found = []
    for each in new.processes:
        grown = max(0, each.requests - before.get((each.pid, each.name), unlisted))
        found.append(ProcessRates(each.pid, each.name, each.requests, grown / seconds))
    return sorted(found, key=lambda each: (-each.requests_per_s, -each.requests))[:_MOST_SHOWN]


def _account_rates(old: Activity, new: Activity, seconds: float) -> list[AccountRates]:
    """Where rates are equal the daemon's order stands, which is by the last minute or so."""
    before = {(each.command, each.uid, each.job): each.requests for each in old.sa_accounts}
    found = []
    for each in new.sa_accounts:
        grown = max(0, each.requests - before.get((each.command, each.uid, each.job), 0))
        found.append(AccountRates(**vars(each), requests_per_s=grown / seconds))
    return sorted(found, key=lambda each: -each.requests_per_s)[:_MOST_SHOWN]
