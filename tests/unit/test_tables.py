"""One table in place of many queries."""

import random
from functools import partial

import pytest
import trio

from acmd.base.containers import batches
from acmd.fabric.pace import SubnetSize
from acmd.host.os.askers import DAEMON
from acmd.paths.burst import PAUSE_S, Burst, State
from acmd.paths.cache import MAX_TABLE_PATHS
from acmd.paths.fetcher import records_in
from acmd.paths.keys import TableKey
from acmd.paths.table import Table
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire.ib import parse_gid
from acmd.wire.path import PathRecord
from acmd.wire.question import Origin, Qos, Question
from acmd.wire.sa import Attribute, Method, SaMad
from tests.unit.rig import Stopwatch, by_gid, gather, launch


def most_queries(nodes):
    """A quick SA is asked so many queries before a table, with one more for a QoS verdict and one for a class."""
    return max(4, nodes / 32) + nodes / 32 + 3


async def test_few_peers_fetch_no_table(rig, autojump_clock):
    for _ in range(100):
        await launch(rig, range(2, 6))
        await trio.sleep(1)
    assert rig.tables == 0


async def test_misses_far_apart_fetch_no_table(rig, autojump_clock):
    for number in range(2, 30):
        await launch(rig, [number])
        await trio.sleep(PAUSE_S + 0.1)
    assert rig.tables == 0


async def test_failed_misses_fetch_no_table(rig, autojump_clock):
    await gather(*(partial(rig.attempt, by_gid(number)) for number in range(100, 200)))
    assert (rig.tables, rig.path_queries) == (0, 100)


