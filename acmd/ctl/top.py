"""top: rates, from the difference between one status and the next."""

from __future__ import annotations

import itertools
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from acmd.ctl import units
from acmd.ctl.connection import Daemon
from acmd.ctl.output import Block, Table, renderable, show, show_json
from acmd.ctl.rates import PortRates, Rates, rates
from acmd.ctl.status import headline, problem_lines, state
from acmd.wire.commands import GetActivity
from acmd.wire.status import Activity


def _port_row(port: PortRates) -> list[object]:
    figures = [f"{rate:,.0f}" for rate in (port.hits_per_s, port.misses_per_s, port.sa_requests_per_s)]
    health = [state(sa.state), units.duration(sa.latency_s), sa.window] if (sa := port.sa) else [None] * 3
    return [units.port(port), state(port.state.value), *figures, *health, port.paths]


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
        Table(["PID", "PROCESS", "REQUESTS/S", "REQUESTS"], processes),
    ]


def _views(daemon: Daemon, old: Activity, interval_s: float) -> Iterator[Rates]:
    while True:
        time.sleep(interval_s)
        new = daemon.call(GetActivity())
        yield rates(old, new)
        old = new


def top(daemon: Daemon, arguments: Namespace) -> int:
    live = sys.stdout.isatty()
    first = daemon.call(GetActivity())
    count = max(1, arguments.count) if arguments.count is not None else None if live else 1
    views = itertools.islice(_views(daemon, first, arguments.interval), count)
    if live and not arguments.json:
        from rich.live import Live

        with Live(renderable(*_blocks(rates(first, first))), screen=count is None, auto_refresh=False) as screen:
            screen.refresh()
            for view in views:
                screen.update(renderable(*_blocks(view)), refresh=True)
        return 0
    for view in views:
        if arguments.json:
            show_json(view, indent=None)
        else:
            show(*_blocks(view), "")
    return 0
