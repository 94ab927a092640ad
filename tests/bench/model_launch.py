"""A discrete-event model of one launch: its settings, what all nodes share, and nodes with no daemon or with ibacm.

Node N has LID N + 1. Each rank asks its kernel for one peer after another, and between them a node's ranks ask for each
peer once. The model leaves out the nodes' own CPU time and the switches' bandwidth.
"""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

from acmd.sim.sa import PACKET_S, QUERY_S, SmHost, Timeline
from acmd.sim.subnet import HOP_S
from tests.unit.programs import IPOIB_TIMEOUT_S, ROUTE_TIMEOUT_S

LATENCY_S = 0.001  # An idle SA's round trip, as in the simulator.
_STEP_S = 0.01
# The kernel's wait for a daemon that leaves it unchanged, and ibacm's default timeout and number of tries.
_KERNEL_WAIT_S = 2.0
_IBACM_TIMEOUT_S = 2.0
_IBACM_TRIES = 3
_KERNEL_TRIES = 10


@dataclass(frozen=True)
class Launch:
    ports: int
    job: int = 0  # The nodes that launch, spread evenly over the subnet. 0 stands for all.
    peers: int = 0  # Each asks for the nodes from 1 to this one. 0 stands for all.
    ranks: int = 16
    spread_s: float = 0.1
    ipoib: bool = False
    packet_s: float = PACKET_S
    crowd: float = 1  # Each request costs the SM's host as much as this many.
    # Recent kernels resend an unanswered query ten times within its timeout, which lengthens a queue further.
    # Without this, only a query that was lost is sent again, which is the best that a kernel could do.
    kernel_resends: bool = False
    # The rest matters only to acmd.
    ephemeral_qos: bool = False  # QoS is on and the peers listen on ephemeral ports, so every table needs checks.
    new_sm: bool = False  # The ports have just come up, or the SM has failed over. Otherwise they have long been idle.
    counted_ports: int = 0  # The size of each port's last table, if it has had one.
    sharing: bool = True
    multicast_delay_s: float = HOP_S
    multicast_loss: float = 0.0
    multicast_down_s: float = 0.0
    dying_fetchers: int = 0  # The first nodes to ask for a table crash at once.
    lost_tables: float = 0  # The first table requests are lost.
    seed: int = 1


@dataclass(frozen=True)
class Figures:
    seconds: float  # of the slowest node, from its own start
    is_estimate: bool  # The run was cut short, and `seconds` allows for the SA to answer the remaining lookups.
    failed_routes: int
    refusals: int  # the queries that kernels made themselves, although a daemon runs
    queries: float  # path queries for each node, with resends and the kernel's own
    tables: int  # table requests in all, with resends
    longest_queue_s: float
    aborted: int
    memory_mib: float  # the most that tables took in the SM's kernel


