"""Paths: joined lookups, the SA's faults, and freshness."""

import threading
from functools import partial

import pytest
import trio

from acmd.host.os.askers import Process
from acmd.lookup.errors import PassedOn, ResolveError
from acmd.lookup.pending import MAX_UNAWAITED
from acmd.lookup.terms import Terms
from acmd.node.attempt import OWN_PATH_WAIT_S
from acmd.paths import preload
from acmd.paths.keys import SA_AGE_S
from acmd.sim.model import node_gid, node_name
from acmd.sim.subnet import Subnet
from acmd.wire.acm import Status
from acmd.wire.node_record import node_query
from acmd.wire.path import PathRecord
from acmd.wire.question import Question
from acmd.wire.sa import Attribute
from tests.unit.rig import Stopwatch, by_gid, by_ip, gather, launch, launch_ranks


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
    assert rig.daemon.counters.lookups.pending == MAX_UNAWAITED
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
@pytest.mark.parametrize("transport", ["verbs", "umad"])
async def test_lookups_get_through_a_troubled_sa(start, transport, fault, autojump_clock):
    rig = await start(f"sa_transport {transport}")
    vars(rig.sa).update(fault, tables="ignore")

    async def within_ten_seconds(number):
        with trio.move_on_after(10):
            return await rig.attempt(by_gid(number))

    found = await gather(*(partial(within_ten_seconds, number) for number in range(2, 42)))
    good = [path.dlid == rig.lid(number) for number, path in enumerate(found, 2) if isinstance(path, PathRecord)]
    assert all(good) and len(good) >= 36


@pytest.mark.parametrize("latency_s", [0.1, 0.24])
async def test_window_doubles_behind_a_steady_queue(rig, latency_s, autojump_clock):
    expected = [1, 2, 4, 8, 16, 32, 64, 128, 128]
    rig.sa.latency_s = latency_s
    await trio.sleep(60)
    for number in range(1000, 1500):
        await rig.attempt(by_gid(number), may_wait=False)
    await trio.sleep(latency_s / 2)
    rounds = []
    for _ in expected:
        rounds.append(rig.path_queries - rig.port_report.sa_counters.resends - sum(rounds))
        await trio.sleep(latency_s)
    assert rounds == expected


async def test_window_shrinks_when_the_queue_grows_under_it(rig, autojump_clock):
    rig.sa.latency_s = 0.05
    for number in range(1000, 1500):
        await rig.attempt(by_gid(number), may_wait=False)
    await trio.sleep(0.17)
    assert rig.port_report.sa.window >= 8
    rig.sa.latency_s = 0.6
    await trio.sleep(5)
    assert rig.port_report.sa.window == 1


@pytest.mark.parametrize(("latency_s", "round_trips"), [(0.25, 9), (1.5, 26)])
async def test_routes_behind_anothers_queue_take_few_round_trips(start, latency_s, round_trips, autojump_clock):
    subnet = Subnet(20_000)
    subnet.sa.tables = "refuse"
    rig = await start(subnet=subnet, settle_s=10)
    rig.sa.latency_s = latency_s
    watch = Stopwatch()
    paths = await gather(*(partial(rig.as_kernel, by_gid(number)) for number in range(2, 122)))
    assert [path.dlid for path in paths] == list(range(3, 123)) and watch.seconds < round_trips * latency_s


async def test_request_that_the_sa_drops_delays_no_lookup_and_is_no_silence(rig, nursery, autojump_clock):
    rig.sa.ignored = {Attribute.NODE_RECORD}
    await trio.sleep(60)
    paths = rig.daemon.node.directory.active[0].paths

    async def ask_for_a_name():
        with pytest.raises(ResolveError, match="ignores this kind"):
            await paths.ask(node_query(node_gid(5)), Terms())

    nursery.start_soon(ask_for_a_name)
    for number in range(2, 6):
        await trio.sleep(2.1)
        watch = Stopwatch()
        assert (await rig.as_kernel(by_gid(number))).dlid == rig.lid(number) and watch.seconds < 0.01
        assert not rig.problems


async def test_request_that_joins_a_flooders_lookup_has_its_own_turn(rig, autojump_clock):
    rig.sa.latency_s = 1.9
    for number in [*range(1000, 1100), 5]:
        await rig.attempt(by_gid(number), asker=Process(10, 1000), may_wait=False)
    assert (await rig.resolve(by_gid(5), asker=Process(11, 1001))).dlid == rig.lid(5)


