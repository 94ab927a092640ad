"""Many nodes launch at once. The first tests check the simulator that the others rely on.

These are the quick cases of the benchmark's model. docs/engineering/model.md says how to run the larger ones.
"""

import math
from itertools import count, islice

import pytest
import trio

from acmd.fabric.pace import Pace, SubnetSize
from acmd.host.interfaces import Remote
from acmd.paths.burst import Burst
from acmd.sim.model import node_gid
from acmd.sim.sa import QUERY_S, SmHost, Timeline
from acmd.sim.subnet import Subnet
from acmd.wire.ib import GSI_QPN, MULTICAST_QPN
from acmd.wire.path import PathRecord
from acmd.wire.sa import Attribute, Method, SaMad
from acmd.wire.sa_records import MEMBER_RECORD, Group
from tests.bench import model, model_arp
from tests.bench.model_acmd import Acmd
from tests.bench.model_arp import LINUX, RAISED, Case, Daemon
from tests.bench.model_daemons import WORKLOADS, modelled, simulate
from tests.bench.model_days import Day, day_of, days, draw
from tests.bench.model_launch import Ibacm, NoDaemon, run
from tests.bench.model_workload import Job, Workload, whole_machine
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


@pytest.mark.parametrize(("pause_s", "window"), [(0.1, 1), (0.4, 2)])
def test_queue_counts_as_somebody_elses_only_after_a_pause_of_a_round_trip(pause_s, window):
    pace = Pace(SubnetSize())
    pace.answered(0.001, 1, now=0)
    pace.answered(0.25, 1, now=1)
    pace.was_idle()
    now = 1 + pause_s + 0.25
    pace.answered(0.25, 1, now)
    assert pace.window(now) == window


@pytest.mark.parametrize(("quick_answers", "is_due"), [(399, True), (400, False)])
def test_slow_answers_show_a_crowd_only_if_they_are_most(quick_answers, is_due):
    size = SubnetSize()
    size.note_count(40_000)
    bursts = [Burst(size, now=0) for _ in range(50)]
    for burst in bursts:
        for latency_s in [0.001] * quick_answers + [0.1] * 400:
            burst.answered(latency_s)
    assert any(burst.is_table_due(now=0) for burst in bursts) == is_due


QUICK_LAUNCHES = (
    "One node, 2,048 peers; a table request is lost",
    "2,048 nodes",
    "2,048 nodes; QoS off",
    "2,048 nodes; a QoS policy, `share_tables always`",
    "2,048 nodes; multicast loses 30%",
    "256 nodes; the SA drops every table",
    "10,000 nodes",
)


def named(cases, name):
    (case,) = (case for case in cases if case.name == name)
    return case


@pytest.mark.parametrize("name", QUICK_LAUNCHES)
def test_launch_keeps_its_bounds(name):
    case = named(model.CASES, name)
    assert not model.missed_bounds(case), model.with_acmd(case.work)


def test_routes_fail_without_acmd_once_the_queue_is_longer_than_the_kernels_timeout():
    below, above = (model.without_acmd(Workload(nodes, (Job(nodes, 32),)), NoDaemon) for nodes in (2048, 4096))
    assert not below.failed_routes and above.failed_routes


@pytest.mark.parametrize("ports", [581, 2049, 10_000])
def test_one_node_on_an_idle_sa_is_ten_times_as_fast_as_with_ibacm(ports):
    for seed in range(10):
        alone = model.one_node(ports, seed=seed)
        assert 10 * run(alone, Acmd).seconds < run(alone, Ibacm).seconds


@pytest.mark.parametrize("name", list(model.ORDINARY)[:4])
def test_ordinary_job_is_not_much_worse_off_than_with_no_daemon(name):
    day = day_of(model.ORDINARY[name])
    assert not day.missed_bounds, day


def test_resends_into_a_long_queue_on_a_small_subnet_do_not_double_the_sas_time():
    day = day_of(Workload(2048, (Job(2048, 4),), ipoib_peers=0, foreign_s=1.6))
    assert day.ours.refusals and not day.missed_bounds


def is_quick(work):
    return work.rails * sum(job.nodes * (job.peers + work.ipoib_peers) for job in work.jobs) < 25_000


def test_random_workloads_keep_their_bounds():
    sample = list(islice(days(seed for seed in count(1) if is_quick(draw(seed))), 48))
    assert not [day for day in sample if day.missed_bounds]


def test_each_bound_is_missed_by_a_daemon_that_breaks_it():
    class Wasteful(Acmd):
        def start(self):
            self.figures.tables += 1
            for _ in range(1000):
                self.cluster.ask_sa(lambda: None, self.cluster.work.ports)
            super().start()

    work = Workload(4096, (Job(1, 8),), ipoib_peers=0)
    wasteful = Day(work, run(work, NoDaemon), run(work, Wasteful))
    assert {"routes", "SA", "tables"} <= set(wasteful.missed_bounds)
    many_ranks = Workload(4096, (Job(1, 100, ranks=100),), ipoib_peers=0, foreign_s=0.01)
    assert Day(many_ranks, run(many_ranks, NoDaemon), run(many_ranks, Ibacm)).missed_bounds == ["time"]


@pytest.mark.parametrize(
    "name", ["Scattered over 16 switches", "A QoS policy, one TCP port", "16 nodes behind a queue of 1.5 s"]
)
async def test_model_agrees_with_whole_daemons(name, autojump_clock):
    """The nodes draw at random, so the daemons' figures must look like those of one more run of the model."""
    daemons = await simulate(WORKLOADS[name])
    assert not daemons.failed_routes
    for measure, (mean, deviation) in modelled(WORKLOADS[name]).items():
        assert abs(getattr(daemons, measure) - mean) <= 4 * deviation + mean / 100, measure


@pytest.mark.parametrize("name", ["2,048 nodes", "10,000 nodes"])
def test_whole_launch_keeps_its_bounds(name):
    assert not model_arp.missed_bounds(named(model_arp.CASES, name))


@pytest.mark.parametrize(("daemon", "queries_a_pair"), [(Daemon.NONE, 3), (Daemon.IBACM, 2)])
def test_whole_launch_without_acmd_costs_what_arithmetic_says(daemon, queries_a_pair):
    """Of each pair of nodes, one broadcasts and both need a route. The reply needs a path too, which ibacm keeps."""
    pairs = math.comb(512, 2)
    outcome = model_arp.launch(Case("", whole_machine(512), horizon_s=60), daemon, RAISED)
    assert outcome.broadcasts == pytest.approx(pairs, rel=0.02)
    assert outcome.seconds == pytest.approx(pairs * queries_a_pair * QUERY_S, rel=0.1)


def test_whole_launch_stalls_with_linuxs_limits():
    """A node can make only 1,024 entries in 5 s."""
    outcome = model_arp.launch(Case("", whole_machine(1200), horizon_s=60), Daemon.ACMD, LINUX)
    assert outcome.timeouts and outcome.seconds > 5
