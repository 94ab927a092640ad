"""flush, warm, reload and log-level: the commands that change something."""

from __future__ import annotations

from argparse import Namespace

from acmd.ctl import units
from acmd.ctl.arguments import LOG_LEVELS
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon
from acmd.ctl.destinations import in_batches
from acmd.ctl.output import complain, progress, show, show_json
from acmd.wire.control.entries import Flush, Flushed, Warm
from acmd.wire.control.settings import Reload, SetLogLevel
from acmd.wire.control.status import GetStatus


def _report(arguments: Namespace, result: object, *lines: str) -> None:
    if arguments.json:
        show_json(result)
    else:
        show(*lines)


def flush(daemon: Daemon, arguments: Namespace) -> int:
    results = [daemon.call(Flush(dests), timeout_s=LOOKUP_TIMEOUT_S) for dests in in_batches(arguments.dest)]
    flushed = Flushed(sum(each.paths for each in results), sum(each.addresses for each in results))
    _report(arguments, flushed, f"Flushed {flushed.paths} path(s) and {flushed.addresses} address(es).")
    return 0


def warm(daemon: Daemon, arguments: Namespace) -> int:
    with progress("Fetching tables") as advance:
        tables = daemon.call(Warm(), timeout_s=LOOKUP_TIMEOUT_S, on_progress=advance)
    places = [(f"{units.port(table)} partition {units.pkey(table.pkey)}", table.paths) for table in tables]
    _report(arguments, tables, *(f"{place}: {count} paths loaded" for place, count in places if count))
    for place in (failed := [place for place, count in places if not count]):
        complain(f"{place}: the SA gave no table, so paths will be asked for singly; see acmctl status")
    return bool(failed)


def reload(daemon: Daemon, arguments: Namespace) -> int:
    result = daemon.call(Reload(), timeout_s=LOOKUP_TIMEOUT_S)
    for problem in result.problems:
        complain(problem)
    _report(arguments, result, f"Reloaded, with {len(result.problems)} problem(s).")
    return result.bad_lines > 0


def log_level(daemon: Daemon, arguments: Namespace) -> int:
    if arguments.level is None:
        level = daemon.call(GetStatus()).log_level
    else:
        level = daemon.call(SetLogLevel(LOG_LEVELS[arguments.level])).level
    _report(arguments, {"level": level}, f"The log level is {level}.")
    return 0