async def test_sa_that_dies_after_one_slow_reply_blocks_a_miss_for_6_s(start, autojump_clock):
    subnet = Subnet(10_000)
    rig = await start(subnet=subnet, host=subnet.host(9000), settle_s=10)
    rig.sa.latency_s = 0.06
    await launch(rig, [9999])
    rig.sa.silent = True
    watch = Stopwatch()
    assert "no reply from the SA" in (await rig.attempt(by_gid(5))).reason
    assert watch.seconds == pytest.approx(6)


@pytest.mark.parametrize("idle_s", [400, 3600])
async def test_hit_is_served_while_the_sa_says_only_busy(rig, idle_s, autojump_clock):
    await launch(rig, [5])
    await trio.sleep(idle_s)
    rig.sa.busy = 1
    watch, before = Stopwatch(), rig.sa_requests
    await launch(rig, [5])
    assert watch.seconds == pytest.approx(0 if idle_s < SA_AGE_S else 3, abs=0.05)
    await trio.sleep(2)
    assert rig.sa_requests - before < 12


async def test_kernel_is_held_while_the_sa_answers(rig, autojump_clock):
    rig.sa.latency_s = 0.3
    rig.sa.tables = "refuse"
    paths = await gather(*(partial(rig.as_kernel, by_gid(number)) for number in range(2, 34)))
    assert [path.dlid for path in paths] == [rig.lid(number) for number in range(2, 34)]
    assert rig.path_queries - rig.port_report.sa_counters.resends == 32


async def test_kernel_is_let_go_soon_when_the_sa_is_dead(rig, autojump_clock):
    await trio.sleep(60)
    rig.sa.silent = True
    watch = Stopwatch()
    errors = await gather(*(partial(rig.as_kernel, by_gid(number)) for number in range(2, 34)))
    assert all(isinstance(error, PassedOn) for error in errors) and watch.seconds < 0.5
    rig.sa.silent = False
    before = rig.path_queries
    await trio.sleep(10)
    assert rig.path_queries - before <= 1  # The kernel has asked for the others itself.


async def test_ipoib_goes_first(rig, nursery, autojump_clock):
    rig.sa.latency_s = 0.3
    rig.sa.tables = "refuse"
    for number in range(2, 34):
        nursery.start_soon(partial(rig.as_kernel, by_gid(number)))
    await trio.sleep(0.1)
    watch = Stopwatch()
    assert (await rig.as_kernel(by_gid(50), ipoib=True)).dlid == rig.lid(50)
    assert watch.seconds < 2 * 0.3


async def test_only_a_dead_servers_first_try_costs_a_query_of_ours(rig, autojump_clock):
    await launch(rig, [5])
    rig.subnet.set_link(5, up=False)
    await trio.sleep(10)
    for _ in range(6):
        assert isinstance(await rig.as_kernel(by_gid(5)), ResolveError)
        await trio.sleep(2)
    assert rig.path_queries == 2


async def test_changed_path_is_reported_with_both_values(rig, caplog, autojump_clock):
    await launch(rig, range(2, 65))
    await trio.sleep(3600)
    rig.subnet.ports[2].rate_code = rig.subnet.ports[60].rate_code = 16
    rig.subnet.set_lids({60: 100})
    await launch(rig, range(2, 65))
    await trio.sleep(1)
    assert "fe80::2:c903:0:5 has changed: rate 200 Gb/s to 100 Gb/s" in caplog.text
    assert "fe80::2:c903:0:79 has changed: LID 61 to 100, rate 200 Gb/s to 100 Gb/s" in caplog.text
    assert rig.port_report.sa_counters.changes == 2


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


