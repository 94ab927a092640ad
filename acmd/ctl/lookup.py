"""resolve and explain."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import replace

from acmd.ctl import units
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon
from acmd.ctl.destinations import for_each, readings
from acmd.ctl.layout import BAD, GOOD, QUIET, STRONG, Block, Styled, Table
from acmd.ctl.output import complain, show, show_json
from acmd.wire.control.entries import ChosenEndpoint, FailedStep, FoundAddress, FoundPath, LookupReport, Resolve
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.question import Origin

_JUST_NOW_S = 0.1
_ORIGINS = {
    Origin.OWN: "this node itself",
    Origin.HOSTS_FILE: "the hosts file",
    Origin.NEIGHBOUR: "ARP or ND",
    Origin.MULTICAST: "ACM multicast",
    Origin.ATS: "an SA service record",
    Origin.SA: "an SA query",
    Origin.TABLE: "an SA table",
    Origin.PRELOAD: "the route preload",
    Origin.LOOPBACK: "this node itself",
    Origin.MULTICAST_GROUP: "the multicast group",
    Origin.ECHO: "the peer's echo",
}


def _look_up(daemon: Daemon, arguments: Namespace, dest: str) -> LookupReport:
    suggest = arguments.command == "explain"
    for reading in readings(dest):
        command = Resolve(reading, arguments.source, arguments.pkey, arguments.service_id, arguments.no_cache, suggest)
        report = daemon.call(command, timeout_s=LOOKUP_TIMEOUT_S)
        if report.address or (report.endpoint and not arguments.source):
            break  # otherwise that address is not on InfiniBand
    return replace(report, dest=dest, resolved_as=reading)


def best_reading(daemon: Daemon, dest: str) -> str:
    """Of a host name: the first of its addresses that is on InfiniBand, or else the name itself."""
    *addresses, name = readings(dest)
    return next((each for each in addresses if daemon.call(Resolve(each), timeout_s=LOOKUP_TIMEOUT_S).endpoint), name)


def _look_up_all(daemon: Daemon, arguments: Namespace) -> list[LookupReport]:
    return for_each(arguments.dest, lambda dest: _look_up(daemon, arguments, dest), "Resolving")


def _path_row(report: LookupReport, endpoint: ChosenEndpoint, path: FoundPath) -> list[object]:
    ends = [report.dest, units.port(endpoint), path.dgid, path.dlid, units.pkey(path.pkey)]
    return [*ends, path.sl, path.mtu_bytes, units.rate(path.rate_gbps), "hit" if report.cached else "miss"]


def resolve(daemon: Daemon, arguments: Namespace) -> int:
    form = "json" if arguments.json else arguments.format
    if form == "route" and sys.stdout.isatty():
        raise ControlError(Refusal.USAGE, "--format route writes binary data; send it to a file or a pipe")
    reports = _look_up_all(daemon, arguments)
    found = [(each, each.endpoint, each.path) for each in reports if each.endpoint and each.path]
    failed = [f"{each.dest}: {each.error.reason}" for each in reports if each.error]
    if form == "json":
        show_json(reports)
        return bool(failed)
    if form == "route" and not failed:  # with one missing, the rest could not be told apart
        from acmd.wire.kernel import path_data

        sys.stdout.buffer.write(b"".join(path_data(bytes.fromhex(path.record)) for _, _, path in found))
    elif form == "table" and found:
        show(
            Table(
                ["DEST", "PORT", "GID", "LID", "PKEY", "SL", "MTU", "RATE", "CACHE"],
                [_path_row(*each) for each in found],
            )
        )
    for message in failed:
        complain(message)
    return bool(failed)


def _provenance(found: FoundAddress | FoundPath) -> str:
    origin = _ORIGINS[found.origin]
    by = _ORIGINS[found.confirmed_by] if isinstance(found, FoundPath) else origin
    if found.age_s is None or by == _ORIGINS[Origin.OWN]:
        return f"from {origin}"
    if found.took_s and by == origin and found.age_s < found.took_s + _JUST_NOW_S:  # the wait was for this very answer
        return f"from {origin}, just now"
    return f"cached from {origin}; confirmed by {by} {units.duration(found.age_s)} ago"


def _step(name: str, result: str, found: FoundAddress | FoundPath) -> list[list[object]]:
    took = units.duration(found.took_s) if found.took_s else None
    return [[Styled(name, GOOD), took, result], ["", "", Styled(_provenance(found), QUIET)]]


def _verdict(error: FailedStep, shared_pkey: int | None) -> list[Block]:
    cause, _, advice = error.reason.partition("; ")
    blocks: list[Block] = ["", Styled(f"The {error.step.value} step failed: {cause}.", BAD)]
    if advice:
        blocks.append(f"Next: {advice}.")
    if shared_pkey:
        pkey = units.pkey(shared_pkey)
        blocks.append(f"The two ports do share partition {pkey}: use the addresses in that one, or --pkey {pkey}.")
    return blocks


def _explanation(report: LookupReport, *, source_given: bool) -> list[Block]:
    rows: list[list[object]] = []
    if endpoint := report.endpoint:
        place = f"{units.port(endpoint)}, partition {units.pkey(endpoint.pkey)}, LID {endpoint.lid}"
        chosen_by = "as given" if source_given else "first fit"
        if endpoint.source:
            chosen_by = f"source {endpoint.source}"
        rows.append([Styled("endpoint", GOOD), None, f"{place} ({chosen_by})"])
    if report.address:
        rows += _step("address", f"GID {report.address.gid}", report.address)
    if report.path:
        rows += _step("path", units.route(report.path), report.path)
    if error := report.error:
        rows.append([Styled(error.step.value, BAD), units.duration(error.took_s), Styled("failed", BAD)])
    verdict = _verdict(error, report.shared_pkey) if error else []
    title = report.dest
    if report.resolved_as != report.dest:
        title += f" ({report.resolved_as.removeprefix('ip:')})"
    return [Styled(title, STRONG), Table(["STEP", "TOOK", "RESULT"], rows), *verdict]


def explain(daemon: Daemon, arguments: Namespace) -> int:
    reports = _look_up_all(daemon, arguments)
    if arguments.json:
        show_json(reports if len(reports) > 1 else reports[0])
    else:
        blocks: list[Block] = []
        for report in reports:
            blocks += ["", *_explanation(report, source_given=bool(arguments.source))]
        show(*blocks[1:])
    return any(report.error for report in reports)
