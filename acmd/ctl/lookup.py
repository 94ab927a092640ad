"""resolve, explain and ping. `explain` and `ping` look at each address of a host name, since each may be a rail."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TypeVar

from acmd.ctl import units
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon, for_each
from acmd.ctl.destinations import is_nameless, readings, service_of
from acmd.ctl.names import Names, with_name
from acmd.ctl.output import (
    BAD,
    DOUBTFUL,
    GOOD,
    QUIET,
    STRONG,
    Block,
    Styled,
    Table,
    complain,
    show,
    show_either,
    show_json,
)
from acmd.ctl.rails import SCREEN_ROWS, Alike, matrix
from acmd.wire.control.diagnosis import EchoReport, Ping, PingReport, only_on_ethernet
from acmd.wire.control.entries import ChosenEndpoint, FailedStep, FoundAddress, FoundPath, LookupReport, Resolve
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.ib import gid_text, parse_gid
from acmd.wire.question import Origin
from acmd.wire.text import Trouble

Report = TypeVar("Report", LookupReport, PingReport)

_NOT_INFINIBAND = "skipped, as this node does not route it over InfiniBand"
_JUST_NOW_S = 0.1
_ORIGINS = {
    Origin.OWN: "this node itself",
    Origin.HOSTS_FILE: "the hosts file",
    Origin.NEIGHBOUR: "ARP or ND",
    Origin.MULTICAST: "ACM multicast",
    Origin.ATS: "an SA service record",
    Origin.SA: "an SA query",
    Origin.TABLE: "an SA table",
    Origin.SHARED_TABLE: "a shared table",
    Origin.PRELOAD: "the route preload",
    Origin.LOOPBACK: "this node itself",
    Origin.MULTICAST_GROUP: "the multicast group",
    Origin.ECHO: "the peer's echo",
}


def _look_up(daemon: Daemon, arguments: Namespace, dest: str, reading: str) -> LookupReport:
    service_id = service_of(dest) if arguments.service_id is None else arguments.service_id
    suggest = arguments.command == "explain"
    command = Resolve(reading, arguments.source, arguments.pkey, service_id, arguments.no_cache, suggest)
    return replace(daemon.call(command, timeout_s=LOOKUP_TIMEOUT_S), dest=dest, resolved_as=reading)


def _first_address(daemon: Daemon, arguments: Namespace, dest: str) -> LookupReport:
    *addresses, name = readings(dest)
    passed_over = []
    for address in addresses:
        report = _look_up(daemon, arguments, dest, address)
        if report.address or (report.endpoint and not arguments.source):
            return report
        passed_over.append(report)  # That address is not on InfiniBand, or its port is down, or it is another rail's.
    return _as_acm_name(_look_up(daemon, arguments, dest, name), passed_over)


def _is_found(report: Report) -> bool:
    return bool(report.gid if isinstance(report, PingReport) else report.address)


def _as_acm_name(report: Report, of_addresses: list[Report]) -> Report:
    """If no peer has the name either, the cause is that for which the host's addresses failed."""
    if _is_found(report) or not of_addresses:
        return report
    if on_infiniband := [each for each in of_addresses if each.on_infiniband]:
        return on_infiniband[0]
    return report.failed_for(only_on_ethernet(report.dest, [each.resolved_as for each in of_addresses]))


def _each_address(dest: str, ask: Callable[[str], Report], *, has_source: bool) -> list[Report]:
    """A report for each of a host name's addresses. If none is on InfiniBand, it is taken for an ACM name instead.

    A source chooses one rail, so then only the addresses that are found from it count.
    """
    *addresses, name = readings(dest)
    reports = [ask(address) for address in addresses]
    counted = list(filter(_is_found, reports)) if has_source else reports
    if any(report.on_infiniband for report in counted):
        return counted
    return [replace(_as_acm_name(ask(name), reports), on_infiniband=True)]


def _gid_in(report: LookupReport) -> str | None:
    if found := report.path:
        return found.dgid
    if report.address:
        return report.address.gid
    with suppress(ValueError):
        return gid_text(parse_gid(report.dest.removeprefix("gid:")))
    return None


