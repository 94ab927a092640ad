"""A discrete-event model of a cluster: what all its ports share, and ports with no daemon or with ibacm.

The SM's host is the simulator's. A bystander with no daemon asks it for a path ten times a second, for as long as any
job runs. The nodes' own CPU time and ARP are left to `model_arp.py`, and the switches' bandwidth is left out.
"""

import gc
import math
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial

from acmd.sim.sa import SmHost, Timeline
from tests.bench.model_workload import LATENCY_S, Figures, JobFigures, Place, Supply, Workload, places
from tests.unit.programs import IPOIB_TIMEOUT_S, ROUTE_TIMEOUT_S

_BYSTANDER_GAP_S = 0.1
_KERNEL_TRIES = 10
# The kernel's wait for a daemon that leaves it unchanged, and ibacm's default timeout and number of tries.
_KERNEL_WAIT_S = 2.0
_IBACM_TIMEOUT_S = 2.0
_IBACM_TRIES = 3


@dataclass(slots=True)
class Rank:
    left: int  # lookups
    is_ipoib: bool = False


@dataclass(slots=True, eq=False)
class Lookup:
    rank: Rank
    begun_at: float
    is_held: bool = True  # The kernel still waits for the daemon.


class KernelQuery:
    """A kernel asks the SA itself. `on_end` is told how long that took, which is infinite if the route has failed.

    Only a query that was lost is sent again, which is the best that a kernel could do.
    """

    __slots__ = ("_begun_at", "_cluster", "_on_end", "_timeout_s")

    def __init__(self, cluster, timeout_s, on_end) -> None:
        self._cluster = cluster
        self._timeout_s = timeout_s
        self._on_end = on_end
        self._begun_at = cluster.timeline.now

    def send(self):
        cluster = self._cluster
        if not self._on_end:
            return
        # The SA serves in order, so a query that would leave its queue too late has failed already.
        if max(cluster.timeline.now, cluster.host.free_at) > self._begun_at + self._timeout_s:
            self._end(math.inf)
        elif not cluster.ask_sa(self._answered):
            cluster.later(self._timeout_s / _KERNEL_TRIES, self.send)

    def _answered(self):
        took_s = self._cluster.timeline.now - self._begun_at
        self._end(took_s if took_s <= self._timeout_s else math.inf)

    def _end(self, took_s):
        on_end = self._on_end
        if on_end:
            self._on_end = None
            on_end(took_s)


class Cluster:
    """The clock, the SM's host, the bystander and the figures of one run."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.timeline = Timeline()
        self.host = SmHost(self.timeline, work.packet_s, work.threads, LATENCY_S + work.foreign_s)
        self.figures = Figures([JobFigures() for _ in work.jobs])
        self.listeners = defaultdict(list)  # the ports that listen for tables, by switch and table
        self.running = set()
        self._bystander = _Bystander(self)

    def later(self, seconds, function, *args):
        self.timeline.at(self.timeline.now + seconds, function, *args)

    def ask_sa(self, on_reply, paths=0) -> bool:
        """Returns whether the SM's host had a receive buffer for the request."""
        self.figures.requests += 1
        return self.host.ask(on_reply, paths, self.work.crowd)

    def run(self, daemon_class, most_requests) -> Figures:
        figures = self.figures
        ports = [(daemon_class if place.has_daemon else NoDaemon)(self, place) for place in places(self.work)]
        self.running.update(ports)
        for port in ports:
            self.timeline.at(port.starts_at, port.start)
        while self.running and not figures.failed_routes and figures.requests < most_requests:
            assert self.timeline.next_at < math.inf, "a port waits for something that will never happen"
            KernelQuery(self._bystander, ROUTE_TIMEOUT_S, self._bystander.routed).send()
            self.timeline.run_until(self.timeline.now + _BYSTANDER_GAP_S)
        if not self.running:
            self.timeline.run_until(math.inf)  # Requests that nobody waits for still cost the SA.
        elif not figures.failed_routes:
            self._estimate_the_rest()
        figures.sa_s = self.host.busy_s - self._bystander.sa_s
        figures.table_s = self.host.cost_s(self.work.ports)
        figures.longest_queue_s = self.host.longest_queue_s
        figures.aborted = self.host.aborted
        figures.supplies = [port.supply for port in ports]
        return figures

    def _estimate_the_rest(self):
        """Let the requests that are under way end or fail, and allow one query for each lookup after that."""
        self.timeline.run_until(self.timeline.now + ROUTE_TIMEOUT_S)
        left = sum(port.lookups_left for port in self.running)
        ends_at = self.timeline.now + left * self.host.cost_s() * self.work.crowd
        self.figures.is_estimate = True
        for job, figures in zip(self.work.jobs, self.figures.jobs, strict=True):
            figures.seconds = max(figures.seconds, ends_at - job.start_s - job.spread_s)


