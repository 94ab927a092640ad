"""From an address to a GID: neighbours, the hosts file, peers and ATS."""

from contextlib import suppress
from functools import partial

import pytest
import trio

from acmd.addresses.budgets import UNANSWERED_BURST
from acmd.addresses.finder import ARP_HEAD_START_S
from acmd.host.interfaces import DeviceError, Neighbour, Packet, Remote
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.lookup.terms import Caller, Terms
from acmd.node.inquiry import Inquiry
from acmd.sim.channel import SimChannel
from acmd.sim.model import node_gid, node_ip, node_name
from acmd.sim.subnet import Subnet
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.format import Malformed
from acmd.wire.ib import gid_text
from acmd.wire.peer import IHave, WhoHas, decode_peer_message
from acmd.wire.question import Question
from acmd.wire.sa_records import acm_mgid
from tests.unit.rig import Stopwatch, by_ip, gather, ip_request, path_in


def by_name(number, source=1):
    return Question(node_name(source), node_name(number))


async def test_peer_without_a_daemon_is_found_by_arp(rig, autojump_clock):
    rig.subnet.ports[5].runs_ibacm = False
    assert (await rig.resolve(by_ip(5))).dgid == node_gid(5)
    assert rig.subnet.traffic == {"arp": 1}


async def test_multicast_follows_unanswered_arp_and_names_go_at_once(rig, autojump_clock):
    rig.subnet.ports[5].answers_arp = False
    watch = Stopwatch()
    assert (await rig.resolve(by_name(6))).dgid == node_gid(6)
    assert watch.seconds < 0.01
    assert (await rig.resolve(by_ip(5))).dgid == node_gid(5)
    assert ARP_HEAD_START_S < watch.seconds < ARP_HEAD_START_S + 0.01


async def test_neighbour_off_the_link_is_not_used(rig, autojump_clock):
    rig.host.network.behind_gateway.add(node_ip(5))
    rig.host.network.set_neighbour(1, node_ip(5), Neighbour(node_gid(9), None))
    assert (await rig.resolve(by_ip(5))).dgid == node_gid(5)
    assert rig.subnet.traffic["arp"] == 0


async def test_neighbour_on_another_interface_is_not_used(start, autojump_clock):
    subnet = Subnet(64)
    rig = await start(subnet=subnet, host=subnet.host(1, 2))
    rig.host.network.set_neighbour(2, node_ip(5), Neighbour(node_gid(9), None))
    assert (await rig.resolve(by_ip(5, source=node_ip(1)))).dgid == node_gid(5)


async def test_hosts_file_never_expires_but_yields_to_a_neighbour(start, autojump_clock):
    hosts = {"hosts": f"{node_ip(5)} {gid_text(node_gid(7))}"}
    rig = await start("addr_preload acm_hosts\naddr_data_file {dir}/hosts\naddr_timeout 1", files=hosts)
    await trio.sleep(200_000)
    assert (await rig.resolve(by_ip(5))).dgid == node_gid(7)
    assert not rig.subnet.traffic
    rig.host.network.set_neighbour(1, node_ip(5), Neighbour(node_gid(5), trio.current_time()))
    assert (await rig.resolve(by_ip(5))).dgid == node_gid(5)


async def test_dead_address_fails_in_time_delays_no_other_and_is_tried_again(start, autojump_clock):
    rig = await start("resolve_depth 1\nsa_depth 1")
    rig.subnet.set_link(5, up=False)
    watch = Stopwatch()

    async def timed(question):
        return await rig.attempt(question), watch.seconds

    (dead, dead_s), (_, live_s) = await gather(partial(timed, by_ip(5)), partial(timed, by_name(6)))
    assert dead.status is Status.ETIMEDOUT and dead_s < 3.3 and live_s < 0.01
    rig.subnet.set_link(5, up=True)
    await trio.sleep(1.5)
    assert (await rig.resolve(by_ip(5))).dgid == node_gid(5)


async def test_flood_of_unknown_addresses_is_bounded(rig, autojump_clock):
    await rig.resolve(by_ip(5))
    for number in range(1000, 21000):
        await rig.attempt(by_ip(number), may_wait=False)
        if number % 200 == 0:
            await trio.sleep(0.1)
    assert rig.subnet.traffic["arp"] <= UNANSWERED_BURST + 4 * 11
    assert rig.subnet.traffic["multicast"] <= 3 * (UNANSWERED_BURST + 10 * 11)
    assert (await rig.resolve(by_ip(5))).dgid == node_gid(5)


async def test_launch_is_not_taken_for_a_flood(start, autojump_clock):
    rig = await start(subnet=Subnet(1500))
    for number in range(2, 1500):
        assert (await rig.resolve(by_ip(number))).dgid == node_gid(number)
    assert rig.subnet.traffic["multicast"] == 0


