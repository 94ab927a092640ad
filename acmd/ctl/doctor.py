"""doctor: the daemon's trials of each port, and what can be seen of the site even when the daemon is missing."""

from __future__ import annotations

import os
import platform
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from acmd import __version__
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon, Unreachable
from acmd.ctl.layout import BAD, DOUBTFUL, GOOD, QUIET, STRONG, Styled, Table
from acmd.ctl.lookup import best_reading
from acmd.ctl.output import progress, show, show_json
from acmd.wire.control.diagnosis import NODE, Diagnose, Diagnosis, Finding, Outcome
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.control.status import GetStatus

_STYLES = {Outcome.OK: GOOD, Outcome.SKIPPED: QUIET, Outcome.WARNING: DOUBTFUL, Outcome.BROKEN: BAD}
_MOST_PEERS = 16
_UNITS = Path("/etc/systemd/system")


def _ibacm_pids() -> Iterator[str]:
    """Those in another network namespace serve nobody here."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "comm").read_bytes() == b"ibacm\n" and (process / "ns/net").samefile("/proc/self/ns/net"):
                yield process.name


def _ibacm() -> Finding:
    remedy = "systemctl mask --now ibacm.socket ibacm.service, on a drained node"
    if pids := list(_ibacm_pids()):
        return Finding(NODE, "ibacm", Outcome.BROKEN, f"it is running, as pid {', '.join(pids)}", remedy)
    for link in _UNITS.glob("*.wants/ibacm.*"):
        if os.path.realpath(_UNITS / link.name) != os.devnull:
            return Finding(NODE, "ibacm", Outcome.WARNING, f"{link.name} is enabled, and its start stops acmd", remedy)
    return Finding(NODE, "ibacm", Outcome.OK, "not running")


def _diagnose(daemon: Daemon, arguments: Namespace) -> Diagnosis:
    daemon.call(GetStatus())  # which soon tells a hung daemon from a slow SA
    with progress("Examining"):
        peers = tuple(best_reading(daemon, dest) for dest in arguments.dest)
        return daemon.call(Diagnose(peers, arguments.table), timeout_s=LOOKUP_TIMEOUT_S)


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
        raise ControlError(Refusal.USAGE, f"doctor takes up to {_MOST_PEERS} peers; for more, use ping")
    diagnosis = None
    try:
        diagnosis = _diagnose(daemon, arguments)
        findings = list(diagnosis.findings)
    except Unreachable as error:
        cause, _, remedy = str(error).partition("; ")
        findings = [Finding(NODE, "daemon", Outcome.BROKEN, cause, remedy)]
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
