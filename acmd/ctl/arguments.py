"""acmctl's command line. The man page and the shell completion are made from this.

Each function that reads an option's value raises ValueError, with a message that says what the option takes.
"""

from __future__ import annotations

import argparse
import datetime
import os
import pwd
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from acmd import __version__
from acmd.ctl.destinations import TCP_PORTS, as_gid, destinations, expand, service_of, split_port
from acmd.ctl.output import complain
from acmd.wire.control.protocol import RUN_DIR
from acmd.wire.ib import RATE_GBPS, parse_pkey
from acmd.wire.question import TCP_SERVICES, Origin, local_port_text, parse_local_port

LOG_LEVELS = {"0": 0, "1": 1, "2": 2, "notice": 0, "info": 1, "debug": 2}
_RUN_DIR = "where the daemon keeps its sockets (default: $ACMD_RUN_DIR, or /run)"
_DEST = (
    "an IP address, a host name, HOST:PORT, a Lustre NID, a GID, a port's GUID or lid:N; "
    "ip:, gid: or name: before it settles any doubt. "
    "Ranges expand: node[01-64,70]"
)
_NEVER_CACHED = (Origin.OWN, Origin.LOOPBACK, Origin.MULTICAST_GROUP, Origin.ECHO)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message}; see {self.prog} --help")
        self.exit(2)