@pytest.mark.parametrize("arp", [True, False], ids=["neighbour", "multicast"])
@pytest.mark.parametrize("every_s", [0.5, 10], ids=["busy", "once"])
async def test_moved_address_is_followed_within_ten_seconds(rig, arp, every_s, autojump_clock):
    rig.subnet.ports[5].answers_arp = rig.subnet.ports[6].answers_arp = arp
    await rig.resolve(by_ip(5))
    rig.subnet.moved[node_ip(5)] = 6
    for _ in range(int(10 / every_s)):
        await trio.sleep(every_s)
        path = await rig.resolve(by_ip(5))
    assert path.dgid == node_gid(6)


async def test_learned_address_is_rechecked_by_unicast(rig, autojump_clock):
    for _ in range(30):
        await rig.resolve(by_name(5))
        await trio.sleep(1)
    assert rig.subnet.traffic["multicast"] == 1 and rig.subnet.traffic["unicast"] == 2  # one for each 10 s


@pytest.mark.parametrize("route_prot", ["sa", "acm"])
async def test_two_daemons_resolve_one_another(start, route_prot, autojump_clock):
    first = await start(f"route_prot {route_prot}")
    await start(f"route_prot {route_prot}", subnet=first.subnet, host=first.subnet.host(2))
    assert (await first.resolve(by_name(2))).dlid == first.lid(2)
    assert first.path_queries == (route_prot == "sa")
    first.subnet.set_lids({2: 500})
    await trio.sleep(10)
    assert (await first.resolve(by_name(2))).dlid == 500


async def test_overheard_and_forged_packets_change_nothing(rig, autojump_clock):
    group, liar = acm_mgid(0xFFFF, 3, 4), Remote(rig.lid(9), 2, 0, node_gid(9))
    claims = [WhoHas(1, node_name(60), source, (group,)).encode() for source in (node_name(5), node_name(1))]
    for channel in rig.subnet.channels:
        for data in (*claims, IHave(0, group).encode(), b"", b"\1\x2c\1\1", bytes(256), b"\xff" * 256):
            channel.inbox.put(Packet(data, liar))
    await trio.sleep(0.1)
    assert [(await rig.resolve(by_name(number))).dgid for number in (5, 1)] == [node_gid(5), node_gid(1)]


@pytest.mark.parametrize("lost", ["reply", "query", "confirmation"])
async def test_failed_send_to_a_peer_is_a_lost_packet_and_restarts_no_port(start, lost, monkeypatch, autojump_clock):
    asker = await start()
    asked = await start(subnet=asker.subnet, host=asker.subnet.host(2))
    if lost == "confirmation":
        await asker.resolve(by_name(2))
        await trio.sleep(11)
    ports = [rig.daemon.node.directory.active for rig in (asker, asked)]
    failures = [DeviceError("no address handle")]
    send = SimChannel.send

    def send_or_fail(channel, data, *more):
        with suppress(Malformed):
            if failures and isinstance(decode_peer_message(data), IHave if lost == "reply" else WhoHas):
                raise failures.pop()
        send(channel, data, *more)

    monkeypatch.setattr(SimChannel, "send", send_or_fail)
    assert (await asker.resolve(by_name(2))).dgid == node_gid(2)
    assert not failures
    assert [rig.daemon.node.directory.active for rig in (asker, asked)] == ports


async def test_without_queue_pairs_only_the_peer_protocol_is_lost(start, autojump_clock):
    subnet = Subnet(8)
    host = subnet.host(1)
    host.devices["sim0"].has_queue_pairs = False
    rig = await start(subnet=subnet, host=host)
    assert (await rig.resolve(by_ip(5))).dlid == rig.lid(5)
    assert "no queue pair" in (await rig.attempt(by_name(5))).reason
    assert any("no queue pair" in each.text for each in rig.daemon.reporter.problems())


async def test_ats_publishes_follows_a_move_and_withdraws(start, autojump_clock):
    subnet, address = Subnet(8), Address.parse("10.9.9.9")
    asker, old, new = [await start("addr_prot sa", subnet=subnet, host=subnet.host(number)) for number in (1, 2, 3)]
    question = Question(node_ip(1), address)
    for owner in (old, new):  # the old owner never gives it up, as after a crash
        network = owner.host.network
        network.set_addresses([*network.addresses(), (address, network.interfaces[0])])
        await trio.sleep(10)
        assert (await asker.resolve(question)).dgid == network.interfaces[0].gid
    new.daemon.stop()
    await trio.sleep(10)
    assert isinstance(await asker.attempt(question), ResolveError)
    assert subnet.traffic["multicast"] == 0


async def test_stop_while_ats_is_publishing(start, autojump_clock):
    rig = await start("addr_prot sa")
    network = rig.host.network
    network.set_addresses([(node_ip(number), network.interfaces[0]) for number in range(100, 150)])
    await trio.sleep(0.02)
    rig.daemon.stop()
    await rig.stopped.wait()
    assert rig.sa.services == {}


