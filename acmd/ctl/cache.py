"""The commands about the caches: cache, slow, verify, flush and warm."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Sequence

from acmd.ctl import units
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon, in_batches
from acmd.ctl.names import Names, with_name
from acmd.ctl.output import BAD, GOOD, Block, Styled, Table, complain, progress, show, show_either, show_json
from acmd.ctl.rails import port_list
from acmd.wire.control.entries import (
    AddressEntry,
    CacheEntry,
    Difference,
    Flush,
    Flushed,
    ListCache,
    Listed,
    ListSlow,
    PathEntry,
    SlowPeer,
    Verify,
    Warm,
)
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.question import EPHEMERAL_PORTS, Origin

_MOST_SLOW_PEERS_NAMED = 1024  # switches look slow too, and only the SA can tell them from nodes


def _service(entry: CacheEntry) -> str:
    if not (isinstance(entry, PathEntry) and entry.service_id):
        return ""
    is_of_table = entry.origin in (Origin.TABLE, Origin.SHARED_TABLE)
    # A table that serves many TCP ports is kept under the service ID of the first of them.
    if is_of_table and entry.service_id & 0xFFFF == EPHEMERAL_PORTS.start:
        return f" service {entry.service_id:#x} and up"
    return f" service {entry.service_id:#x}"


def _where(entry: CacheEntry, name: str | None = None) -> list[object]:
    return [with_name(entry.dest, name) + _service(entry), units.port(entry), units.pkey(entry.pkey)]


def _names_for(daemon: Daemon, entries: Iterable[CacheEntry], arguments: Namespace) -> Names:
    gids = (entry.path.dgid for entry in entries if isinstance(entry, PathEntry))
    return Names.for_output(daemon, gids, as_json=arguments.json)


def _as_json(entry: CacheEntry, names: Names) -> object:
    return {**vars(entry), "name": names.of(entry.path.dgid)} if isinstance(entry, PathEntry) else entry


def _confirmed(entry: CacheEntry) -> str | None:
    by = entry.confirmed_by if isinstance(entry, PathEntry) else entry.origin
    return f"{by.value}, {units.duration(entry.age_s)}" if by and entry.age_s is not None else None


def _address_row(entry: AddressEntry) -> list[object]:
    return [*_where(entry), entry.gid, entry.origin.value, _confirmed(entry)]


def _path_row(entry: PathEntry, names: Names) -> list[object]:
    path = entry.path
    route = [path.dlid, path.sl, path.mtu_bytes, units.rate(path.rate_gbps)]
    return [*_where(entry, names.of(path.dgid)), *route, entry.origin.value, entry.uses, _confirmed(entry)]


def _identity(entry: CacheEntry) -> tuple[object, ...]:
    """Two batches of destinations may name the same entry."""
    found = entry.path if isinstance(entry, PathEntry) else entry.gid
    return *_where(entry), entry.origin, found


def _check_recognised(results: Sequence[Listed | Flushed], dests: list[str]) -> None:
    """An empty result would hide a misspelt name."""
    if not any(result.recognised for result in results):
        cause = f"{dests[0]!r} is neither a host name nor a name that acmd has cached"
        raise ControlError(Refusal.USAGE, cause, "give an address, a GID or lid:N, or all")


def cache(daemon: Daemon, arguments: Namespace) -> int:
    received: list[CacheEntry] = []
    origin = Origin(arguments.origin.replace("-", " ")) if arguments.origin else None
    filters = arguments.kind, arguments.device, arguments.pkey, origin
    results = [daemon.call(ListCache(dests, *filters), on_item=received.append) for dests in in_batches(arguments.dest)]
    _check_recognised(results, arguments.dest)
    entries = list({_identity(entry): entry for entry in received}.values())
    names = _names_for(daemon, entries, arguments)
    if arguments.json:
        show_json([_as_json(entry, names) for entry in entries])
        return 0
    addresses = [_address_row(entry) for entry in entries if entry.kind == "address"]
    paths = [_path_row(entry, names) for entry in entries if entry.kind == "path"]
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


def slow(daemon: Daemon, arguments: Namespace) -> int:
    found: list[SlowPeer] = []
    compared = daemon.call(ListSlow(), on_item=found.append)
    names = Names(daemon, (peer.path.dgid for peer in found), ask_sa_for=_MOST_SLOW_PEERS_NAMED)
    found = [peer for peer in found if not names.is_switch(peer.path.dgid)]
    if arguments.json:
        peers = [_as_json(peer, names) for peer in found]
        show_json({"compared": compared.peers, "oldest_s": compared.oldest_s, "slow": peers})
        return 0
    rows = [_slow_row(peer, names) for peer in found]
    table: list[Block] = [Table(["PEER", "PORT", "LID", "RATE", "MOST PEERS"], rows), ""] if rows else []
    count = len({peer.path.dgid for peer in found})
    age = f", by rates up to {units.duration(compared.oldest_s)} old" if compared.peers else ""
    summary = f"{count} of {compared.peers} cached peer(s) are slower than most{age}."
    show(*table, f"{summary} acmctl warm reads the whole subnet afresh.")
    return 0


def _slow_row(peer: SlowPeer, names: Names) -> list[object]:
    path = peer.path
    rates = map(units.rate, (path.rate_gbps, peer.usual_gbps))
    return [with_name(path.dgid, names.of(path.dgid)), port_list(peer.ports), path.dlid, *rates]


def verify(daemon: Daemon, arguments: Namespace) -> int:
    differences: list[Difference] = []
    with progress("Verifying") as advance:
        result = daemon.call(Verify(), timeout_s=LOOKUP_TIMEOUT_S, on_item=differences.append, on_progress=advance)
    names = _names_for(daemon, differences, arguments)
    if arguments.json:
        shown = [_as_json(each, names) for each in differences]
        show_json({"checked": result.checked, "unchecked": result.unchecked, "differences": shown})
        return bool(differences)
    if differences:
        rows = [_difference_row(each, names) for each in differences]
        summary = f"{len(rows)} of {result.checked} cached path(s) differed from the SA's, and have been put right."
        show(Table(["PATH TO", "PORT", "PKEY", "ORIGIN", "CACHED", "SA"], rows), "", Styled(summary, BAD))
    else:
        show(
            Styled(
                f"All {result.checked} {'sampled' if result.unchecked else 'cached'} path(s) agree with the SA.", GOOD
            )
        )
    if result.unchecked:
        show(f"{result.unchecked} more were left out, since only root may verify them all.")
    return bool(differences)


def _difference_row(difference: Difference, names: Names) -> list[object]:
    actual = units.route(difference.sa_path) if difference.sa_path else "no path"
    where = _where(difference, names.of(difference.path.dgid))
    return [*where, difference.origin.value, units.route(difference.path), actual]


def flush(daemon: Daemon, arguments: Namespace) -> int:
    results = [daemon.call(Flush(dests), timeout_s=LOOKUP_TIMEOUT_S) for dests in in_batches(arguments.dest)]
    _check_recognised(results, arguments.dest)
    flushed = Flushed(sum(each.paths for each in results), sum(each.addresses for each in results))
    show_either(arguments.json, flushed, f"Flushed {flushed.paths} path(s) and {flushed.addresses} address(es).")
    return 0


def warm(daemon: Daemon, arguments: Namespace) -> int:
    with progress("Fetching tables") as advance:
        tables = daemon.call(Warm(), timeout_s=LOOKUP_TIMEOUT_S, on_progress=advance)
    places = [(f"{units.port(table)} partition {units.pkey(table.pkey)}", table.paths) for table in tables]
    show_either(arguments.json, tables, *(f"{place}: {count} paths loaded" for place, count in places if count))
    for place in (failed := [place for place, count in places if not count]):
        complain(f"{place}: the SA gave no table, so paths will be asked for singly; see acmctl status")
    return bool(failed)