@pytest.mark.parametrize("ranks", [1, 16, 63])
async def test_refill_takes_few_requests(rig, ranks, autojump_clock):
    await gather(*(partial(launch, rig, range(2 + rank, 65, ranks)) for rank in range(ranks)))
    assert rig.tables == 1 and rig.path_queries <= 16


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
    assert rig.tables == 1 and watch.seconds < (4 + 256 // 8 + 1) * 0.15


async def test_change_that_overtakes_a_table_costs_only_its_own_entries(rig, autojump_clock):
    rig.sa.latency_s = 0.04

    async def flush():
        while not rig.tables:
            await trio.sleep(0.01)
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


def tenant_subnet(members):
    subnet = Subnet(582)
    for number in range(members + 1):
        subnet.set_pkeys(number, 0xFFFF, 0x8123)
    return subnet


async def test_small_partition_gets_its_table_without_filling_the_sms_log(start, autojump_clock):
    rig = await start(subnet=tenant_subnet(64))
    await launch(rig, range(2, 65), pkey=0x8123)
    assert (rig.tables, rig.sa.errors) == (1, 0) and rig.path_queries <= most_queries(582)
    assert "no path" in (await rig.attempt(by_gid(65, pkey=0x8123))).reason


async def test_warm_names_the_partition_as_the_operator_has_asked(start, autojump_clock):
    rig = await start(subnet=tenant_subnet(64), files={"ibacm_addr.cfg": "blue sim0 1 0x8123"})
    assert [table["paths"] for table in (await rig.control(command="warm"))[-1]["result"]] == [583, 65]
    assert rig.sa.errors == 583 - 65


async def test_peer_that_flaps_while_a_table_loads_costs_only_itself(start, autojump_clock):
    rig = await start("subscribe_traps yes", subnet=Subnet(256))
    rig.sa.latency_s = 0.04

    async def flap():
        for up in (False, True) * 50:
            rig.subnet.set_link(255, up=up)
            await trio.sleep(0.01)

    await gather(partial(launch, rig, range(254, 1, -1)), flap)
    assert rig.tables == 1 and rig.path_queries <= 4 + 256 // 8


async def test_peers_behind_a_router_count_towards_no_table(rig, autojump_clock):
    remote = [parse_gid(f"fec0::{number:x}") for number in range(1, 41)]
    rig.subnet.aliases = dict.fromkeys(remote, 64)
    for gid, number in zip(remote, range(2, 42), strict=True):
        assert (await rig.resolve(Question(sgid=node_gid(1), dgid=gid))).dlid == rig.lid(64)
        await launch(rig, [number])
    assert rig.tables == 1 and 40 + 4 <= rig.path_queries <= 40 + 8


async def test_lid_that_aliases_share_is_left_to_the_sa(rig, autojump_clock):
    rig.subnet.aliases = {parse_gid("fe80::1"): 5}
    await rig.control(command="warm")
    assert (await rig.resolve(Question(dlid=rig.lid(5)))).dgid == node_gid(5)
    assert (await rig.resolve(Question(dlid=rig.lid(6)))).dgid == node_gid(6)
    assert rig.path_queries == 1


async def test_tables_past_the_cap_go_least_used_first(start, autojump_clock):
    subnet = Subnet(5000)
    subnet.sa.sl_by_service = {99: 1}
    rig = await start(subnet=subnet)
    for service in range(1, 25):
        await launch(rig, range(2, 330), qos=Qos(service))
        await launch(rig, [4000], qos=Qos(1))
    tables = rig.daemon.node.directory.active[0].paths.cache.tables
    services = {name.qos.service_id for name in tables}
    assert rig.tables == 24 and {1, 24} < services and 2 not in services
    assert 0.9 * MAX_TABLE_PATHS < sum(map(len, tables.values())) <= MAX_TABLE_PATHS
    assert rig.port_report.table_evictions == 24 - len(services)


async def test_small_partitions_table_does_not_shrink_the_subnet(start, autojump_clock):
    subnet = Subnet(4000)
    for number in range(3900, 4001):
        subnet.set_pkeys(number, 0x7FFF, 0x8123)
    rig = await start(subnet=subnet, host=subnet.host(4000), files={"ibacm_addr.cfg": "blue sim0 1 0x8123"})
    await rig.control(command="warm")
    assert rig.daemon.node.directory.active[0].size.ports > 4000


def new_burst(ports):
    size = SubnetSize()
    size.note_count(ports)
    return Burst(size, 0)


def answers_until_due(burst, latency_s):
    answers = 0
    while not burst.is_table_due(0):
        burst.answered(latency_s)
        answers += 1
    return answers


@pytest.mark.parametrize(("latency_s", "fewest"), [(0.001, 100), (0.1, 4)])
def test_table_is_due_after_the_uncounted_answers_and_a_drawn_number(latency_s, fewest):
    random.seed(1)
    drawn = sorted(answers_until_due(new_burst(3200), latency_s) for _ in range(2000))
    assert (drawn[0], drawn[-1]) == (fewest, fewest + 99) and 45 < drawn[1000] - fewest < 55


def test_second_table_of_a_burst_is_paid_for_by_queries_even_in_a_crowd():
    burst = new_burst(3200)
    answers_until_due(burst, 0.1)
    burst.fetch()
    assert burst.state is State.FETCHING and not burst.is_table_due(0)
    burst.fetch_ended()
    assert answers_until_due(burst, 0.1) >= 100


async def test_small_job_on_a_large_subnet_fetches_no_table(start, autojump_clock):
    rig = await start(subnet=Subnet(20_000))
    await launch(rig, range(2, 20_000 // 32))
    assert rig.tables == 0


@pytest.mark.parametrize(("ignored", "ports"), [(set(), 583), ({Attribute.SWITCH_INFO_RECORD}, 20_000)])
@pytest.mark.parametrize("lmc", [0, 3])
async def test_size_comes_from_the_switch_or_is_taken_to_be_large(start, lmc, ignored, ports, autojump_clock):
    subnet = Subnet(582, lmc=lmc)
    subnet.sa.ignored = ignored
    rig = await start(subnet=subnet, settle_s=10)
    port = rig.daemon.node.directory.active[0]
    assert port.size.ports == ports and ("subnet's size" in str(list(port.paths.launch_limits()))) == bool(ignored)


@pytest.mark.parametrize(("fault", "requests"), [("refuse", 1), ("ignore", 3), ("cut", 1)])
async def test_lookups_go_on_singly_without_a_table(rig, fault, requests, autojump_clock):
    rig.sa.tables = fault
    watch = Stopwatch()
    await launch(rig, range(2, 65))
    assert watch.seconds < 0.8
    await trio.sleep(15)
    assert rig.tables == requests and rig.port_report.sa_counters.table_failures == 1
    assert ("sa_enhanced_trust_model" in rig.problems) == (fault != "cut")


async def test_lost_table_request_is_sent_again(start, autojump_clock):
    rig = await start(subnet=Subnet(2048))
    take = rig.sa.take

    def lose_the_first_table(port, lid, data, *more, **options):
        rig.sa.tables = "ignore" if data[3] == Method.GET_TABLE and not rig.tables else "yes"
        return take(port, lid, data, *more, **options)

    rig.sa.take = lose_the_first_table
    await launch(rig, range(2048, 1, -1))
    assert rig.tables == 2 and rig.path_queries <= most_queries(2048)


async def test_subnet_that_has_grown_since_its_table_is_noticed(start, autojump_clock):
    subnet = Subnet(4096)
    for port in subnet.ports[41:]:
        port.up = False
    rig = await start(subnet=subnet)
    await launch(rig, range(2, 41))
    size = rig.daemon.node.directory.active[0].size
    assert (size.ports, size.counted) == (41, True)
    for port in subnet.ports:
        port.up = True
    await launch(rig, [4000])
    await trio.sleep(0.01)
    assert (size.ports, size.counted) == (4097, False)
    await launch(rig, range(2, 4097))
    assert rig.tables == 2 and rig.path_queries <= 8 + most_queries(4096)


async def test_each_warm_fetches_a_table_but_two_at_once_share_one(rig, autojump_clock):
    for tables in (1, 2):
        for reply in await gather(*[partial(rig.control, command="warm")] * 2):
            assert reply[-1]["result"][0]["paths"] == 65
        assert rig.tables == tables


async def test_warm_paces_itself_at_a_crowded_sa(start, autojump_clock):
    subnet = Subnet(512)
    rigs = [await start(subnet=subnet, host=subnet.host(number)) for number in range(500, 508)]
    subnet.sa.latency_s = 0.1

    async def warm(rig):
        watch = Stopwatch()
        await rig.daemon.node.directory.active[0].paths.tables.warm(name_of(rig), DAEMON).outcome()
        return watch.seconds

    def name_of(rig):
        port = rig.daemon.node.directory.active[0]
        return port.table_key(port.default_endpoint)

    took_s = await gather(*(partial(warm, rig) for rig in rigs))
    assert min(took_s) > 4 * 0.1 and max(took_s) - min(took_s) > 8 * 0.1


async def test_table_that_lacks_the_peers_just_asked_for_is_not_asked_for_again_soon(start, autojump_clock):
    rig = await start(subnet=Subnet(600))
    rig.sa.tables = "cut"
    rig.sa.cut_to = 64 * 40
    await launch(rig, range(600, 1, -1))
    assert (rig.tables, rig.path_queries) == (1, 599)


@pytest.mark.parametrize("qos", [False, True])
@pytest.mark.parametrize("members", [500, 64])
async def test_third_of_several_partitions_gets_a_table_without_errors_at_the_sm(start, members, qos, autojump_clock):
    subnet = Subnet(582)  # The ports after 500 stand for the switches, which ALL_CAS leaves out.
    subnet.sa.sl_by_service = {} if qos else None
    for number in range(501):
        subnet.set_pkeys(number, 0xFFFF, 0x8001, 0x8002, *[0x8003] * (number <= members))
    rig = await start(subnet=subnet)
    await launch(rig, range(2, members + 1), pkey=0x8003)
    assert (rig.tables, rig.sa.errors) == (1, 0)
    assert rig.path_queries <= most_queries(582) + 1
    assert (await rig.resolve(by_gid(50, pkey=0x8003))).pkey == 0x8003
    assert "no path" in (await rig.attempt(by_gid(members + 1, pkey=0x8003))).reason


async def after_a_job_in_the_third_partition(start, own_pkey):
    """Its table is made from one that names no partition, so it also lists node 64, which is no member."""
    subnet = Subnet(64)
    for number in range(65):
        subnet.set_pkeys(number, 0xFFFF, 0x8001, 0x8002, *{1: [own_pkey], 64: []}.get(number, [0x8003]))
    rig = await start(subnet=subnet)
    await launch(rig, range(2, 64), pkey=own_pkey)
    assert rig.tables == 1 and rig.path_queries <= 8 + 3
    return rig


async def test_table_gives_a_limited_member_no_path_to_itself(start, autojump_clock):
    rig = await after_a_job_in_the_third_partition(start, 0x0003)
    assert "no path" in (await rig.attempt(by_gid(1, pkey=0x0003))).reason


async def test_peer_that_never_was_in_the_partition_is_not_reported_as_gone(start, autojump_clock):
    rig = await after_a_job_in_the_third_partition(start, 0x8003)
    assert "no path" in (await rig.attempt(by_gid(64, pkey=0x8003))).reason
    await trio.sleep(1)
    assert rig.port_report.sa_counters.changes == 0


@pytest.mark.parametrize(("members", "tables", "queries"), [(582, 2, most_queries(582)), (500, 1, 3 + 499)])
async def test_under_a_policy_only_a_partition_of_all_ports_has_a_table(
    start, members, tables, queries, autojump_clock
):
    subnet = tenant_subnet(members)
    subnet.sa.sl_by_service = {1: 3}
    rig = await start(subnet=subnet)
    for number in range(2, 501):
        await launch(rig, [number], pkey=0x8123)
        await trio.sleep(0.01 if members == 582 else 1)
    assert (rig.tables, rig.sa.errors, rig.subnet.traffic["echo"]) == (tables, 0, 0) and rig.path_queries <= queries


def test_table_of_a_full_subnet_finds_repeats_and_forgets_peers_wherever_they_are():
    def path(number, lid):
        return PathRecord(node_gid(number), node_gid(1), lid, 2).encode()

    table = Table(Origin.TABLE, 0)
    numbers = range(1, 48_000)
    for batch in batches(numbers, 512):
        table.add_paths(b"".join(path(number, number) for number in batch))
    table.add_paths(path(5, 48_500))
    table.forget([node_gid(7)], [47_000])
    assert list(table) == [path(number, number) for number in numbers if number not in (7, 47_000)]
    name = TableKey(node_gid(1), 2, 0)
    assert [table.find(name.path_to(node_gid(each))).path for each in (5, 47_999)] == [path(5, 5), path(47_999, 47_999)]
    assert len(table) == len(numbers) - 2


@pytest.mark.parametrize("stride", [64, 72])
def test_table_skips_repeated_guids_bad_lids_and_a_cut_record(stride):
    listed = [(9, 10), (3, 4), (9, 11), (5, 0), (6, 0xC000), (7, 8)]
    records = (PathRecord(node_gid(number), node_gid(1), lid, 2).encode().ljust(stride) for number, lid in listed)
    table = Table(Origin.TABLE, 0)
    table.add_paths(b"".join(records_in(SaMad(0, 0, stride=stride, table=memoryview(b"".join(records)[:-1])))))
    name = TableKey(node_gid(1), 2, 0)
    found = {number: entry.path for number in range(12) if (entry := table.find(name.path_to(node_gid(number))))}
    assert {number: PathRecord.decode(path).dlid for number, path in found.items()} == {3: 4, 9: 10}
    assert (len(table), set(table)) == (2, set(found.values()))


async def test_lone_lookups_do_not_repeat_the_link_query(start, autojump_clock):
    subnet = Subnet(64)
    subnet.sa.ignored = {Attribute.LINK_RECORD}
    rig = await start(subnet=subnet, settle_s=100)
    before = rig.sa_requests
    for number in range(5, 15):
        await rig.as_kernel(by_gid(number))
        await trio.sleep(70)
    assert rig.sa_requests - before <= 20
