"""cache and verify: what the daemon holds, and whether the SA agrees."""

from __future__ import annotations

from argparse import Namespace

from acmd.ctl import units
from acmd.ctl.connection import Daemon
from acmd.ctl.lookup import LOOKUP_PATIENCE_S, readings
from acmd.ctl.output import BAD, GOOD, Block, Styled, Table, progress, show, show_json
from acmd.ctl.units import Json


def _where(entry: Json) -> list[object]:
    service = f" service {entry['service_id']:#x}" if entry.get("service_id") else ""
    return [entry["dest"] + service, units.port(entry), units.pkey(entry["pkey"])]


def _address_row(entry: Json) -> list[object]:
    return [*_where(entry), entry["gid"], entry["origin"], units.duration(entry["age_s"])]


def _path_row(entry: Json) -> list[object]:
    path = entry["path"]
    route = [path["dlid"], path["sl"], path["mtu_bytes"], units.rate(path["rate_gbps"])]
    return [*_where(entry), *route, entry["origin"], units.duration(entry["age_s"]), entry["uses"]]


def cache(daemon: Daemon, arguments: Namespace) -> int:
    entries: list[Json] = []
    filters = {name: getattr(arguments, name) for name in ("kind", "device", "pkey", "origin")}
    for dest in readings(arguments.dest) if arguments.dest else [None]:
        if not entries:
            daemon.call("cache", on_item=entries.append, dest=dest, **filters)
    if arguments.json:
        show_json(entries)
        return 0
    addresses = [_address_row(entry) for entry in entries if entry["kind"] == "address"]
    paths = [_path_row(entry) for entry in entries if entry["kind"] == "path"]
    blocks: list[Block] = []
    if addresses:
        blocks += [Table(["ADDRESS", "PORT", "PKEY", "GID", "ORIGIN", "AGE"], addresses), ""]
    if paths:
        blocks += [Table(["PATH TO", "PORT", "PKEY", "LID", "SL", "MTU", "RATE", "ORIGIN", "AGE", "USES"], paths), ""]
    show(*blocks, f"{len(addresses)} address(es), {len(paths)} path(s)")
    return 0


def verify(daemon: Daemon, arguments: Namespace) -> int:
    differences: list[Json] = []
    with progress("Verifying") as advance:
        result = daemon.call("verify", patience_s=LOOKUP_PATIENCE_S, on_item=differences.append, on_progress=advance)
    if arguments.json:
        show_json({"checked": result["checked"], "differences": differences})
    elif differences:
        rows = [
            [*_where(each), units.route(each["path"]), units.route(each["sa_path"]) if each["sa_path"] else "no path"]
            for each in differences
        ]
        summary = f"{len(rows)} of {result['checked']} cached path(s) differed from the SA's, and have been put right."
        show(Table(["PATH TO", "PORT", "PKEY", "CACHED", "SA"], rows), "", Styled(summary, BAD))
    else:
        show(Styled(f"All {result['checked']} cached path(s) agree with the SA.", GOOD))
    return bool(differences)
