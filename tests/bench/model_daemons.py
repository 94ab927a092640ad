"""The model's workloads, run by whole daemons on the simulated subnet and trio's virtual clock, as a check of it.

Usage: python -m tests.bench.model_daemons
"""

import random
import tempfile
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, stdev

import trio
import trio.testing

from acmd.paths.keys import SA_AGE_S
from acmd.sim.subnet import Subnet
from acmd.wire.sa import Attribute, Method
from tests.bench.model_acmd import Acmd
from tests.bench.model_launch import run
from tests.bench.model_workload import LATENCY_S, Figures, Job, JobFigures, Qos, Workload, places
from tests.bench.report import Table, shown
from tests.unit.programs import IPOIB, Kernel, ephemeral_port, run_program, tcp_port
from tests.unit.rig import Rig, Stopwatch, gather

_SERVICE = tcp_port(988)
_SLOWER_RATE_CODE = 16
_MODEL_RUNS = 30

# Each request counts 32 times, so the SA's queue is that of 2,048 nodes.
CROWD = Workload(512, (Job(64, 96),), crowd=32)
_FEW = Job(16, 12, packed=False)
WORKLOADS = {
    "Two whole switches": CROWD,
    "Scattered over 16 switches": replace(CROWD, jobs=(Job(64, 96, packed=False),)),
    "QoS off, 1 rank": replace(CROWD, jobs=(Job(64, 96, ranks=1),), qos=Qos.OFF),
    "Starting over 3 s": replace(CROWD, jobs=(Job(64, 96, spread_s=3),)),
    "A QoS policy, one TCP port": replace(CROWD, qos=Qos.POLICY, one_service=True),
    "A QoS policy, `share_tables always`": replace(CROWD, qos=Qos.POLICY, share_tables="always"),
    "Multicast loses 30%": replace(CROWD, multicast_loss=0.3),
    "16 nodes behind a queue of 1.5 s": Workload(512, (_FEW,), ipoib_peers=0, foreign_s=1.5),
}
MEASURES = {
    "seconds": "Slowest node (s)",
    "requests": "Requests",
    "tables": "Tables",
    "longest_queue_s": "Longest queue (s)",
    "refusals": "Refused",
}


def _subnet(work: Workload) -> Subnet:
    subnet = Subnet(work.ports - 1)
    subnet.sa.sl_by_service = {Qos.OFF: None, Qos.NO_POLICY: {}, Qos.POLICY: {_SERVICE.service_id: 1}}[work.qos]
    subnet.multicast_delay_s = work.multicast_delay_s
    subnet.multicast_loss = work.multicast_loss
    # The ranks come to these peers last, so no answer has covered their class by the time that a table arrives.
    subnet.ports[work.jobs[0].peers - 1].rate_code = _SLOWER_RATE_CODE
    return subnet


@asynccontextmanager
async def _idle_kernels(subnet: Subnet, work: Workload):
    """Yield the kernel of each of the workload's places. Their daemons had one lookup, and have long been idle."""
    files = {"ibacm_opts.cfg": f"share_tables {work.share_tables}"}
    kernels = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="acmd-")))
        async with trio.open_nursery() as nursery:
            for _, number, _, has_daemon in places(work):
                rig = Rig(stack, folder / str(number), subnet, subnet.host(number), files) if has_daemon else None
                if rig:
                    await nursery.start(rig.run)
                kernels.append(Kernel(subnet, number, rig))
            await gather(*(partial(kernel.route, kernel.port.number ^ 1, _SERVICE) for kernel in kernels))
            await trio.sleep(SA_AGE_S + 60)
            yield kernels
            nursery.cancel_scope.cancel()


async def simulate(work: Workload) -> Figures:
    """Run a workload of one job with no pauses, on one rail and an SA with one thread, and check every answer."""
    (job,) = work.jobs
    random.seed(work.seed)
    subnet = _subnet(work)
    sa = subnet.sa
    service = (lambda: _SERVICE) if work.one_service else ephemeral_port

    async def run_node(kernel, starts_at):
        others = [number for number in range(work.ports) if number != kernel.port.number]
        ipoib_peers = others[::-1][: min(work.ipoib_peers, job.peers)]
        kernel.own_queries = 0
        await trio.sleep(starts_at)
        watch = Stopwatch()
        if ipoib_peers:
            await run_program(kernel, ipoib_peers, len(ipoib_peers), lambda: IPOIB)
        await run_program(kernel, others[: job.peers], job.ranks, service)
        return watch.seconds

    async with _idle_kernels(subnet, work) as kernels:
        sa.requests.clear()
        sa.crowd = work.crowd
        sa.latency_s = LATENCY_S + work.foreign_s
        sa.host.packet_s = work.packet_s
        nodes = list(zip(kernels, places(work), strict=True))
        seconds = max(await gather(*(partial(run_node, kernel, place.starts_at) for kernel, place in nodes)))
    return Figures(
        [JobFigures(seconds, sa.requests[Method.GET_TABLE, Attribute.PATH_RECORD])],
        failed_routes=sum(kernel.failed_routes for kernel in kernels),
        refusals=sum(kernel.own_queries for kernel, place in nodes if place.has_daemon),
        requests=sa.requests.total(),
        sa_s=sa.host.busy_s,
        longest_queue_s=sa.host.longest_queue_s,
        aborted=sa.host.aborted,
    )


def on_virtual_clock(function, *args):
    return trio.run(function, *args, clock=trio.testing.MockClock(autojump_threshold=0))


def modelled(work: Workload) -> dict[str, tuple[float, float]]:
    """The nodes draw at random, so this gives each measure's mean and standard deviation over many runs."""
    runs = [run(replace(work, seed=seed), Acmd) for seed in range(_MODEL_RUNS)]
    values = {measure: [getattr(each, measure) for each in runs] for measure in MEASURES}
    return {measure: (mean(each), stdev(each)) for measure, each in values.items()}


def agreement() -> Table:
    """The same workloads with whole daemons and with the model's ports."""
    table = Table(("Workload", "Run by", *MEASURES.values()))
    for name, work in WORKLOADS.items():
        daemons = on_virtual_clock(simulate, work)
        table.rows.append((name, "daemons", *(getattr(daemons, measure) for measure in MEASURES)))
        table.rows.append(("", "model", *(" ± ".join(map(shown, pair)) for pair in modelled(work).values())))
    return table


if __name__ == "__main__":
    print(agreement().markdown())