def _checked(read: Callable[[str], object]) -> Callable[[str], object]:
    def check(text: str) -> object:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return check


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if "dest" in arguments:
        arguments.dest = [name for names in arguments.dest for name in names]
        if "all" in map(str.lower, arguments.dest):
            if arguments.command not in ("flush", "cache", "history"):
                parser.error(f"{arguments.command} cannot take all; give a range, or name:all for a host of that name")
            arguments.dest = []
    if getattr(arguments, "service_id", None) is not None:
        for dest in arguments.dest:
            if split_port(dest)[1] and service_of(dest) != arguments.service_id:
                parser.error(f"{dest} and --service-id name different services")
    return arguments


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="acmctl",
        description="Inspect and control acmd, the InfiniBand address and path resolver.",
        epilog="The exit status is 0 on success, 1 if a lookup or a command failed, and 2 for bad usage.",
    )
    parser.add_argument("--run-dir", metavar="DIR", default=os.environ.get("ACMD_RUN_DIR", RUN_DIR), help=_RUN_DIR)
    parser.add_argument("--version", action="version", version=f"acmctl {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, details: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}".strip()
        sub = commands.add_parser(name, help=summary, description=description)
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument("--run-dir", metavar="DIR", default=argparse.SUPPRESS, help=_RUN_DIR)
        return sub

    command("status", "show ports, the SA, clients and anything that is degraded")
    _resolve_options(command("resolve", "look up paths"))
    _lookup_options(command("explain", "show each step of a lookup, and what to do if one fails"))
    silent = "The exit status is 1 if any address of a destination answers on none."
    ping = command("ping", "find out whether a peer answers, from every local port and partition", silent)
    _ping_options(ping)
    ping.add_argument("--verbose", "-v", action="store_true", help="list every echo, however many rails there are")
    _history_options(command("history", "list failed and slow lookups, and the events around them"))
    _cache_options(command("cache", "list the cached addresses and paths"))
    cached = "It compares the cached paths, so run acmctl warm first to see the whole subnet."
    command("slow", "list the peers whose path is slower than most", cached)
    sample = "Differences are corrected, and the exit status is then 1. Users other than root verify a sample."
    command("verify", "compare each cached path with the SA's", sample)
    nagios = "It probes the SA, and exits 0 (OK), 1 (warning) or 2 (critical: a fault of this node)."
    _check_options(command("check", "print one line for NHC or Nagios", nagios))
    _top_options(command("top", "watch rates, the SA's latency and who asks most", "q ends it."))
    command("metrics", "print the Prometheus metrics")
    command("config", "show each running option, and where its value came from")
    cost = "It costs the SA about a dozen small requests a port. The exit status is 1 if something is broken."
    _doctor_options(command("doctor", "test each port and the node, changing nothing (root only)", cost))
    _destinations(command("flush", "forget some destinations, or all (root only)"), "*")
    command("warm", "fetch each port's table of paths afresh (root only)")
    command("reload", "read the configuration files again (root only)", "The exit status is 1 if a line is bad.")
    log_level = command("log-level", "show the log level, or set it until the next reload (root only)")
    log_level.add_argument("level", nargs="?", choices=LOG_LEVELS, help="as log_level in ibacm_opts.cfg")
    return parser


def _destinations(parser: argparse.ArgumentParser, how_many: str, purpose: str = "") -> None:
    parser.add_argument("dest", nargs=how_many, metavar="DEST", type=_checked(destinations), help=purpose + _DEST)


def _ping_options(parser: argparse.ArgumentParser) -> None:
    _destinations(parser, "+")
    add = parser.add_argument
    source = "the local port (mlx5_0/1), adapter, interface, name, IP address, GID, GUID or lid:N to start from"
    add("--source", "-s", type=lambda text: as_gid(text) or text, help=source)
    add("--pkey", type=_checked(parse_pkey), help="the partition, in hexadecimal")


def _lookup_options(parser: argparse.ArgumentParser) -> None:
    _ping_options(parser)
    add = parser.add_argument
    service = "a TCP port, such as Lustre's 987, or a whole service ID in hexadecimal; it counts under a QoS policy"
    add("--service-id", type=_checked(service_id), help=service)
    add("--no-cache", action="store_true", help="ask the SA for the path, even if it is cached")


def _resolve_options(parser: argparse.ArgumentParser) -> None:
    _lookup_options(parser)
    formats = "route writes, for each path, the ibv_path_data that rsetsockopt(RDMA_ROUTE) and rdma_set_option take"
    parser.add_argument("--format", choices=("table", "json", "route"), default="table", help=formats)


def _history_options(parser: argparse.ArgumentParser) -> None:
    _destinations(parser, "*", "only the lookups of these: ")
    add = parser.add_argument
    since = "nothing earlier: an age (90s, 15m, 2h, 1d) or a local time (14:30, 2025-06-01, 2025-06-01T14:30)"
    add("--since", type=_checked(moment), default=0.0, metavar="WHEN", help=since)
    add("--job", type=_checked(job), metavar="ID", help="only this Slurm job's lookups")
    add("--user", type=_checked(uid), metavar="USER", help="only this user's lookups, by name or uid")


def _cache_options(parser: argparse.ArgumentParser) -> None:
    _destinations(parser, "*", "only the entries for these: ")
    add = parser.add_argument
    add("--kind", choices=("address", "path"), help="only addresses, or only paths")
    add("--device", help="only the entries of this adapter, port (mlx5_0/1) or interface")
    add("--pkey", type=_checked(parse_pkey), help="only this partition's entries")
    origins = [origin.value.replace(" ", "-") for origin in Origin if origin not in _NEVER_CACHED]
    add(
        "--origin",
        type=lambda text: text.replace(" ", "-"),
        choices=origins,
        help="only the entries that came from there",
    )


def _check_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    required = "the ports that must be active, as status prints them: mlx5_0/1,mlx5_1/1 or mlx5_[0-3]/1"
    add("--ports", type=_checked(ports), action="extend", default=[], help=required)
    least = "the least rate of those ports, or of all that are active; it replaces acmd's own guess at slow links"
    add("--rate", type=_checked(rate), metavar="GBPS", help=least)
    partitions = "the partitions that they must be in: 0x8001,0x8002 as full members, or 0x0001 as any member"
    add("--pkeys", type=_checked(pkeys), action="extend", default=[], help=partitions)
    add("--critical-only", action="store_true", help="exit 0 on a warning; NHC drains a node for any other status")


def _doctor_options(parser: argparse.ArgumentParser) -> None:
    _destinations(parser, "*", "up to 16 Linux nodes to echo: ")
    add = parser.add_argument
    add("--table", action="store_true", help="also fetch a table on each port, and compare it with single answers")
    amount = parser.add_mutually_exclusive_group().add_argument
    amount("--quiet", "-q", action="store_true", help="print only the warnings and what is broken")
    amount("--verbose", "-v", action="store_true", help="list every finding, however many rails there are")


def _top_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    between = "between updates (default: 1)"
    add("--interval", "-d", type=_checked(interval), default=1.0, metavar="SECONDS", help=between)
    add("--count", "-n", type=int, metavar="N", help="stop after N updates (default: never; 1 in a pipe)")


_AGE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s|m|min|h|d)")
_UNIT_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def service_id(text: str) -> int:
    """People know a service by its TCP port, and a service ID by its hexadecimal digits."""
    with suppress(ValueError):
        number = int(text, 0)
        if text.isdecimal() and number in TCP_PORTS:
            return TCP_SERVICES + number
        if 0 <= number < 1 << 64:
            return number
    raise ValueError(f"{text!r} is neither a TCP port nor a 64-bit service ID")


