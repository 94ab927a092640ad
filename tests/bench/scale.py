"""Larger subnets, and many nodes at once, on the lab."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from tests.bench.contender import NODES, Contender, slow_sa, stock_and_ours
from tests.bench.report import SideBySide, Table, medians
from tests.lab.daemons import ACMD, IBACM, cpu_seconds
from tests.lab.fabric.subnet import Fabric
from tests.lab.waiting import timed

SIZES = (700, 7000)
DAEMONS = 16
TOGETHER = (
    "Until the last node has finished (s)",
    "SA requests",
    "OpenSM's CPU time (s)",
    "Echoes",
    "Each daemon's CPU time (s)",
)


def growth() -> Table:
    """Time and memory of a cold launch as the subnet grows tenfold."""
    columns = ("Launch (s)", "SA requests", "Memory (MiB)", "Start (s)")
    table = Table(("Daemon", "Nodes", *columns))
    for nodes in SIZES:
        with stock_and_ours(nodes) as (stock, ours):
            table.rows.append(("ibacm", nodes, *stock.cold_launch(1)))
            table.rows.append(("acmd", nodes, *medians(5, partial(ours.cold_launch, 1))))
    table.rows.sort(key=lambda row: row[0] != "ibacm")
    return table


def launch_together(fabric: Fabric, command: tuple) -> tuple[float, ...]:
    """The figures of TOGETHER, for one rank on each of many nodes."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(Contender(fabric.host(n + 1), command, DAEMONS + 1)) for n in range(DAEMONS)]

        def spent() -> tuple[float, ...]:
            return (
                sum(node.sa_requests() for node in nodes),
                cpu_seconds(fabric.opensm.pid),
                sum(node.sa_requests("echo") for node in nodes),
                sum(cpu_seconds(node.daemon.process.pid) for node in nodes) / DAEMONS,
            )

        before = spent()
        with slow_sa(fabric), ThreadPoolExecutor(DAEMONS) as threads:
            _, seconds = timed(lambda: list(threads.map(lambda node: node.resolve_every_peer(1), nodes)))
        return seconds, *(now - then for now, then in zip(spent(), before, strict=True))


def together() -> Table:
    """Sixteen daemons launch at once against one OpenSM."""
    table = SideBySide()
    with Fabric(NODES) as fabric:
        stock, ours = (launch_together(fabric, command) for command in (IBACM, ACMD))
    for row in zip(TOGETHER, stock, ours, strict=True):
        table.add_cost(*row)
    return table