def _title(report: LookupReport | PingReport) -> str:
    """The destination as it was given, with the address that it stands for here, or else with the peer's name."""
    if report.resolved_as != report.dest:
        return f"{report.dest} ({report.resolved_as.removeprefix('ip:')})"
    return with_name(report.dest, report.name if is_nameless(report.dest) else None)


# ---- resolve ----


def _path_row(report: LookupReport, endpoint: ChosenEndpoint, path: FoundPath) -> list[object]:
    ends = [with_name(report.dest, report.name), units.port(endpoint), path.dgid, path.dlid, units.pkey(path.pkey)]
    return [*ends, path.sl, path.mtu_bytes, units.rate(path.rate_gbps), "hit" if report.cached else "miss"]


def resolve(daemon: Daemon, arguments: Namespace) -> int:
    form = "json" if arguments.json else arguments.format
    if form == "route" and sys.stdout.isatty():
        raise ControlError(Refusal.USAGE, "--format route writes binary data; send it to a file or a pipe")
    reports = for_each(arguments.dest, partial(_first_address, daemon, arguments), "Resolving")
    nameless = [_gid_in(each) for each in reports if is_nameless(each.dest)]
    names = Names.for_output(daemon, nameless, as_json=form != "table")
    reports = [replace(each, name=names.of(_gid_in(each))) if is_nameless(each.dest) else each for each in reports]
    found = [(each, each.endpoint, each.path) for each in reports if each.endpoint and each.path]
    failed = [f"{with_name(each.dest, each.name)}: {each.error.reason}" for each in reports if each.error]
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


# ---- explain ----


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
    blocks: list[Block] = ["", Styled(f"The {error.step.value} step failed: {error.cause}.", BAD)]
    if error.remedy:
        blocks.append(f"Next: {error.remedy}.")
    if shared_pkey:
        pkey = units.pkey(shared_pkey)
        blocks.append(f"The two ports do share partition {pkey}: use the addresses in that one, or --pkey {pkey}.")
    return blocks


def _explanation(report: LookupReport, *, source_given: bool) -> list[Block]:
    if not report.on_infiniband:
        return [Styled(f"{_title(report)}: {_NOT_INFINIBAND}", QUIET)]
    rows: list[list[object]] = []
    if endpoint := report.endpoint:
        place = f"{units.port(endpoint)}, partition {units.pkey(endpoint.pkey)}, LID {endpoint.lid}"
        chosen_by = "as given" if source_given else "first fit"
        if endpoint.source:
            chosen_by = f"source {endpoint.source}"
        rows.append([Styled("endpoint", GOOD), None, f"{place} ({chosen_by})"])
    if report.address:
        rows += _step(
            "address",
            with_name(f"GID {report.address.gid}", report.name if report.name != report.dest else None),
            report.address,
        )
    if report.path:
        rows += _step("path", units.route(report.path), report.path)
    if error := report.error:
        rows.append([Styled(error.step.value, BAD), units.duration(error.took_s), Styled("failed", BAD)])
    verdict = _verdict(error, report.shared_pkey) if error else []
    return [Styled(_title(report), STRONG), Table(["STEP", "TOOK", "RESULT"], rows), *verdict]


def explain(daemon: Daemon, arguments: Namespace) -> int:
    def look_up(dest: str) -> list[LookupReport]:
        return _each_address(dest, partial(_look_up, daemon, arguments, dest), has_source=bool(arguments.source))

    by_dest = for_each(arguments.dest, look_up, "Resolving")
    names = Names.for_output(daemon, (_gid_in(each) for of_dest in by_dest for each in of_dest), as_json=arguments.json)
    by_dest = [[replace(each, name=names.of(_gid_in(each))) for each in of_dest] for of_dest in by_dest]
    reports = [report for of_dest in by_dest for report in of_dest]
    if arguments.json:
        shown = []
        for of_dest in by_dest:
            first, *others = (report for report in of_dest if report.on_infiniband)
            shown.append({**vars(first), "other_addresses": others})
        show_json(shown if len(shown) > 1 else shown[0])
    else:
        blocks: list[Block] = []
        for report in reports:
            blocks += ["", *_explanation(report, source_given=bool(arguments.source))]
        show(*blocks[1:])
    return any(report.error and report.on_infiniband for report in reports)


