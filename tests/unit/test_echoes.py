"""No answer rests on a confirmation that is over 10 s old, and the SA is hardly asked."""

from functools import partial

import pytest
import trio

from acmd.admin.explain import explain
from acmd.fabric.echoes import MAX_IN_FLIGHT
from acmd.host.interfaces import Packet
from acmd.lookup.errors import ResolveError
from acmd.lookup.timing import SA_WORD_S, UNCONFIRMED_FOR_S, WAKE_WAIT_S, table_price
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
async def test_next_job_costs_the_sa_almost_nothing(start, transport, autojump_clock):
    rig = await after_a_job(start, f"sa_transport {transport}")
    await trio.sleep(3600)
    before = rig.sa_requests
    await launch_ranks(rig, PEERS, 16)
    await trio.sleep(1)
    assert rig.sa_requests - before <= 4 and rig.tables == 1
    assert rig.port_report.echo_counters.answered == rig.subnet.traffic["echo"] == len(PEERS) - 1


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
    assert watch.seconds < (6 if qos else WAKE_WAIT_S) + 0.1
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
    assert subnet.traffic["echo"] == 1 + 4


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


@pytest.mark.parametrize("ranks", [1, 16])
async def test_port_whose_echoes_go_unanswered_falls_back_on_the_sa(start, ranks, autojump_clock):
    rig = await after_a_job(start)
    before = rig.path_queries
    silence_echoes(rig.subnet)
    rig.subnet.set_lids({number: 1000 + number for number in range(100, 200)})
    await trio.sleep(3600)
    watch = Stopwatch()
    await launch_ranks(rig, PEERS, ranks)
    assert watch.seconds < 2
    assert rig.path_queries - before <= table_price(513) + 1 and rig.tables == 2  # as when cold, and one sample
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
    await trio.sleep(UNCONFIRMED_FOR_S - 10)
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


async def test_mended_link_is_noticed_although_it_answers_echoes(start, autojump_clock):
    subnet = Subnet(20_000)
    subnet.ports[19_000].rate_code = 16
    rig = await start(subnet=subnet)
    peers = range(19_300, 18_999, -1)  # it is the last that would be sampled
    await launch(rig, peers)
    subnet.ports[19_000].rate_code = 17
    for _ in range(int(SA_WORD_S // 60)):
        await launch(rig, peers)
        await trio.sleep(60)
    assert (await rig.resolve(by_gid(19_000))).rate_gbps == 200


@pytest.mark.parametrize("change", ["sl", "mtu"])
async def test_first_lookup_after_a_long_pause_waits_for_a_sample(start, change, autojump_clock):
    rig = await after_a_job(start)
    rig.sa.latency_s = 0.3
    if change == "sl":
        rig.sa.default_sl = 2
    for port in rig.subnet.ports if change == "mtu" else ():
        port.mtu_code = 4
    await trio.sleep(SA_WORD_S + 1)
    paths = await gather(*(partial(rig.resolve, by_gid(number)) for number in range(100, 116)))
    paths += [await rig.resolve(by_gid(number)) for number in PEERS]
    assert {(path.sl, path.mtu_bytes) for path in paths} == {(2, 4096) if change == "sl" else (0, 2048)}

    await trio.sleep(3600)
    before = rig.tables
    await launch(rig, PEERS)
    assert rig.tables == before  # plain again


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
    assert counters.rechecks > 17 and (counters.changes, counters.tables) == (0, 1)


async def test_verify_reports_an_sl_that_has_changed(rig, autojump_clock):
    await rig.control(command="warm")
    rig.sa.default_sl = 2
    assert (await rig.control(command="verify"))[-1]["result"] == {"checked": 65, "different": 65}
    assert rig.path_queries < 65 + 25


async def test_explain_says_who_confirmed_and_when(rig, autojump_clock):
    await launch(rig, [5])
    await trio.sleep(2)
    path = (await explain(rig.daemon.resolver, by_gid(5))).path
    assert (path.confirmed_by, path.age_s) == (Origin.SA, pytest.approx(2))
    await trio.sleep(60)
    path = (await explain(rig.daemon.resolver, by_gid(5))).path
    assert (path.origin, path.confirmed_by, path.age_s) == (Origin.SA, Origin.ECHO, pytest.approx(0, abs=0.001))


async def test_without_echoes_a_small_job_after_a_large_one_buys_one_table_at_most(start, autojump_clock):
    rig = await start("echo_peers no", subnet=Subnet(2048))
    await launch(rig, range(2048, 1, -1))
    for _ in range(5):
        await trio.sleep(60)
        await launch(rig, range(100, 120))
    assert rig.tables == 2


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


async def test_mended_link_that_most_paths_share_is_noticed(start, autojump_clock):
    subnet = Subnet(512)
    for port in subnet.ports:
        port.rate_code = 16
    rig = await after_a_job(start, subnet=subnet)
    for port in subnet.ports:
        port.rate_code = 17
    await trio.sleep(SA_WORD_S + 1)
    assert {(await rig.resolve(by_gid(number))).rate_gbps for number in PEERS} == {200}


async def test_sample_of_a_peer_that_has_left_does_not_wake_the_port(start, autojump_clock):
    rig = await after_a_job(start)
    rig.sa.default_sl = 2
    rig.subnet.set_link(2, up=False)
    await trio.sleep(3600)
    await rig.attempt(by_gid(2))
    assert {(await rig.resolve(by_gid(number))).sl for number in PEERS[1:]} == {2}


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
