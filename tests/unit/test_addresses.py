"""From an address to a GID: neighbours, the hosts file, peers and ATS."""

from functools import partial
from unittest.mock import Mock

import pytest
import trio

from acmd.cache.timing import UNANSWERED_BURST
from acmd.host.interfaces import Neighbour, Packet, Remote
from acmd.lookup.errors import ResolveError
from acmd.sim.model import node_gid, node_ip, node_name
from acmd.sim.subnet import Subnet
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.ib import gid_text
from acmd.wire.multicast import acm_mgid
from acmd.wire.peer import IHave, WhoHas
from acmd.wire.question import Question
from tests.unit.rig import Stopwatch, by_ip, gather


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
    assert 0.2 < watch.seconds < 0.21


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
    assert rig.subnet.traffic["multicast"] == 1 and rig.subnet.traffic["unicast"] >= 4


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


async def test_rechecks_make_few_route_lookups(start, monkeypatch, autojump_clock):
    rig = await start(subnet=Subnet(500))
    monkeypatch.setattr(rig.host.network, "is_on_link", lookups := Mock(return_value=True))
    for _ in range(2):
        for number in range(2, 500):
            await rig.resolve(by_ip(number))
        await trio.sleep(6)
    assert lookups.call_count < 10 * 500
