"""top: rates from the difference between two reports, shown afresh until q is pressed.

The field names of the rates are the keys of `top --json`: add, but never rename.
"""

from __future__ import annotations

import itertools
import os
import select
import sys
import termios
import time
import tty
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from acmd.ctl import units
from acmd.ctl.connection import Daemon
from acmd.ctl.output import Block, Table, coloured, fitted, show, show_json
from acmd.ctl.status import headline, problem_lines, sa_state, state
from acmd.wire.control.diagnosis import MOST_PROCESSES, Activity, GetActivity, SaAccount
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
    # A process that was left out of a full list may have had as many requests as the last one on that list.
    unlisted = old.processes[MOST_PROCESSES - 1].requests if len(old.processes) >= MOST_PROCESSES else 0
    found = []
    for each in new.processes:
        grown = max(0, each.requests - before.get((each.pid, each.name), unlisted))
        found.append(ProcessRates(each.pid, each.name, each.requests, grown / seconds))
    return sorted(found, key=lambda each: (-each.requests_per_s, -each.requests))[:_MOST_SHOWN]


def _account_rates(old: Activity, new: Activity, seconds: float) -> list[AccountRates]:
    """Accounts with equal rates keep the daemon's order, which is by their requests in the last minute or so."""
    before = {(each.command, each.uid, each.job): each.requests for each in old.sa_accounts}
    found = []
    for each in new.sa_accounts:
        grown = max(0, each.requests - before.get((each.command, each.uid, each.job), 0))
        found.append(AccountRates(**vars(each), requests_per_s=grown / seconds))
    return sorted(found, key=lambda each: -each.requests_per_s)[:_MOST_SHOWN]


def _port_row(port: PortRates) -> list[object]:
    figures = [f"{rate:,.0f}" for rate in (port.hits_per_s, port.misses_per_s, port.sa_requests_per_s)]
    health = [sa_state(sa), units.duration(sa.latency_s), sa.window] if (sa := port.sa) else [None] * 3
    return [units.port(port), state(port.state.value), *figures, *health, port.paths]


def _account_row(account: AccountRates) -> list[object]:
    figures = [f"{account.requests_per_s:,.0f}", f"{account.requests:,}"]
    return [account.command, account.user or account.uid, account.job, *figures]


def _blocks(earlier: Activity, later: Activity) -> list[Block]:
    view = rates(earlier, later)
    hits = units.share(view.hits_per_s, view.total_per_s) or "no"
    headings = ["PORT", "STATE", "HITS/S", "MISSES/S", "SA REQ/S", "SA", "LATENCY", "WINDOW", "PATHS"]
    processes = [[p.pid or None, p.name, f"{p.requests_per_s:,.0f}", f"{p.requests:,}"] for p in view.processes]
    return [
        headline(later.status),
        f"{view.total_per_s:,.0f} requests/s ({view.kernel_per_s:,.0f} from the kernel), {hits} hits, "
        f"{view.failed_per_s:,.0f} failed/s, {view.clients} client(s)",
        *problem_lines(later.status),
        "",
        Table(headings, [_port_row(port) for port in view.ports]),
        "",
        Table(["COMMAND", "USER", "JOB", "SA REQ/S", "SA REQUESTS"], [_account_row(each) for each in view.sa_accounts]),
        "",
        Table(["PID", "PROCESS", "REQUESTS/S", "REQUESTS"], processes),
    ]


def _pairs(daemon: Daemon, old: Activity, pause: Callable[[], bool]) -> Iterator[tuple[Activity, Activity]]:
    while pause():
        new = daemon.call_across_restart(GetActivity())
        yield old, new
        old = new


def _show_live(pairs: Iterator[tuple[Activity, Activity]], first: Activity, *, whole_screen: bool) -> None:
    from rich.live import Live

    with Live(screen=whole_screen, auto_refresh=False) as screen:
        for pair in itertools.chain([(first, first)], pairs):
            screen.update(coloured(fitted(*_blocks(*pair))), refresh=True)


def top(daemon: Daemon, arguments: Namespace) -> int:
    first = daemon.call(GetActivity())
    count = None if sys.stdout.isatty() else 1
    if arguments.count is not None:
        count = min(max(1, arguments.count), sys.maxsize)
    with _pauses() as pause:
        pairs = itertools.islice(_pairs(daemon, first, lambda: pause(arguments.interval)), count)
        if arguments.json:
            for pair in pairs:
                show_json(rates(*pair), indent=None)
        elif sys.stdout.isatty():
            _show_live(pairs, first, whole_screen=count is None)
        else:
            for pair in pairs:
                show(*_blocks(*pair), "")
    return 0


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return True


def _sleep_until_q(seconds: float) -> bool:
    end = time.monotonic() + seconds
    while select.select([sys.stdin], [], [], max(0, end - time.monotonic()))[0]:
        keys = os.read(sys.stdin.fileno(), 64)
        if not keys or b"q" in keys.lower():
            return False
    return True


def _has_keyboard() -> bool:
    """Keys are read only in the foreground: a background job would be stopped, and a pager wants the keys itself."""
    try:
        return sys.stdout.isatty() and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def _pauses() -> Iterator[Callable[[float], bool]]:
    """Yields a sleep that ends early, and returns False, when q is pressed."""
    if not _has_keyboard():
        yield _sleep
        return
    modes = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        yield _sleep_until_q
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, modes)