class Cluster:
    """The clock, the SM's host, the multicast group and the counts of one launch."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.timeline = Timeline()
        self.host = SmHost(self.timeline, launch.packet_s)
        self.counts = Counter()
        self.multicasts = []  # Each has its time of arrival, its sender, and whether it is a table.
        self.running = set()
        self.slowest_s = 0.0

    def later(self, seconds, function, *args):
        self.timeline.at(self.timeline.now + seconds, function, *args)

    def ask_sa(self, kind, on_reply, *args):
        self.counts[kind] += 1
        if kind != "table" or self.counts[kind] > self.launch.lost_tables:
            paths = self.launch.ports if kind == "table" else 0
            self.host.ask(partial(self.later, LATENCY_S, on_reply, *args), paths, self.launch.crowd)

    def multicast(self, sender, *, table):
        now = self.timeline.now
        if now >= self.launch.multicast_down_s:
            self.multicasts.append((now + self.launch.multicast_delay_s, sender, table))

    def run(self, node_class, most_queries=math.inf) -> Figures:
        """A failed route cuts the run short. So does `most_queries`, since a launch without acmd can take billions."""
        launch = self.launch
        job = launch.job or launch.ports
        random.seed(launch.seed)
        nodes = [node_class(self, 1 + index * launch.ports // job) for index in range(job)]
        self.running.update(nodes)
        for node in nodes:
            self.later(node.starts_at, node.start)
        while self.running and not self.counts["failed"] and self.counts["query"] < most_queries:
            assert self.timeline.next_at < math.inf, "a node waits for something that will never happen"
            self.timeline.run_until(self.timeline.now + _STEP_S)
        if self.running:
            self._estimate_the_rest()
        return Figures(
            seconds=self.slowest_s,
            is_estimate=bool(self.running),
            failed_routes=self.counts["failed"],
            refusals=self.counts["refusal"],
            queries=self.counts["query"] / job,
            tables=self.counts["table"],
            longest_queue_s=self.host.longest_queue_s,
            aborted=self.host.aborted,
            memory_mib=self.host.most_memory_bytes / 2**20,
        )

    def _estimate_the_rest(self):
        """Let the requests that are under way end or fail, and allow one query for each lookup after that."""
        self.timeline.run_until(self.timeline.now + ROUTE_TIMEOUT_S)
        left = sum(rank.left for node in self.running for rank in node.ranks)
        self.counts["query"] += left
        ends_at = self.timeline.now + left * QUERY_S * self.launch.crowd
        self.slowest_s = max(self.slowest_s, ends_at - self.launch.spread_s)


@dataclass(slots=True)
class Rank:
    peer: int  # the next one
    left: int


@dataclass(slots=True, eq=False)
class Lookup:
    rank: Rank
    peer: int
    begun_at: float
    is_held: bool = True  # The kernel still waits for the daemon.
    is_over: bool = False


class NoDaemon:
    """A node's ranks and its kernel. A route fails if the SA has not answered the kernel within the timeout."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        launch = cluster.launch
        self.cluster = cluster
        self.timeline = cluster.timeline
        self.number = number
        self.starts_at = random.uniform(0, launch.spread_s)
        peers = launch.peers or launch.ports
        share = -(-peers // launch.ranks)
        self.ranks = [Rank(1 + at, min(share, peers - at)) for at in range(0, peers, share)]
        self._unfinished = len(self.ranks)
        self._timeout_s = IPOIB_TIMEOUT_S if launch.ipoib else ROUTE_TIMEOUT_S

    def start(self):
        for rank in self.ranks:
            self.go_on(rank)

    def go_on(self, rank):
        if not rank.left:
            self.finish_rank(after_s=0)
            return
        rank.left -= 1
        rank.peer += 1
        self.look_up(Lookup(rank, rank.peer - 1, self.timeline.now))

    def finish_rank(self, after_s):
        cluster = self.cluster
        cluster.slowest_s = max(cluster.slowest_s, self.timeline.now + after_s - self.starts_at)
        self._unfinished -= 1
        if not self._unfinished:
            cluster.running.discard(self)

    def look_up(self, lookup):
        self._ask_sa(lookup)

    def answer(self, lookup):
        """The daemon gives the path. The kernel ignores that if it has stopped waiting."""
        if lookup.is_held:
            lookup.is_held = False
            self._end(lookup, failed=False)

    def refuse(self, lookup):
        if lookup.is_held:
            lookup.is_held = False
            self.cluster.counts["refusal"] += 1
            self._ask_sa(lookup)

    def _ask_sa(self, lookup):
        self.cluster.later(self._timeout_s, self._end, lookup, True)
        self._send_to_sa(lookup)

    def _send_to_sa(self, lookup):
        cluster = self.cluster
        if lookup.is_over:
            return
        overruns = cluster.host.overruns
        cluster.ask_sa("query", self._end, lookup, False)
        if cluster.launch.kernel_resends or cluster.host.overruns > overruns:
            cluster.later(self._timeout_s / _KERNEL_TRIES, self._send_to_sa, lookup)

    def _end(self, lookup, failed):
        if not lookup.is_over:
            lookup.is_over = True
            self.cluster.counts["failed"] += failed
            self.go_on(lookup.rank)


class Ibacm(NoDaemon):
    """It has one query at the SA at a time. Its cache never helps, since a launch asks for each peer once."""

    def __init__(self, cluster: Cluster, number: int) -> None:
        super().__init__(cluster, number)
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
            self.cluster.ask_sa("query", self._settle, lookup, self.answer)
            self.cluster.later(_IBACM_TIMEOUT_S, self._send, lookup, tries - 1)
        else:
            self._settle(lookup, self.refuse)

    def _settle(self, lookup, reply):
        if self._queue and self._queue[0] is lookup:
            self._queue.popleft()
            if self._queue:
                self._send(self._queue[0], _IBACM_TRIES)
            reply(lookup)
