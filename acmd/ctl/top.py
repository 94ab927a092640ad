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
from acmd.ctl.status import headline, problem_lines, state
from acmd.ctl.units import Json

_PROCESSES_SHOWN = 10


def rates(old: Json, new: Json) -> Json:
    if old["pid"] != new["pid"]:  # restarted, so the counters began again
        old = new
    seconds = new["uptime_s"] - old["uptime_s"] or 1

    def per_s(before: Json, after: Json, section: str, name: str) -> float:
        return float((after[section] or {}).get(name, 0) - (before[section] or {}).get(name, 0)) / seconds

    old_ports = {units.port(port): port for port in old["ports"]}
    ports = []
    for port in new["ports"]:
        before = old_ports.get(units.port(port), port)
        ports.append(
            {name: port[name] for name in ("device", "port", "state", "sa", "paths")}
            | {"hits_per_s": per_s(before, port, "requests", "hits")}
            | {"misses_per_s": per_s(before, port, "requests", "others")}
            | {"sa_requests_per_s": per_s(before, port, "sa_counters", "requests")}
        )
    asked = {process["pid"]: process["requests"] for process in old["processes"]}
    processes = [
        p | {"requests_per_s": max(0, p["requests"] - asked.get(p["pid"], 0)) / seconds} for p in new["processes"]
    ]
    return {
        **{name: new[name] for name in ("version", "pid", "simulated", "uptime_s", "problems")},
        **{f"{name}_per_s": per_s(old, new, "requests", name) for name in ("total", "hits", "failed")},
        "kernel_per_s": per_s(old, new, "kernel", "answered") + per_s(old, new, "kernel", "refused"),
        "clients": new["clients"]["connected"],
        "ports": ports,
        "processes": sorted(processes, key=lambda p: (-p["requests_per_s"], -p["requests"]))[:_PROCESSES_SHOWN],
    }


def _port_row(port: Json) -> list[object]:
    figures = [f"{port[f'{name}_per_s']:,.0f}" for name in ("hits", "misses", "sa_requests")]
    health = [state(sa["state"]), units.duration(sa["latency_s"]), sa["window"]] if (sa := port["sa"]) else [None] * 3
    return [units.port(port), state(port["state"]), *figures, *health, port["paths"]]


def _blocks(view: Json) -> list[Block]:
    hits = units.share(view["hits_per_s"], view["total_per_s"]) or "no"
    headings = ["PORT", "STATE", "HITS/S", "MISSES/S", "SA REQ/S", "SA", "LATENCY", "WINDOW", "PATHS"]
    processes = [
        [p["pid"] or None, p["name"], f"{p['requests_per_s']:,.0f}", f"{p['requests']:,}"] for p in view["processes"]
    ]
    return [
        headline(view),
        f"{view['total_per_s']:,.0f} requests/s ({view['kernel_per_s']:,.0f} from the kernel), {hits} hits, "
        f"{view['failed_per_s']:,.0f} failed/s, {view['clients']} client(s)",
        *problem_lines(view),
        "",
        Table(headings, [_port_row(port) for port in view["ports"]]),
        "",
        Table(["PID", "PROCESS", "REQUESTS/S", "REQUESTS"], processes),
    ]


def _views(daemon: Daemon, old: Json, interval_s: float) -> Iterator[Json]:
    while True:
        time.sleep(interval_s)
        new = daemon.call("status", processes=True)
        yield rates(old, new)
        old = new


def top(daemon: Daemon, arguments: Namespace) -> int:
    live, first = sys.stdout.isatty(), daemon.call("status", processes=True)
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
