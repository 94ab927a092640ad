"""acmd's command line: ibacm's flags, and a few of our own."""

from __future__ import annotations

import argparse
from pathlib import Path

from acmd import __version__

MOST_SIMULATED_NODES = 48000
WATCH_INTERVAL_S = 60
_LONGEST_INTERVAL_S = 86400


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def _node_count(text: str) -> int:
    if not (text.isdecimal() and 2 <= int(text) <= MOST_SIMULATED_NODES):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of nodes from 2 to {MOST_SIMULATED_NODES}")
    return int(text)


def _seconds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _LONGEST_INTERVAL_S):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds from 1 to {_LONGEST_INTERVAL_S}")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="acmd",
        description="Resolve and cache InfiniBand addresses and paths for librdmacm and the kernel, in place of ibacm.",
        epilog="SIGHUP rereads the files and reopens the log. SIGTERM stops the daemon.",
    )
    add = parser.add_argument
    add("-D", dest="foreground", action="store_false", default=False, help="run in the background (the default)")
    add("-P", dest="foreground", action="store_true", help="stay in the foreground")
    add("-A", dest="addresses", metavar="FILE", type=_absolute, help="address file (default: /etc/rdma/ibacm_addr.cfg)")
    add("-O", dest="options", metavar="FILE", type=_absolute, help="options file (default: /etc/rdma/ibacm_opts.cfg)")
    mode = parser.add_mutually_exclusive_group().add_argument
    add("--systemd", action="store_true", help="run as a systemd service: in the foreground, logging to the journal")
    mode("--check-config", action="store_true", help="list what is wrong with the files, and exit 1 if anything is")
    add(
        "--simulate",
        metavar="NODES",
        type=_node_count,
        help="serve an in-memory subnet, in the foreground; needs --run-dir, unless with --doctor",
    )
    add("--run-dir", metavar="DIR", type=_absolute, help="where --simulate keeps its sockets and looks for its files")
    mode(
        "--watch",
        action="store_true",
        help="serve nobody, but count the kernel's path queries and how many acmd would spare; ibacm may be running",
    )
    mode(
        "--doctor",
        nargs="*",
        metavar="PEER",
        help="serve nobody, but test whether acmd works here, and echo these peers; ibacm and jobs may be running",
    )
    add("--verbose", action="store_true", help="list all of --doctor's findings, however many rails there are")
    add("--interval", metavar="SECONDS", type=_seconds, help=f"between --watch's reports (default: {WATCH_INTERVAL_S})")
    add("--ports", metavar="N", type=_node_count, help="how many ports the subnet has, for --watch's estimate")
    add(
        "--json",
        action="store_true",
        help="print --doctor's findings, or each of --watch's reports, as JSON",
    )
    mode(
        "--restore-kernel-timeout",
        action="store_true",
        help="as root, undo what a killed acmd left in the kernel: a longer wait for replies, and neighbour entries",
    )
    add("--version", action="version", version=f"acmd {__version__}")
    return parser
