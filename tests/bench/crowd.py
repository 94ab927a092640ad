"""A whole cluster launches at once. One daemon runs, and its requests queue as if every node had sent them."""

import time
from collections.abc import Callable
from typing import NamedTuple

from tests.bench.contender import Contender, stock_and_ours
from tests.bench.report import SideBySide, Table
from tests.lab.clock import skip_time
from tests.lab.daemons import BIN
from tests.lab.fabric.crowd import launch_limit_s
from tests.lab.waiting import timed, wait_for

RANKS = 16
IDLE_S = 3600
SETTLE_S = 1  # for what a job set off in the background
SIZES = ((1024, (1, 4, 16)), (2048, (1, 4)), (4096, (16,)))  # nodes, and ranks on each


class Job(NamedTuple):
    """As one node saw it."""

    seconds: float
    refused: int
    sa_requests: int
    echoes: int


def run_job(node: Contender, ranks: int = RANKS, prolog: Callable[[], object] = lambda: None) -> Job:
    fabric = node.fabric
    requests_before = node.sa_requests()
    echoes_before = node.sa_requests("echo")
    fabric.set_faults(crowd=fabric.nodes)
    _, prolog_s = timed(prolog)
    result = node.try_load(ranks, node.peers, dests=node.peers, stride=node.peers // ranks)
    time.sleep(SETTLE_S)
    wait_for(lambda: not fabric.sa_queue_s(), "the SA's queue to drain", 120)
    fabric.set_faults()
    return Job(
        seconds=prolog_s + result["seconds"],
        refused=result["asked"] - result["good"],
        sa_requests=node.sa_requests() - requests_before,
        echoes=node.sa_requests("echo") - echoes_before,
    )


def crowd() -> Table:
    """Every node launches at once: a first job, the next an hour later, and one with the SM down."""
    with stock_and_ours() as pair:
        stock, ours = pair
        with ours:
            warmed = run_job(ours, prolog=lambda: ours.host.run(BIN / "acmctl", "warm", check=True))
        with stock, ours:
            first = [run_job(each) for each in pair]
            skip_time(IDLE_S)
            later = [run_job(each) for each in pair]
            skip_time(IDLE_S)
            ours.fabric.stop_sm()
            outage = [run_job(each) for each in pair]

    table = SideBySide()
    table.add_cost("First job (s)", *(job.seconds for job in first))
    table.add_cost("The same after `acmctl warm`, counting its time (s)", first[0].seconds, warmed.seconds)
    table.add_cost("The next job, an hour later (s)", *(job.seconds for job in later))
    table.add_cost("Another an hour later, with the SM down (s)", *(job.seconds for job in outage))
    table.add_cost("SA requests of each node, first job", *(job.sa_requests for job in first))
    table.add_cost("SA requests of each node, next job", *(job.sa_requests for job in later))
    table.add_cost("Echoes of each node, next job", *(job.echoes for job in later))
    refused = [sum(job.refused for job in jobs) for jobs in zip(first, later, outage, strict=True)]
    table.add_cost("Lookups refused, in all these jobs", refused[0], refused[1] + warmed.refused)
    limit_s = launch_limit_s(ours.fabric.nodes)
    table.rows.append(("The limit: the SA's time for one table a node (s)", limit_s, limit_s, ""))
    return table


def sizes() -> Table:
    """acmd's first job in other crowds, beside the least time that the SA needs."""
    table = Table(("Nodes", "Ranks on each", "First job (s)", "Times the limit", "SA requests", "Refused"))
    for nodes, rank_counts in SIZES:
        with stock_and_ours(nodes) as (_, ours):
            for ranks in rank_counts:
                with ours:
                    job = run_job(ours, ranks)
                of_limit = job.seconds / launch_limit_s(nodes)
                table.rows.append((nodes, ranks, job.seconds, of_limit, job.sa_requests, job.refused))
    return table
