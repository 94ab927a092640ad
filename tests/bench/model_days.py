"""Ordinary days: workloads drawn at random, each run with acmd and with no daemon.

Of the workloads that succeed with no daemon, acmd must keep these bounds:

    routes   No route fails, the bystander's included.
    SA       The SA's time is at most twice no daemon's, plus three tables.
    tables   A job with fewer than N / 32 peers fetches no table, if with no daemon the SA is always quick.
    time     Each job's slowest node takes at most twice as long as with no daemon, plus 20 of that job's mean round
             trips. This one must hold in 99 workloads of 100, and the others in all.

Usage: python -m tests.bench.model_days [--first SEED] [--count COUNT]
"""

import argparse
import itertools
import math
import random
import sys
from collections.abc import Iterable, Iterator
from statistics import median
from typing import NamedTuple

from acmd.sim.sa import QUERY_S
from tests.bench.model_acmd import Acmd
from tests.bench.model_launch import NoDaemon, run
from tests.bench.model_workload import LATENCY_S, Figures, Job, Qos, Workload
from tests.bench.report import Table

MOST_LOOKUPS = 50_000  # A job makes about so many at most, apart from IPoIB's, or no daemon would take hours to run.
_SMALL_JOB_NODES = 64
_QUICK_S = 0.02
_FEW_PEERS = 1 / 32  # of the subnet's ports
_SLOW_SHARE = 0.01
# The rules were tuned on seeds below this one.
FIRST_UNSEEN_SEED = 10_000


def draw(seed: int) -> Workload:
    """A first job of any size, often with a spread that just about fills the SA, and often a small job beside it."""
    dice = random.Random(seed)
    pick = dice.choice

    def between(low, high):
        return round(low * (high / low) ** dice.random(), 2)

    ports = pick([500, 1000, 2048, 4096, 10_000, 20_000, 40_000])
    rails = pick([1, 1, 2, 4])
    most_nodes = ports // rails - _SMALL_JOB_NODES
    sizes = [pick([most_nodes, int(between(2, most_nodes))]), int(between(2, _SMALL_JOB_NODES))]
    jobs = []
    for nodes in sizes[: pick([1, 2])]:
        most_peers = max(4, min(ports // rails - 1, MOST_LOOKUPS // (nodes * rails)))
        peers = pick([most_peers, int(between(4, most_peers))])
        ranks = pick([1, 16, 128])
        filling_s = round(nodes * rails * peers * QUERY_S * between(0.2, 3), 2)
        spread_s = pick([0.1, between(0.1, 300), max(0.1, filling_s)])
        think_s = pick([0, 0, 0, between(0.01, 5)]) if peers < 100 * ranks else 0
        start_s = between(0.01, 3) if jobs else 0
        jobs.append(Job(nodes, peers, ranks, spread_s, think_s, pick([True, False]), start_s))
    return Workload(
        ports,
        tuple(jobs),
        rails,
        ipoib_peers=pick([0, 16]),
        threads=pick([1, 1, 8]),
        packet_s=pick([2e-6, 5e-6]),
        foreign_s=pick([0, 0, 0, between(0.05, 1.5), 1.5]),
        seed=seed,
        daemon_share=pick([1, 1, 1, 0.5, 0.01]),
        qos=pick([Qos.OFF, Qos.NO_POLICY, Qos.NO_POLICY, Qos.POLICY]),
        one_service=pick([True, False]),
        lids_per_port=pick([1, 1, 1, 1.2, min(4, 48_000 / ports)]),
    )


class Day(NamedTuple):
    """One workload's figures with no daemon and with acmd. A share is of what the bound allows."""

    work: Workload
    none: Figures
    ours: Figures

    @property
    def failed_routes(self) -> int:
        return self.ours.failed_routes + self.ours.failed_bystanders

    @property
    def sa_ratio(self) -> float:
        return self.ours.sa_s / self.none.sa_s

    @property
    def sa_share(self) -> float:
        return self.ours.sa_s / (2 * self.none.sa_s + 3 * self.none.table_s)

    @property
    def needless_tables(self) -> int:
        work = self.work
        if LATENCY_S + work.foreign_s + self.none.longest_queue_s > _QUICK_S:
            return 0
        return sum(
            figures.tables
            for job, figures in zip(work.jobs, self.ours.jobs, strict=True)
            if job.peers + min(job.peers, work.ipoib_peers) < _FEW_PEERS * work.ports
        )

    @property
    def time_ratio(self) -> float:
        return max(ours.seconds / none.seconds for ours, none in zip(self.ours.jobs, self.none.jobs, strict=True))

    @property
    def time_share(self) -> float:
        pairs = zip(self.ours.jobs, self.none.jobs, strict=True)
        return max(ours.seconds / (2 * none.seconds + 20 * none.round_trip_s) for ours, none in pairs)

    @property
    def missed_bounds(self) -> list[str]:
        missed = {
            "routes": self.failed_routes,
            "SA": self.sa_share > 1,
            "tables": self.needless_tables,
            "time": self.time_share > 1,
        }
        return [bound for bound, is_missed in missed.items() if is_missed]


def day_of(work: Workload) -> Day | None:
    """Returns None if a route fails with no daemon."""
    none = run(work, NoDaemon)
    return None if none.failed_routes or none.failed_bystanders else Day(work, none, run(work, Acmd))


def days(seeds: Iterable[int]) -> Iterator[Day]:
    return filter(None, (day_of(draw(seed)) for seed in seeds))


def bounds_hold(sample: list[Day]) -> bool:
    missed = [bound for day in sample for bound in day.missed_bounds]
    return set(missed) <= {"time"} and len(missed) <= _SLOW_SHARE * len(sample)


def summary(sample: list[Day]) -> Table:
    measures = (
        ("Failed routes", "failed_routes", 0),
        ("The SA's time, over no daemon's", "sa_ratio", math.inf),
        ("The SA's time, over its bound", "sa_share", 1),
        ("Tables of a job with few peers on a quick SA", "needless_tables", 0),
        ("The slowest node, over no daemon's", "time_ratio", math.inf),
        ("The slowest node, over its bound", "time_share", 1),
    )
    table = Table((f"Of {len(sample)} workloads", "Median", "Worst", "Its seed", "Workloads past the bound"))
    for title, name, bound in measures:
        values = {day.work.seed: getattr(day, name) for day in sample}
        seed = max(values, key=values.get)
        past = str(sum(value > bound for value in values.values())) if bound < math.inf else ""
        table.rows.append((title, median(values.values()), values[seed], str(seed) if values[seed] else "", past))
    return table


def random_days() -> Table:
    """Twenty random workloads in the model, each beside no daemon."""
    return summary(list(itertools.islice(days(itertools.count(FIRST_UNSEEN_SEED)), 20)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=FIRST_UNSEEN_SEED, metavar="SEED")
    parser.add_argument("--count", type=int, default=500, help="of workloads that succeed with no daemon")
    given = parser.parse_args()
    sample = []
    for day in itertools.islice(days(itertools.count(given.first)), given.count):
        sample.append(day)
        shares = f"SA {day.sa_share:.2f}, time {day.time_share:.2f}; missed: {', '.join(day.missed_bounds) or 'none'}"
        print(f"{len(sample)} of {given.count}: seed {day.work.seed}: {shares}", file=sys.stderr)
    table = summary(sample)
    print(table.markdown())
    for day in sample:
        if day.missed_bounds or str(day.work.seed) in table.column("Its seed"):
            print(f"{day.work}\n  no daemon: {day.none}\n  acmd: {day.ours}")
    return not bounds_hold(sample)


if __name__ == "__main__":
    sys.exit(main())
