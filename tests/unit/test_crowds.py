"""Every node launches at once, against one SA that queues. The limit is what a table for every port costs it."""

import random
from functools import partial

import pytest
import trio

from acmd.lookup.errors import ResolveError
from acmd.sim.sa import TABLE_PATH_S
from acmd.sim.subnet import Subnet
from acmd.wire.acm import Status
from acmd.wire.path import PathRecord
from acmd.wire.sa import Attribute, Method
from tests.unit.rig import Stopwatch, by_gid, gather, launch, launch_ranks

DAEMONS = 64


def limit_s(nodes):
    return nodes * nodes * TABLE_PATH_S


async def start_crowd(start, nodes):
    """Whole daemons, spread evenly over the subnet, each of which stands for an equal part of it."""
    random.seed(nodes)
    subnet = Subnet(nodes)
    numbers = range(1, nodes, nodes // DAEMONS)[:DAEMONS]
    rigs = [await start(subnet=subnet, host=subnet.host(number), settle_s=0) for number in numbers]
    await trio.sleep(60)
    subnet.sa.crowd = nodes / DAEMONS
    return rigs


@pytest.mark.parametrize(
    ("nodes", "most", "ranks", "order", "spread_s"),
    [
        (2000, 2.5, 16, "random", 0),
        (2000, 2.5, 16, "random", 10),
        (2000, 2.5, 1, "rising", 0),
        (10_000, 3, 16, "random", 0),
        (10_000, 3, 16, "random", 10),
        (10_000, 3, 1, "rising", 10),
    ],
)
async def test_slowest_of_many_daemons(start, nodes, most, ranks, order, spread_s, autojump_clock):
    rigs = await start_crowd(start, nodes)
    sa = rigs[0].sa

    async def job(rig):
        count = nodes // 25  # enough to need the table, which then has the rest
        peers = random.sample(range(1, nodes), count) if order == "random" else range(2, count)
        await trio.sleep(random.uniform(0, spread_s))
        watch = Stopwatch()
        await launch_ranks(rig, peers, ranks)
        return watch.seconds

    slowest_s = max(await gather(*(partial(job, rig) for rig in rigs)))
    print(f"{slowest_s / limit_s(nodes):.2f} times the limit; the SA dropped {sa.dropped} requests")
    assert slowest_s <= most * limit_s(nodes)
    assert all(rig.port_report.paths >= nodes for rig in rigs)
    assert sa.dropped or (nodes, ranks) != (10_000, 16)
    await trio.sleep(15)
    requests = sa.requests.total()
    assert sa.free_at < trio.current_time()
    await trio.sleep(3600)
    assert sa.requests.total() == requests


async def start_model(start, nodes, options=""):
    """One daemon that stands for all, as on the lab."""
    rig = await start(options, subnet=Subnet(nodes))
    await trio.sleep(60)
    rig.sa.crowd = nodes
    return rig


@pytest.mark.parametrize("ranks", [1, 4, 16])
@pytest.mark.parametrize(("nodes", "most"), [(1024, 2.5), (2048, 2.5), (4096, 3)])
async def test_first_job(start, nodes, most, ranks, autojump_clock):
    rig = await start_model(start, nodes)
    watch = Stopwatch()
    await launch_ranks(rig, range(2, nodes), ranks)
    assert watch.seconds <= most * limit_s(nodes) and rig.tables == 1


@pytest.mark.parametrize("nodes", [1024, 4096])
async def test_first_job_after_warm(start, nodes, autojump_clock):
    rig = await start_model(start, nodes)
    watch = Stopwatch()
    await rig.control(command="warm")
    before = rig.path_queries
    await launch_ranks(rig, range(2, nodes), 16)
    assert watch.seconds <= 1.3 * limit_s(nodes) and rig.path_queries == before


@pytest.mark.parametrize("transport", ["verbs", "umad"])
@pytest.mark.parametrize("queue_s", [1.2, 5])
async def test_node_with_a_handful_of_peers_waits_its_turn(start, transport, queue_s, autojump_clock):
    rig = await start_model(start, 2048, f"sa_transport {transport}")
    rig.sa.crowd = 1
    rig.sa.free_at = trio.current_time() + queue_s
    await gather(*(partial(launch, rig, [number]) for number in range(2000, 2006)))
    assert (rig.path_queries, rig.tables, rig.port_report.sa_counters.resends) == (6, 0, 0)


async def test_table_that_an_overflowing_sa_drops_is_asked_for_again(start, autojump_clock):
    rig = await start_model(start, 4096)

    async def overflow():
        while rig.path_queries < 129:
            await trio.sleep(0.01)
        rig.sa.free_at += 15

    await gather(partial(launch, rig, range(4096, 3800, -1)), overflow)
    assert rig.sa.dropped and (rig.path_queries, rig.tables) == (129, 2)


async def test_sa_that_drops_every_table_costs_one_short_wait(start, autojump_clock):
    rig = await start_model(start, 1024)
    rig.sa.tables = "ignore"
    waits = []
    for number in range(1024, 900, -1):
        watch = Stopwatch()
        await launch(rig, [number])
        waits.append(watch.seconds)
    waits.sort()
    assert waits[-1] < 0.5 and waits[-2] < 0.05 and rig.tables == 1


@pytest.mark.parametrize(
    ("queries", "within_s"), [(0, 6), (30, 7.6), (64, 3.1 * limit_s(2048))], ids=["before", "renting", "buying"]
)
async def test_dead_sa_is_noticed(start, queries, within_s, autojump_clock):
    rig = await start_model(start, 2048)
    await launch(rig, range(2047, 2047 - queries, -1))
    rig.sa.silent = True
    watch = Stopwatch()
    assert (await rig.attempt(by_gid(5))).status is Status.ETIMEDOUT
    assert watch.seconds <= within_s + 0.01
    await trio.sleep(0.01)
    assert "no reply from the SA" in rig.problems


@pytest.mark.parametrize("latency_s", [0.35, 3])
@pytest.mark.parametrize(("gap_s", "doubles"), [(0, 0), (0.01, 1)], ids=["at once", "one by one"])
async def test_kernel_and_daemon_do_not_both_ask(start, latency_s, gap_s, doubles, autojump_clock):
    """One miss may have to find out how slow the SA is."""
    rig = await start(subnet=Subnet(256))
    rig.sa.latency_s = latency_s

    async def miss(number):
        await trio.sleep(gap_s * number)
        watch = Stopwatch()
        found = await rig.as_kernel(by_gid(256 - number))
        assert watch.seconds < 0.5
        return found

    found = await gather(*(partial(miss, number) for number in range(200)))
    asked_by_kernel = sum(isinstance(each, ResolveError) for each in found)
    await trio.sleep(5)
    assert rig.path_queries + asked_by_kernel <= 200 + doubles and rig.tables == 1
    assert isinstance(await rig.as_kernel(by_gid(3)), PathRecord)
    assert rig.daemon.reporter.status().requests.failed == 0


async def test_kernels_misses_are_left_to_it_while_the_sa_is_known_to_be_slow(rig, autojump_clock):
    rig.sa.latency_s = 1
    await launch(rig, [2])
    watch = Stopwatch()
    assert "too slow" in (await rig.as_kernel(by_gid(3))).reason
    assert (watch.seconds, rig.path_queries) == (0, 1)
    rig.sa.latency_s = 0.001
    await trio.sleep(11)
    assert (await rig.as_kernel(by_gid(3))).dlid == rig.lid(3)


async def test_kernels_misses_for_peers_that_are_gone_buy_no_more_tables(rig, autojump_clock):
    for _ in range(5):
        await gather(*(partial(rig.as_kernel, by_gid(number)) for number in range(100, 140)))
        await trio.sleep(60)
    assert rig.sa.requests[Method.GET_TABLE, Attribute.PATH_RECORD] == 1


@pytest.mark.parametrize(("nodes", "latency_s"), [(256, 0.15), (256, 0.35), (10_000, 0.001)])
async def test_sa_that_dies_at_the_table_is_noticed_unless_a_crowd_explains_it(start, nodes, latency_s, autojump_clock):
    rig = await start(subnet=Subnet(nodes))
    rig.sa.latency_s = latency_s
    take = rig.sa.take

    def die_at_the_table(port, lid, data, **options):
        rig.sa.silent |= data[3] == Method.GET_TABLE
        return take(port, lid, data, **options)

    rig.sa.take = die_at_the_table
    for number in range(nodes, 1, -1):
        watch = Stopwatch()
        if isinstance(await rig.attempt(by_gid(number)), ResolveError):
            break
    assert rig.tables == 1 and watch.seconds <= 6.01 + latency_s


async def test_kernels_misses_buy_no_table_from_a_dead_sa(start, autojump_clock):
    rig = await start_model(start, 2048)
    await launch(rig, [2048])
    rig.sa.silent = True
    await trio.sleep(2)
    await gather(*(partial(rig.as_kernel, by_gid(number)) for number in range(1000, 1200)))
    await trio.sleep(5.7)
    assert rig.tables == 0 and "no reply from the SA" in rig.problems


async def test_slow_sa_that_drops_tables_is_not_taken_for_one_that_overflows(start, autojump_clock):
    rig = await start(subnet=Subnet(256))
    rig.sa.latency_s = 2
    rig.sa.tables = "ignore"
    await launch(rig, range(256, 236, -1))
    assert rig.tables == 1


@pytest.mark.parametrize("latency_s", [2, 3])
async def test_one_loss_does_not_make_a_slow_sa_a_dead_one(rig, latency_s, autojump_clock):
    rig.sa.latency_s = latency_s
    await launch(rig, [4])

    async def lose_one():
        await trio.sleep(0.01)
        rig.sa.loss = 0

    rig.sa.loss = 1
    await gather(partial(launch, rig, [5]), lose_one)
    assert rig.port_report.sa_counters.resends == 1
