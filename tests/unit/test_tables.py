"""One table in place of many queries."""

from functools import partial

import pytest
import trio

from acmd.lookup.timing import RENT_MEMORY_S, SA_WORD_S
from acmd.paths.cache import MAX_TABLE_BYTES
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire.ib import parse_gid
from acmd.wire.question import Qos, Question
from tests.unit.rig import Stopwatch, by_gid, gather, launch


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
    rig.sa.latency_s = 0.04

    async def flush():
        await trio.sleep(0.06)  # after the probe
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


async def test_sm_at_a_far_lid_changes_nothing(start, autojump_clock):
    loads = []
    for sm_lid in (1, 0xA000):
        subnet = Subnet(582)
        subnet.set_lids({0: sm_lid})
        subnet.sa.lid = sm_lid
        rig = await start(subnet=subnet)
        await launch(rig, [0, *range(582, 1, -1)])
        loads.append((rig.path_queries, rig.tables))
    assert loads == [(18, 1)] * 2


async def test_lmc_and_a_few_far_lids_do_not_raise_the_price(start, autojump_clock):
    subnet = Subnet(582, lmc=3)
    subnet.set_lids({580: 0xA000, 577: 0xB000})
    rig = await start(subnet=subnet)
    await launch(rig, range(582, 1, -1))
    assert (rig.path_queries, rig.tables) == (18, 1)


def tenant_subnet(members):
    subnet = Subnet(582)
    for number in range(members + 1):
        subnet.set_pkeys(number, 0xFFFF, 0x8123)
    return subnet


async def test_small_partition_gets_its_table_without_filling_the_sms_log(start, autojump_clock):
    rig = await start(subnet=tenant_subnet(64))
    await launch(rig, range(2, 65), pkey=0x8123)
    assert (rig.path_queries, rig.tables, rig.sa.errors) == (8, 1, 0)
    assert "no path" in (await rig.attempt(by_gid(65, pkey=0x8123))).reason


@pytest.mark.parametrize(("members", "queries", "tables"), [(64, 63, 1), (582, 8, 2)])
async def test_under_qos_only_a_partition_of_all_ports_is_named(start, members, queries, tables, autojump_clock):
    subnet = tenant_subnet(members)
    subnet.sa.sl_by_service = {}
    rig = await start(subnet=subnet)
    await launch(rig, range(2, 65), pkey=0x8123)
    assert (rig.path_queries, rig.tables, rig.sa.errors) == (queries, tables, 0)
    assert rig.port_report.sa_counters.table_failures == 0


async def test_warm_names_the_partition_as_the_operator_has_asked(start, autojump_clock):
    rig = await start(subnet=tenant_subnet(64), files={"ibacm_addr.cfg": "blue sim0 1 0x8123"})
    assert [table["paths"] for table in (await rig.control(command="warm"))[-1]["result"]] == [583, 65]
    assert rig.sa.errors == 583 - 65


@pytest.mark.parametrize("size", [200, 64 * 20], ids=["inside a record", "between records"])
async def test_table_that_is_cut_short_removes_nothing(rig, size, autojump_clock):
    await rig.control(command="warm")
    rig.sa.tables = "cut"
    rig.sa.cut_to = size
    await rig.control(command="warm")
    await launch(rig, range(2, 65))
    assert rig.path_queries == 0


async def test_back_off_holds_for_tables_that_are_cut_between_records(start, autojump_clock):
    rig = await start(subnet=Subnet(600))
    rig.sa.tables = "cut"
    rig.sa.cut_to = 64 * 40
    await launch(rig, range(2, 600))
    assert rig.tables == 2 and rig.path_queries < 598


async def test_peer_that_flaps_while_a_table_loads_costs_only_itself(start, autojump_clock):
    rig = await start("subscribe_traps yes", subnet=Subnet(256))
    rig.sa.latency_s = 0.04

    async def flap():
        for up in (False, True) * 50:
            rig.subnet.set_link(255, up=up)
            await trio.sleep(0.01)

    await gather(partial(launch, rig, range(254, 1, -1)), flap)
    assert (rig.path_queries, rig.tables) == (8, 1)


async def test_peers_behind_a_router_pay_no_rent(rig, autojump_clock):
    remote = [parse_gid(f"fec0::{number:x}") for number in range(1, 41)]
    rig.subnet.aliases = dict.fromkeys(remote, 64)
    for gid, number in zip(remote, range(2, 42), strict=True):
        assert (await rig.resolve(Question(sgid=node_gid(1), dgid=gid))).dlid == rig.lid(64)
        await launch(rig, [number])
    assert (rig.path_queries, rig.tables) == (40 + 8, 1)


async def test_lid_that_aliases_share_is_left_to_the_sa(rig, autojump_clock):
    rig.subnet.aliases = {parse_gid("fe80::1"): 5}
    await rig.control(command="warm")
    assert (await rig.resolve(Question(dlid=rig.lid(5)))).dgid == node_gid(5)
    assert (await rig.resolve(Question(dlid=rig.lid(6)))).dgid == node_gid(6)
    assert rig.path_queries == 1


async def test_tables_past_the_cap_go_least_used_first(start, autojump_clock):
    subnet = Subnet(5000)
    subnet.sa.sl_by_service = {}
    rig = await start(subnet=subnet)
    for service in range(1, 25):
        await launch(rig, range(2, 200), qos=Qos(service))
        await launch(rig, [4000], qos=Qos(1))
    tables = rig.daemon.node.directory.active[0].paths.cache.tables
    services = {name.qos.service_id for name in tables}
    assert rig.tables == 24 and {1, 24} < services and 2 not in services
    assert 0.9 * MAX_TABLE_BYTES < sum(table.size_bytes for table in tables.values()) <= MAX_TABLE_BYTES
    assert rig.port_report.table_evictions == 24 - len(services)


@pytest.mark.parametrize(("members", "tables"), [(582, 2), (64, 1)])
async def test_partition_behind_another_is_named_only_if_it_is_whole(start, members, tables, autojump_clock):
    subnet = Subnet(582)
    for number in range(583):
        subnet.set_pkeys(number, 0xFFFF, 0x8001, *[0x8002] * (number <= members))
    rig = await start(subnet=subnet)
    for _ in range(3):
        await launch(rig, range(2, members + 1), pkey=0x8002)
        await trio.sleep(SA_WORD_S)
    assert (rig.tables, rig.sa.errors) == (tables, 0) and rig.path_queries < 100


async def test_small_partitions_table_does_not_shrink_the_subnet(start, autojump_clock):
    subnet = Subnet(4000)
    for number in range(3900, 4001):
        subnet.set_pkeys(number, 0x7FFF, 0x8123)
    rig = await start(subnet=subnet, host=subnet.host(4000), files={"ibacm_addr.cfg": "blue sim0 1 0x8123"})
    await rig.control(command="warm")
    assert rig.daemon.node.directory.active[0].size.ports > 4000
