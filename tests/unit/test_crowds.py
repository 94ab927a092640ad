"""Many nodes launch at once. The first tests check the simulator that the others rely on.

These are the quick cases of `python -m tests.bench.model`, which runs the larger ones too.
"""

import math
from dataclasses import replace
from statistics import mean, stdev

import pytest
import trio

from acmd.host.interfaces import Remote
from acmd.sim.model import node_gid
from acmd.sim.sa import SmHost, Timeline
from acmd.sim.subnet import Subnet
from acmd.wire.ib import GSI_QPN, MULTICAST_QPN
from acmd.wire.path import PathRecord
from acmd.wire.sa import Attribute, Method, SaMad
from acmd.wire.sa_records import MEMBER_RECORD, Group
from tests.bench import model
from tests.bench.model_daemons import CROWD, simulate
from tests.bench.model_launch import Ibacm, Launch, NoDaemon
from tests.unit.programs import IPOIB, Kernel, tcp_port


def ask_together(requests, gap_s=10e-6, packet_s=2e-6):
    """Each request is a number of paths. Returns the SM's host, and when each request was answered."""
    timeline, answered_at = Timeline(), {}
    host = SmHost(timeline, packet_s)
    for index, paths in enumerate(requests):
        timeline.at(index * gap_s, host.ask, lambda index=index: answered_at.update({index: timeline.now}), paths)
    timeline.run_until(math.inf)
    return host, answered_at


def test_tables_finish_late_and_together_and_a_query_overtakes_them():
    host, answered_at = ask_together([10_000] * 50 + [0], packet_s=50e-6)
    tables = [answered_at[index] for index in range(50)]
    assert answered_at[50] < 1 and 6 < min(tables) < max(tables) < 8.5  # One table alone takes 0.17 s.
    assert (host.most_memory_bytes, host.memory_bytes) == (50 * 3200 * 256, 0)


def test_too_many_tables_overrun_the_ring_and_are_aborted():
    host, answered_at = ask_together([4096] * 2000, gap_s=0.001, packet_s=100e-6)
    assert host.overruns and host.aborted and len(answered_at) < 2000 and host.memory_bytes == 0


def test_opensm_drops_what_arrives_while_its_queue_is_10_s_long():
    host, answered_at = ask_together([10_000] * 1000, gap_s=0.001, packet_s=0)
    assert 10 < host.longest_queue_s < 10.1 and 0 < host.dropped == 1000 - len(answered_at)


async def ask_sa(channel, request):
    channel.send(request.encode(), Remote(1, GSI_QPN))
    return SaMad.decode((await channel.receive()).data)


async def open_queue_pair(subnet, number):
    device = await subnet.host(number).open_device("sim0")
    return await device.open_queue_pair((await device.ports())[0], 0, 16)


async def test_multicast_reaches_only_the_queue_pairs_attached_to_its_group(autojump_clock):
    subnet, groups, channels = Subnet(8), {}, {}
    for number, last_byte in {1: b"a", 2: b"a", 3: b"b", 4: b"a"}.items():
        channels[number] = await open_queue_pair(subnet, number)
        record = MEMBER_RECORD.build(mgid=b"\xff" * 15 + last_byte, pkey=0xFFFF)
        reply = await ask_sa(channels[number], SaMad(Method.SET, Attribute.MEMBER_RECORD, record))
        groups[number] = Group.decode(reply.data)
        await channels[number].attach(groups[number].mgid, groups[number].mlid)
    channels[4].close()
    subnet.received.clear()
    channels[1].send(b"hello", Remote(groups[1].mlid, MULTICAST_QPN, gid=groups[1].mgid))
    assert groups[1].mlid == groups[2].mlid != groups[3].mlid and subnet.received == {1: 1, 2: 1}


async def test_sa_on_trios_clock_takes_the_hosts_time(autojump_clock):
    subnet = Subnet(8)
    subnet.sa.crowd, subnet.sa.latency_s = 1000, 0
    subnet.sa.sl_rule = lambda source, dest, service_id: 3 if (dest.number, service_id) == (2, 7) else None
    subnet.ports[1].rate_code = 16
    channel, begun = await open_queue_pair(subnet, 1), trio.current_time()
    query = SaMad(Method.GET, Attribute.PATH_RECORD, PathRecord(dgid=node_gid(2), service_id=7).encode())
    path = PathRecord.decode((await ask_sa(channel, query)).data)
    assert (path.sl, path.rate_gbps, path.service_id) == (3, 100, 7)
    assert round(trio.current_time() - begun, 3) == 0.040


@pytest.mark.parametrize(
    ("qos", "latency_s", "fails"), [(tcp_port(40_000), 1.9, False), (tcp_port(40_000), 2.1, True), (IPOIB, 1.1, True)]
)
async def test_route_fails_if_the_sa_answers_the_kernel_late(qos, latency_s, fails, autojump_clock):
    kernel = Kernel(Subnet(8), 1)
    kernel.subnet.sa.latency_s = latency_s
    assert (await kernel.route(2, qos) is None) == kernel.failed_routes == fails


QUICK_CASES = (
    "One node, 580 peers",
    "One node, 580 peers; QoS",
    "One node, 2,048 peers; a table request is lost",
    "2,048 nodes",
    "2,048 nodes, no sharing",
    "2,048 nodes; announcements take 200 ms",
    "2,048 nodes; the first 16 fetchers die",
    "2,048 nodes; multicast loses 30%",
    "256 nodes; the SA drops every table",
    "4,096 nodes, 1 rank",
    "4,096 nodes, after a table of 40 ports",
    "4,096 nodes, 200 IPoIB peers, after a failover",
    "10,000 nodes; QoS",
)


@pytest.mark.parametrize("name", QUICK_CASES)
def test_launch_keeps_its_bounds(name):
    (case,) = (case for case in model.CASES if case.name == name)
    assert not model.missed_bounds(case), model.run(case.launch)


def test_routes_fail_without_acmd_once_the_queue_is_longer_than_the_kernels_timeout():
    below, above = (model.run_without_acmd(Launch(nodes, peers=32), NoDaemon) for nodes in (2048, 4096))
    assert not below.failed_routes and above.failed_routes


def test_one_node_on_an_idle_sa_is_ten_times_as_fast_as_with_ibacm():
    alone = Launch(580, job=1, ephemeral_qos=True)
    assert 10 * model.run(alone).seconds < model.run(alone, Ibacm).seconds


async def test_model_agrees_with_64_whole_daemons(autojump_clock):
    """The nodes draw at random, so the daemons' figures must look like those of one more run of the model."""
    launch = replace(CROWD, peers=128, ephemeral_qos=True)
    daemons = await simulate(launch)
    runs = [model.run(replace(launch, seed=seed)) for seed in range(30)]
    assert not daemons.failed_routes and not daemons.refusals
    for figure in ("seconds", "queries", "tables", "longest_queue_s"):
        modelled = [getattr(run, figure) for run in runs]
        assert abs(getattr(daemons, figure) - mean(modelled)) < 4 * stdev(modelled), figure
