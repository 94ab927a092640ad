"""top: rates, shown afresh until q is pressed."""

from __future__ import annotations

import itertools
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator

from acmd.ctl import units
from acmd.ctl.connection import Daemon
from acmd.ctl.keys import pauses
from acmd.ctl.layout import Block, Table
from acmd.ctl.output import coloured, fitted, show, show_json
from acmd.ctl.rates import AccountRates, PortRates, Rates, rates
from acmd.ctl.status import headline, problem_lines, state
from acmd.wire.control.activity import Activity, GetActivity


def _port_row(port: PortRates) -> list[object]:
    figures = [f"{rate:,.0f}" for rate in (port.hits_per_s, port.misses_per_s, port.sa_requests_per_s)]
    health = [state(sa.state), units.duration(sa.latency_s), sa.window] if (sa := port.sa) else [None] * 3
    return [units.port(port), state(port.state.value), *figures, *health, port.paths]


def _account_row(account: AccountRates) -> list[object]:
    figures = [f"{account.requests_per_s:,.0f}", f"{account.requests:,}"]
    return [account.command, account.user or account.uid, account.job, *figures]


def _blocks(view: Rates) -> list[Block]:
    hits = units.share(view.hits_per_s, view.total_per_s) or "no"
    headings = ["PORT", "STATE", "HITS/S", "MISSES/S", "SA REQ/S", "SA", "LATENCY", "WINDOW", "PATHS"]
    processes = [[p.pid or None, p.name, f"{p.requests_per_s:,.0f}", f"{p.requests:,}"] for p in view.processes]
    return [
        headline(view),
        f"{view.total_per_s:,.0f} requests/s ({view.kernel_per_s:,.0f} from the kernel), {hits} hits, "
        f"{view.failed_per_s:,.0f} failed/s, {view.clients} client(s)",
        *problem_lines(view),
        "",
        Table(headings, [_port_row(port) for port in view.ports]),
        "",
        Table(["COMMAND", "USER", "JOB", "SA REQ/S", "SA REQUESTS"], [_account_row(each) for each in view.sa_accounts]),
        "",
        Table(["PID", "PROCESS", "REQUESTS/S", "REQUESTS"], processes),
    ]


def _views(daemon: Daemon, old: Activity, pause: Callable[[], bool]) -> Iterator[Rates]:
    while pause():
        new = daemon.call_across_restart(GetActivity())
        yield rates(old, new)
        old = new


def _show_live(views: Iterator[Rates], first: Rates, *, whole_screen: bool) -> None:
    from rich.live import Live

    with Live(screen=whole_screen, auto_refresh=False) as screen:
        for view in itertools.chain([first], views):
            screen.update(coloured(fitted(*_blocks(view))), refresh=True)


def top(daemon: Daemon, arguments: Namespace) -> int:
    first = daemon.call(GetActivity())
    count = None if sys.stdout.isatty() else 1
    if arguments.count is not None:
        count = min(max(1, arguments.count), sys.maxsize)
    with pauses() as pause:
        views = itertools.islice(_views(daemon, first, lambda: pause(arguments.interval)), count)
        if arguments.json:
            for view in views:
                show_json(view, indent=None)
        elif sys.stdout.isatty():
            _show_live(views, rates(first, first), whole_screen=count is None)
        else:
            for view in views:
                show(*_blocks(view), "")
    return 0
