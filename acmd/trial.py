"""`acmd --doctor`: the tests of `acmctl doctor`, with no daemon of ours, while ibacm and jobs go on.

It starts a node as the daemon does, but no server: it takes no socket or lock, and does not hear the kernel. The node
is *on trial*, so it joins none of ibacm's groups, answers no peer, publishes nothing, and does not overhear ARP. The
one thing that it changes at the SA is its membership of a group that only trials use, which it gives up again.
"""

from __future__ import annotations

import signal
from argparse import Namespace
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

import trio

from acmd.admin.caches import Caches
from acmd.admin.commands import running_options
from acmd.admin.doctor import Doctor
from acmd.admin.explain import Tracer
from acmd.admin.health import Health
from acmd.admin.names import Names
from acmd.admin.recorder import Recorder
from acmd.admin.reports import Reporter
from acmd.admin.statistics import Statistics
from acmd.admin.targets import Targets
from acmd.config.settings import Settings
from acmd.ctl import doctor as printing
from acmd.ctl.destinations import destinations
from acmd.host.interfaces import Host
from acmd.host.machine import ADAPTER_PATIENCE_S
from acmd.host.os.askers import Process
from acmd.lookup.context import Counters
from acmd.node.node import Node
from acmd.node.resolver import Resolver
from acmd.wire.control.diagnosis import Diagnose, Diagnosis
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.control.status import ClientCounts
from acmd.wire.question import parse_target


class _NoServers:
    def client_counts(self) -> ClientCounts:
        return ClientCounts(connected=0, limit=0, accepted=0, refused=0, dropped=0)

    def kernel_counts(self) -> None:
        return None

    def requests_by_process(self) -> Counter[tuple[int, int]]:
        return Counter()


async def diagnose(host: Host, settings: Settings, command: Diagnose, *, simulated: bool = False) -> Diagnosis:
    """If this is cancelled, it still leaves the groups that it has joined."""
    options = replace(settings.options, on_trial=True, subscribe_traps=False, route_preload=False)
    counters = Counters()
    recorder = Recorder()
    node = Node(host, replace(settings, options=options), counters, recorder, lambda: None)
    resolver = Resolver(node, counters, recorder)
    health = Health(node, host.network, counters)
    reporter = Reporter(Statistics(node, counters), health, _NoServers(), recorder, [], simulated)
    tracer = Tracer(node, host.network, resolver, Targets(node, host.network, Caches(node)))
    doctor = Doctor(node, host.network, tracer, Names(node), reporter)
    # The node outlives a cancellation of the tests, since they need it to leave their groups.
    running = trio.CancelScope(shield=True)
    started = trio.Event()

    async def run_node() -> None:
        with running:
            async with trio.open_nursery() as parts:
                parts.start_soon(resolver.run)
                await parts.start(node.run)
                started.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_node)
        try:
            with trio.move_on_after(ADAPTER_PATIENCE_S + 1):
                await started.wait()
                while node.adapters.starting_since is not None:
                    await node.changed.wait()
            diagnosis = await doctor.diagnose(command, Process(0, 0), tuple(running_options(settings)))
        finally:
            running.cancel()
    # The cost includes that of starting the ports.
    return replace(diagnosis, sa_requests=sum(port.sa_counters.requests for port in diagnosis.status.ports))


async def _unless_signalled(work: Callable[[], Awaitable[Diagnosis]]) -> Diagnosis | None:
    async def cancel_at_a_signal() -> None:
        await anext(signals)
        nursery.cancel_scope.cancel()

    diagnosis = None
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_at_a_signal)
            diagnosis = await work()
            nursery.cancel_scope.cancel()
    return diagnosis


def run_doctor(make_host: Callable[[], Host], settings: Settings, arguments: Namespace) -> int:
    """Print the findings, and return the exit status. Raises ControlError if there are none."""
    try:
        peers = [peer for text in arguments.doctor for peer in destinations(text)]
        command = printing.command_for(peers, table=True)
        for peer in command.dest or ():
            parse_target(peer, ())
    except ValueError as error:
        raise ControlError(Refusal.USAGE, str(error)) from None
    simulated = bool(arguments.simulate)
    diagnosis = trio.run(_unless_signalled, lambda: diagnose(make_host(), settings, command, simulated=simulated))
    if diagnosis is None:
        raise ControlError(Refusal.FAILED, "the doctor was interrupted")
    return printing.report(list(diagnosis.findings), diagnosis, as_json=arguments.json, verbose=arguments.verbose)