async def test_hosts_under_a_heading_are_for_its_partition_alone(start, autojump_clock):
    hosts = f"[pkey = 0x8001]\n{node_name(5)} {gid_text(node_gid(7))}\n[pkey=7fff]\nalias {gid_text(node_gid(8))}"
    rig = await start("addr_preload acm_hosts\naddr_data_file {dir}/hosts", files={"hosts": hosts})
    assert (await rig.resolve(by_name(5))).dgid == node_gid(5)
    assert (await rig.resolve(Question(node_name(1), Address.parse("alias")))).dgid == node_gid(8)


async def test_full_neighbour_table_is_not_blamed_on_the_peer(rig, autojump_clock, caplog):
    rig.host.network.table_limit = 0
    rig.subnet.ports[5].runs_ibacm = rig.subnet.ports[7].runs_ibacm = False
    for number in (5, 7):
        reason = (await rig.attempt(by_ip(number))).reason
        assert reason == "the kernel's neighbour table is full; raise net.ipv4.neigh.default.gc_thresh3"
    assert caplog.messages.count(reason) == 1
    assert (await rig.resolve(by_ip(6))).dgid == node_gid(6)  # its daemon answers


# ---- Lookups that the kernel could not make for librdmacm ----


async def waited(rig, question, **terms):
    """The path or the error, and how long it took."""
    watch = Stopwatch()
    return await rig.attempt(question, **terms), watch.seconds


async def test_librdmacm_gets_a_peer_that_only_multicast_finds(rig, autojump_clock):
    rig.subnet.ports[5].answers_arp = False
    assert (await rig.resolve(by_ip(5), caller=Caller.LIBRDMACM)).dgid == node_gid(5)


async def test_librdmacm_waits_where_the_kernel_could_not_find_the_address(start, autojump_clock):
    own = Address.parse("10.9.9.1")
    rig = await start("support_ips_in_addr_cfg 1", files={"ibacm_addr.cfg": f"{own} sim0 1 default"})
    rig.subnet.set_link(5, up=False)
    refusal, wait_s = await waited(rig, by_ip(5, source=own), caller=Caller.LIBRDMACM)
    assert refusal.status is Status.ETIMEDOUT and wait_s > 2


@pytest.mark.parametrize("known_as", [None, "neighbour", "multicast peer"])
async def test_librdmacm_is_soon_refused_for_an_address_that_answers_no_arp(rig, known_as, autojump_clock):
    rig.subnet.ports[5].answers_arp = known_as != "multicast peer"
    if known_as:
        await rig.resolve(by_ip(5))
        await trio.sleep(11)
    rig.subnet.set_link(5, up=False)
    client = await rig.connect("ibacm.sock")
    for _ in range(20):  # through the probe, the ARP and the time for which their failure is remembered
        watch = Stopwatch()
        assert path_in(await client.ask(ip_request(5))) is None and watch.seconds < 0.3
        await trio.sleep(0.5)
    rig.subnet.set_link(5, up=True)
    await trio.sleep(5)
    assert path_in(await client.ask(ip_request(5))).dgid == node_gid(5)


# ---- Fair shares ----


