"""Whole daemons share their tables, and a shared table misleads nobody."""

import random
from functools import partial

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from acmd.host.interfaces import DeviceError, Packet, Remote
from acmd.paths.burst import FETCHERS
from acmd.paths.sharing import MAX_PACKETS
from acmd.paths.votes import MAX_SENDERS, TableToShare, Votes
from acmd.sim.model import node_gid
from acmd.sim.subnet import Subnet
from acmd.wire.format import Malformed
from acmd.wire.ib import UNICAST_LIDS
from acmd.wire.path import PathRecord
from acmd.wire.question import NO_QOS, Origin, Qos
from acmd.wire.sharing import HEADER, MAGIC, Kind, Message, lids_in_part, topic_of
from tests.unit.rig import Stopwatch, by_gid, gather

NODES = 400
DAEMONS = 32
LIDS = lids_in_part(2048)
TCP = 0x0106_0000
TOPIC = topic_of(0xFFFF, NO_QOS, 5, 17, 0)
PEERS = random.Random(1).sample(range(1, NODES), 120)


async def start_cluster(start, subnet, daemons=DAEMONS):
    numbers = range(NODES, 1, -(NODES // DAEMONS))[:daemons]
    rigs = [await start(subnet=subnet, host=subnet.host(number), settle_s=0) for number in numbers]
    await trio.sleep(10)
    subnet.sa.latency_s = 0.05  # as if far more nodes took part
    return rigs


async def job(rig, peers=PEERS):
    """One rank, with a port of its own at each peer. Every answer must be the SA's own."""
    own = rig.host.devices["sim0"].port
    for number in peers:
        service = TCP + random.randrange(32768, 61000) if rig.sa.sl_by_service is not None else None
        asked = PathRecord(node_gid(number), pkey=0xFFFF, service_id=service or 0)
        path = await rig.resolve(by_gid(number, qos=Qos(service)))
        assert path == PathRecord.decode(rig.sa.path(own, asked))


async def launch_all(rigs):
    await gather(*(partial(job, rig) for rig in rigs))
    return sum(rig.port_report.sa_counters.shared_tables_used for rig in rigs)


@pytest.mark.parametrize("qos", [False, True])
async def test_sixteen_fetch_and_the_rest_listen(start, qos, autojump_clock):
    subnet = Subnet(NODES)
    subnet.sa.sl_by_service = {} if qos else None
    *rigs, idle = await start_cluster(start, subnet)
    subnet.received.clear()
    users = await launch_all(rigs)
    shared = sum(rig.port_report.sa_counters.tables_shared for rig in rigs)
    assert FETCHERS <= shared == idle.tables <= FETCHERS + 4 and users == len(rigs) - shared
    assert not subnet.received[idle.host.devices["sim0"].port.number]
    await trio.sleep(10)
    assert not [channel for channel in subnet.channels if channel.group and channel.group[0].endswith(MAGIC)]


async def test_small_job_gets_only_the_sas_own_answers(start, autojump_clock):
    rigs = await start_cluster(start, Subnet(NODES), FETCHERS)
    assert await launch_all(rigs) == 0 and rigs[0].tables == FETCHERS


async def test_slower_peers_are_left_to_the_sa(start, autojump_clock):
    subnet = Subnet(NODES)
    for number in PEERS[60:64]:
        subnet.ports[number].rate_code = 16
    subnet.ports[PEERS[70]].mtu_code = 4
    assert await launch_all(await start_cluster(start, subnet)) > 8


RULES = {
    "destination": lambda source, dest, service: 3 if dest.number == PEERS[100] else None,
    "source": lambda source, dest, service: 3 if source.number % 5 == 0 else None,
    "both": lambda source, dest, service: 3 if source.number > 200 and dest.number == PEERS[100] else None,
}


@pytest.mark.parametrize("rule", RULES)
async def test_second_sl_ends_sharing(start, rule, caplog, autojump_clock):
    subnet = Subnet(NODES)
    subnet.sa.sl_by_service = {}
    subnet.sa.sl_rule = RULES[rule]
    rigs = await start_cluster(start, subnet)
    with caplog.at_level("INFO", "acmd"):
        assert await launch_all(rigs) == 0
    assert rigs[0].tables == DAEMONS and "sharing ends for this launch" in caplog.text


async def test_fetchers_that_see_one_sl_find_the_second_between_other_ports(start, caplog, autojump_clock):
    """As in the centre of a torus, no port of the job has a path with the second SL."""
    subnet = Subnet(NODES)
    rigs = await start_cluster(start, subnet)
    centre = {rig.host.devices["sim0"].port.number for rig in rigs}
    subnet.sa.sl_rule = lambda source, dest, service: None if centre & {source.number, dest.number} else 3
    with caplog.at_level("INFO", "acmd"):
        assert await launch_all(rigs) == 0
    assert "a path between two other ports has a second SL" in caplog.text


@pytest.mark.parametrize(
    "fault", [{"multicast_loss": 0.3}, {"multicast_down": True}, {"multicast_delay_s": 0.2}], ids=str
)
async def test_launch_survives_bad_multicast(start, fault, autojump_clock):
    subnet = Subnet(NODES)
    rigs = await start_cluster(start, subnet)
    vars(subnet).update(fault)
    watch = Stopwatch()
    users = await launch_all(rigs)
    assert watch.seconds < (4 + NODES // 8 + 8) * subnet.sa.latency_s + 0.1
    assert (users == 0) == subnet.multicast_down


def table_packets(guid_of, parts=2):
    guids = [guid_of(lid) for lid in range(parts * LIDS)]
    return [
        Message(Kind.TABLE, TOPIC, 0, 18, part, parts, b"".join(guids[part * LIDS : (part + 1) * LIDS])).encode()
        for part in range(parts)
    ]


def true_guid(lid):
    return node_gid(lid - 1)[8:] if 1 <= lid <= NODES + 1 else bytes(8)


async def start_listener(start, monkeypatch):
    """One daemon in a burst that draws no table of its own, and a way to send it other ports' packets."""
    monkeypatch.setattr("acmd.paths.burst._PORTS_PER_ANSWER", 1e-6)
    subnet = Subnet(NODES)
    (rig,) = await start_cluster(start, subnet, 1)
    await job(rig, PEERS[:4])
    (channel,) = [each for each in subnet.channels if each.group and each.group[0].endswith(MAGIC)]

    def send(lid, packets):
        for packet in packets:
            channel.inbox.put(Packet(packet, Remote(lid, 77)))

    return rig, send


async def test_shared_entry_is_served_only_after_an_echo(start, monkeypatch, autojump_clock):
    rig, send = await start_listener(start, monkeypatch)
    for lid in range(2, 2 + FETCHERS):
        send(lid, table_packets(true_guid))
    await job(rig)
    assert rig.path_queries <= 4 + 2 and rig.subnet.traffic["echo"] >= len(PEERS) - 7
    cache = rig.daemon.node.directory.active[0].paths.cache
    unused = next(key for key, entry in cache.entries() if entry.origin is Origin.SHARED_TABLE and key.dgid[-1] == 1)
    rig.sa.silent = True
    rig.subnet.echo_loss = 1
    assert not isinstance(await rig.attempt(by_gid(0)._replace(dgid=unused.dgid)), PathRecord)


@pytest.mark.parametrize("liars", [1, 7, FETCHERS])
@pytest.mark.parametrize("wrong", [range(1000), [PEERS[50] + 1, PEERS[51] + 1]], ids=["all", "two"])
async def test_wrong_lids_are_never_served(start, monkeypatch, liars, wrong, autojump_clock):
    rig, send = await start_listener(start, monkeypatch)
    swapped = dict(zip(wrong, reversed(wrong), strict=True))
    for index in range(FETCHERS):
        send(
            2 + index, table_packets(lambda lid, lies=index < liars: true_guid(swapped.get(lid, lid) if lies else lid))
        )
    await job(rig)
    assert (rig.path_queries < 10) == (liars < FETCHERS)


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("limited", [False, True])
async def test_peers_that_one_table_lacks_need_a_query(start, monkeypatch, count, limited, autojump_clock):
    """Whatever limits that table's port may limit this one too, whatever most tables say."""
    rig, send = await start_listener(start, monkeypatch)
    disputed = PEERS[-count:]
    for number in disputed if limited else ():
        rig.subnet.ports[number].rate_code = 16
    send(2, table_packets(lambda lid: bytes(8) if lid - 1 in disputed else true_guid(lid)))
    for lid in range(3, 2 + FETCHERS):
        send(lid, table_packets(true_guid))
    await job(rig)
    assert rig.port_report.sa_counters.shared_tables_used == 1
    assert rig.path_queries <= 4 + 2 + 1 + (count if limited else 0)


async def test_own_gid_is_never_taken_from_a_shared_table(start, monkeypatch, autojump_clock):
    """No echo would show that its LID is wrong."""
    rig, send = await start_listener(start, monkeypatch)
    own = rig.host.devices["sim0"].port
    for lid in range(2, 2 + FETCHERS):
        send(lid, table_packets(lambda lid: true_guid(own.lid if lid == own.lid + 5 else lid)))
    await job(rig, [*PEERS[:10], own.number])
    assert rig.port_report.sa_counters.shared_tables_used == 1


async def test_shared_table_serves_a_later_job_only_while_the_sa_is_silent(start, monkeypatch, autojump_clock):
    rig, send = await start_listener(start, monkeypatch)
    rig.sa.sl_rule = lambda source, dest, service: 3 if dest.number == PEERS[40] else None
    for lid in range(2, 2 + FETCHERS):
        send(lid, table_packets(true_guid))
    await job(rig, PEERS[:20])
    assert rig.port_report.sa_counters.shared_tables_used == 1
    await trio.sleep(10)
    rig.sa.silent = True
    await job(rig, PEERS[20:25])
    rig.sa.silent = False
    await trio.sleep(20)
    await job(rig, PEERS[25:50])


async def test_long_launch_renews_its_checks_and_counts_as_one(start, monkeypatch, autojump_clock):
    rig, send = await start_listener(start, monkeypatch)
    for lid in range(2, 2 + FETCHERS):
        send(lid, table_packets(true_guid))
    for number in PEERS[4:100]:
        await job(rig, [number])
        await trio.sleep(1)
    assert 2 * 5 <= rig.path_queries < 20 and rig.port_report.sa_counters.shared_tables_used == 1


async def test_second_sl_in_the_drawn_check_ends_sharing(start, monkeypatch, caplog, autojump_clock):
    rig, send = await start_listener(start, monkeypatch)
    rig.sa.sl_rule = lambda source, dest, service: None if dest.number in PEERS[:5] else 3
    for lid in range(2, 2 + FETCHERS):
        send(lid, table_packets(true_guid))
    await trio.sleep(0.1)
    with caplog.at_level("INFO", "acmd"):
        await job(rig, PEERS[4:5])
    assert "an answer of the SA has a second SL" in caplog.text


async def test_sl_that_is_drawn_is_not_taken_for_a_rule_on_ephemeral_ports(start, monkeypatch, caplog, autojump_clock):
    """Among thousands of ports, one draws the same SL for all its first answers. It would tell all the others."""
    monkeypatch.setattr("acmd.paths.burst._PORTS_PER_ANSWER", 1e-6)
    subnet = Subnet(NODES)
    subnet.sa.sl_by_service = {}
    (rig,) = await start_cluster(start, subnet, 1)
    subnet.sa.latency_s = 0.001
    await job(rig, PEERS[:8])
    assert rig.tables == 0
    subnet.sa.drawn_sls = 8
    before = rig.path_queries
    with caplog.at_level("INFO", "acmd"):
        for number in PEERS[8:]:
            await rig.resolve(by_gid(number, qos=Qos(TCP + 40000 + number)))
    assert "ephemeral" not in caplog.text and rig.tables == 1 and rig.path_queries - before < 20


async def test_packet_that_cannot_be_sent_costs_no_lookup(start, monkeypatch, autojump_clock):
    rig, _ = await start_listener(start, monkeypatch)
    (channel,) = [each for each in rig.subnet.channels if each.group and each.group[0].endswith(MAGIC)]

    def send(*arguments):
        raise DeviceError("the send queue has failed")

    channel.send = send
    rig.sa.latency_s = 0.001
    await job(rig)
    assert rig.tables == 1 and rig.path_queries < 20


async def test_flood_closes_the_group_and_lookups_go_on(start, monkeypatch, caplog, autojump_clock):
    monkeypatch.setattr("acmd.paths.sharing.MAX_PACKETS", MAX_PACKETS // 32)
    rig, send = await start_listener(start, monkeypatch)
    send(2, table_packets(lambda lid: b"\xff" * 8, parts=190) * 20)
    with caplog.at_level("INFO", "acmd"):
        await job(rig, PEERS[:20])
    assert "the group is flooded" in caplog.text and rig.daemon.counters.faults == 0


async def test_group_can_be_tried(rig, autojump_clock):
    sharing = rig.daemon.node.directory.active[0].paths.sharing
    assert await sharing.try_group(0xFFFF) is None
    rig.subnet.multicast_down = True
    assert "did not come back" in (await sharing.try_group(0xFFFF)).cause


async def test_port_that_shows_fe80_shares_the_peers_under_the_sas_prefix(rig):
    port = rig.daemon.node.directory.active[0].info
    prefix = bytes.fromhex("fec0 0000 0000 0001")
    to_peer = PathRecord(prefix + b"neighbor", prefix + port.gids[0][8:], 9, mtu=port.mtu_code, rate=port.rate_code)
    to_far_port = to_peer._replace(dgid=bytes(8) + b"far away", dlid=10)
    to_share = TableToShare(port)
    to_share.add(to_peer.encode())
    to_share.add(to_far_port.encode())
    (part,) = to_share.parts(LIDS)
    assert port.gids[0][:8] != prefix and part[9 * 8 : 11 * 8] == b"neighbor" + bytes(8)


def entries(votes, lmc):
    return [entry for part in votes.entries_by_part(lmc) for group in part.values() for entry in group]


def test_each_port_has_one_vote_and_senders_are_bounded():
    votes = Votes()
    for sender in [1] * 50 + list(range(2, 200)):
        guid = bytes([1 if sender == 1 else 2 if sender <= MAX_SENDERS else 3]) * 8
        votes.add(sender, Message(Kind.TABLE, TOPIC, part=0, parts=1, guids=guid * LIDS))
    assert {guid for _, guid in entries(votes, 0)} == {b"\2" * 8}


def test_part_that_most_tables_lack_lists_nobody():
    votes = Votes()
    for sender in range(16):
        for packet in table_packets(true_guid, parts=2 if sender < 5 else 1):
            votes.add(sender, Message.decode(packet, LIDS))
    assert max(lid for lid, _ in entries(votes, 0)) == LIDS - 1


@given(st.lists(st.tuples(st.integers(0, 3), st.binary(min_size=7, max_size=7), st.integers(0, 2100)), max_size=12))
def test_any_packet_is_refused_or_gives_unicast_lids(packets):
    votes = Votes()
    for sender, fields, size in packets:
        for head in (fields, b"\2\0\0\0" + fields[:1] + b"\0" + fields[1:2]):
            packet = (MAGIC + b"\1" + head + TOPIC).ljust(HEADER.size + LIDS * 8, b"\7")
            for data in (packet, packet[:size]):
                try:
                    message = Message.decode(data, LIDS)
                except Malformed:
                    continue
                assert Message.decode(message.encode(), LIDS) == message
                if message.kind is Kind.TABLE:
                    votes.add(sender, message)
    assert all(lid in UNICAST_LIDS for lid, _ in entries(votes, 7))


def test_another_version_is_refused():
    with pytest.raises(Malformed):
        Message.decode(MAGIC + b"\2" + Message(Kind.ANNOUNCEMENT, TOPIC).encode()[5:], LIDS)
