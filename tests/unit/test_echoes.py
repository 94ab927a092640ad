"""No answer rests on a confirmation that is over 10 s old, and the SA is hardly asked."""

from functools import partial
from unittest.mock import AsyncMock, Mock

import pytest
import trio

from acmd.fabric.echoes import MAX_IN_FLIGHT
from acmd.host.interfaces import Packet
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.paths.keys import SA_AGE_S
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire.ib import parse_gid
from acmd.wire.question import Origin, Qos, Question
from tests.unit.rig import Stopwatch, by_gid, gather, launch, launch_ranks

PEERS = range(2, 513)
transports = pytest.mark.parametrize("transport", ["verbs", "umad"])


async def after_a_job(start, options="", subnet=None):
    rig = await start(options, subnet=subnet or Subnet(512))
    await launch_ranks(rig, PEERS, 16)
    return rig


def silence_echoes(subnet):
    for port in subnet.ports:
        port.answers_echoes = False


@transports
async def test_next_job_within_15_minutes_costs_the_sa_nothing(start, transport, autojump_clock):
    rig = await after_a_job(start, f"sa_transport {transport}")
    await trio.sleep(600)
    before = rig.sa_requests
    await launch_ranks(rig, PEERS, 16)
    await trio.sleep(1)
    assert rig.sa_requests == before and rig.tables == 1
    assert rig.port_report.echo_counters.answered == rig.subnet.traffic["echo"] == len(PEERS)


@pytest.mark.parametrize("qos", [False, True])
async def test_job_is_served_with_the_sm_down(start, qos, autojump_clock):
    subnet = Subnet(512)
    subnet.sa.sl_by_service = {} if qos else None
    rig = await after_a_job(start, subnet=subnet)
    await trio.sleep(3600)
    rig.sa.silent = True
    subnet.set_link(7, up=False)
    watch = Stopwatch()
    await launch_ranks(rig, PEERS[10:], 16)
    assert 3 < watch.seconds < 3.1  # Any sooner, an SA that is only slow would have an outdated path served.
    assert isinstance(await rig.attempt(by_gid(7)), ResolveError)


CHANGES = {
    "left": lambda subnet: subnet.set_link(5, up=False),
    "moved": lambda subnet: subnet.set_lids({5: 900}),
    "swapped": lambda subnet: subnet.set_lids({5: 7, 6: 6}),
    "lost the partition": lambda subnet: subnet.set_pkeys(5, 0xFFFF),
}


@transports
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("latency_s", [0.001, 3])
@pytest.mark.parametrize("client", ["program", "kernel"])
async def test_first_answer_after_a_change(start, client, latency_s, change, transport, autojump_clock):
    subnet = Subnet(8)
    for number in range(9):
        subnet.set_pkeys(number, 0xFFFF, 0x8001)
    rig = await start(f"sa_transport {transport}", subnet=subnet)
    await launch(rig, [4, 5], pkey=0x8001)
    rig.sa.latency_s = latency_s
    CHANGES[change](subnet)
    await trio.sleep(10)
    ask = rig.as_kernel if client == "kernel" else rig.attempt
    assert (await ask(by_gid(4, pkey=0x8001))).dlid == rig.lid(4)
    found = await ask(by_gid(5, pkey=0x8001))
    if change in ("left", "lost the partition") or (client, latency_s) == ("kernel", 3):
        assert isinstance(found, ResolveError)
    else:
        assert found.dlid == rig.lid(5)


async def test_one_echo_confirms_all_of_a_peers_services(start, autojump_clock):
    subnet = Subnet(8)
    subnet.sa.sl_by_service = {}
    rig = await start(subnet=subnet)
    for _ in range(2):
        for service in range(1, 1001):
            await launch(rig, [4], qos=Qos(service))
        await launch(rig, [5])
        subnet.set_lids({5: rig.lid(5) + 100})
        await trio.sleep(10)
    assert subnet.traffic["echo"] == 1 + 2


async def test_echoes_go_only_to_peers_that_were_asked_for_and_stop(start, autojump_clock):
    rig = await after_a_job(start)
    for _ in range(20):
        await trio.sleep(3)
        await launch(rig, range(100, 150))
    await trio.sleep(10)
    before = rig.sa_requests, rig.subnet.traffic.total()
    await trio.sleep(86400)
    assert (rig.sa_requests, rig.subnet.traffic.total()) == before
    assert rig.subnet.echoed_lids == {rig.lid(number) for number in range(100, 150)}


