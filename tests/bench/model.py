"""Named workloads of up to 40,000 nodes in the cluster model, with acmd, with ibacm and with no daemon.

The times are the model's, and nothing here was measured on hardware. A "~" marks a run that was cut short, whose time
allows for the SA to answer the remaining lookups. Routes that would fail after that point are not counted.

Usage: python -m tests.bench.model [WORDS] [--slow] [--seed SEED]
"""

import argparse
import math
import sys
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from tests.bench.model_acmd import Acmd
from tests.bench.model_days import day_of
from tests.bench.model_launch import Ibacm, NoDaemon, run
from tests.bench.model_workload import Figures, Job, Qos, Workload, whole_machine
from tests.bench.report import Table, shown

# Without acmd every lookup is a query, so this many nodes stand for all, and the run ends after this many queries.
_MOST_NODES = 256
_MOST_QUERIES = 100_000
# A fault may make sharing this much slower than no sharing, which is a few of the SA's round trips in a launch.
_FEW_ROUND_TRIPS_S = 1.0


class Case(NamedTuple):
    """A launch, and the bounds that acmd must keep in it. In every case, no route may fail and no transfer abort."""

    name: str
    work: Workload
    seconds: float = math.inf
    has_fault: bool = False  # Its time is bounded by that of the same launch without sharing.
    is_slow: bool = False


def _fault(name, ports=2048, *, is_slow=False, **fault):
    return Case(f"{ports:,} nodes; {name}", whole_machine(ports, **fault), has_fault=True, is_slow=is_slow)


def one_node(ports, **settings):
    return Workload(ports, (Job(1, ports - 1),), **settings)


CASES = (
    Case("One node, 580 peers", one_node(581)),
    Case("One node, 2,048 peers", one_node(2049)),
    Case("One node, 2,048 peers; a table request is lost", one_node(2049, lost_tables=1)),
    Case("2,048 nodes", whole_machine(2048), seconds=1.5),
    Case("2,048 nodes; QoS off", whole_machine(2048, qos=Qos.OFF), seconds=1.5),
    Case("4,096 nodes", whole_machine(4096)),
    Case("4,096 nodes, 1 rank", whole_machine(4096, ranks=1)),
    Case("10,000 nodes", whole_machine(10_000), seconds=13),
    Case("10,000 nodes; eight SA threads", whole_machine(10_000, threads=8), seconds=6),
    Case("10,000 nodes start over 30 s", whole_machine(10_000, spread_s=30), is_slow=True),
    Case("20,000 nodes", whole_machine(20_000), seconds=45),
    Case("20,000 nodes; eight SA threads", whole_machine(20_000, threads=8), is_slow=True),
    Case("10,000 nodes; 5 µs a packet", whole_machine(10_000, packet_s=5e-6), is_slow=True),
    Case("40,000 nodes", whole_machine(40_000), is_slow=True),
    Case("2,048 nodes; a QoS policy", whole_machine(2048, qos=Qos.POLICY), is_slow=True),
    Case("2,048 nodes; a QoS policy, one TCP port", whole_machine(2048, one_service=True, qos=Qos.POLICY)),
    Case(
        "2,048 nodes; a QoS policy, `share_tables always`", whole_machine(2048, share_tables="always", qos=Qos.POLICY)
    ),
    Case("2,048 nodes; `share_tables no`", whole_machine(2048, share_tables="no")),
    _fault("multicast takes 200 ms", multicast_delay_s=0.2),
    _fault("multicast loses 30%", multicast_loss=0.3),
    _fault("multicast loses all", multicast_loss=1, is_slow=True),
    _fault("the SA drops every table", 256, lost_tables=math.inf),
)


@cache
def with_acmd(work: Workload) -> Figures:
    return run(work, Acmd)


@cache
def _run_briefly(work: Workload, daemon_class) -> Figures:
    return run(work, daemon_class, _MOST_QUERIES)


def without_acmd(work: Workload, daemon_class) -> Figures:
    """IPoIB's paths are left out, since their shorter timeout would fail these runs at half the size.

    So are the settings that matter only to acmd, and cases that differ only in those share one run.
    """
    (job,) = work.jobs
    nodes = min(job.nodes, _MOST_NODES)
    shared = {name: getattr(work, name) for name in ("ports", "threads", "packet_s", "seed")}
    jobs = (replace(job, nodes=nodes),)
    return _run_briefly(Workload(jobs=jobs, ipoib_peers=0, crowd=job.nodes / nodes, **shared), daemon_class)


