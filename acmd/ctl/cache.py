"""cache and verify: what the daemon holds, and whether the SA agrees."""

from __future__ import annotations

from argparse import Namespace

from acmd.ctl import units
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon
from acmd.ctl.destinations import in_batches
from acmd.ctl.layout import BAD, GOOD, Block, Styled, Table
from acmd.ctl.output import progress, show, show_json
from acmd.wire.control.entries import AddressEntry, CacheEntry, Difference, ListCache, PathEntry, Verify
from acmd.wire.question import Origin


def _where(entry: CacheEntry) -> list[object]:
    service = f" service {entry.service_id:#x}" if isinstance(entry, PathEntry) and entry.service_id else ""
    return [entry.dest + service, units.port(entry), units.pkey(entry.pkey)]


def _confirmed(entry: CacheEntry) -> str | None:
    by = entry.confirmed_by if isinstance(entry, PathEntry) else entry.origin
    return f"{by.value}, {units.duration(entry.age_s)}" if by and entry.age_s is not None else None


def _address_row(entry: AddressEntry) -> list[object]:
    return [*_where(entry), entry.gid, entry.origin.value, _confirmed(entry)]


def _path_row(entry: PathEntry) -> list[object]:
    path = entry.path
    route = [path.dlid, path.sl, path.mtu_bytes, units.rate(path.rate_gbps)]
    return [*_where(entry), *route, entry.origin.value, entry.uses, _confirmed(entry)]


def _identity(entry: CacheEntry) -> tuple[object, ...]:
    """Two batches of destinations may name the same entry."""
    found = entry.path if isinstance(entry, PathEntry) else entry.gid
    return *_where(entry), entry.origin, found


def cache(daemon: Daemon, arguments: Namespace) -> int:
    received: list[CacheEntry] = []
    origin = Origin(arguments.origin) if arguments.origin else None
    for dests in in_batches(arguments.dest):
        daemon.call(ListCache(dests, arguments.kind, arguments.device, arguments.pkey, origin), on_item=received.append)
    entries = list({_identity(entry): entry for entry in received}.values())
    if arguments.json:
        show_json(entries)
        return 0
    addresses = [_address_row(entry) for entry in entries if entry.kind == "address"]
    paths = [_path_row(entry) for entry in entries if entry.kind == "path"]
    blocks: list[Block] = []
    if addresses:
        blocks += [Table(["ADDRESS", "PORT", "PKEY", "GID", "ORIGIN", "CONFIRMED"], addresses), ""]
    if paths:
        blocks += [
            Table(["PATH TO", "PORT", "PKEY", "LID", "SL", "MTU", "RATE", "ORIGIN", "USES", "CONFIRMED"], paths),
            "",
        ]
    show(*blocks, f"{len(addresses)} address(es), {len(paths)} path(s)")
    return 0


def verify(daemon: Daemon, arguments: Namespace) -> int:
    differences: list[Difference] = []
    with progress("Verifying") as advance:
        result = daemon.call(Verify(), timeout_s=LOOKUP_TIMEOUT_S, on_item=differences.append, on_progress=advance)
    if arguments.json:
        show_json({"checked": result.checked, "differences": differences})
    elif differences:
        rows = [
            [*_where(each), units.route(each.path), units.route(each.sa_path) if each.sa_path else "no path"]
            for each in differences
        ]
        summary = f"{len(rows)} of {result.checked} cached path(s) differed from the SA's, and have been put right."
        show(Table(["PATH TO", "PORT", "PKEY", "CACHED", "SA"], rows), "", Styled(summary, BAD))
    else:
        show(Styled(f"All {result.checked} cached path(s) agree with the SA.", GOOD))
    return bool(differences)
