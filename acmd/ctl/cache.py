"""The commands that act on the caches or compare their paths: slow, verify, flush and warm."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable

from acmd.ctl import units
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Batches, Daemon, refuse_misspelt
from acmd.ctl.listing import where
from acmd.ctl.names import Names, with_name
from acmd.ctl.output import BAD, GOOD, Block, Styled, Table, complain, progress, show, show_either, show_json
from acmd.ctl.rails import port_list
from acmd.wire.control.entries import (
    Difference,
    Flush,
    Flushed,
    ListSlow,
    PathEntry,
    SlowPeer,
    Verify,
    Warm,
)

_MOST_SLOW_PEERS_NAMED = 1024  # switches look slow too, and only the SA can tell them from nodes


def _names_for(daemon: Daemon, entries: Iterable[PathEntry], arguments: Namespace) -> Names:
    gids = (entry.path.dgid for entry in entries)
    return Names.for_output(daemon, gids, as_json=arguments.json)


def _as_json(entry: PathEntry, names: Names) -> object:
    return {**vars(entry), "name": names.of(entry.path.dgid)}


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
    place = where(difference, names.of(difference.path.dgid))
    return [*place, difference.origin.value, units.route(difference.path), actual]


def flush(daemon: Daemon, arguments: Namespace) -> int:
    batches = Batches(arguments.dest)
    results = [daemon.call(Flush(dests), timeout_s=LOOKUP_TIMEOUT_S) for dests in batches.each]
    unknown = batches.misspelt(results)
    flushed = Flushed(sum(each.paths for each in results), sum(each.addresses for each in results), unknown)
    if flushed.paths or flushed.addresses or not unknown:
        show_either(arguments.json, flushed, f"Flushed {flushed.paths} path(s) and {flushed.addresses} address(es).")
    refuse_misspelt(unknown)
    return 0


def warm(daemon: Daemon, arguments: Namespace) -> int:
    with progress("Fetching tables") as advance:
        tables = daemon.call(Warm(), timeout_s=LOOKUP_TIMEOUT_S, on_progress=advance)
    places = [(f"{units.port(table)} partition {units.pkey(table.pkey)}", table.paths) for table in tables]
    show_either(arguments.json, tables, *(f"{place}: {count} paths loaded" for place, count in places if count))
    for place in (failed := [place for place, count in places if not count]):
        complain(f"{place}: the SA gave no table, so paths will be asked for singly; see acmctl status")
    return bool(failed)
