"""doctor: the daemon's findings, and a test for ibacm that works even when the daemon is missing."""

from __future__ import annotations

import os
import platform
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from acmd import __version__
from acmd.ctl import units
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon, Unreachable, ibacm_pids
from acmd.ctl.destinations import readings
from acmd.ctl.output import BAD, DOUBTFUL, GOOD, QUIET, STRONG, Block, Styled, Table, progress, show, show_json
from acmd.ctl.rails import SCREEN_ROWS, Alike, matrix
from acmd.wire.control.diagnosis import NODE, Diagnose, Diagnosis, Finding, Outcome
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.control.status import GetStatus
from acmd.wire.text import Trouble

_STYLES = {Outcome.OK: GOOD, Outcome.SKIPPED: QUIET, Outcome.WARNING: DOUBTFUL, Outcome.BROKEN: BAD}
# From the best to the worst. A test that was skipped in one partition and passed in another has passed.
_CELLS = {
    Outcome.SKIPPED: Styled("skip", QUIET),
    Outcome.OK: Styled("ok", GOOD),
    Outcome.WARNING: Styled("warn", DOUBTFUL),
    Outcome.BROKEN: Styled("FAIL", BAD),
}
_MOST_PEERS = 16
_UNITS = Path("/etc/systemd/system")


def _ibacm() -> Finding:
    remedy = "systemctl mask --now ibacm.socket ibacm.service, on a drained node"
    if pids := ibacm_pids():
        return Finding(NODE, "ibacm", Outcome.BROKEN, f"it is running, as pid {', '.join(pids)}", remedy)
    for link in _UNITS.glob("*.wants/ibacm.*"):
        if os.path.realpath(_UNITS / link.name) != os.devnull:
            return Finding(NODE, "ibacm", Outcome.WARNING, f"{link.name} is enabled, and its start stops acmd", remedy)
    return Finding(NODE, "ibacm", Outcome.OK, "not running")


def command_for(dests: list[str], *, table: bool) -> Diagnose:
    if len(dests) > _MOST_PEERS:
        raise ControlError(Refusal.USAGE, f"doctor takes up to {_MOST_PEERS} peers", "for more, use acmctl ping")
    peers = [readings(dest) for dest in dests]
    return Diagnose(tuple(each[-1] for each in peers), table, tuple(tuple(each[:-1]) for each in peers))


def _text(finding: Finding) -> str:
    place = [f"from {finding.port}"] if finding.port else []
    if finding.pkey:
        place.append(f"in partition {units.pkey(finding.pkey)}")
    return f"{' '.join(place)}: {finding.text}" if place else finding.text


def _rows(findings: list[Finding]) -> Iterator[list[object]]:
    for subject, of_subject in groupby(findings, lambda finding: finding.subject):
        yield [Styled(subject, STRONG)]
        for finding in of_subject:
            yield [f"  {finding.check}", Styled(finding.outcome.value, _STYLES[finding.outcome]), _text(finding)]
            if finding.remedy:
                yield ["", "", f"Next: {finding.remedy}"]


def _failures(findings: list[Finding], ports: list[str]) -> list[Styled]:
    """What is broken, and then the warnings. Each is one line, for all the ports and partitions that have it."""
    alike: Alike[tuple[Outcome, str, str]] = Alike()
    for each in sorted(findings, key=lambda each: each.outcome is not Outcome.BROKEN):
        if each.outcome.is_bad:
            subject, port = (None, each.subject) if each.subject in ports else (each.subject, each.port)
            alike.add((each.outcome, each.check, str(Trouble(each.text, each.remedy or ""))), subject, port, each.pkey)
    return [
        Styled(f"{outcome.value}: {cases} {test}: {text}", _STYLES[outcome])
        for (outcome, test, text), cases in alike.groups()
    ]


def _overview(findings: list[Finding], ports: list[str]) -> list[Block]:
    """The failures, and then the worst outcome of each test, and of each peer, on each port."""
    rows: defaultdict[str, dict[str, Outcome]] = defaultdict(dict)
    others: dict[str, Outcome] = {}
    for each in findings:
        if each.subject in ports:
            cells, key = rows[each.check], each.subject
        elif each.port:
            cells, key = rows[each.subject], each.port
        else:
            cells, key = others, each.check if each.subject == NODE else each.subject
        cells[key] = max(each.outcome, cells.get(key, each.outcome), key=list(_CELLS).index)
    shown = ((title, {port: _CELLS[worst] for port, worst in cells.items()}) for title, cells in rows.items())
    rest = ", ".join(f"{test} {worst.value}" for test, worst in others.items())
    failures = _failures(findings, ports)
    return [*failures, *([""] if failures else []), matrix("TEST", ports, shown), f"Also: {rest}. --verbose lists all."]


def _summary(findings: list[Finding], diagnosis: Diagnosis | None) -> Styled:
    counts = Counter(finding.outcome for finding in findings)
    broken = f"{counts[Outcome.BROKEN]} broken" if counts[Outcome.BROKEN] else "Nothing is broken"
    cost = f" This cost the SA {diagnosis.sa_requests} request(s)." if diagnosis else ""
    style = BAD if counts[Outcome.BROKEN] else DOUBTFUL if counts[Outcome.WARNING] else GOOD
    return Styled(f"{broken}; {counts[Outcome.WARNING]} warning(s).{cost}", style)


def report(
    findings: list[Finding], diagnosis: Diagnosis | None, *, as_json: bool, verbose: bool, quiet: bool = False
) -> int:
    """Print the findings, and return the exit status."""
    ports = [units.port(port) or "" for port in diagnosis.status.ports] if diagnosis else []
    if as_json:
        system = {"acmctl": __version__, "kernel": platform.release(), "python": platform.python_version()}
        system |= vars(diagnosis.system) if diagnosis and diagnosis.system else {}
        show_json({**(vars(diagnosis) if diagnosis else {}), "system": system, "findings": findings})
    elif quiet:
        show(*_failures(findings, ports))
    else:
        rows = list(_rows(findings))
        blocks: list[Block] = [Table(["TEST", "RESULT", "FINDING"], rows)]
        if len(rows) > SCREEN_ROWS and len(ports) > 1 and not verbose:
            blocks = _overview(findings, ports)
        show(*blocks, "", _summary(findings, diagnosis))
    return any(finding.outcome is Outcome.BROKEN for finding in findings)


def doctor(daemon: Daemon, arguments: Namespace) -> int:
    command = command_for(arguments.dest, table=arguments.table)
    diagnosis = None
    try:
        daemon.call(GetStatus())  # This has a short timeout, so a hung daemon is soon found out.
        with progress("Testing"):
            diagnosis = daemon.call(command, timeout_s=LOOKUP_TIMEOUT_S)
        findings = list(diagnosis.findings)
    except Unreachable as error:
        findings = [Finding(NODE, "daemon", Outcome.BROKEN, *error.trouble)]
    if not (diagnosis and diagnosis.status.simulated):
        findings.append(_ibacm())
    return report(findings, diagnosis, as_json=arguments.json, verbose=arguments.verbose, quiet=arguments.quiet)
