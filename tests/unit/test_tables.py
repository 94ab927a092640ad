"""One table in place of many queries."""

from functools import partial

import pytest
import trio

from acmd.cache.timing import RENT_MEMORY_S
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire.question import Qos, Question
from tests.unit.rig import Stopwatch, by_gid, gather


async def launch(rig, numbers, **more):
    for number in numbers:
        assert (await rig.resolve(by_gid(number, **more))).dlid == rig.lid(number)


async def test_few_peers_fetch_no_table(rig, autojump_clock):
    for _ in range(100):
        await launch(rig, range(2, 6))
        await trio.sleep(1)
    assert rig.tables == 0


async def test_misses_far_apart_fetch_no_table(rig, autojump_clock):
    for number in range(2, 30):
        await launch(rig, [number])
        await trio.sleep(RENT_MEMORY_S / 7)
    assert rig.tables == 0


async def test_failed_misses_fetch_no_table(rig, autojump_clock):
    await gather(*(partial(rig.attempt, by_gid(number)) for number in range(100, 200)))
    assert (rig.tables, rig.path_queries) == (0, 100)


@pytest.mark.parametrize("ranks", [1, 16, 63])
async def test_refill_takes_few_requests(rig, ranks, autojump_clock):
    await gather(*(partial(launch, rig, range(2 + rank, 65, ranks)) for rank in range(ranks)))
    assert rig.tables == 1 and rig.sa_requests <= 16


async def test_threshold_grows_with_the_subnet(start, autojump_clock):
    rig = await start(subnet=Subnet(2599))
    await launch(rig, range(2599, 1, -1))
    assert (rig.path_queries, rig.tables) == (82, 1)


@pytest.mark.parametrize("fault", ["refuse", "ignore", "cut"])
async def test_lookups_go_on_singly_without_a_table(rig, fault, autojump_clock):
    rig.sa.tables = fault
    watch = Stopwatch()
    await launch(rig, range(2, 65))
    assert rig.tables == 1 and watch.seconds < 0.3


async def test_attempts_back_off(start, autojump_clock):
    rig = await start(subnet=Subnet(700))
    rig.sa.tables = "refuse"
    for number in range(2, 700):
        await launch(rig, [number])
        await trio.sleep(0.5)
    assert 2 <= rig.tables <= 4


async def test_slow_sa_is_asked_for_a_table_too(start, autojump_clock):
    rig = await start(subnet=Subnet(256))
    rig.sa.latency_s = 0.15
    watch = Stopwatch()
    await launch(rig, range(256, 56, -1))
    assert rig.tables == 1 and watch.seconds < 3


async def test_change_that_overtakes_a_table_costs_only_its_own_entries(rig, autojump_clock):
    rig.sa.latency_s = 0.05

    async def flush():
        await trio.sleep(0.07)  # after the probe
        await rig.control(command="flush", dest="lid:6")

    warmed, _ = await gather(partial(rig.control, command="warm"), flush)
    assert warmed[-1]["result"][0]["paths"] == 64
    await launch(rig, range(2, 65))
    assert rig.path_queries == 1


async def test_table_does_not_answer_for_a_service_or_a_further_lid(start, autojump_clock):
    subnet = Subnet(64, lmc=2)
    subnet.sa.sl_by_service = {7: 3}
    rig = await start(subnet=subnet)
    await launch(rig, range(2, 65))
    before = rig.path_queries
    assert (await rig.resolve(Question(dlid=rig.lid(50)))).dgid == node_gid(50)
    assert (rig.tables, rig.path_queries) == (1, before)
    assert (await rig.resolve(by_gid(50, qos=Qos(7)))).sl == 3
    assert (await rig.resolve(Question(dlid=rig.lid(50) + 1))).dlid == rig.lid(50) + 1
    assert (await rig.resolve(by_gid(50, slid=rig.lid(1) + 3))).slid == rig.lid(1) + 3


async def test_each_partition_has_its_own_table(start, autojump_clock):
    subnet = Subnet(64)
    for number in range(1, 33):
        subnet.set_pkeys(number, 0xFFFF, 0x8001)
    rig = await start(subnet=subnet)
    await launch(rig, range(2, 65))
    await launch(rig, range(2, 33), pkey=0x8001)
    assert rig.tables == 2
    assert (await rig.resolve(by_gid(32, pkey=1))).pkey == 0x8001
    assert "no path" in (await rig.attempt(by_gid(40, pkey=0x8001))).reason


async def test_lookups_past_the_cache_fetch_no_further_table(rig, autojump_clock):
    await launch(rig, range(2, 65))
    for number in range(2, 65):
        await rig.resolve(by_gid(number), not_before=trio.current_time() + 1e-9)
    assert rig.tables == 1
