"""One node's later jobs, which are served from its cache after an echo from each peer."""

from typing import NamedTuple

from tests.bench.contender import NODES, Contender, slow_sa, stock_and_ours
from tests.bench.load import ON_DAEMON_CPU
from tests.bench.report import SideBySide, Table, medians
from tests.lab.clock import skip_time
from tests.lab.daemons import ACMD, cpu_seconds
from tests.lab.fabric.subnet import Fabric

RANKS = 16
ROUNDS = 21
LATER_JOBS = 7


class Job(NamedTuple):
    seconds: float
    refused: int
    sa_requests: int
    echoes: int


def run_job(node: Contender) -> Job:
    requests_before = node.sa_requests()
    echoes_before = node.sa_requests("echo")
    with slow_sa(node.fabric):
        result = node.try_load(RANKS, node.peers, dests=node.peers, stride=node.peers // RANKS)
    return Job(
        seconds=result["seconds"],
        refused=result["asked"] - result["good"],
        sa_requests=node.sa_requests() - requests_before,
        echoes=node.sa_requests("echo") - echoes_before,
    )


def later() -> Table:
    """One node's jobs a minute and an hour after its first, and one with the SM down."""
    with stock_and_ours() as pair, pair[0], pair[1]:

        def after(idle_s: float) -> list[Job]:
            skip_time(idle_s)
            return [run_job(each) for each in pair]

        after(0)
        rounds = [after(60) for _ in range(LATER_JOBS)]
        soon = [sorted(jobs)[LATER_JOBS // 2] for jobs in zip(*rounds, strict=True)]
        hourly = after(3600)
        pair[0].fabric.stop_sm()
        outage = after(3600)
    table = SideBySide()
    table.add_cost("A job a minute later (s)", *(job.seconds for job in soon))
    table.add_cost("Its SA requests", *(job.sa_requests for job in soon))
    table.add_cost("Its echoes", *(job.echoes for job in soon))
    table.add_cost("A job an hour later (s)", *(job.seconds for job in hourly))
    table.add_cost("Its SA requests", *(job.sa_requests for job in hourly))
    table.add_cost("Another an hour later, with the SM down (s)", *(job.seconds for job in outage))
    refused = [sum(job.refused for job in jobs) for jobs in zip(*rounds, hourly, outage, strict=True)]
    table.add_cost("Lookups refused, in all these jobs", *refused)
    return table


def echo_cpu() -> Table:
    """The daemon's CPU time for a peer's first lookup in a job, echo included."""
    with Fabric(NODES) as fabric, Contender(fabric.host(1), (*ON_DAEMON_CPU, *ACMD)) as node:
        share = node.peers // RANKS

        def next_job() -> list[float]:
            skip_time(20)
            before = cpu_seconds(node.daemon.process.pid)
            node.load(RANKS, share, dests=node.peers, stride=share)
            return [(cpu_seconds(node.daemon.process.pid) - before) / (share * RANKS) * 1e6]

        next_job()
        return Table(("Measure", "acmd"), [("CPU for each peer (µs)", *medians(ROUNDS, next_job))])
