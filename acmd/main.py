"""The `acmd` command: from the command line to a running daemon, and back to an exit status."""

from __future__ import annotations

import argparse
import errno
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

from acmd.arguments import WATCH_INTERVAL_S, build_parser
from acmd.config.hosts import TooManyHosts
from acmd.config.lines import Problems
from acmd.config.routes import read_routes
from acmd.config.settings import Files, Settings, with_hosts
from acmd.daemon import Daemon, Resources
from acmd.host.interfaces import Host
from acmd.host.machine import Machine
from acmd.host.net.marked_entries import withdraw_all
from acmd.host.net.rdma_netlink import open_kernel_socket, restore_kernel_timeout
from acmd.host.net.rtnetlink import Rtnetlink
from acmd.host.os import logs, process
from acmd.host.os.process import CannotStart
from acmd.host.os.systemd import Notifier
from acmd.keeper.protocol import KEEPER_SOCKET
from acmd.serve.handover import Handover, UncleanStop, inherit
from acmd.serve.keeper_link import KeeperLink
from acmd.serve.listeners import open_listeners
from acmd.serve.reloads import SettingsReader
from acmd.wire.control.protocol import CONTROL_SOCKET, RUN_DIR, ControlError, Refusal
from acmd.wire.text import Trouble, printable

log = logging.getLogger(__name__)

CANNOT_START = 255  # as ibacm
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def parse_arguments() -> argparse.Namespace:
    parser = build_parser()
    arguments = parser.parse_args()
    is_doctor = arguments.doctor is not None
    if bool(arguments.simulate) != bool(arguments.run_dir) and not (is_doctor and arguments.simulate):
        parser.error("--simulate and --run-dir go together")
    if arguments.run_dir and arguments.run_dir.resolve() in (Path(RUN_DIR).resolve(), Path("/var/run").resolve()):
        parser.error(f"real programs look in {RUN_DIR}, and must not get simulated paths; choose another --run-dir")
    if (arguments.interval or arguments.ports) and not arguments.watch:
        parser.error("--interval and --ports go with --watch")
    if arguments.json and not (arguments.watch or is_doctor):
        parser.error("--json goes with --watch or --doctor")
    if arguments.verbose and not is_doctor:
        parser.error("--verbose goes with --doctor")
    if arguments.watch and arguments.simulate:
        parser.error("--watch hears the real kernel, and cannot go with --simulate")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    files = Files(arguments.options, arguments.addresses)
    if arguments.run_dir:
        files = replace(files, directory=arguments.run_dir)
    if arguments.check_config:
        return check_config(files)
    if arguments.doctor is not None:
        return doctor(arguments, files)
    try:
        if arguments.watch:
            watch(arguments)
        elif arguments.restore_kernel_timeout:
            with suppress(OSError):  # a kernel without RDMA netlink has no timeout
                restore_kernel_timeout()
            with suppress(OSError):  # It needs CAP_NET_ADMIN.
                withdraw_all(Rtnetlink())
        else:
            prepare_process()
            (simulate if arguments.simulate else serve)(arguments, files)
    except CannotStart as error:
        print(f"acmd: {printable(str(error))}", file=sys.stderr)
        return CANNOT_START
    return 0


def watch(arguments: argparse.Namespace) -> None:
    from acmd.watch.command import run_watch

    run_watch(arguments.interval or WATCH_INTERVAL_S, arguments.ports, as_json=arguments.json)


def doctor(arguments: argparse.Namespace, files: Files) -> int:
    from acmd.sim.subnet import Subnet
    from acmd.trial import run_doctor

    logs.configure("stderr", 0, journal=False)
    logging.disable(logging.WARNING)  # The findings say all that, so only an internal error is logged.
    make_host: Callable[[], Host] = (lambda: Subnet(arguments.simulate).host(1)) if arguments.simulate else Machine
    try:
        if os.geteuid() and not arguments.simulate:
            raise ControlError(Refusal.DENIED, "only root may use --doctor", "try again with sudo")
        return run_doctor(make_host, first_settings(files), arguments)
    except ControlError as error:
        print(f"acmd: {printable(str(error))}", file=sys.stderr)
        return 2 if error.kind is Refusal.USAGE else 1


