"""The launch that users have, in a model: each peer's address by ARP and then its route, with the node's own CPU.

`model_arp.c` runs it, since a large launch has a hundred million lookups. It is given acmd's own constants. With acmd,
each node gets its paths when it does in the cluster model, which runs the daemon's own rules. Nothing here was measured
on hardware.

Usage: python -m tests.bench.model_arp [WORDS] [--slow] [--seed SEED]
"""

import json
import math
import re
import subprocess
import sys
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from acmd.addresses import launch as rule
from acmd.sim.sa import LONGEST_QUEUE_S, SmHost, Timeline
from acmd.wire.rtnetlink import NeighbourTable
from tests.bench.model import chosen, with_acmd
from tests.bench.model_workload import LATENCY_S, Job, Supply, Workload, places, whole_machine
from tests.bench.report import Table, shown
from tests.lab.fabric.tools import compiled
from tests.unit.programs import IPOIB_TIMEOUT_S, ROUTE_TIMEOUT_S

# What one broadcast costs each receiver's kernel. This is a guess.
BROADCAST_S = 1e-6
# The node's CPU time, after the guest's figures from `tests.bench.neighbours` and `tests.bench.kernel`. One processor
# does all of it here, as it does there, although a real node's ranks and kernel have others.
_ADDRESS_CPU_S = 68e-6  # for rdma_resolve_addr
_ACMD_CPU_S = {"event_cpu_s": 50e-6, "add_cpu_s": 40e-6, "sweep_cpu_s": 128e-6}  # for each neighbour entry
# A route from a shared table also needs an echo. The first figure is the guest's without one, and is still more than a
# real core takes with one (`tests.bench.jobs`). The second is the guest's with one.
_ROUTE_CPU_S = 165e-6
_SLOW_ROUTE_CPU_S = 455e-6


class Daemon(IntEnum):
    NONE = 0
    IBACM = 1
    ACMD = 2


def _packaged_limits() -> NeighbourTable:
    text = (Path(__file__).parents[2] / "conf/10-acmd.conf").read_text()
    values = dict(re.findall(r"^net\.ipv4\.neigh\.default\.(\w+) = (\d+)$", text, re.MULTILINE))
    return LINUX._replace(soft_limit=int(values["gc_thresh2"]), limit=int(values["gc_thresh3"]))


LINUX = NeighbourTable(entries=0, soft_limit=512, limit=1024, overflows=0, setting="")
RAISED = _packaged_limits()


class Case(NamedTuple):
    """If it has a bound on its time, acmd must keep that with raised limits, and with no timeout."""

    name: str
    work: Workload  # A second job is that of the servers, which only reply.
    seconds: float = math.inf
    horizon_s: float = 40.0  # A run that has not ended by then is given up.
    is_slow: bool = False
    route_cpu_s: float = _ROUTE_CPU_S


def _clients_of_servers(**settings):
    # Every client asks each server at once, so a server has far more lookups waiting than acmd ever sends.
    return Workload(10_200, (Job(10_000, 200), Job(200, 10_000, ranks=128)), ipoib_peers=0, **settings)


_SMALL_JOBS = Workload(10_000, (Job(10_000, 12, spread_s=20),))
CASES = (
    Case("2,048 nodes", whole_machine(2048), seconds=3, horizon_s=600),
    Case("10,000 nodes", whole_machine(10_000), seconds=15),
    Case("10,000 nodes; eight SA threads", whole_machine(10_000, threads=8), seconds=8, is_slow=True),
    Case(
        "10,000 nodes; echoes as slow as the guest's",
        whole_machine(10_000),
        is_slow=True,
        route_cpu_s=_SLOW_ROUTE_CPU_S,
    ),
    Case("2,048 nodes start over 3 s", whole_machine(2048, spread_s=3), horizon_s=600, is_slow=True),
    Case("10,000 nodes start over 3 s", whole_machine(10_000, spread_s=3), is_slow=True),
    Case("10,000 clients, 200 servers", _clients_of_servers(), is_slow=True),
    Case("10,000 clients, 200 servers; acmd has its tables", _clients_of_servers(cached=True), is_slow=True),
    Case("10,000 nodes with 12 peers start over 20 s", _SMALL_JOBS, is_slow=True),
)