async def test_sa_that_is_absent_at_the_start_is_waited_for_only_once(start, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.silent = True
    rig = await start(subnet=subnet, settle_s=0)
    watch = Stopwatch()
    assert (await rig.attempt(by_gid(5))).status is Status.ETIMEDOUT and watch.seconds == pytest.approx(6)


async def test_loopback_needs_no_sa(start, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.silent = True
    rig = await start(subnet=subnet)
    watch = Stopwatch()
    for question in (by_ip(1), by_gid(1), Question(dlid=rig.lid(1))):
        assert (await rig.resolve(question)).dlid == rig.lid(1)
    assert watch.seconds == pytest.approx(OWN_PATH_WAIT_S)  # once, while it is not known that there is none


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


async def test_route_timeout_shortens_the_life_of_a_path(start, autojump_clock):
    rig = await start("route_timeout 1")
    await rig.resolve(by_gid(5))
    rig.sa.silent = True
    await trio.sleep(61)
    assert (await rig.attempt(by_gid(5))).status is Status.ETIMEDOUT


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


async def test_next_job_finds_its_idle_entries_confirmed(rig, autojump_clock):
    rig.sa.tables = "refuse"
    for number in range(2, 30):
        await rig.resolve(by_gid(number))
    rig.subnet.set_lids({number: 100 + number for number in range(2, 30)})
    await trio.sleep(200)
    assert [(await rig.resolve(by_gid(number))).dlid for number in range(2, 30)] == list(range(102, 130))


async def test_refused_table_is_a_problem_only_for_a_while(rig, autojump_clock):
    rig.sa.tables = "refuse"
    await rig.control(command="warm")
    await trio.sleep(14 * 60)
    assert "no path table" in rig.problems
    await trio.sleep(2 * 60)
    assert not rig.problems


async def test_redirect_to_a_dead_address_is_not_followed_for_ever(rig, autojump_clock):
    rig.sa.silent = True
    await rig.attempt(by_gid(5))
    rig.sa.silent, rig.sa.redirect_to, rig.sa.latency_s = False, 999, 0.15
    before = rig.daemon.counters.of_port("sim0", 1).sa.redirects
    while rig.daemon.counters.of_port("sim0", 1).sa.redirects == before:
        rig.sa.redirect_to = 999
        asked = rig.sa_requests
        while rig.sa_requests == asked:
            await trio.sleep(0.01)
        rig.sa.redirect_to = 0  # while its redirect is on the way
        await trio.sleep(1.5)
    await trio.sleep(15)
    assert (await rig.resolve(by_gid(5))).dlid == rig.lid(5)


@pytest.mark.parametrize("from_the_start", [True, False])
async def test_sa_that_always_redirects_is_not_chased(start, from_the_start, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.always_redirects = from_the_start
    rig = await start(subnet=subnet)
    await trio.sleep(1 if from_the_start else 1000)
    subnet.sa.always_redirects = True
    before = rig.sa_requests
    assert isinstance(await rig.attempt(by_gid(5)), ResolveError)
    await trio.sleep(5)
    assert rig.sa_requests - before < 20


@pytest.mark.parametrize("transport", ["verbs", "umad"])
async def test_resends_do_not_wait_behind_the_lost_originals(start, transport, autojump_clock):
    """From Linux 6.17, an agent that has 16 requests outstanding sends no more."""
    rig = await start(f"sa_transport {transport}")
    rig.sa.tables = "refuse"
    await launch_ranks(rig, range(2, 48), 46)  # the window is now wide enough for all

    async def lose_a_burst():
        rig.sa.loss = 1
        await trio.sleep(0.1)
        rig.sa.loss = 0

    rig.sa.loss = 1
    watch = Stopwatch()
    await gather(lose_a_burst, *(partial(launch, rig, [number]) for number in range(48, 65)))
    assert watch.seconds < 1 and rig.port_report.sa_counters.resends == 17


@pytest.mark.parametrize("flood", [{"may_wait": False}, {}], ids=["nodelay", "waiting"])
async def test_one_users_flood_leaves_others_and_the_kernel_their_turn(rig, nursery, flood, autojump_clock):
    rig.sa.latency_s = 0.1
    waits = []
    for second in range(5):
        for number in range(500):
            question = by_gid(1000 + 500 * second + number)
            nursery.start_soon(partial(rig.attempt, question, asker=Process(10, 1000), **flood))
        await trio.sleep(0.5)
        assert (await rig.as_kernel(by_gid(2 + second))).dlid == rig.lid(2 + second)
        watch = Stopwatch()
        await rig.resolve(by_gid(20 + second), asker=Process(11, 1001))
        waits.append(watch.seconds)
    assert max(waits) < 0.35


async def test_own_path_is_the_sas_and_is_cached(start, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.sl_by_service = {}
    subnet.sa.default_sl = 3
    rig = await start(subnet=subnet)
    for _ in range(3):
        assert [(await rig.resolve(question)).sl for question in (by_gid(1), by_ip(1))] == [3, 3]
    assert (rig.path_queries, rig.subnet.traffic["echo"]) == (3 + 1, 0)  # Three are for the QoS verdict.


async def test_limited_member_has_no_path_to_itself(start, autojump_clock):
    subnet = Subnet(8)
    subnet.set_pkeys(1, 0x7FFF)
    rig = await start(subnet=subnet)
    for question in (by_gid(1), by_ip(1), Question(dlid=rig.lid(1))):
        assert "no path" in (await rig.attempt(question)).reason


async def test_own_path_is_built_locally_once_the_sa_turns_out_to_be_gone(rig, autojump_clock):
    rig.sa.silent = True
    assert (await rig.resolve(by_gid(1))).dlid == rig.lid(1)


async def test_request_with_no_pkey_gets_the_partition_that_the_sa_chooses(start, autojump_clock):
    subnet = Subnet(64)
    for number in range(1, 65):
        subnet.set_pkeys(number, 0x7FFF, 0x800B)
    rig = await start(subnet=subnet)
    for _ in range(2):
        assert {(await rig.resolve(by_gid(number))).pkey for number in range(2, 65)} == {0x800B}
        assert (await rig.resolve(by_gid(0))).pkey == 0x7FFF
        await trio.sleep(20)
    assert rig.tables == 1 and rig.port_report.echo_counters.unanswered == 0


def route_dump(subnet):
    headings = [f"Channel Adapter {int.from_bytes(p.gid[8:], 'big'):#x}, base LID {p.lid}, x" for p in subnet.ports]
    rows = [f"{port.lid:#06x} : 0 : 5 : 17" for port in subnet.ports]
    return "\n".join([*headings[:2], *rows, *headings[2:]]) + "\n"


PRELOAD = "route_preload opensm_full_v1\nroute_data_file {dir}/dump\n"


async def start_preloaded(start, subnet, options=""):
    rig = await start(PRELOAD + options, subnet=subnet, files={"dump": route_dump(subnet)}, settle_s=0)
    while not rig.port_report.paths:  # the file is read in a thread
        await trio.lowlevel.checkpoint()
    return rig


async def test_preloaded_path_is_served_only_once_it_is_confirmed(start, autojump_clock):
    subnet = Subnet(8)
    for number in (1, 5):
        subnet.set_pkeys(number, 0x7FFF)
    rig = await start_preloaded(start, subnet)
    await launch(rig, [4])
    assert rig.path_queries == 0
    subnet.set_lids({6: 100})
    await launch(rig, [6])
    assert "no path" in (await rig.attempt(by_gid(5))).reason


async def test_warm_while_the_preload_is_being_read(start, monkeypatch, autojump_clock):
    may_end = threading.Event()
    read_routes = preload.read_routes
    monkeypatch.setattr(preload, "read_routes", lambda *given: may_end.wait(60) and read_routes(*given))
    subnet = Subnet(8)
    rig = await start(PRELOAD, subnet=subnet, files={"dump": route_dump(subnet)})
    subnet.set_lids({5: 100})
    assert (await rig.control(command="warm"))[-1]["result"][0]["paths"] == 9
    may_end.set()
    while rig.daemon.counters.lookups.pending:
        await trio.lowlevel.checkpoint()
    await launch(rig, range(2, 9))
    assert (rig.path_queries, rig.daemon.counters.faults) == (0, 0)


async def test_port_that_requires_a_grh_never_gets_hop_limit_0(start, autojump_clock):
    subnet = Subnet(8)
    subnet.ports[1].grh_required = True
    rig = await start_preloaded(start, subnet, "route_prot acm")
    await trio.sleep(1)
    names = [Question(node_name(1), node_name(number)) for number in (1, 5)]
    reports = [await rig.explain(question) for question in (*names, by_gid(1), by_gid(6))]
    assert [each.path.origin.value for each in reports] == ["loopback", "multicast group", "sa", "preload"]
    assert [each.path.hop_limit for each in reports] == [1] * 4