class _Bystander:
    """To a `KernelQuery` this stands for the cluster, so that the bystander's cost is kept apart from the jobs'."""

    def __init__(self, cluster: Cluster) -> None:
        self._figures = cluster.figures
        self.timeline = cluster.timeline
        self.host = cluster.host
        self.later = cluster.later
        self.sa_s = 0.0

    def ask_sa(self, on_reply) -> bool:
        is_received = self.host.ask(on_reply)
        self.sa_s += is_received * self.host.cost_s()
        return is_received

    def routed(self, took_s):
        self._figures.failed_bystanders += took_s == math.inf


def run(work: Workload, daemon_class, most_requests=math.inf) -> Figures:
    """A job's failed route ends the run. So does `most_requests`, since a launch without acmd can take billions."""
    random.seed(work.seed)
    gc.disable()  # Millions of small objects would make the collector take most of the time.
    try:
        return Cluster(work).run(daemon_class, most_requests)
    finally:
        gc.enable()


class NoDaemon:
    """A port's ranks and its kernel. IPoIB's lookups come first, since a rank's address needs a reply to its ARP."""

    def __init__(self, cluster: Cluster, place: Place) -> None:
        self.cluster = cluster
        self.timeline = cluster.timeline
        self.job = cluster.work.jobs[place.job]
        self.figures = cluster.figures.jobs[place.job]
        self.starts_at = place.starts_at
        self.supply = None
        self._answers = 0
        self._ranks = []
        self._ipoib_left = min(cluster.work.ipoib_peers, self.job.peers)
        self._unfinished = 0

    @property
    def lookups_left(self):
        return self._ipoib_left + (sum(rank.left for rank in self._ranks) if self._ranks else self.job.peers)

    def start(self):
        if self._ipoib_left:
            for _ in range(self._ipoib_left):
                self.go_on(Rank(1, is_ipoib=True))
            return
        self._unfinished = count = min(self.job.ranks, self.job.peers)
        self._ranks = [Rank(len(range(first, self.job.peers, count))) for first in range(count)]
        for rank in self._ranks:
            self.go_on(rank)

    def go_on(self, rank):
        rank.left -= 1
        self.look_up(Lookup(rank, self.timeline.now))

    def look_up(self, lookup):
        self._ask_sa(lookup.rank)

    def answer(self, lookup):
        """The daemon gives the path. The kernel ignores that if it has stopped waiting."""
        if lookup.is_held:
            lookup.is_held = False
            self._routed(lookup.rank)

    def refuse(self, lookup):
        if lookup.is_held:
            lookup.is_held = False
            self.cluster.figures.refusals += 1
            self._ask_sa(lookup.rank)

    def _ask_sa(self, rank):
        timeout_s = IPOIB_TIMEOUT_S if rank.is_ipoib else ROUTE_TIMEOUT_S
        KernelQuery(self.cluster, timeout_s, partial(self._kernel_query_ended, rank)).send()

    def _kernel_query_ended(self, rank, took_s):
        if took_s == math.inf:
            self.cluster.figures.failed_routes += 1
            return
        self.figures.kernel_queries += 1
        self.figures.kernel_wait_s += took_s
        self._routed(rank)

    def _routed(self, rank):
        self._answers += 1
        if not rank.left:
            self.finish(rank, after_s=0)
        elif self.job.think_s:
            self.cluster.later(self.job.think_s, self.go_on, rank)
        else:
            self.go_on(rank)

    def finish(self, rank, after_s):
        if rank.is_ipoib:
            self._ipoib_left -= 1
            if not self._ipoib_left:
                self.start()
            return
        self.figures.seconds = max(self.figures.seconds, self.timeline.now + after_s - self.starts_at)
        self._unfinished -= 1
        if not self._unfinished:
            self.note_complete()
            self.cluster.running.remove(self)

    def note_complete(self):
        self.supply = self.supply or Supply(self.starts_at, self.timeline.now, self._answers)


class Ibacm(NoDaemon):
    """It has one query at the SA at a time. Its cache never helps, since a job asks for each peer once."""

    def __init__(self, cluster: Cluster, place: Place) -> None:
        super().__init__(cluster, place)
        self._queue = deque()

    def look_up(self, lookup):
        self.cluster.later(_KERNEL_WAIT_S, self.refuse, lookup)
        self._queue.append(lookup)
        if len(self._queue) == 1:
            self._send(lookup, _IBACM_TRIES)

    def _send(self, lookup, tries):
        if not (self._queue and self._queue[0] is lookup):
            return
        if tries:
            self.cluster.ask_sa(partial(self._settle, lookup, self.answer))
            self.cluster.later(_IBACM_TIMEOUT_S, self._send, lookup, tries - 1)
        else:
            self._settle(lookup, self.refuse)

    def _settle(self, lookup, reply):
        if self._queue and self._queue[0] is lookup:
            self._queue.popleft()
            if self._queue:
                self._send(self._queue[0], _IBACM_TRIES)
            reply(lookup)
