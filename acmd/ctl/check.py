"""check: one line and an exit status, for NHC and Nagios. It is critical only for a fault of this node."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from acmd.ctl import units
from acmd.ctl.connection import Daemon, Unreachable
from acmd.ctl.output import show_json
from acmd.wire.control.protocol import ControlError
from acmd.wire.control.status import SPEED, PortReport, PortState, Probe, Probed, Severity, StatusReport
from acmd.wire.ib import FULL_MEMBER, partition
from acmd.wire.question import local_port_text
from acmd.wire.text import printable

CHECK_TIMEOUT_S = 2.3  # so that the whole command takes under 3 s


class Verdict(IntEnum):
    """With Nagios's exit statuses."""

    OK = 0
    WARNING = 1
    CRITICAL = 2


class Expected(NamedTuple):
    """What the site says that this node must have. The last two are for `ports`, or else for all that are active."""

    ports: Sequence[str] = ()
    gbps: float | None = None
    pkeys: Sequence[int] = ()


def _unmet(report: StatusReport, expected: Expected) -> Iterator[str]:
    ports = {local_port_text(port.device, port.port): port for port in report.ports}
    for name in expected.ports or [name for name, port in ports.items() if port.state is PortState.ACTIVE]:
        port = ports.get(name)
        if port and port.state is PortState.ACTIVE:
            yield from (f"{name} {lack}" for lack in _lacks(port, expected))
        elif not (port and port.starting):
            yield f"{name} must be active, but is {port.state.value if port else 'missing'}; check it with ibstat"


def _lacks(port: PortReport, expected: Expected) -> Iterator[str]:
    if expected.gbps and port.rate_gbps and port.rate_gbps < expected.gbps:
        rates = f"must run at {units.rate(expected.gbps)}, but runs at {units.rate(port.rate_gbps)}"
        yield f"{rates}; check its cable and its switch port with iblinkinfo"
    own = {partition(endpoint.pkey): endpoint.pkey for endpoint in port.endpoints}
    for pkey in expected.pkeys:
        if partition(pkey) not in own:
            yield f"must be in partition {pkey:#06x}, but is not; check the SM's partitions.conf"
        elif pkey & FULL_MEMBER and not own[partition(pkey)] & FULL_MEMBER:
            yield f"must be a full member of {pkey:#06x}, but is a limited one; check the SM's partitions.conf"


def _summary(found: list[str]) -> str:
    first, *more = dict.fromkeys(found)
    return f"{first} (and {len(more)} more; see acmctl status)" if more else first


def judge(probed: Probed, expected: Expected) -> tuple[Verdict, str]:
    report = probed.status
    critical = [each.text for each in report.problems if each.severity is Severity.CRITICAL]
    if critical := critical + list(_unmet(report, expected)):
        return Verdict.CRITICAL, _summary(critical)
    # The site's own rate takes the place of the daemon's guess.
    problems = [each.text for each in report.problems if not (expected.gbps and each.check == SPEED)]
    if warnings := [*probed.unanswered, *problems]:
        return Verdict.WARNING, _summary(warnings)
    sas = [port.sa for port in report.ports if port.sa]
    if probed.was_probed:
        slowest = units.duration(max((sa.latency_s or 0 for sa in sas), default=0))
        return Verdict.OK, f"{len(sas)} port(s) active, and the SA answers in {slowest}"
    return Verdict.OK, f"{len(sas)} port(s) active; the SA was not asked, since you have asked it too often of late"


def _probe(daemon: Daemon, expected: Expected) -> tuple[Verdict, str]:
    try:
        return judge(daemon.call_across_restart(Probe(), CHECK_TIMEOUT_S), expected)
    except Unreachable as error:
        return Verdict.CRITICAL, str(error)
    except ControlError as error:  # a daemon that can refuse us is serving
        return Verdict.WARNING, str(error)


def check(daemon: Daemon, arguments: Namespace) -> int:
    verdict, text = _probe(daemon, Expected(arguments.ports, arguments.rate, arguments.pkeys))
    if arguments.json:
        show_json({"state": verdict.name, "text": text}, indent=None)
    else:
        # Nagios takes what follows a bar for figures.
        print(f"ACMD {verdict.name}: {printable(text).replace('|', '/')}")
    return Verdict.OK if arguments.critical_only and verdict is Verdict.WARNING else verdict
