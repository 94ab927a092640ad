"""resolve and explain."""

from __future__ import annotations

import sys
from argparse import Namespace
from dataclasses import replace

from acmd.ctl import units
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon
from acmd.ctl.destinations import for_each, readings
from acmd.ctl.layout import BAD, GOOD, STRONG, Block, Styled, Table
from acmd.ctl.output import complain, show, show_json
from acmd.wire.commands import Resolve
from acmd.wire.control import ControlError, Refusal
from acmd.wire.entries import ChosenEndpoint, FoundAddress, FoundPath, LookupReport
from acmd.wire.origins import Origin

_ORIGINS = {
    Origin.OWN: "this node's own address",
    Origin.HOSTS_FILE: "hosts file",
    Origin.NEIGHBOUR: "ARP or ND",
    Origin.MULTICAST: "ACM multicast",
    Origin.ATS: "SA service record",
    Origin.SA: "SA query",
    Origin.TABLE: "SA table",
    Origin.PRELOAD: "route preload",
    Origin.LOOPBACK: "built locally",
}


def _look_up(daemon: Daemon, arguments: Namespace, dest: str) -> LookupReport:
    for reading in readings(dest):
        command = Resolve(reading, arguments.source, arguments.pkey, arguments.service_id, arguments.no_cache)
        report = daemon.call(command, timeout_s=LOOKUP_TIMEOUT_S)
        if report.address or (report.endpoint and not arguments.source):
            break  # otherwise that address is not on InfiniBand
    return replace(report, dest=dest, resolved_as=reading)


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


def _step(name: str, result: str, found: FoundAddress | FoundPath) -> list[object]:
    origin = _ORIGINS.get(found.origin, found.origin.value)
    return [Styled(name, GOOD), result, origin, units.duration(found.age_s), units.duration(found.took_s)]


def _explanation(report: LookupReport, *, source_given: bool) -> list[Block]:
    rows: list[list[object]] = []
    if endpoint := report.endpoint:
        place = f"{units.port(endpoint)}, partition {units.pkey(endpoint.pkey)}, LID {endpoint.lid}"
        chosen_by = "given" if source_given else "first fit"
        if endpoint.source:
            chosen_by = f"source {endpoint.source}"
        rows.append([Styled("endpoint", GOOD), place, chosen_by, None, None])
    if report.address:
        rows.append(_step("address", f"GID {report.address.gid}", report.address))
    if report.path:
        rows.append(_step("path", units.route(report.path), report.path))
    verdict: list[Block] = []
    if error := report.error:
        cause, _, advice = error.reason.partition("; ")
        rows.append([Styled(error.step.value, BAD), Styled("failed", BAD), None, None, units.duration(error.took_s)])
        verdict = ["", Styled(f"The {error.step.value} step failed: {cause}.", BAD)]
        if advice:
            verdict.append(f"Next: {advice}.")
    title = report.dest
    if report.resolved_as != report.dest:
        title += f" ({report.resolved_as.removeprefix('ip:')})"
    return [Styled(title, STRONG), Table(["STEP", "RESULT", "FROM", "AGE", "TOOK"], rows), *verdict]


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
