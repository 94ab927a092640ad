"""acmctl's command line. The man page and the shell completion are made from this."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import NoReturn

from acmd import __version__
from acmd.ctl.ranges import expand
from acmd.wire.control import RUN_DIR
from acmd.wire.ib import parse_pkey
from acmd.wire.text import printable

LOG_LEVELS = {"0": 0, "1": 1, "2": 2, "notice": 0, "info": 1, "debug": 2}
_DEST = "an IP address, a host name, a GID or lid:N; ip:, gid: or name: before it settles any doubt"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"acmctl: {printable(message)}; see {self.prog} --help\n")


def _checked(read: Callable[[str], object]) -> Callable[[str], object]:
    def check(text: str) -> object:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return check


def _service_id(text: str) -> int:
    if not 0 <= (number := int(text, 0)) < 1 << 64:
        raise ValueError(f"{text!r} is not a 64-bit number")
    return number


def _seconds(text: str) -> float:
    if not 0.1 <= (seconds := float(text)) <= 30:
        raise ValueError(f"{text!r} is not from 0.1 to 30 seconds")
    return seconds


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="acmctl",
        description="Inspect and control acmd, the InfiniBand address and path resolver.",
        epilog="The exit status is 0 on success, 1 if a lookup or a command failed, and 2 for bad usage.",
    )
    run_dir = "where the daemon keeps its sockets (default: $ACMD_RUN_DIR, or /run)"
    parser.add_argument("--run-dir", metavar="DIR", default=os.environ.get("ACMD_RUN_DIR", RUN_DIR), help=run_dir)
    parser.add_argument("--version", action="version", version=f"acmctl {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, details: str = "") -> Callable[..., object]:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}. {details}".strip()
        )
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument("--run-dir", metavar="DIR", default=argparse.SUPPRESS, help=run_dir)
        return sub.add_argument

    def lookup_options(add: Callable[..., object]) -> None:
        add("--source", "-s", help="the local name, IP address, GID or lid:N to start from")
        add("--pkey", type=_checked(parse_pkey), help="the partition, in hexadecimal")
        add("--service-id", type=_checked(_service_id), help="the service ID, which counts where the SA has QoS on")
        add("--no-cache", action="store_true", help="ask the SA for the path, even if it is cached")

    command("status", "show ports, the SA, clients and anything that is degraded")

    add = command("resolve", "look up paths")
    add("dest", nargs="+", metavar="DEST", type=_checked(expand), help=f"{_DEST}. Ranges expand: node[01-64,70]")
    lookup_options(add)
    formats = "route writes, for each path, the ibv_path_data that rsetsockopt(RDMA_ROUTE) and rdma_set_option take"
    add("--format", choices=("table", "json", "route"), default="table", help=formats)

    add = command("explain", "show each step of one lookup, and what to check if one fails")
    add("dest", metavar="DEST", help=_DEST)
    lookup_options(add)

    add = command("cache", "list the cached addresses and paths")
    add("dest", nargs="?", metavar="DEST", help="only the entries for this destination")
    add("--kind", choices=("address", "path"), help="only addresses, or only paths")
    add("--device", help="only this adapter's entries")
    add("--pkey", type=_checked(parse_pkey), help="only this partition's entries")
    origins = ("sa", "table", "preload", "neighbour", "multicast", "ats", "hosts")
    add("--origin", choices=origins, help="only the entries that came from there")

    command("verify", "compare each cached path with the SA's", "Differences are put right, and the exit status is 1.")
    command(
        "check", "print one line for NHC or Nagios", "It probes the SA, and exits 0 (OK), 1 (warning) or 2 (critical)."
    )

    add = command("top", "watch rates, the SA's latency and the busiest clients")
    add(
        "--interval", "-d", type=_checked(_seconds), default=1.0, metavar="SECONDS", help="between updates (default: 1)"
    )
    add("--count", "-n", type=int, metavar="N", help="stop after N updates (default: never; 1 in a pipe)")

    command("metrics", "print the Prometheus metrics")

    add = command("flush", "forget one destination, or everything (root only)")
    add("dest", nargs="?", metavar="DEST", help=_DEST)
    command("warm", "fetch each port's table of paths, as before a job (root only)")
    command("reload", "read the configuration files again (root only)")
    add = command("log-level", "show the log level, or set it until the next reload (root only)")
    add("level", nargs="?", choices=LOG_LEVELS, help="as log_level in ibacm_opts.cfg")
    return parser