def rate(text: str) -> float:
    match = re.fullmatch(r"([0-9.]{1,6}) ?(g|gb|gbps|gb/s|gb/sec|gbit/s)?", text.strip().lower())
    with suppress(ValueError):
        if match and (gbps := float(match[1])) in RATE_GBPS.values():
            return gbps
    raise ValueError(f"{text!r} is not the rate of an InfiniBand link in Gb/s, such as 100, 200 or 400")


def pkeys(text: str) -> list[int]:
    return [parse_pkey(each) for each in text.split(",")]


def interval(text: str) -> float:
    with suppress(ValueError):
        if 0.1 <= (seconds := float(text)) <= 30:
            return seconds
    raise ValueError(f"{text!r} is not from 0.1 to 30 seconds")


def ports(text: str) -> list[str]:
    names = []
    for name in expand(text):
        if not (port := parse_local_port(name)):
            raise ValueError(f"{name!r} is not a port, such as mlx5_0/1")
        names.append(local_port_text(*port))
    return names


def job(text: str) -> str:
    """A control group is named by the job's raw ID or its SLUID, and so the history knows a job by nothing else."""
    if match := re.fullmatch(r"(?:0*([0-9]+)|(s[0-9A-Z]{13}))(?:\.\w+)?", text.strip()):  # a step counts as its job
        return match[1] or match[2]
    shown = text if re.fullmatch(r"[0-9_+.]+", text) else "JOB"
    raise ValueError(f"{text!r} is not one raw job ID; give the one from: sacct -X -n -o JobIDRaw -j {shown}")


def uid(text: str) -> int:
    """Entries are matched by uid, since one has no user name if the directory server was slow at the time."""
    with suppress(KeyError, ValueError):
        return int(text) if text.isdecimal() else pwd.getpwnam(text).pw_uid
    raise ValueError(f"{text!r} is neither a user nor a uid")


def moment(text: str) -> float:
    """An age or a time, as seconds since 1970. A time of day that is still to come means yesterday."""
    if age := _AGE.fullmatch(text):
        return time.time() - float(age[1]) * _UNIT_S[age[2]]
    with suppress(ValueError):
        return datetime.datetime.fromisoformat(text).timestamp()
    if ":" in text:
        with suppress(ValueError):
            of_day = datetime.time.fromisoformat(f"0{text}" if text.index(":") == 1 else text)
            today = datetime.datetime.combine(datetime.date.today(), of_day)
            return (today if today.timestamp() <= time.time() else today - datetime.timedelta(days=1)).timestamp()
    raise ValueError(f"{text!r} is neither an age, such as 15m or 2h, nor a time, such as 14:30 or '2025-06-01 14:30'")
