"""doctor: the daemon's findings, and a check for ibacm that works even when the daemon is missing."""

from __future__ import annotations

import os
import platform
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from acmd import __version__
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon, Unreachable, ibacm_pids, readings
from acmd.ctl.names import with_name
from acmd.ctl.output import BAD, DOUBTFUL, GOOD, QUIET, STRONG, Styled, Table, progress, show, show_json
from acmd.wire.control.diagnosis import NODE, Diagnose, Diagnosis, Finding, Outcome
from acmd.wire.control.entries import Resolve
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.control.status import GetStatus

_STYLES = {Outcome.OK: GOOD, Outcome.SKIPPED: QUIET, Outcome.WARNING: DOUBTFUL, Outcome.BROKEN: BAD}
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


def _rails(daemon: Daemon, dest: str) -> list[str]:
    """Each of a host name's addresses that is on InfiniBand, or else the destination as it was given."""
    *addresses, name = readings(dest)
    on_infiniband = [each for each in addresses if daemon.call(Resolve(each), timeout_s=LOOKUP_TIMEOUT_S).on_infiniband]
    return on_infiniband or [name]


def _diagnose(daemon: Daemon, arguments: Namespace) -> Diagnosis:
    daemon.call(GetStatus())  # this has a short timeout, so a hung daemon is soon found out
    with progress("Checking"):
        hosts = {rail: dest for dest in arguments.dest for rail in _rails(daemon, dest)}
        diagnosis = daemon.call(Diagnose(tuple(hosts), arguments.table), timeout_s=LOOKUP_TIMEOUT_S)
    titles = {rail.removeprefix("ip:"): dest for rail, dest in hosts.items() if rail != dest}
    findings = (replace(each, subject=with_name(each.subject, titles.get(each.subject))) for each in diagnosis.findings)
    return replace(diagnosis, findings=tuple(findings))


def _rows(findings: list[Finding]) -> Iterator[list[object]]:
    for subject, of_subject in groupby(findings, lambda finding: finding.subject):
        yield [Styled(subject, STRONG)]
        for finding in of_subject:
            yield [f"  {finding.check}", Styled(finding.outcome.value, _STYLES[finding.outcome]), finding.text]
            if finding.remedy:
                yield ["", "", f"Next: {finding.remedy}"]


def _summary(findings: list[Finding], diagnosis: Diagnosis | None) -> Styled:
    counts = Counter(finding.outcome for finding in findings)
    broken = f"{counts[Outcome.BROKEN]} broken" if counts[Outcome.BROKEN] else "Nothing is broken"
    cost = f" This cost the SA {diagnosis.sa_requests} request(s)." if diagnosis else ""
    return Styled(f"{broken}; {counts[Outcome.WARNING]} warning(s).{cost}", BAD if counts[Outcome.BROKEN] else GOOD)


def doctor(daemon: Daemon, arguments: Namespace) -> int:
    if len(arguments.dest) > _MOST_PEERS:
        raise ControlError(Refusal.USAGE, f"doctor takes up to {_MOST_PEERS} peers", "for more, use ping")
    diagnosis = None
    try:
        diagnosis = _diagnose(daemon, arguments)
        findings = list(diagnosis.findings)
    except Unreachable as error:
        findings = [Finding(NODE, "daemon", Outcome.BROKEN, *error.trouble)]
    if not (diagnosis and diagnosis.status.simulated):
        findings.append(_ibacm())
    if arguments.json:
        system = {"acmctl": __version__, "kernel": platform.release(), "python": platform.python_version()}
        show_json({"system": system, **(vars(diagnosis) if diagnosis else {}), "findings": findings})
    elif arguments.quiet:
        show(
            *(
                f"{each.outcome.value}: {each.subject} {each.check}: {each.text}; {each.remedy}"
                for each in findings
                if each.remedy
            )
        )
    else:
        show(Table(["CHECK", "RESULT", "FINDING"], list(_rows(findings))), "", _summary(findings, diagnosis))
    return any(finding.outcome is Outcome.BROKEN for finding in findings)
