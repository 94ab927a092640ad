"""status, check and metrics: how the daemon is."""

from __future__ import annotations

from argparse import Namespace

from acmd.ctl import units
from acmd.ctl.connection import Daemon
from acmd.ctl.output import BAD, DOUBTFUL, GOOD, QUIET, Block, Styled, Table, show, show_json
from acmd.ctl.units import Json
from acmd.wire.control import CRITICAL, WARNING, ControlError
from acmd.wire.text import printable

CHECK_PATIENCE_S = 2.3  # so that the whole command takes under 3 s
_STYLES = {"active": GOOD, "up": GOOD, "ethernet": QUIET, "unknown": DOUBTFUL, WARNING: DOUBTFUL}


def state(word: str) -> Styled:
    return Styled(word, _STYLES.get(word, BAD))


def headline(status: Json) -> Styled:
    simulated = ", simulated subnet" if status["simulated"] else ""
    return Styled(
        f"acmd {status['version']}, pid {status['pid']}, up {units.duration(status['uptime_s'])}{simulated}", "bold"
    )


def problem_lines(status: Json) -> list[Block]:
    return [state(each["severity"])._replace(text=f"{each['severity']}: {each['text']}") for each in status["problems"]]


def _port_row(port: Json) -> list[object]:
    if not (sa := port["sa"]):
        return [units.port(port), state(port["state"]), *[None] * 8]
    link = [port["lid"], units.rate(port["rate_gbps"]), port["sm_lid"]]
    health = [state(sa["state"]), units.duration(sa["latency_s"]), sa["transport"], "on" if sa["qos"] else "off"]
    return [units.port(port), state(port["state"]), *link, *health, port["paths"]]


def _endpoint_row(port: Json, endpoint: Json) -> list[object]:
    unlisted = endpoint["address_count"] - len(endpoint["addresses"])
    addresses = " ".join(endpoint["addresses"]) + (f" and {unlisted} more" if unlisted else "")
    joined = Styled("joined", GOOD) if endpoint["joined"] else Styled("no", DOUBTFUL) if addresses else None
    return [units.port(port), units.pkey(endpoint["pkey"]), joined, addresses or None]


def status(daemon: Daemon, arguments: Namespace) -> int:
    report = daemon.call("status")
    if arguments.json:
        show_json(report)
        return 0
    requests, clients, kernel, ports = (report[name] for name in ("requests", "clients", "kernel", "ports"))
    hits = units.share(requests["hits"], requests["total"]) or "no"
    blocks: list[Block] = [
        headline(report),
        f"Listening: {', '.join(report['listeners'])}",
        f"Clients:   {clients['connected']} connected, {clients['refused']} refused, {clients['dropped']} dropped",
        f"Requests:  {requests['total']} in all, {hits} hits, {requests['failed']} failed, {requests['shed']} shed",
        "Kernel:    "
        + (f"{kernel['answered']} answered, {kernel['refused']} sent on to the SA" if kernel else "not served"),
    ]
    if ports:
        headings = ["PORT", "STATE", "LID", "RATE", "SM", "SA", "LATENCY", "VIA", "QOS", "PATHS"]
        blocks += ["", Table(headings, [_port_row(port) for port in ports])]
    if rows := [_endpoint_row(port, endpoint) for port in ports for endpoint in port["endpoints"]]:
        blocks += ["", Table(["PORT", "PKEY", "MULTICAST", "ADDRESSES"], rows)]
    show(*blocks, "", *problem_lines(report) or [Styled("Nothing is degraded.", GOOD)])
    return 0


def _verdict(daemon: Daemon) -> tuple[int, str]:
    try:
        report = daemon.call("probe", patience_s=CHECK_PATIENCE_S)
    except ControlError as error:
        return 2, str(error)
    texts = {level: [p["text"] for p in report["problems"] if p["severity"] == level] for level in (CRITICAL, WARNING)}
    for code, found in ((2, list(dict.fromkeys(texts[CRITICAL] + report["unanswered"]))), (1, texts[WARNING])):
        if found:
            return code, found[0] + (f" (and {len(found) - 1} more; see acmctl status)" if found[1:] else "")
    latencies = [port["sa"]["latency_s"] or 0 for port in report["ports"] if port["sa"]]
    return 0, f"{len(latencies)} port(s) active, and the SA answers in {units.duration(max(latencies, default=0))}"


def check(daemon: Daemon, arguments: Namespace) -> int:
    code, text = _verdict(daemon)
    word = ("OK", "WARNING", "CRITICAL")[code]
    if arguments.json:
        show_json({"state": word, "text": text}, indent=None)
    else:
        print(f"ACMD {word}: {printable(text).replace('|', '/')}")  # Nagios takes what follows a bar for figures
    return code


def metrics(daemon: Daemon, arguments: Namespace) -> int:
    text = daemon.call("metrics")
    if arguments.json:
        from prometheus_client.parser import text_string_to_metric_families

        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        show_json([{"name": sample.name, "labels": sample.labels, "value": sample.value} for sample in samples])
    else:
        print(text, end="")
    return 0
