"""check: one line and an exit status, for NHC and Nagios. It is critical only for a fault of this node."""

from __future__ import annotations

from argparse import Namespace
from enum import IntEnum

from acmd.ctl import units
from acmd.ctl.connection import Daemon, Unreachable
from acmd.ctl.output import show_json
from acmd.wire.control.protocol import ControlError
from acmd.wire.control.status import PortState, Probe, Probed, Severity, StatusReport
from acmd.wire.text import printable

CHECK_TIMEOUT_S = 2.3  # so that the whole command takes under 3 s


class Verdict(IntEnum):
    """With Nagios's exit statuses."""

    OK = 0
    WARNING = 1
    CRITICAL = 2


def _missing_ports(report: StatusReport, required: list[str]) -> list[str]:
    states = {units.port(port): port.state for port in report.ports}
    starting = {units.port(port) for port in report.ports if port.starting}
    return [
        f"{name} must be active, but is {states[name].value if name in states else 'missing'}; check it with ibstat"
        for name in required
        if states.get(name) is not PortState.ACTIVE and name not in starting
    ]


def _summary(found: list[str]) -> str:
    first, *more = dict.fromkeys(found)
    return f"{first} (and {len(more)} more; see acmctl status)" if more else first


def judge(probed: Probed, required_ports: list[str]) -> tuple[Verdict, str]:
    report = probed.status
    critical = [each.text for each in report.problems if each.severity is Severity.CRITICAL]
    if critical := critical + _missing_ports(report, required_ports):
        return Verdict.CRITICAL, _summary(critical)
    if warnings := [*probed.unanswered, *(each.text for each in report.problems)]:
        return Verdict.WARNING, _summary(warnings)
    latencies = [port.sa.latency_s or 0 for port in report.ports if port.sa]
    slowest = units.duration(max(latencies, default=0))
    return Verdict.OK, f"{len(latencies)} port(s) active, and the SA answers in {slowest}"


def _probe(daemon: Daemon, required_ports: list[str]) -> tuple[Verdict, str]:
    try:
        return judge(daemon.call_across_restart(Probe(), CHECK_TIMEOUT_S), required_ports)
    except Unreachable as error:
        return Verdict.CRITICAL, str(error)
    except ControlError as error:  # a daemon that can refuse us is serving
        return Verdict.WARNING, str(error)


def check(daemon: Daemon, arguments: Namespace) -> int:
    verdict, text = _probe(daemon, arguments.ports)
    if arguments.json:
        show_json({"state": verdict.name, "text": text}, indent=None)
    else:
        # Nagios takes what follows a bar for figures.
        print(f"ACMD {verdict.name}: {printable(text).replace('|', '/')}")
    return Verdict.OK if arguments.critical_only and verdict is Verdict.WARNING else verdict
