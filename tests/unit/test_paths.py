"""Paths: joined lookups, the SA's faults, and freshness."""

from functools import partial

import pytest
import trio

from acmd.cache.timing import WAKE_WAIT_S
from acmd.lookup.errors import ResolveError
from acmd.lookup.flights import MAX_UNAWAITED_FLIGHTS
from acmd.sim.subnet import Subnet
from acmd.wire.acm import Status
from acmd.wire.path import PathRecord
from acmd.wire.question import Qos, Question
from tests.unit.rig import Stopwatch, by_gid, by_ip, gather


async def test_identical_lookups_share_one_query(rig, autojump_clock):
    paths = await gather(*[partial(rig.resolve, by_gid(5))] * 50)
    assert {path.dlid for path in paths} == {rig.lid(5)}
    assert rig.path_queries == 1


async def test_idle_node_sends_nothing(rig, autojump_clock):
    await rig.resolve(by_ip(5))
    await rig.resolve(by_ip(5))
    before = rig.sa_requests, rig.subnet.traffic.total()
    await trio.sleep(86400)
    assert (rig.sa_requests, rig.subnet.traffic.total()) == before


async def test_nodelay_miss_is_refused_and_still_looked_up(rig, autojump_clock):
    assert (await rig.attempt(by_gid(5), may_wait=False)).status is Status.ENODATA
    await trio.sleep(0.01)
    assert (await rig.resolve(by_gid(5), may_wait=False)).dlid == rig.lid(5)


async def test_nodelay_flood_leaves_room_for_others(rig, autojump_clock):
    for number in range(1000, 6000):
        await rig.attempt(by_gid(number), may_wait=False)
    assert rig.daemon.counters.lookups.pending == MAX_UNAWAITED_FLIGHTS
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)


async def test_failure_is_remembered_briefly(rig, autojump_clock):
    rig.subnet.set_link(5, up=False)
    for _ in range(200):
        assert (await rig.attempt(by_gid(5))).status is Status.ENODATA
    assert rig.path_queries == 1
    rig.subnet.set_link(5, up=True)
    await trio.sleep(2)
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)


@pytest.mark.parametrize("fault", [{"loss": 0.3}, {"busy": 0.7}, {"redirect_to": 999}], ids=str)
async def test_lookups_get_through_a_troubled_sa(rig, fault, autojump_clock):
    vars(rig.sa).update(fault, tables="ignore")

    async def within_ten_seconds(number):
        with trio.move_on_after(10):
            return await rig.attempt(by_gid(number))

    found = await gather(*(partial(within_ten_seconds, number) for number in range(2, 42)))
    good = [path.dlid == rig.lid(number) for number, path in enumerate(found, 2) if isinstance(path, PathRecord)]
    assert all(good) and len(good) >= 36


async def test_window_starts_small_and_bounds_the_requests_in_flight(rig, autojump_clock):
    rig.sa.latency_s = 0.3
    await trio.sleep(60)
    for number in range(1000, 1200):
        await rig.attempt(by_gid(number), may_wait=False)
    await trio.sleep(0.15)
    rounds = []
    for _ in range(5):
        rounds.append(rig.path_queries - sum(rounds))
        await trio.sleep(0.3)
    assert rounds == [4, 8, 16, 16, 16]


async def test_sa_that_answers_only_qp1_is_reached_through_umad(start, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.answers_queue_pairs = False
    rig = await start(subnet=subnet)
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)
    assert rig.daemon.reporter.status().ports[0].sa.transport == "umad"


async def test_silent_sa(rig, autojump_clock):
    await rig.resolve(by_gid(5))
    rig.sa.silent = True
    watch = Stopwatch()
    assert (await rig.attempt(by_gid(6))).status is Status.ETIMEDOUT
    assert watch.seconds == pytest.approx(6)

    await trio.sleep(600)
    watch, before = Stopwatch(), rig.path_queries
    assert "no reply from the SA" in (await rig.attempt(by_gid(7))).reason
    assert (watch.seconds, rig.path_queries) == (0, before)

    rig.sa.silent = False
    await trio.sleep(7)
    assert (await rig.resolve(by_gid(7))).dlid == rig.lid(7)


