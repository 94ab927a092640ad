"""The commands about the daemon itself: status, metrics, config, reload and log-level."""

from __future__ import annotations

from argparse import Namespace

from acmd.ctl import units
from acmd.ctl.arguments import LOG_LEVELS
from acmd.ctl.connection import LOOKUP_TIMEOUT_S, Daemon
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
from acmd.ctl.rails import Alike
from acmd.wire.control.diagnosis import GetConfig, Reload, RunningOption, SetLogLevel
from acmd.wire.control.status import (
    EndpointReport,
    GetMetrics,
    GetStatus,
    OverhearingReport,
    PortReport,
    PortState,
    SaReport,
    StatusReport,
)
from acmd.wire.text import Trouble

_STALE_S = 10.0
_STYLES = {"active": GOOD, "up": GOOD, "ethernet": QUIET, "unknown": DOUBTFUL, "warning": DOUBTFUL}


def state(word: str) -> Styled:
    return Styled(word, _STYLES.get(word, BAD))


def sa_state(sa: SaReport) -> Styled:
    return state("silent" if sa.answers is False else sa.state)


def headline(status: StatusReport) -> Styled:
    simulated = ", simulated subnet" if status.simulated else ""
    return Styled(f"acmd {status.version}, pid {status.pid}, up {units.duration(status.uptime_s)}{simulated}", STRONG)


def problem_lines(status: StatusReport) -> list[Block]:
    return [state(each.severity.value)._replace(text=f"{each.severity.value}: {each.text}") for each in status.problems]


def _qos(port: PortReport, sa: SaReport) -> str:
    if not sa.qos:
        return "off"
    return port.qos_policy if port.qos_policy in ("policy", "no policy") else "on"


def _launch_lines(ports: tuple[PortReport, ...]) -> list[Block]:
    alike: Alike[Trouble] = Alike()
    for port in ports:
        for limit in port.launch_limits:
            alike.add(Trouble(limit.cause, limit.remedy), None, units.port(port), None)
    return [f"A launch gains little on {cases}: {trouble}." for trouble, cases in alike.groups()]


def _port_row(port: PortReport) -> list[object]:
    if not (sa := port.sa):
        return [units.port(port), state(port.state.value), *[None] * 8]
    link = [port.lid, units.rate(port.rate_gbps), port.sm_lid]
    health = [sa_state(sa), units.duration(sa.latency_s), sa.transport, _qos(port, sa)]
    return [units.port(port), state(port.state.value), *link, *health, port.paths]


def _savings_row(port: PortReport) -> list[object]:
    spared = [port.requests.spared_kernel, port.requests.spared_programs]
    sa = port.sa_counters
    return [units.port(port), sa.requests, *spared, sa.tables, sa.tables_shared, sa.shared_tables_used]


def _endpoint_row(port: PortReport, endpoint: EndpointReport) -> list[object]:
    unlisted = endpoint.address_count - len(endpoint.addresses)
    addresses = " ".join(endpoint.addresses) + (f" and {unlisted} more" if unlisted else "")
    joined = Styled("joined", GOOD) if endpoint.joined else Styled("no", DOUBTFUL) if addresses else None
    return [units.port(port), units.pkey(endpoint.pkey), joined, addresses or None]


def _echo_line(ports: tuple[PortReport, ...]) -> str:
    sent = sum(port.echo_counters.sent for port in ports)
    answered = sum(port.echo_counters.answered for port in ports)
    unanswered = sum(port.echo_counters.unanswered for port in ports)
    off = ", ".join(units.port(port) or "" for port in ports if port.echoes not in (None, "on"))
    return f"Echoes:    {sent} sent, {answered} answered, {unanswered} given up" + (f"; off on {off}" if off else "")


def _overhearing_line(report: OverhearingReport) -> str:
    if not report.launches:
        return "Overheard: " + ("no launch yet" if report.enabled else "nothing, since overhear_arp is off")
    now = f", still on {' '.join(report.active_on)}" if report.active_on else ""
    last = f"the last began {units.duration(report.began_s)} ago{now}"
    no_room = f"; no room for {report.entries_without_room}, see acmctl doctor" if report.entries_without_room else ""
    return f"Overheard: {report.neighbours} neighbours in {report.launches} launch(es), {last}{no_room}"