# ---- ping ----


def _ping(daemon: Daemon, arguments: Namespace, dest: str) -> list[PingReport]:
    def ask(reading: str) -> PingReport:
        command = Ping(reading, arguments.source, arguments.pkey)
        return replace(daemon.call(command, timeout_s=LOOKUP_TIMEOUT_S), dest=dest, resolved_as=reading)

    return _each_address(dest, ask, has_source=bool(arguments.source))


def _result(echo: EchoReport, *, reachable: bool) -> Styled:
    if echo.round_trip_s is not None:
        return Styled(f"{echo.round_trip_s * 1000:.2f} ms", GOOD)
    return Styled(str(Trouble(echo.failure or "", echo.remedy)), DOUBTFUL if reachable else BAD)


def _rows(report: PingReport) -> Iterator[list[object]]:
    title = _title(report)
    if not report.on_infiniband:
        yield [title, None, None, None, Styled(_NOT_INFINIBAND, QUIET)]
    elif report.failure:
        yield [title, None, None, None, Styled(str(Trouble(report.failure, report.remedy)), BAD)]
    for echo in report.echoes:
        yield [title, units.port(echo), units.pkey(echo.pkey), echo.dlid, _result(echo, reachable=report.answered)]


def _failures(reports: list[PingReport]) -> list[Block]:
    alike: Alike[Styled] = Alike()
    for report in reports:
        if report.failure:
            alike.add(Styled(str(Trouble(report.failure, report.remedy)), BAD), _title(report), None, None)
        for echo in report.echoes:
            if echo.round_trip_s is None:
                subject = _title(report) if echo.pkey else None  # Without a P_Key, it is our own port that is down.
                reachable = report.answered and bool(subject)
                alike.add(_result(echo, reachable=reachable), subject, units.port(echo), echo.pkey)
    return [Styled(f"{cases}: {result.text}", result.style) for result, cases in alike.groups()]


def _cells(report: PingReport) -> dict[str, Styled]:
    cells = {}
    for port, group in groupby(report.echoes, units.port):
        echoes = list(group)
        answered = sum(echo.round_trip_s is not None for echo in echoes)
        style = BAD if not report.answered else GOOD if answered == len(echoes) else DOUBTFUL
        cells[port or ""] = Styled(f"{answered}/{len(echoes)}", style) if echoes[0].pkey else Styled("down", BAD)
    return cells


def _overview(reports: list[PingReport], ports: list[str]) -> list[Block]:
    """The failures, and then in how many partitions each address answered each port."""
    reports = sorted(reports, key=lambda report: report.answered)
    failures = _failures(reports)
    table = matrix("DEST", ports, ((_title(report), _cells(report)) for report in reports))
    legend = Styled("Each cell counts the partitions that answered. --verbose lists each echo.", QUIET)
    return [*failures, *([""] if failures else []), table, legend]


def ping(daemon: Daemon, arguments: Namespace) -> int:
    by_dest = for_each(arguments.dest, partial(_ping, daemon, arguments), "Pinging")
    reports = [report for of_dest in by_dest for report in of_dest]
    names = Names.for_output(
        daemon, (each.peer_gid for each in reports if is_nameless(each.dest)), as_json=arguments.json
    )
    reports = [replace(report, name=names.of(report.peer_gid)) for report in reports]
    tried = [report for report in reports if report.on_infiniband]
    answered = sum(report.answered for report in tried)
    rows = [row for report in reports for row in _rows(report)]
    summary = Styled(f"{answered} of {len(tried)} answered.", GOOD if answered == len(tried) else BAD)
    ports = list(dict.fromkeys(units.port(echo) or "" for report in tried for echo in report.echoes))
    blocks: list[Block] = [Table(["DEST", "PORT", "PKEY", "LID", "ECHO"], rows)]
    if len(rows) > SCREEN_ROWS and len(ports) > 1 and not arguments.verbose:
        blocks = _overview(tried, ports)
    show_either(arguments.json, tried, *blocks, "", summary)
    return answered < len(tried)
