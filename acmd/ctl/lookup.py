"""resolve and explain."""

from __future__ import annotations

import socket
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from acmd.ctl import units
from acmd.ctl.connection import Daemon
from acmd.ctl.output import BAD, GOOD, Block, Styled, Table, complain, progress, show, show_json
from acmd.ctl.units import Json
from acmd.wire.control import USAGE, ControlError

LOOKUP_PATIENCE_S = 120.0  # the daemon has its own, shorter, bound
_AT_ONCE = 8
_ORIGINS = {
    "own": "this node's own address",
    "hosts": "hosts file",
    "neighbour": "ARP or ND",
    "multicast": "ACM multicast",
    "ats": "SA service record",
    "sa": "SA query",
    "table": "SA table",
    "preload": "route preload",
    "loopback": "built locally",
}


def readings(dest: str) -> Iterator[str]:
    """A host name stands for its IP addresses, and is an ACM name too."""
    if ":" not in dest and not dest.replace(".", "").isdigit():
        with suppress(OSError, ValueError):
            yield from [f"ip:{info[4][0]}" for info in socket.getaddrinfo(dest, None, type=socket.SOCK_DGRAM)]
    yield dest


def _look_up(daemon: Daemon, arguments: Namespace, dest: str) -> Json:
    options = {name: getattr(arguments, name) for name in ("source", "pkey", "service_id", "no_cache")}
    for reading in readings(dest):
        report: Json = daemon.call("resolve", patience_s=LOOKUP_PATIENCE_S, dest=reading, **options)
        if report["address"] or (report["endpoint"] and not arguments.source):
            break  # otherwise that address is not on InfiniBand
    return report | {"dest": dest, "resolved_as": reading}


def _look_up_all(daemon: Daemon, arguments: Namespace, dests: list[str]) -> list[Json]:
    if len(dests) == 1:
        return [_look_up(daemon, arguments, dests[0])]
    from concurrent.futures import ThreadPoolExecutor

    reports = []
    with ThreadPoolExecutor(_AT_ONCE) as pool, progress("Resolving") as advance:
        for report in pool.map(lambda dest: _look_up(daemon, arguments, dest), dests):
            reports.append(report)
            advance(len(reports), len(dests))
    return reports


def _path_row(report: Json) -> list[object]:
    path = report["path"]
    ends = [report["dest"], units.port(report["endpoint"]), path["dgid"], path["dlid"], units.pkey(path["pkey"])]
    return [*ends, path["sl"], path["mtu_bytes"], units.rate(path["rate_gbps"]), "hit" if report["cached"] else "miss"]


def resolve(daemon: Daemon, arguments: Namespace) -> int:
    form = "json" if arguments.json else arguments.format
    if form == "route" and sys.stdout.isatty():
        raise ControlError(USAGE, "--format route writes binary data; send it to a file or a pipe")
    reports = _look_up_all(daemon, arguments, [dest for names in arguments.dest for dest in names])
    found, failed = [r for r in reports if r["path"]], [r for r in reports if r["error"]]
    if form == "json":
        show_json(reports)
        return bool(failed)
    if form == "route" and not failed:  # with one missing, the rest could not be told apart
        from acmd.wire.kernel import path_data

        sys.stdout.buffer.write(b"".join(path_data(bytes.fromhex(report["path"]["record"])) for report in found))
    elif form == "table" and found:
        show(Table(["DEST", "PORT", "GID", "LID", "PKEY", "SL", "MTU", "RATE", "CACHE"], list(map(_path_row, found))))
    for report in failed:
        complain(f"{report['dest']}: {report['error']['reason']}")
    return bool(failed)


def _step(name: str, result: str, found: Json) -> list[object]:
    origin = _ORIGINS.get(found["origin"], found["origin"])
    return [Styled(name, GOOD), result, origin, units.duration(found["age_s"]), units.duration(found["took_s"])]


def explain(daemon: Daemon, arguments: Namespace) -> int:
    report = _look_up(daemon, arguments, arguments.dest)
    endpoint, address, path, error = (report[name] for name in ("endpoint", "address", "path", "error"))
    if arguments.json:
        show_json(report)
        return bool(error)
    rows: list[list[object]] = []
    if endpoint:
        place = f"{units.port(endpoint)}, partition {units.pkey(endpoint['pkey'])}, LID {endpoint['lid']}"
        chosen_by = (
            f"source {endpoint['source']}" if endpoint["source"] else "given" if arguments.source else "first fit"
        )
        rows.append([Styled("endpoint", GOOD), place, chosen_by, None, None])
    if address:
        rows.append(_step("address", f"GID {address['gid']}", address))
    if path:
        rows.append(_step("path", units.route(path), path))
    verdict: list[Block] = []
    if error:
        cause, _, advice = error["reason"].partition("; ")
        rows.append([Styled(error["step"], BAD), Styled("failed", BAD), None, None, units.duration(error["took_s"])])
        verdict = ["", Styled(f"The {error['step']} step failed: {cause}.", BAD), *[f"Next: {advice}."] * bool(advice)]
    reading = report["resolved_as"].removeprefix("ip:")
    title = Styled(report["dest"] + (f" ({reading})" if report["resolved_as"] != report["dest"] else ""), "bold")
    show(title, Table(["STEP", "RESULT", "FROM", "AGE", "TOOK"], rows), *verdict)
    return bool(error)