async def test_loopback_needs_no_sa(start, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.silent = True
    rig = await start(subnet=subnet)
    watch = Stopwatch()
    for question in (by_ip(1), by_gid(1), Question(dlid=rig.lid(1))):
        assert (await rig.resolve(question)).dlid == rig.lid(1)
    assert watch.seconds == pytest.approx(WAKE_WAIT_S)  # once, while it is not known that there is none


async def test_first_lookup_after_a_long_pause_is_confirmed(rig, autojump_clock):
    questions = [by_ip(5), by_gid(6), Question(dlid=rig.lid(5))]
    for question in questions:
        await rig.resolve(question)
    five, six = rig.lid(5), rig.lid(6)
    rig.subnet.set_lids({5: six, 6: five})
    await trio.sleep(10)
    paths = [await rig.resolve(question) for question in questions]
    assert [(path.dgid, path.dlid) for path in paths] == [
        (by_gid(5).dgid, six),
        (by_gid(6).dgid, five),
        (by_gid(6).dgid, five),
    ]


@pytest.mark.parametrize(("nodes", "tables", "most"), [(64, "yes", 2), (64, "ignore", 2), (20_000, "ignore", 0.1)])
async def test_rechecks_keep_to_their_rate(start, nodes, tables, most, autojump_clock):
    rig = await start(subnet=Subnet(nodes))
    rig.sa.tables, peers = tables, range(nodes - 32, nodes)
    for number in peers:
        await rig.resolve(by_gid(number))
    before = rig.sa_requests
    for _ in range(120):
        await trio.sleep(0.5)
        for number in peers:
            await rig.resolve(by_gid(number))
    assert 0 < rig.sa_requests - before <= most * 60


async def test_route_timeout_shortens_the_life_of_a_path(start, autojump_clock):
    rig = await start("route_timeout 1")
    await rig.resolve(by_gid(5))
    rig.sa.silent = True
    await trio.sleep(61)
    assert (await rig.attempt(by_gid(5))).status is Status.ETIMEDOUT


async def test_service_id_is_part_of_the_key_only_under_qos(rig, autojump_clock):
    for service in (1, 2):
        await rig.resolve(by_gid(5, qos=Qos(service)))
    assert rig.path_queries == 1

    rig.sa.sl_by_service = {1: 3, 2: 4}
    rig.subnet.move_sm(0)
    await trio.sleep(0.01)
    assert [(await rig.resolve(by_gid(5, qos=Qos(service)))).sl for service in (1, 2, 9)] == [3, 4, 0]
    assert "left to the kernel" in (await rig.attempt(by_ip(5), librdmacm=True)).reason
    assert "left to the kernel" in (await rig.attempt(by_ip(1), librdmacm=True)).reason


async def test_qos_switched_on_without_an_event_is_noticed(rig, autojump_clock):
    await rig.resolve(by_gid(5))
    rig.sa.sl_by_service = {1: 3}
    await trio.sleep(301)
    assert (await rig.resolve(by_gid(5, qos=Qos(1)))).sl == 3


async def test_trap_drops_the_port_at_once_and_is_cancelled_on_exit(start, autojump_clock):
    rig = await start("subscribe_traps yes")
    await rig.resolve(by_gid(5))
    rig.subnet.set_link(5, up=False)
    await trio.sleep(0.01)
    assert isinstance(await rig.attempt(by_gid(5)), ResolveError)
    rig.daemon.stop()
    await rig.stopped.wait()
    assert not rig.sa.subscribers


async def test_reply_overtaken_by_a_trap_is_not_served(start, autojump_clock):
    rig = await start("subscribe_traps yes")
    rig.sa.latency_s = 0.1

    async def leave():
        await trio.sleep(0.05)
        rig.subnet.set_link(5, up=False)

    found, _ = await gather(partial(rig.attempt, by_gid(5)), leave)
    assert isinstance(found, ResolveError)


async def test_qos_is_noticed_by_a_node_that_only_misses(rig, autojump_clock):
    rig.sa.sl_by_service = {1: 3}
    await trio.sleep(7200)
    assert (await rig.resolve(by_gid(5, qos=Qos(1)))).sl == 3


async def test_next_job_finds_its_idle_entries_confirmed(rig, autojump_clock):
    rig.sa.tables = "refuse"
    for number in range(2, 30):
        await rig.resolve(by_gid(number))
    rig.subnet.set_lids({number: 100 + number for number in range(2, 30)})
    await trio.sleep(200)
    assert [(await rig.resolve(by_gid(number))).dlid for number in range(2, 30)] == list(range(102, 130))


async def test_redirect_to_a_dead_address_is_not_followed_for_ever(rig, autojump_clock):
    rig.sa.silent = True
    await rig.attempt(by_gid(5))
    rig.sa.silent, rig.sa.redirect_to, rig.sa.latency_s = False, 999, 1
    before = rig.daemon.counters.of_port("sim0", 1).sa.redirects
    while rig.daemon.counters.of_port("sim0", 1).sa.redirects == before:
        rig.sa.redirect_to = 999
        asked = rig.sa_requests
        while rig.sa_requests == asked:
            await trio.sleep(0.1)
        rig.sa.redirect_to = 0  # while its redirect is on the way
        await trio.sleep(1.5)
    await trio.sleep(15)
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)
