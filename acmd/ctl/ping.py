"""ping: an echo now, from every port and in every partition that has a path."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from acmd.ctl import units
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon
from acmd.ctl.destinations import for_each, readings
from acmd.ctl.layout import BAD, DOUBTFUL, GOOD, Styled, Table
from acmd.ctl.output import show, show_json
from acmd.wire.control.diagnosis import EchoReport, Ping, PingReport


def _ping(daemon: Daemon, arguments: Namespace, dest: str) -> list[PingReport]:
    """One report for each of the destination's ports: a host name may have an address on each rail."""
    *addresses, name = readings(dest)

    def ask(reading: str) -> PingReport:
        command = Ping(reading, arguments.source, arguments.pkey)
        return replace(daemon.call(command, timeout_s=LOOKUP_TIMEOUT_S), dest=dest)

    by_gid = {report.gid: report for report in map(ask, addresses) if report.echoes}
    return list(by_gid.values()) or [ask(name)]


def _result(echo: EchoReport, *, reachable: bool) -> Styled:
    if echo.round_trip_s is not None:
        return Styled(f"{echo.round_trip_s * 1000:.2f} ms", GOOD)
    return Styled(echo.failure or "", DOUBTFUL if reachable else BAD)


def _rows(report: PingReport) -> Iterator[list[object]]:
    """That a port lacks a path in some partitions is only of interest if it has none at all."""
    if report.failure:
        yield [report.dest, None, None, None, Styled(report.failure, BAD)]
    for port, group in groupby(report.echoes, units.port):
        echoes = list(group)
        for echo in [each for each in echoes if each.dlid] or echoes:
            yield [report.dest, port, units.pkey(echo.pkey), echo.dlid, _result(echo, reachable=report.answered)]


def ping(daemon: Daemon, arguments: Namespace) -> int:
    by_dest = for_each(arguments.dest, lambda dest: _ping(daemon, arguments, dest), "Pinging")
    reports = [report for of_dest in by_dest for report in of_dest]
    answered = sum(any(report.answered for report in of_dest) for of_dest in by_dest)
    if arguments.json:
        show_json(reports)
    else:
        rows = [row for report in reports for row in _rows(report)]
        summary = Styled(f"{answered} of {len(by_dest)} answered.", GOOD if answered == len(by_dest) else BAD)
        show(Table(["DEST", "PORT", "PKEY", "LID", "ECHO"], rows), "", summary)
    return answered < len(by_dest)