async def test_echoes_in_flight_are_bounded(start, autojump_clock):
    rig = await after_a_job(start)
    await trio.sleep(20)
    await launch(rig, [2])
    rig.subnet.echo_loss = 1
    for number in PEERS:
        await rig.attempt(by_gid(number), may_wait=False)
    await trio.sleep(0.005)
    assert rig.subnet.traffic["echo"] == 1 + MAX_IN_FLIGHT


@pytest.mark.parametrize("flood_comes_first", [True, False])
async def test_echo_that_two_users_want_does_not_wait_behind_the_flood_of_one(start, flood_comes_first, autojump_clock):
    rig = await after_a_job(start)
    await trio.sleep(60)
    await rig.resolve(by_gid(2))  # This opens the channel.
    silence_echoes(rig.subnet)
    wanted = PEERS[-1]
    rig.subnet.ports[wanted].answers_echoes = True
    flooder, other = Process(1, 1000), Process(2, 1001)
    for number in PEERS[:-1]:
        await rig.attempt(by_gid(number), may_wait=False, asker=flooder)
    for asker in (flooder, other) if flood_comes_first else (other, flooder):
        await rig.attempt(by_gid(wanted), may_wait=False, asker=asker)
    await trio.sleep(0.1)
    assert rig.port_report.echo_counters.answered == 2
    await trio.sleep(5)
    assert rig.port_report.echo_counters.answered == 2 and rig.daemon.counters.faults == 0


@pytest.mark.parametrize("ranks", [1, 16])
async def test_port_whose_echoes_go_unanswered_falls_back_on_the_sa(start, ranks, monkeypatch, autojump_clock):
    # A port that draws an early table has it confirm all peers, before enough echoes have gone unanswered.
    monkeypatch.setattr("acmd.paths.burst.random", Mock(random=lambda: 0.5))
    rig = await after_a_job(start)
    before = rig.path_queries
    silence_echoes(rig.subnet)
    rig.subnet.set_lids({number: 1000 + number for number in range(100, 200)})
    await trio.sleep(600)
    watch = Stopwatch()
    await launch_ranks(rig, PEERS, ranks)
    assert watch.seconds < 2
    # That is as when cold, on a subnet whose highest LID is now 1199.
    assert rig.path_queries - before <= 1.5 * 1199 / 32 + ranks and rig.tables == 2
    assert rig.port_report.echoes == "unanswered" and "echoes go unanswered" in rig.problems


