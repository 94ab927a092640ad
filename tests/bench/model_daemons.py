"""Whole daemons on trio's virtual clock: a check of the model, and the CPU time that the model leaves out.

Usage: python -m tests.bench.model_daemons
"""

import random
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio
import trio.testing

from acmd.host.interfaces import Remote
from acmd.paths.burst import FETCHERS
from acmd.paths.keys import SA_AGE_S
from acmd.sim.channel import SimChannel
from acmd.sim.model import SUBNET_TIMEOUT
from acmd.sim.sa import QUERY_S
from acmd.sim.subnet import Subnet
from acmd.wire.ib import MULTICAST_QPN
from acmd.wire.question import NO_QOS
from acmd.wire.sa import Attribute, Method
from acmd.wire.sharing import GUID_SIZE, LARGEST_PACKET, MAGIC, Kind, Message, lids_in_part, topic_of
from tests.bench import model
from tests.bench.model_launch import Figures, Launch
from tests.bench.report import Table, medians
from tests.unit.programs import IPOIB, Kernel, ephemeral_port, run_job
from tests.unit.rig import Rig, gather

DAEMONS = 64
RANKS = 16
# Each request counts 32 times, so the SA's queue is that of 2,048 nodes, and a table costs it as much as one of 512.
CROWD = Launch(512, job=DAEMONS, crowd=32)


@asynccontextmanager
async def idle_cluster(launch: Launch, first: int = 1, *, daemons: bool = True):
    """Yield the kernels of the launch's nodes. Their daemons, if they have any, have long been idle."""
    random.seed(launch.seed)
    subnet = Subnet(launch.ports)
    subnet.sa.sl_by_service = {} if launch.ephemeral_qos else None
    subnet.multicast_delay_s = launch.multicast_delay_s
    subnet.multicast_loss = launch.multicast_loss
    files = {"ibacm_opts.cfg": "" if launch.sharing else "share_tables no"}
    kernels = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="acmd-")))
        async with trio.open_nursery() as nursery:
            for index in range(launch.job):
                number = first + index * launch.ports // launch.job
                rig = Rig(stack, folder / str(number), subnet, subnet.host(number), files) if daemons else None
                if rig:
                    await nursery.start(rig.run)
                kernels.append(Kernel(subnet, number, rig))
            await trio.sleep(SA_AGE_S + 60)
            subnet.sa.crowd = launch.crowd
            subnet.sa.host.packet_s = launch.packet_s
            yield kernels
            nursery.cancel_scope.cancel()


async def simulate(launch: Launch, daemons: bool = True) -> Figures:
    """Run a launch of the model on the simulated subnet, and check every answer."""
    async with idle_cluster(launch, daemons=daemons) as kernels:
        subnet = kernels[0].subnet
        if launch.new_sm:
            subnet.move_sm(0)
        peers = range(1, 1 + (launch.peers or launch.ports))
        service = (lambda: IPOIB) if launch.ipoib else ephemeral_port
        outcome = await run_job(kernels, peers, launch.ranks, service, launch.spread_s)
    sa = subnet.sa
    return Figures(
        seconds=outcome.seconds,
        is_estimate=False,
        failed_routes=outcome.failed_routes,
        refusals=outcome.refusals if daemons else 0,
        queries=sa.requests[Method.GET, Attribute.PATH_RECORD] / launch.job,
        tables=sa.requests[Method.GET_TABLE, Attribute.PATH_RECORD],
        longest_queue_s=sa.host.longest_queue_s,
        aborted=sa.host.aborted,
        memory_mib=sa.host.most_memory_bytes / 2**20,
    )


def on_virtual_clock(function, *args):
    return trio.run(function, *args, clock=trio.testing.MockClock(autojump_threshold=0))


def agreement() -> Table:
    """The same launches with 64 whole daemons and with the model's nodes."""
    table = Table(("Launch", "Run by", "Slowest node (s)", "Queries a node", "Tables", "Longest queue (s)", "Refused"))
    launches = {
        "Default": CROWD,
        "QoS": replace(CROWD, ephemeral_qos=True),
        "1 rank": replace(CROWD, ranks=1),
        "After a failover": replace(CROWD, new_sm=True),
        "No sharing": replace(CROWD, sharing=False),
        "Multicast loses 30%": replace(CROWD, multicast_loss=0.3),
    }
    for name, launch in launches.items():
        for runner, got in (("daemons", on_virtual_clock(simulate, launch)), ("model", model.run(launch))):
            table.rows.append((name, runner, got.seconds, got.queries, got.tables, got.longest_queue_s, got.refusals))
    return table


def _shared_table(subnet: Subnet) -> list[bytes]:
    """The packets in which a port shares the table of this subnet."""
    lids = lids_in_part(LARGEST_PACKET)
    own = subnet.ports[1]
    topic = topic_of(0xFFFF, NO_QOS, own.mtu_code, own.rate_code, 0)
    guids = [bytes(GUID_SIZE), *(port.gid[8:] for port in subnet.ports)]
    parts = [b"".join(guids[at : at + lids]).ljust(lids * GUID_SIZE, b"\0") for at in range(0, len(guids), lids)]
    return [
        Message(Kind.TABLE, topic, 0, SUBNET_TIMEOUT, number, len(parts), part).encode()
        for number, part in enumerate(parts)
    ]


async def _listen_and_launch(peers: int) -> tuple[float, int, int]:
    """One daemon runs. The other nodes are played, as a slow SA and as the tables that 16 of them share."""
    async with idle_cluster(Launch(peers, job=1, crowd=0), first=peers) as (kernel,):
        subnet = kernel.subnet
        subnet.sa.latency_s = peers * QUERY_S
        packets = _shared_table(subnet)

        async def share():
            await trio.sleep(4 * subnet.sa.latency_s)
            mgid, mlid = next(each.group for each in subnet.channels if each.group and each.group[0].endswith(MAGIC))
            for port in subnet.ports[1 : 1 + FETCHERS]:
                channel = SimChannel(subnet, port, 0xFFFF, subnet.new_qpn())
                for packet in packets:
                    channel.send(packet, Remote(mlid, MULTICAST_QPN, gid=mgid))
                channel.close()

        async def rank(numbers):
            for number in numbers:
                assert (await kernel.route(number, ephemeral_port())).dlid == number + 1

        begun = time.process_time()
        await gather(share, *(partial(rank, range(first, peers, RANKS)) for first in range(RANKS)))
        cpu_s = time.process_time() - begun
    assert not subnet.sa.requests[Method.GET_TABLE, Attribute.PATH_RECORD]
    return cpu_s, subnet.sa.requests[Method.GET, Attribute.PATH_RECORD], subnet.traffic["echo"]


def node_cpu() -> Table:
    """One node's CPU time for a launch from shared tables. It includes the simulator's, but not that of netlink."""
    rows = [(peers, *medians(3, partial(on_virtual_clock, _listen_and_launch, peers))) for peers in (2048, 10_000)]
    return Table(("Peers", "CPU time (s)", "Queries", "Echoes"), rows)


if __name__ == "__main__":
    print(agreement().markdown(), node_cpu().markdown(), sep="\n")
