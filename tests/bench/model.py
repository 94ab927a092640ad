"""Launches of up to 40,000 nodes in a model, with acmd, with ibacm and with no daemon.

The times are the model's, and nothing here was measured on hardware. A "~" marks a run that was cut short, whose time
allows for the SA to answer the remaining lookups. Routes that would fail after that point are not counted.
"""

import argparse
import gc
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tests.bench.model_acmd import Acmd
from tests.bench.model_launch import Cluster, Figures, Ibacm, Launch, NoDaemon
from tests.bench.report import Table, shown

# Without acmd every lookup is a query, so this many nodes stand for all, and the run ends after this many queries.
_MOST_NODES = 256
_MOST_QUERIES = 100_000
# A fault may make sharing this much slower than no sharing, which is a few of the SA's round trips in a launch.
_FEW_ROUND_TRIPS_S = 1.0


class Case(NamedTuple):
    """A launch, and the bounds that acmd must keep in it. In every case, no route may fail and no transfer abort."""

    name: str
    launch: Launch
    seconds: float = math.inf
    queries: float = math.inf
    tables: float = math.inf
    queue_s: float = math.inf
    has_fault: bool = False  # Its time is bounded by that of the same launch without sharing.
    is_slow: bool = False


def _fault(name, ports=2048, *, is_slow=False, **fault):
    return Case(f"{ports:,} nodes; {name}", Launch(ports, **fault), has_fault=True, is_slow=is_slow)


_IPOIB_FAILOVER = Launch(4096, peers=200, ranks=1, ipoib=True, new_sm=True)
CASES = (
    Case("One node, 580 peers", Launch(580, job=1), queries=32),
    Case("One node, 580 peers; QoS", Launch(580, job=1, ephemeral_qos=True), queries=32),
    Case("One node, 2,048 peers; a table request is lost", Launch(2048, job=1, lost_tables=1), queries=60),
    Case("2,048 nodes", Launch(2048), seconds=2),
    Case("2,048 nodes; QoS", Launch(2048, ephemeral_qos=True), seconds=2),
    Case("4,096 nodes, 1 rank", Launch(4096, ranks=1)),
    Case("4,096 nodes", Launch(4096)),
    Case("4,096 nodes, after a table of 40 ports", Launch(4096, counted_ports=40)),
    Case("4,096 nodes, 200 IPoIB peers, after a failover", _IPOIB_FAILOVER),
    Case("10,000 nodes", Launch(10_000), seconds=6, queries=12, tables=48, queue_s=1),
    Case("10,000 nodes; QoS", Launch(10_000, ephemeral_qos=True), seconds=6, queries=12, tables=48, queue_s=1),
    Case("10,000 clients, 200 servers, at boot or failover", Launch(10_000, peers=200, new_sm=True), seconds=6),
    Case("10,000 nodes start over 30 s", Launch(10_000, spread_s=30), queue_s=1, is_slow=True),
    Case("10,000 nodes start over 6 minutes", Launch(10_000, spread_s=360), queue_s=1),
    Case("20,000 nodes, 5 us a segment", Launch(20_000, packet_s=5e-6), is_slow=True),
    Case("40,000 nodes", Launch(40_000), seconds=25),
    Case("40,000 nodes; QoS", Launch(40_000, ephemeral_qos=True), seconds=25, is_slow=True),
    Case("40,000 nodes whose kernels resend", Launch(40_000, kernel_resends=True), seconds=25, is_slow=True),
    Case("2,048 nodes, no sharing", Launch(2048, sharing=False), seconds=20),
    Case("2,048 nodes, no sharing, 5 us a segment", Launch(2048, sharing=False, packet_s=5e-6), is_slow=True),
    Case("10,000 nodes, no sharing", Launch(10_000, sharing=False), queue_s=1, is_slow=True),
    Case("20,000 nodes, no sharing", Launch(20_000, sharing=False), is_slow=True),
    _fault("announcements take 200 ms", multicast_delay_s=0.2),
    _fault("the first 16 fetchers die", dying_fetchers=16),
    _fault("multicast loses 30%", multicast_loss=0.3),
    _fault("multicast is down for 10 s", multicast_down_s=10),
    _fault("multicast is down for good", multicast_down_s=math.inf, is_slow=True),
    _fault("the SA drops every table", 256, lost_tables=math.inf),
    _fault("the SA drops every table", lost_tables=math.inf, is_slow=True),
)


@cache
def run(launch: Launch, node_class=Acmd) -> Figures:
    """Return the figures of one launch in which every node is of that class."""
    gc.disable()  # Millions of small objects would make the collector take most of the time.
    try:
        return Cluster(launch).run(node_class, math.inf if node_class is Acmd else _MOST_QUERIES)
    finally:
        gc.enable()


def run_without_acmd(launch: Launch, node_class) -> Figures:
    """The settings that matter only to acmd are dropped, so that cases which differ only in those share one run."""
    kept = {name: getattr(launch, name) for name in ("ports", "peers", "ranks", "spread_s", "ipoib", "kernel_resends")}
    nodes = launch.job or launch.ports
    job = min(nodes, _MOST_NODES)
    return run(Launch(job=job, crowd=launch.crowd * nodes / job, **kept), node_class)


def missed_bounds(case: Case) -> list[str]:
    figures = run(case.launch)
    most_s = case.seconds
    if case.has_fault:
        unshared = Launch(case.launch.ports, sharing=False, lost_tables=case.launch.lost_tables)
        most_s = run(unshared).seconds + _FEW_ROUND_TRIPS_S
    held = {
        "time": figures.seconds <= most_s and not figures.is_estimate,
        "queries": figures.queries <= case.queries,
        "tables": figures.tables <= case.tables,
        "queue": figures.longest_queue_s < case.queue_s,
        "routes": not figures.failed_routes,
        "transfers": not figures.aborted,
    }
    return [bound for bound, holds in held.items() if not holds]


def _outcome(figures: Figures) -> str:
    if figures.failed_routes:
        return "routes fail"
    return f"{'~' if figures.is_estimate else ''}{shown(figures.seconds)} s"


COLUMNS = (
    "Launch", "No daemon", "ibacm", "acmd", "Queries a node", "Tables", "Longest queue (s)", "Refused", "Bounds missed"
)  # fmt: skip


def _rows(cases) -> Iterator[tuple]:
    for case in cases:
        ours = run(case.launch)
        others = (_outcome(run_without_acmd(case.launch, each)) for each in (NoDaemon, Ibacm))
        costs = ours.queries, ours.tables, ours.longest_queue_s, ours.refusals
        yield case.name, *others, _outcome(ours), *costs, ", ".join(missed_bounds(case)) or "none"


def launches(*, slow=False) -> Table:
    """Whole clusters launch in a model, in which every node runs acmd's own rules."""
    return Table(COLUMNS, list(_rows(case for case in CASES if slow or not case.is_slow)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.bench.model", description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="run only the cases with this in their name")
    parser.add_argument("--slow", action="store_true", help="add the slow cases, which take most of an hour")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    cases = [case for case in CASES if given.words in case.name and (given.slow or not case.is_slow)]
    if not cases:
        parser.error(f"no case has {given.words!r} in its name; the slow ones need --slow")
    cases = [case._replace(launch=replace(case.launch, seed=given.seed)) for case in cases]
    rows = []
    for row in _rows(cases):
        rows.append(row)
        print(f"{len(rows)} of {len(cases)}: {row[0]}: {row[3]}", file=sys.stderr)
    print(Table(COLUMNS, rows).markdown())
    return any(map(missed_bounds, cases))


if __name__ == "__main__":
    sys.exit(main())