async def test_unanswered_echoes_are_tried_again_rarely(rig, autojump_clock):
    silence_echoes(rig.subnet)

    async def use(seconds):
        for _ in range(seconds // 11):
            await launch(rig, range(2, 6))
            await trio.sleep(11)

    await use(55)
    before = rig.subnet.traffic["echo"]
    await use(3600)
    assert 0 < rig.subnet.traffic["echo"] - before <= 4 * 6
    for port in rig.subnet.ports:
        port.answers_echoes = True
    await use(3700)
    assert (rig.port_report.echoes, rig.problems) == ("on", "")


async def test_one_peer_that_never_answers_leaves_echoes_on(rig, autojump_clock):
    rig.subnet.ports[5].answers_echoes = False
    for peers in ([4, 5], [4], *[[5]] * 30):
        await launch(rig, peers)
        await trio.sleep(11)
    assert rig.port_report.echoes == "on"


@transports
async def test_lost_echoes_leave_echoes_on(start, transport, autojump_clock):
    rig = await after_a_job(start, f"sa_transport {transport}")
    rig.subnet.echo_loss = 0.3
    for _ in range(3):
        rig.subnet.set_lids({5: rig.lid(6), 6: rig.lid(5)})
        await trio.sleep(10)
        await launch_ranks(rig, PEERS, 16)
        assert rig.port_report.echoes == "on"


async def test_option_turns_echoes_off_and_only_then_are_old_paths_served(start, autojump_clock):
    rig = await start("echo_peers no")
    await launch(rig, [5])
    rig.subnet.set_lids({5: 100})
    await trio.sleep(10)
    await launch(rig, [5])
    rig.sa.silent = True
    await trio.sleep(SA_AGE_S - 10)
    await launch(rig, [5])
    await trio.sleep(10)
    assert isinstance(await rig.attempt(by_gid(5)), ResolveError)
    assert (rig.subnet.traffic["echo"], rig.port_report.echoes) == (0, "off")


FORGERIES = {
    "LID": lambda mad, to: Packet(mad, to._replace(lid=to.lid + 1)),
    "GID": lambda mad, to: Packet(mad, to._replace(gid=node_gid(9))),
    "no GRH": lambda mad, to: Packet(mad, to._replace(gid=bytes(16))),
    "transaction": lambda mad, to: Packet(mad[:12] + bytes(4) + mad[16:], to),
    "no reply": lambda mad, to: Packet(mad[:3] + b"\1" + mad[4:], to),
    "cut short": lambda mad, to: Packet(mad[:16], to),
    "none": Packet,
}


@pytest.mark.parametrize("forgery", FORGERIES)
async def test_only_the_peers_own_reply_confirms(rig, forgery, autojump_clock):
    def reply(asker, echo, to):
        asker.inbox.put(FORGERIES[forgery](echo[:3] + b"\x81" + echo[4:], to))

    await launch(rig, [5])
    rig.subnet._play_kernel = reply
    rig.subnet.set_link(5, up=False)
    rig.sa.silent = True
    await trio.sleep(10)
    assert isinstance(await rig.attempt(by_gid(5)), ResolveError) == (forgery != "none")


async def test_aliases_that_share_a_lid_are_all_dropped(rig, autojump_clock):
    aliases = [parse_gid(f"fe80::{number}") for number in (1, 2, 3)]
    rig.subnet.aliases = dict.fromkeys(aliases, 5)
    await rig.control(command="warm")
    rig.subnet.set_lids({5: 100})
    await trio.sleep(1)
    await rig.resolve(Question(dgid=aliases[1]), not_before=trio.current_time())
    assert {(await rig.resolve(Question(dgid=gid))).dlid for gid in (*aliases, node_gid(5))} == {100}


async def test_drawn_sls_are_no_change(start, autojump_clock):
    subnet = Subnet(30)
    subnet.sa.sl_by_service = {}
    subnet.sa.drawn_sls = 8
    rig = await start(subnet=subnet)
    for _ in range(60):
        await launch(rig, range(2, 30))
        await trio.sleep(1)
    assert (await rig.control(command="verify"))[-1]["result"]["different"] == 0
    counters = rig.port_report.sa_counters
    assert (counters.changes, counters.tables) == (0, 1)


async def test_verify_reports_an_sl_that_has_changed(rig, autojump_clock):
    await rig.control(command="warm")
    rig.sa.default_sl = 2
    result = (await rig.control(command="verify"))[-1]["result"]
    assert (result["checked"], result["different"]) == (65, 65)
    assert rig.path_queries < 65 + 25


async def test_explain_says_who_confirmed_and_when(rig, autojump_clock):
    await launch(rig, [5])
    await trio.sleep(2)
    path = (await rig.explain(by_gid(5))).path
    assert (path.confirmed_by, path.age_s) == (Origin.SA, pytest.approx(2, abs=0.01))
    await trio.sleep(60)
    path = (await rig.explain(by_gid(5))).path
    assert (path.origin, path.confirmed_by, path.age_s) == (Origin.SA, Origin.ECHO, pytest.approx(0, abs=0.001))


async def test_alias_that_shares_our_own_lid_is_confirmed_like_any_peer(rig, autojump_clock):
    question = Question(dgid=parse_gid("fe80::1"))
    for number in (1, 5):
        rig.subnet.aliases = {question.dgid: number}
        assert (await rig.resolve(question)).dlid == rig.lid(number)
        await trio.sleep(10)


async def test_peers_that_reboot_leave_echoes_on(rig, autojump_clock):
    await launch(rig, range(2, 30))
    for up in (False, True):
        await trio.sleep(120)
        for number in range(2, 30):
            rig.subnet.set_link(number, up=up)
            await rig.attempt(by_gid(number))
    assert rig.port_report.echoes == "on"


@pytest.mark.parametrize("attempt", range(6))  # trio runs the reader and the timer in either order
async def test_reply_that_lay_unread_through_a_stall_confirms_nothing(rig, attempt, autojump_clock):
    async def stall():
        await trio.sleep(0.0005)
        for channel in rig.subnet.channels:  # the SA answers at once
            channel.inbox._queue[:] = [(at, order, reply()) for at, order, reply in channel.inbox._queue]
        rig.subnet.set_lids({5: 100})
        autojump_clock.jump(25)

    found, _ = await gather(partial(rig.attempt, by_gid(5)), stall)
    assert isinstance(found, ResolveError) or found.dlid == 100
    assert (await rig.resolve(by_gid(5))).dlid == 100


@pytest.mark.parametrize("nodes", [512, 20_000])
@pytest.mark.parametrize(("field", "old", "new"), [("mtu_code", 5, 4), ("rate_code", 17, 16), ("rate_code", 16, 17)])
async def test_new_mtu_or_rate_is_served_after_15_minutes(start, nodes, field, old, new, autojump_clock):
    subnet = Subnet(nodes)
    setattr(subnet.ports[400], field, old)
    rig = await after_a_job(start, subnet=subnet)
    setattr(subnet.ports[400], field, new)
    await trio.sleep(SA_AGE_S - 5)
    await launch(rig, [400])  # An echo confirms it, and must not prolong it.
    await trio.sleep(5)
    assert getattr(await rig.resolve(by_gid(400)), field.removesuffix("_code")) & 0x3F == new


@transports
async def test_late_replies_count(start, transport, autojump_clock):
    rig = await after_a_job(start, f"sa_transport {transport}")
    rig.subnet.echo_delay_s = 0.15
    for _ in range(2):
        await trio.sleep(60)
        before = rig.sa_requests
        await launch_ranks(rig, PEERS, 16)
    assert (rig.port_report.echoes, rig.sa_requests) == ("on", before)


async def test_mute_peers_cost_one_try(start, autojump_clock):
    rig = await after_a_job(start)
    rig.sa.tables = "refuse"
    for number in PEERS[1::4]:
        rig.subnet.ports[number].answers_echoes = False
    for _ in range(2):
        await trio.sleep(60)
        watch, before = Stopwatch(), rig.subnet.traffic["echo"]
        await launch_ranks(rig, PEERS, 16)
    await trio.sleep(0.2)
    assert rig.subnet.traffic["echo"] - before == len(PEERS)
    assert rig.port_report.echoes == "on" and watch.seconds < 0.3


async def test_peers_that_have_gone_cost_one_wait_between_them(start, autojump_clock):
    rig = await after_a_job(start)
    for number in range(100, 125):
        rig.subnet.set_link(number, up=False)
    await trio.sleep(60)
    watch = Stopwatch()
    for number in range(100, 125):
        assert "no path" in (await rig.attempt(by_gid(number))).reason
    assert watch.seconds < 25 * rig.sa.latency_s + 0.06


async def test_queue_pair_that_fails_to_open_is_opened_again(rig, autojump_clock):
    await launch(rig, range(2, 30))
    for works in (False, True):
        rig.subnet.devices[1].has_queue_pairs = works
        await trio.sleep(11)
        await launch(rig, range(2, 30))
        assert rig.subnet.traffic["echo"] == 28 * works
    assert rig.problems == ""


async def test_omni_path_sends_no_echoes(start, autojump_clock):
    subnet = Subnet(8)
    host = subnet.host(1)
    device = subnet.devices[1]
    info = (await device.ports())[0]._replace(omni_path=True)
    device.ports = AsyncMock(return_value=[info])
    rig = await start(subnet=subnet, host=host)
    for _ in range(2):
        await launch(rig, [5])
        await trio.sleep(11)
    assert (subnet.traffic["echo"], rig.path_queries, rig.port_report.echoes) == (0, 2, "off")


async def test_answer_that_waits_for_its_echo_gives_way_to_a_change(start, autojump_clock):
    rig = await after_a_job(start)
    await trio.sleep(60)
    rig.subnet.echo_delay_s = 0.01
    rig.sa.default_sl = 3

    async def flush():
        await trio.sleep(0.005)
        rig.daemon.node.directory.active[0].paths.flush()

    path, _ = await gather(partial(rig.resolve, by_gid(100)), flush)
    assert path.sl == 3 and rig.port_report.echo_counters.answered == 1