@pytest.mark.parametrize("ask", [by_name, by_ip])
@pytest.mark.parametrize(
    ("flooders", "per_s"),
    [
        pytest.param(lambda count: Process(100, 1001), 25, id="another user"),
        pytest.param(lambda count: Process(100 + count, 1001), 100, id="short-lived processes"),
        pytest.param(lambda count: Process(100 + count % 10, 1001 + count % 10), 100, id="ten users"),
    ],
)
async def test_flood_of_unknown_addresses_gets_no_live_one_refused(start, ask, flooders, per_s, autojump_clock):
    rig = await start(subnet=Subnet(128))
    for port in rig.subnet.ports[2:]:
        port.runs_ibacm = ask is by_name
    live = iter(range(2, 102))
    for count in range(20 * per_s):
        await rig.attempt(ask(1000 + count), asker=flooders(count), may_wait=False)
        await trio.sleep(1 / per_s)
        if count >= 15 * per_s and count % (per_s // 5) == 0:
            for number in (next(live) for _ in range(4)):
                path, wait_s = await waited(rig, ask(number), asker=Process(50, 1000))
                assert path.dgid == node_gid(number) and wait_s < 0.1
    assert next(live, None) is None
    users = len({flooders(count).uid for count in range(10)})
    assert rig.subnet.traffic["multicast"] <= 3 * users * (UNANSWERED_BURST + 10 * 21) + 100


async def test_refusal_of_a_flood_is_quick_and_is_not_held_against_the_address(rig, autojump_clock):
    flooder = Process(100, 1001)
    for number in range(1000, 1000 + UNANSWERED_BURST):
        await rig.attempt(by_name(number), asker=flooder, may_wait=False)
    await trio.sleep(0.6)
    for number in range(2000, 2020):
        await rig.attempt(by_name(number), asker=flooder, may_wait=False)
    await trio.sleep(0.001)
    refusal, wait_s = await waited(rig, by_name(5), asker=flooder)
    assert "too many unknown addresses" in refusal.reason and wait_s == 0
    assert (await rig.resolve(by_name(5), asker=Process(50, 1000))).dgid == node_gid(5)


# ---- Freshness ----

PEERS = range(2, 2002)
WAYS = pytest.mark.parametrize(
    ("ask", "options"),
    [(by_ip, ""), (by_name, ""), (by_name, "route_prot acm")],
    ids=["neighbours", "names", "names under route_prot acm"],
)


async def launch(rig, ask):
    """Sixteen ranks, each of which asks for its part of the peers, one after another."""

    async def rank(first):
        return {number: await rig.resolve(ask(number)) for number in PEERS[first::16]}

    parts = await gather(*(partial(rank, first) for first in range(16)))
    return {number: path for part in parts for number, path in part.items()}


@WAYS
async def test_launch_an_hour_later_is_right_and_quick_and_the_hour_is_silent(start, ask, options, autojump_clock):
    rig = await start(options, subnet=Subnet(2048))
    await launch(rig, ask)
    await trio.sleep(1)
    traffic = rig.subnet.traffic.copy()
    sa_requests = rig.sa_requests
    await trio.sleep(3600)
    assert (rig.subnet.traffic, rig.sa_requests) == (traffic, sa_requests)

    rig.subnet.set_lids({900: rig.lid(901), 901: rig.lid(900)})
    watch = Stopwatch()
    paths = await launch(rig, ask)
    assert all(path.dlid == rig.lid(number) for number, path in paths.items())
    assert watch.seconds < 1
    assert rig.subnet.traffic["multicast"] - traffic["multicast"] <= 2


@WAYS
async def test_no_first_answer_names_the_old_owner_when_hundreds_have_moved(start, ask, options, autojump_clock):
    rig = await start(options, subnet=Subnet(800))
    numbers = range(2, 402)
    await gather(*(partial(rig.resolve, ask(number)) for number in numbers))
    rig.subnet.moved.update({ask(number).dest: number + 300 for number in numbers})
    await trio.sleep(10)
    paths = await gather(*(partial(rig.resolve, ask(number)) for number in numbers))
    assert [path.dgid for path in paths] == [node_gid(number + 300) for number in numbers]


async def test_peers_that_have_all_moved_are_not_each_waited_for(start, autojump_clock):
    rig = await start("route_prot acm", subnet=Subnet(128))
    numbers = range(2, 102)
    for number in numbers:
        await rig.resolve(by_name(number))
    rig.subnet.set_lids({number: 1000 + number for number in numbers})
    await trio.sleep(10)
    watch = Stopwatch()
    assert [(await rig.resolve(by_name(number))).dlid for number in numbers] == [1000 + number for number in numbers]
    assert watch.seconds < 1


async def test_answer_is_not_repeated_for_longer_than_its_address_is_confirmed(rig, autojump_clock):
    await rig.resolve(by_ip(6))
    for age_s in (0, 4, 9):
        rig.host.network.set_neighbour(1, node_ip(5), Neighbour(node_gid(5), trio.current_time() - age_s))
        answer = await rig.daemon.resolver.resolve(Inquiry(by_ip(5), Terms()))
        assert 0 < answer.repeat_until - trio.current_time() <= 10 - age_s


async def test_a_user_with_no_arp_left_does_not_spoil_an_address_for_another(rig, autojump_clock):
    rig.subnet.ports[5].runs_ibacm = False
    flooder = Process(100, 1001)
    for number in range(1000, 1400):  # more than the ARPs allowed, and fewer than the multicasts
        await rig.attempt(by_ip(number), asker=flooder, may_wait=False)
        await trio.sleep(1 / 8)
    for number in (2000, 2001, 5):
        await rig.attempt(by_ip(number), asker=flooder, may_wait=False)
        await trio.sleep(0.01)
    path, wait_s = await waited(rig, by_ip(5), asker=Process(50, 1000))
    assert path.dgid == node_gid(5) and wait_s < 0.1


async def test_more_ranks_than_the_burst_are_all_served(start, autojump_clock):
    rig = await start(subnet=Subnet(400))
    ranks = [partial(waited, rig, by_ip(n), asker=Process(n, 1000), caller=Caller.LIBRDMACM) for n in range(2, 386)]
    outcomes = await gather(*ranks)
    assert sum(isinstance(outcome, ResolveError) for outcome, _ in outcomes) == 0