class Outcome(NamedTuple):
    seconds: float  # of the slowest node, from its own start
    share_done: float  # of all lookups
    timeouts: int  # of addresses
    failed_routes: int
    broadcasts: int

    @property
    def failures(self) -> int:
        """A real program would have given up at the first. In the model its rank tries again."""
        return self.timeouts + self.failed_routes

    def __str__(self) -> str:
        done = "" if self.share_done == 1 else f"{shown(100 * self.share_done)}% after "
        timeouts = f"{self.failures:,}" if self.failures else "no"
        return f"{done}{shown(self.seconds)} s, {timeouts} timeouts, {shown(self.broadcasts / 1000)}k ARP"


def _supplies(work: Workload, daemon: Daemon) -> list[Supply]:
    if daemon is Daemon.ACMD and not work.cached:
        return with_acmd(work).supplies
    return [Supply(place.starts_at, 0, 0) for place in places(work)]


@cache
def launch(case: Case, daemon: Daemon, limits: NeighbourTable) -> Outcome:
    """Only acmd is charged for its routes' CPU time, since the others' time is the SA's."""
    work = case.work
    clients, *servers = work.jobs
    settings = {
        "clients": clients.nodes,
        "servers": sum(job.nodes for job in servers),
        "peers": clients.peers,
        "ranks": clients.ranks,
        "daemon_kind": daemon.value,
        "seed": work.seed,
        "horizon_s": case.horizon_s,
        "table_limit": limits.limit,
        "room": rule.room_in(limits),
        "launch_neighbours": rule.LAUNCH_NEIGHBOURS,
        "launch_within_s": rule.LAUNCH_WITHIN_S,
        "overhear_s": rule.OVERHEAR_S,
        "shortest_gap_s": rule.ANNOUNCE_GAP_S[0],
        "longest_gap_s": rule.ANNOUNCE_GAP_S[1],
        "announce_for_s": rule.ANNOUNCE_FOR_S,
        "neighbours_for_a_block": rule.NEIGHBOURS_FOR_A_BLOCK,
        "neighbours_for_all_blocks": rule.NEIGHBOURS_FOR_ALL_BLOCKS,
        "highest_threshold": rule.HIGHEST_THRESHOLD,
        "arrivals_end_after_s": rule.ARRIVALS_END_AFTER_S,
        "block_size": rule.BLOCK_SIZE,
        "broadcast_s": BROADCAST_S,
        "query_s": SmHost(Timeline(), threads=work.threads).cost_s(),
        "latency_s": LATENCY_S,
        "longest_queue_s": LONGEST_QUEUE_S,
        "timeout_s": ROUTE_TIMEOUT_S,
        "ipoib_timeout_s": IPOIB_TIMEOUT_S,
        "address_cpu_s": _ADDRESS_CPU_S,
        "route_cpu_s": case.route_cpu_s if daemon is Daemon.ACMD else 0,
        **_ACMD_CPU_S,
    }
    nodes = "".join(
        f"{starts_at} {complete_at} {max(0, complete_at - starts_at) / max(1, answers)}\n"
        for starts_at, complete_at, answers in _supplies(work, daemon)
    )
    argv = [compiled(Path(__file__).with_suffix(".c"), "-lm"), *(f"{name}={value}" for name, value in settings.items())]
    return Outcome(
        **json.loads(subprocess.run(argv, input=nodes, text=True, stdout=subprocess.PIPE, check=True).stdout)
    )


def missed_bounds(case: Case) -> list[str]:
    ours = launch(case, Daemon.ACMD, RAISED)
    missed = {"time": ours.seconds > case.seconds, "timeouts": case.seconds < math.inf and ours.failures}
    return [bound for bound, is_missed in missed.items() if is_missed]


def _table_of(cases) -> Table:
    table = Table(("Launch", "Neighbour table", "No daemon", "ibacm", "acmd", "Bounds missed"))
    for case in cases:
        for name, limits in (("Linux's limits", LINUX), ("raised", RAISED)):
            outcomes = [launch(case, daemon, limits) for daemon in Daemon]
            missed = ", ".join(missed_bounds(case)) or "none" if limits is RAISED else ""
            table.rows.append((case.name, name, *map(str, outcomes), missed))
    return table


def whole_launches() -> Table:
    """Whole clusters resolve addresses and routes in a model, with ARP and the nodes' own CPU time."""
    return _table_of(case for case in CASES if not case.is_slow)


def main() -> int:
    cases = chosen(CASES, __doc__)
    print(_table_of(cases).markdown())
    return any(map(missed_bounds, cases))


if __name__ == "__main__":
    sys.exit(main())