def missed_bounds(case: Case) -> list[str]:
    figures = with_acmd(case.work)
    most_s = case.seconds
    if case.has_fault:
        unshared = whole_machine(case.work.ports, share_tables="no", lost_tables=case.work.lost_tables)
        most_s = with_acmd(unshared).seconds + _FEW_ROUND_TRIPS_S
    missed = {"time": figures.seconds > most_s, "routes": figures.failed_routes, "transfers": figures.aborted}
    return [bound for bound, is_missed in missed.items() if is_missed]


def _outcome(figures: Figures) -> str:
    if figures.failed_routes:
        return "routes fail"
    return f"{'~' if figures.is_estimate else ''}{shown(figures.seconds)} s"


def _table_of(cases) -> Table:
    costs = "Requests a node", "Tables", "Longest queue (s)", "Refused", "Bystander's failures"
    table = Table(("Launch", "No daemon", "ibacm", "acmd", *costs, "Bounds missed"))
    for case in cases:
        ours = with_acmd(case.work)
        outcomes = map(_outcome, (without_acmd(case.work, NoDaemon), without_acmd(case.work, Ibacm), ours))
        requests = ours.requests / len(ours.supplies)
        costs = requests, ours.tables, ours.longest_queue_s, ours.refusals, ours.failed_bystanders
        table.rows.append((case.name, *outcomes, *costs, ", ".join(missed_bounds(case)) or "none"))
    return table


def launches() -> Table:
    """Whole clusters look up their paths in a model, in which every node runs acmd's own rules."""
    return _table_of(case for case in CASES if not case.is_slow)


# These would be far worse off than with no daemon under rules that suit only a whole machine's launch.
ORDINARY = {
    "16 nodes on 40,000 ports": Workload(40_000, (Job(16, 15),), ipoib_peers=0),
    "10,000 nodes with 12 peers each, starting over 5 minutes": Workload(
        10_000, (Job(10_000, 12, spread_s=300),), ipoib_peers=0
    ),
    "4,000 nodes of 40,000 with 26 peers, starting over 2 minutes": Workload(
        40_000, (Job(4000, 26, spread_s=120, packed=False),), ipoib_peers=0
    ),
    "120 routes at once, while others keep the SA at 0.25 s": Workload(
        10_000, (Job(1, 120, ranks=120),), ipoib_peers=0, foreign_s=0.25
    ),
    "10,000 nodes each need 16 IPoIB paths": Workload(10_000, (Job(10_000, 16),)),
}


def ordinary() -> Table:
    """Small and spread-out jobs in the model, beside no daemon."""
    table = Table(("Workload", "Daemon", "Slowest node", "The SA's time (s)", "Tables", "Bounds missed"))
    for name, work in ORDINARY.items():
        day = day_of(work)
        ours = day.ours if day else with_acmd(work)
        missed = day.missed_bounds if day else missed_bounds(Case(name, work))
        table.rows.append(
            (name, "none", *((_outcome(day.none), day.none.sa_s) if day else ("routes fail", "")), "", "")
        )
        table.rows.append(("", "acmd", _outcome(ours), ours.sa_s, ours.tables, ", ".join(missed) or "none"))
    return table


def chosen(cases, description) -> list:
    """The cases that the command line asks for."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="?", default="", help="run only the launches with this in their name")
    parser.add_argument("--slow", action="store_true", help="run the slow ones instead, which take minutes")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    cases = [case for case in cases if given.words in case.name and case.is_slow == given.slow]
    if not cases:
        parser.error(f"no {'slow' if given.slow else 'quick'} launch has {given.words!r} in its name")
    return [case._replace(work=replace(case.work, seed=given.seed)) for case in cases]


def main() -> int:
    cases = chosen(CASES, __doc__)
    for number, case in enumerate(cases, 1):
        print(f"{number} of {len(cases)}: {case.name}: {_outcome(with_acmd(case.work))}", file=sys.stderr)
    print(_table_of(cases).markdown())
    return any(map(missed_bounds, cases))


if __name__ == "__main__":
    sys.exit(main())
