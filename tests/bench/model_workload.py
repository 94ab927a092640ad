"""What the cluster model is given, and what it gives back."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from acmd.sim.sa import PACKET_S

LATENCY_S = 0.001  # An idle SA's round trip, as in the simulator.


class Qos(Enum):
    OFF = auto()
    NO_POLICY = auto()  # The SM has `qos TRUE` and nothing else, which is NVIDIA's default.
    POLICY = auto()


@dataclass(frozen=True)
class Job:
    """Each rank asks its kernel for one peer after another. Between them, a port's ranks ask for each peer once."""

    nodes: int
    peers: int  # of each port
    ranks: int = 16  # on each port
    spread_s: float = 0.1  # The nodes start at random within this time.
    think_s: float = 0.0  # between a rank's lookups
    packed: bool = True  # The job has as few switches as can be. Otherwise its nodes are drawn at random.
    start_s: float = 0.0


@dataclass(frozen=True)
class Workload:
    ports: int
    jobs: tuple[Job, ...]
    rails: int = 1  # A node has so many ports, and each rail has switches of its own.
    ipoib_peers: int = 16  # Before its ranks begin, a port needs so many further paths at once, to answer ARP.
    threads: int = 1  # of the SA
    packet_s: float = PACKET_S
    foreign_s: float = 0.0  # Somebody else's queue adds this to every reply.
    crowd: float = 1  # Each request costs the SM's host as much as this many.
    seed: int = 1
    # The rest matters only to acmd.
    daemon_share: float = 1.0  # of the nodes
    qos: Qos = Qos.NO_POLICY
    one_service: bool = False  # All peers listen on one TCP port. Otherwise each has an ephemeral one.
    share_tables: str = "yes"  # the option
    lids_per_port: float = 1.0  # The highest LID overstates the number of ports by this factor.
    rare_classes: int = 1  # A shared table has so many classes that none of the port's answers covers.
    cached: bool = False  # Every port has a table from an earlier job.
    multicast_delay_s: float = 0.02  # This is a guess, and allows for the daemons' work at both ends.
    multicast_loss: float = 0.0
    lost_tables: float = 0  # The first table requests are lost.


def whole_machine(ports: int, ranks: int = 16, spread_s: float = 0.1, **settings) -> Workload:
    """Every node asks for every other."""
    return Workload(ports, (Job(ports, ports - 1, ranks, spread_s),), **settings)


class Place(NamedTuple):
    """One port of a job."""

    job: int  # as an index of the workload's
    number: int  # as in the simulator, from 0
    starts_at: float
    has_daemon: bool


def places(work: Workload) -> Iterator[Place]:
    """The same workload always gives the same places, whichever daemon runs."""
    dice = random.Random(work.seed)
    nodes = work.ports // work.rails
    free = list(range(nodes))
    for index, job in enumerate(work.jobs):
        assert job.nodes <= len(free), "the jobs have more nodes than the subnet"
        free = sorted(free) if job.packed else dice.sample(free, len(free))
        for node in free[: job.nodes]:
            starts_at = job.start_s + dice.uniform(0, job.spread_s)
            has_daemon = dice.random() < work.daemon_share
            for rail in range(work.rails):
                yield Place(index, rail * nodes + node, starts_at, has_daemon)
        free = free[job.nodes :]


@dataclass(slots=True)
class JobFigures:
    seconds: float = 0.0  # of the slowest node, from its own start
    tables: int = 0  # the requests for one, with resends
    kernel_queries: int = 0  # those that kernels made themselves and had answered
    kernel_wait_s: float = 0.0  # for all of those

    @property
    def round_trip_s(self) -> float:
        return self.kernel_wait_s / self.kernel_queries


class Supply(NamedTuple):
    """How one port came by its paths."""

    starts_at: float
    complete_at: float  # It then had a table, or needed no more.
    answers: int  # before then


@dataclass(slots=True)
class Figures:
    jobs: list[JobFigures]
    is_estimate: bool = False  # The run was cut short, and its times allow for the SA to answer the remaining lookups.
    failed_routes: int = 0  # of the jobs. The first ends the run, so this is no full count.
    failed_bystanders: int = 0
    refusals: int = 0  # the queries that kernels made themselves, although a daemon runs
    requests: int = 0  # of all kinds, with resends and the kernels' own, but without the bystander's
    sa_s: float = 0.0  # the SA's time for those
    table_s: float = 0.0  # the SA's time for one table
    longest_queue_s: float = 0.0
    aborted: int = 0  # transfers of tables
    supplies: list[Supply] = field(default_factory=list, repr=False)  # in the order of `places`

    @property
    def seconds(self) -> float:
        return max(job.seconds for job in self.jobs)

    @property
    def tables(self) -> int:
        return sum(job.tables for job in self.jobs)
