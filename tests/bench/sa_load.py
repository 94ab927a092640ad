"""What the real OpenSM spends on each kind of request, which the model's costs are held against."""

import time
from collections.abc import Callable
from typing import NamedTuple

from tests.bench.contender import Contender, stock_and_ours
from tests.bench.report import Table
from tests.lab.daemons import cpu_seconds
from tests.lab.programs import sa_paths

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
    """OpenSM's CPU time for a query and for a table, and the requests of an idle daemon."""
    measured = measured_costs()
    rows = [
        ("OpenSM's CPU for a single path query (µs)", measured.query_s * 1e6),
        ("OpenSM's CPU for each path in a table (µs)", measured.table_path_s * 1e6),
    ]
    for event, requests in (("boot", measured.at_boot), ("failover", measured.at_failover)):
        rows += [(f"Requests of an idle {name} at {event}", count) for name, count in requests._asdict().items()]
    return Table(("Measured", "Value"), rows)