def _age_of_knowledge(ports: tuple[PortReport, ...]) -> list[Block]:
    """An idle port does not ask the SA, and so would not know that it has died."""
    oldest_s = max((port.sa.heard_s or 0 for port in ports if port.sa and port.sa.answers), default=0)
    if oldest_s < _STALE_S:
        return []
    return [Styled(f"The SA was last heard {units.duration(oldest_s)} ago. acmctl check asks it now.", DOUBTFUL)]


def status(daemon: Daemon, arguments: Namespace) -> int:
    report = daemon.call(GetStatus())
    if arguments.json:
        show_json(report)
        return 0
    requests = report.requests
    clients = report.clients
    kernel = report.kernel
    ports = report.ports
    hits = units.share(requests.hits, requests.total) or "no"
    count = sum(port.requests.passed_on for port in ports)
    passed_on = f", {count} passed on" if count else ""
    blocks: list[Block] = [
        headline(report),
        f"Listening: {', '.join(report.listeners)}",
        f"Clients:   {clients.connected} connected, {clients.refused} refused, {clients.dropped} dropped",
        f"Requests:  {requests.total} in all, {hits} hits, {requests.failed} failed, {requests.shed} shed{passed_on}",
        "Kernel:    " + (f"{kernel.answered} answered, {kernel.refused} sent on to the SA" if kernel else "not served"),
    ]
    if report.overhearing:
        blocks.append(_overhearing_line(report.overhearing))
    if ports:
        blocks.append(_echo_line(ports))
        headings = ["PORT", "STATE", "LID", "RATE", "SM", "SA", "LATENCY", "VIA", "QOS", "PATHS"]
        blocks += ["", Table(headings, [_port_row(port) for port in ports])]
    if rows := [_savings_row(port) for port in ports if port.state is not PortState.ETHERNET]:
        headings = ["PORT", "SA REQUESTS", "SPARED: KERNEL", "PROGRAMS", "TABLES: FETCHED", "SHARED", "USED"]
        blocks += ["", Table(headings, rows)]
    if rows := [_endpoint_row(port, endpoint) for port in ports for endpoint in port.endpoints]:
        blocks += ["", Table(["PORT", "PKEY", "MULTICAST", "ADDRESSES"], rows)]
    blocks += ["", *(problem_lines(report) or [Styled("Nothing is degraded.", GOOD)])]
    show(*blocks, *_age_of_knowledge(ports), *_launch_lines(ports))
    return 0


def metrics(daemon: Daemon, arguments: Namespace) -> int:
    text = daemon.call(GetMetrics())
    if arguments.json:
        from prometheus_client.parser import text_string_to_metric_families

        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        show_json([{"name": sample.name, "labels": sample.labels, "value": sample.value} for sample in samples])
    else:
        print(text, end="")
    return 0


def _source(option: RunningOption) -> Styled:
    if option.after_restart is not None:
        return Styled(f"{option.source}; {option.after_restart} after a restart", DOUBTFUL)
    return Styled(option.source, QUIET if option.source == "default" else "")


def config(daemon: Daemon, arguments: Namespace) -> int:
    options = daemon.call(GetConfig())
    rows = [[each.name, each.value, _source(each)] for each in options]
    show_either(arguments.json, options, Table(["OPTION", "VALUE", "FROM"], rows))
    return 0


def reload(daemon: Daemon, arguments: Namespace) -> int:
    result = daemon.call(Reload(), timeout_s=LOOKUP_TIMEOUT_S)
    for problem in result.problems:
        complain(problem)
    show_either(arguments.json, result, f"Reloaded, with {len(result.problems)} problem(s).")
    return result.bad_lines > 0


def log_level(daemon: Daemon, arguments: Namespace) -> int:
    if arguments.level is None:
        level = daemon.call(GetStatus()).log_level
    else:
        level = daemon.call(SetLogLevel(LOG_LEVELS[arguments.level])).level
    show_either(arguments.json, {"level": level}, f"The log level is {level}.")
    return 0