def prepare_process() -> None:
    os.umask(0o022)
    process.raise_descriptor_limit()
    # Signals wait until the daemon can act on them, since to die while starting could close inherited connections.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def check_config(files: Files) -> int:
    problems = Problems()
    settings = files.read_without_hosts()
    try:
        settings = with_hosts(settings)
    except TooManyHosts as error:
        problems.messages.append(str(error))
    if settings.options.route_preload:
        read_routes(settings.options.route_data_file, problems, None)
    for message in (found := settings.problems + problems.messages):
        print(printable(message), file=sys.stderr)
    if not found:
        print(
            f"The configuration is good: {len(settings.assignments or ())} own addresses, {len(settings.hosts)} hosts."
        )
    return 1 if found else 0


def open_log(settings: Settings, *, journal: bool = False, default: str | None = None) -> None:
    logs.configure(settings.options.log_file or default, settings.options.log_level, journal=journal)
    for message in settings.problems:
        log.warning("%s", message, extra={"bounded": True})


def first_settings(files: Files) -> Settings:
    return trio.run(SettingsReader(files.read_without_hosts).read_what_it_can)


def left_behind(run_dir: Path) -> UncleanStop | None:
    """Detect a crash by the control socket, which every orderly end removes. Call this with the lock held."""
    return UncleanStop(None) if os.path.exists(run_dir / CONTROL_SOCKET) else None


def serve(arguments: argparse.Namespace, files: Files) -> None:
    notifier = Notifier()
    inherited = inherit()
    handover = Handover(inherited=inherited, keeper=KeeperLink(KEEPER_SOCKET) if inherited.listeners else None)
    handover.begin()
    on_ready = process.detach() if not (arguments.foreground or arguments.systemd) else lambda: None
    settings = first_settings(files)
    with process.single_instance(settings.options.lock_file):
        reopen_log = partial(open_log, journal=arguments.systemd)
        reopen_log(settings)
        unclean_stop = handover.unclean_stop or left_behind(Path(RUN_DIR))
        with open_listeners(
            Path(RUN_DIR), settings.options, inherited.listeners, systemd=arguments.systemd
        ) as listeners:
            resources = Resources(
                listeners, files.read_without_hosts, reopen_log, notifier, handover=handover, unclean_stop=unclean_stop
            )
            try:
                resources.netlink = open_kernel_socket(inherited.netlink)
            except OSError as error:
                if error.errno != errno.EPROTONOSUPPORT:  # a kernel without RDMA netlink has no queries to offer
                    resources.notes.append(Trouble(f"the kernel's path queries are not served: {error.strerror}"))
            trio.run(run, Machine, settings, resources, on_ready)


def simulate(arguments: argparse.Namespace, files: Files) -> None:
    from acmd.sim.subnet import Subnet

    settings = first_settings(files)
    run_dir = arguments.run_dir
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotStart(f"cannot make {run_dir}: {error.strerror}") from None
    with process.single_instance(run_dir / "acmd.pid"):
        reopen_log = partial(open_log, default="stderr")
        reopen_log(settings)
        unclean_stop = left_behind(run_dir)
        with open_listeners(run_dir, settings.options, [], private=True) as listeners:
            resources = Resources(
                listeners, files.read_without_hosts, reopen_log, unclean_stop=unclean_stop, simulated=True
            )
            trio.run(run, lambda: Subnet(arguments.simulate).host(1), settings, resources, lambda: None)


async def run(
    make_host: Callable[[], Host], settings: Settings, resources: Resources, on_ready: Callable[[], None]
) -> None:
    with trio.open_signal_receiver(*SIGNALS) as signals:
        daemon = Daemon(make_host(), settings, resources)
        async with trio.open_nursery() as nursery, trio.open_nursery() as collector:
            await nursery.start(daemon.run)
            collector.start_soon(process.collect_garbage_when_quiet)
            on_ready()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
            async for number in signals:
                if number != signal.SIGHUP:
                    break
                daemon.reloads.request()
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # a second signal must not cut the clean-up short
            daemon.stop()
            collector.cancel_scope.cancel()
