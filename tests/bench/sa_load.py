"""What the SA spends on each kind of request, measured on the lab; and from that, its load on large subnets."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from acmd.lookup.timing import samples_per_s, table_price
from tests.bench.contender import Contender, stock_and_ours
from tests.bench.report import Table
from tests.lab.daemons import cpu_seconds
from tests.lab.programs import sa_paths

SIZES = (10_000, 40_000)
RANKS_PER_NODE = 16
STEADY_LOOKUPS_PER_S = 10
TABLES = 20
SETTLE_S = 3


class Requests(NamedTuple):
    """Of one node."""

    ibacm: int
    acmd: int


class Costs(NamedTuple):
    query_s: float
    table_path_s: float
    at_boot: Requests
    at_failover: Requests


def requests_caused_by(pair: tuple[Contender, Contender], action: Callable[[], object]) -> Requests:
    """Apart from path queries: the benchmark asks for one path to see that a daemon is up."""
    before = [each.sa_requests() - each.sa_requests("path") for each in pair]
    action()
    time.sleep(SETTLE_S)
    return Requests(*(each.sa_requests() - each.sa_requests("path") - n for each, n in zip(pair, before, strict=True)))


@functools.cache
def measured_costs() -> Costs:
    with stock_and_ours() as pair:
        stock = pair[0]
        fabric = pair[0].fabric

        def sa_cpu_s_per(count: Callable[[], int]) -> float:
            before = cpu_seconds(fabric.opensm.pid)
            done = count()
            return (cpu_seconds(fabric.opensm.pid) - before) / done

        at_boot = requests_caused_by(pair, lambda: [each.__enter__() for each in pair])  # they end with the fabric
        query_s = sa_cpu_s_per(lambda: stock.load(1, stock.peers, dests=stock.peers)["good"])
        table_path_s = sa_cpu_s_per(lambda: sum(len(sa_paths(stock.host)) for _ in range(TABLES)))
        return Costs(query_s, table_path_s, at_boot, requests_caused_by(pair, lambda: fabric.restart_sm(5)))


def costs() -> Table:
    """The model's inputs."""
    measured = measured_costs()
    rows = [
        ("OpenSM's CPU for a single path query (µs)", measured.query_s * 1e6),
        ("OpenSM's CPU for each path in a table (µs)", measured.table_path_s * 1e6),
    ]
    for event, requests in (("boot", measured.at_boot), ("failover", measured.at_failover)):
        rows += [(f"Requests of an idle {name} at {event}", count) for name, count in requests._asdict().items()]
    return Table(("Measured", "Value"), rows)


def model() -> Table:
    """Seconds of the SA's CPU for the whole subnet."""
    query_s, table_path_s, at_boot, at_failover = measured_costs()
    table = Table(("Event", "Nodes", "No daemon", "ibacm", "acmd"))
    for nodes in SIZES:
        every_rank = RANKS_PER_NODE * (nodes - 1)
        every_peer = nodes - 1
        by_table = table_price(nodes) + 1 + nodes * table_path_s / query_s
        queries_per_node = {
            "Boot": (0, *at_boot),
            "Launch": (every_rank, every_peer, by_table),
            "Failover, idle": (0, *at_failover),
            "Failover, then a launch": (every_rank, at_failover.ibacm, at_failover.acmd + by_table),
            "Steady use, each second": (STEADY_LOOKUPS_PER_S, 0, samples_per_s(nodes)),
        }
        table.rows += [(event, nodes, *(nodes * n * query_s for n in each)) for event, each in queries_per_node.items()]
    return table
