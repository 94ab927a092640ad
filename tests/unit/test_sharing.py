"""The ports of one switch share a table, and a shared table misleads nobody."""

import random
from contextlib import suppress
from functools import partial

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from acmd.host.interfaces import DeviceError, Packet, Remote
from acmd.paths import sharing
from acmd.paths.keys import SA_AGE_S
from acmd.sim.channel import SimChannel
from acmd.sim.model import PORTS_PER_SWITCH, node_gid
from acmd.sim.subnet import Subnet
from acmd.wire import sharing as wire
from acmd.wire.format import Malformed
from acmd.wire.path import PathRecord
from acmd.wire.question import NO_QOS, Qos
from acmd.wire.sa import Attribute
from acmd.wire.sharing import ENTRY, MAGIC, PART_NUMBER, Kind, Message
from tests.unit.rig import Stopwatch, by_gid, gather, launch

NODES = 1200
TCP = 0x0106_0000
PEERS = random.Random(1).sample(range(1, NODES), 150)
SWITCHES = (2, 5, 9)
# Eight ports on each of three switches run the job.
JOB = [switch * PORTS_PER_SWITCH + port for switch in SWITCHES for port in range(8)]
CROWDED_S = 0.05  # Each reply takes this long, as if far more nodes took part.


def qos_subnet(**sa):
    """QoS is on, as it is by default with NVIDIA's SM."""
    subnet = Subnet(NODES)
    vars(subnet.sa).update({"sl_by_service": {}} | sa)
    return subnet


async def start_cluster(start, subnet, numbers=JOB, options=""):
    rigs = [await start(options, subnet=subnet, host=subnet.host(number), settle_s=0) for number in numbers]
    await trio.sleep(10)
    subnet.sa.latency_s = CROWDED_S
    return rigs


def port_of(rig):
    return rig.host.devices["sim0"].port


async def job(rig, peers=PEERS, pkey=0xFFFF, ports=range(1024, 61000)):
    """One rank, with a TCP port of its own at each peer. Every answer must be the SA's own."""
    for number in peers:
        service = TCP + random.choice(ports)
        path = await rig.resolve(by_gid(number, pkey=pkey, qos=Qos(service)))
        true = PathRecord.decode(rig.sa.path(port_of(rig), PathRecord(node_gid(number), pkey=pkey, service_id=service)))
        assert path._replace(service_id=0) == true._replace(service_id=0)


async def launch_all(rigs, **terms):
    """Returns how many ports have used another's table."""
    await gather(*(partial(job, rig, **terms) for rig in rigs))
    return sum(rig.port_report.sa_counters.shared_tables_used for rig in rigs)


def sharing_channels(subnet):
    return [channel for channel in subnet.channels if channel.group and channel.group[0].endswith(MAGIC)]


def is_about_one_table_a_switch(rig):
    return len(SWITCHES) <= rig.tables <= 2 * len(SWITCHES)


@pytest.mark.parametrize("make_subnet", [partial(Subnet, NODES), qos_subnet], ids=["QoS off", "no policy"])
async def test_one_port_of_each_switch_fetches_for_the_rest(start, make_subnet, autojump_clock):
    subnet = make_subnet()
    *rigs, idle = await start_cluster(start, subnet, [*JOB, JOB[0] + 20])
    subnet.received.clear()
    users = await launch_all(rigs)
    assert is_about_one_table_a_switch(idle) and users >= len(rigs) - idle.tables
    assert idle.path_queries < 20 * len(rigs)
    assert not subnet.received[port_of(idle).number]
    await trio.sleep(10)
    assert not sharing_channels(subnet)


async def test_ports_on_different_switches_share_nothing(start, autojump_clock):
    rigs = await start_cluster(start, qos_subnet(), range(40, 400, PORTS_PER_SWITCH))
    assert await launch_all(rigs) == 0 and rigs[0].tables == len(rigs)


def degrade_uplinks(subnet):
    subnet.sa.degraded = {(switch, peer): 7 for switch in SWITCHES for peer in PEERS[40 + switch :: 23]}


def route_a_torus(subnet):
    subnet.sa.sl_by_switches = lambda near, far: (near + far) % 4


def mix_the_peers(subnet):
    for number in PEERS[60:64]:
        subnet.ports[number].rate_code = 16
    subnet.ports[PEERS[70]].mtu_code = 4
    subnet.ports[PEERS[80]].is_virtual = subnet.ports[PEERS[81]].is_virtual = True


@pytest.mark.parametrize("arrange", [degrade_uplinks, route_a_torus, mix_the_peers])
async def test_paths_that_differ_are_shared_and_right(start, arrange, autojump_clock):
    subnet = qos_subnet()
    arrange(subnet)
    rigs = await start_cluster(start, subnet)
    await launch_all(rigs)
    assert is_about_one_table_a_switch(rigs[0]) and rigs[0].path_queries < 24 * len(rigs)


@pytest.mark.parametrize(
    "unlike",
    [{"rate_code": 16}, {"mtu_code": 4}, {"pkeys": (0xFFFF, 0x8001)}, {"is_virtual": True, "grh_required": True}],
    ids=str,
)
async def test_unlike_ports_of_one_switch_share_nothing(start, unlike, autojump_clock):
    subnet = qos_subnet()
    for name, value in unlike.items():
        setattr(subnet.ports[JOB[0]], name, value)
    assert await launch_all(await start_cluster(start, subnet, JOB[:2])) == 0


async def test_each_partition_is_served_with_its_own_sl(start, autojump_clock):
    subnet = qos_subnet(sl_by_partition={1: 1, 2: 2})
    for number in range(NODES):
        subnet.set_pkeys(number, 0xFFFF, 0x8001, 0x8002)
    rigs = await start_cluster(start, subnet)
    assert await launch_all(rigs, pkey=0x8002) > len(rigs) / 2
    assert rigs[0].path_queries < 20 * len(rigs) and subnet.sa.errors == 0


RULES = {
    "high TCP ports": lambda source, dest, service: 3 if 50_000 <= service - TCP < 50_300 else None,
    "a pair of groups": lambda source, dest, service: 3 if source.number == JOB[1] and dest.number > 1100 else None,
}


@pytest.mark.parametrize("rule", RULES)
async def test_nothing_is_shared_under_a_policy(start, rule, autojump_clock):
    rigs = await start_cluster(start, qos_subnet(sl_rule=RULES[rule]), JOB[:8])
    assert await launch_all(rigs, ports=range(49_000, 51_000)) == await launch_all(rigs, ports=[987]) == 0
    assert "share_tables always" in str(*rigs[0].daemon.node.directory.active[0].paths.launch_limits())


async def test_declared_policy_is_shared_for_each_service(start, autojump_clock):
    rigs = await start_cluster(start, qos_subnet(sl_by_service={TCP + 987: 3}), options="share_tables always")
    await launch_all(rigs, ports=range(32768, 61000))
    assert is_about_one_table_a_switch(rigs[0])
    assert await launch_all(rigs, ports=[987]) > len(rigs)


async def test_option_turns_sharing_off(start, autojump_clock):
    rigs = await start_cluster(start, qos_subnet(), JOB[:4], "share_tables no")
    assert await launch_all(rigs) == 0 and not any(mgid.endswith(MAGIC) for mgid, _ in rigs[0].sa.members)


async def test_port_that_does_not_know_its_switch_shares_nothing_and_says_so(start, autojump_clock):
    rigs = await start_cluster(start, qos_subnet(ignored={Attribute.LINK_RECORD}), JOB[:4])
    before = rigs[0].sa_requests
    await trio.sleep(3600)
    assert rigs[0].sa_requests == before
    assert await launch_all(rigs) == 0
    assert "switch" in str(*rigs[0].daemon.node.directory.active[0].paths.launch_limits())


async def test_group_is_joined_at_the_start_where_the_port_is_a_full_member_with_an_address(start, autojump_clock):
    subnet = Subnet(8)
    subnet.set_pkeys(1, 0xFFFF, 0x8001, 0x0002, 0x8003)
    await start(subnet=subnet, files={"ibacm_addr.cfg": "a sim0 1 0xffff\nb sim0 1 0x8001\nc sim0 1 0x0002"})
    assert {subnet.sa.group_pkeys[mgid] for mgid, _ in subnet.sa.members if mgid.endswith(MAGIC)} == {0xFFFF, 0x8001}


async def test_next_job_costs_nothing_until_the_fetchers_request_is_15_minutes_old(start, autojump_clock):
    subnet = qos_subnet()
    rigs = await start_cluster(start, subnet, JOB[:8])
    others = [number for number in range(300, 400) if number not in PEERS]
    await launch_all(rigs)
    await trio.sleep(SA_AGE_S - 60)
    before = rigs[0].sa_requests
    await launch_all(rigs, peers=others)
    assert rigs[0].sa_requests == before
    subnet.ports[others[0]].rate_code = 16
    await trio.sleep(60)
    await launch_all(rigs, peers=others)


async def test_peer_whose_rate_has_changed_costs_the_table_and_no_more(start, autojump_clock):
    subnet = qos_subnet()
    subnet.ports[PEERS[100]].rate_code = 16
    rigs = await start_cluster(start, subnet, JOB[:8])
    await launch_all(rigs, peers=PEERS[:100])
    user = next(rig for rig in rigs if rig.port_report.sa_counters.shared_tables_used)
    subnet.ports[PEERS[100]].rate_code = 17
    queries, tables = user.path_queries, user.tables
    await job(user, [PEERS[100], *range(300, 1100)])
    assert user.tables == tables + 1 and user.path_queries - queries < 100


@pytest.mark.parametrize(
    "fault", [{"multicast_loss": 0.3}, {"multicast_down": True}, {"multicast_delay_s": 0.2}], ids=str
)
async def test_launch_survives_bad_multicast(start, fault, autojump_clock):
    subnet = qos_subnet()
    rigs = await start_cluster(start, subnet)
    vars(subnet).update(fault)
    watch = Stopwatch()
    users = await launch_all(rigs)
    assert watch.seconds < (NODES // 32 + 16) * CROWDED_S
    assert (users == 0) == subnet.multicast_down


async def test_answer_from_before_a_flush_is_no_template(start, autojump_clock):
    subnet = qos_subnet(sl_by_partition={1: 1, 2: 2})
    for port in subnet.ports:
        port.pkeys = (0xFFFF, 0x8001, 0x8002)
    rig = await start(subnet=subnet, settle_s=10)
    subnet.sa.latency_s = 0.01
    async with trio.open_nursery() as nursery:
        for number in range(2, 400):
            nursery.start_soon(rig.as_kernel, by_gid(number, pkey=0x8002))
        await trio.sleep(0.035)
        assert not rig.tables
        subnet.sa.sl_by_partition[2] = 5
        rig.daemon.node.directory.active[0].paths.flush()
    await trio.sleep(600)
    assert (await rig.as_kernel(by_gid(900, pkey=0x8002))).sl == 5


@pytest.mark.parametrize("changes", [False, True])
async def test_contradicted_table_is_followed_by_one_for_the_switch(start, changes, autojump_clock):
    subnet = qos_subnet()
    rigs = await start_cluster(start, subnet, range(64, 80))
    peers = [each for each in PEERS if not 64 <= each < 80]

    async def change():
        while not rigs[0].tables:
            await trio.sleep(0.001)
        await trio.sleep(0.0505)  # The SA has just made the table.
        if changes:
            subnet.ports[peers[0]].rate_code = 7
            subnet.ports[peers[0]].answers_echoes = False  # Its link is being retrained.

    async def job(rig):
        await launch(rig, peers[1:30] + peers[:1] + peers[30:])

    await gather(change, *(partial(job, rig) for rig in rigs))
    assert rigs[0].tables <= 4


async def test_older_answer_does_not_cost_a_table_for_each_port(start, autojump_clock):
    """Every node asks for the same peer early, whose rate then changes before the table is fetched."""
    subnet = qos_subnet()
    rigs = await start_cluster(start, subnet, range(64, 80))
    peers = [each for each in PEERS if not 64 <= each < 80]

    async def change():
        await trio.sleep(0.18)
        assert not rigs[0].tables
        subnet.ports[peers[1]].rate_code = 7

    await gather(change, *(partial(launch, rig, peers) for rig in rigs))
    assert rigs[0].tables <= 4


async def test_lost_parts_are_asked_for_again(start, monkeypatch, autojump_clock):
    subnet = qos_subnet()
    rigs = await start_cluster(start, subnet, JOB[:8], "min_mtu 256")
    carry = subnet.carry

    def lose_some(channel, data, to):
        if not (data.startswith(MAGIC) and data[5] in (Kind.WANT, Kind.PART) and random.random() < 0.1):
            carry(channel, data, to)

    monkeypatch.setattr(subnet, "carry", lose_some)
    assert await launch_all(rigs) >= 5


# ---- A port that misbehaves ----


class Neighbour:
    """Another port on the daemon's switch, whose packets a test writes."""

    def __init__(self, rig, lid=JOB[1] + 1):
        self.rig = rig
        self.channel = SimChannel(rig.subnet, rig.subnet.port_at(lid), 0xFFFF, 77, packet_size=2048)
        self.topic = wire.topic_of(
            [0xFFFF], NO_QOS, switch_lid=rig.daemon.node.directory.active[0].switch.lid, pkey=0xFFFF, mtu_code=5,
            rate_code=17,
        )  # fmt: skip

    def send(self, kind, *fields, **more):
        packet = Message(kind, self.topic, *fields, **more).encode()
        for channel in sharing_channels(self.rig.subnet):
            channel.inbox.put(Packet(packet, Remote(self.channel.port.lid, 77)))

    async def offer(self, lid_of=lambda number: number + 1, age_ms=0):
        like = self.rig.sa.path(self.channel.port, PathRecord(node_gid(5), pkey=0xFFFF))
        entries = [ENTRY.pack(port.guid, lid_of(port.number), 0) for port in self.rig.subnet.ports]
        data = wire.encode_classes([like]) + b"".join(entries)
        parts = [data[at : at + 2000] for at in range(0, len(data), 2000)]
        self.send(Kind.OFFER, 9, len(parts))
        for message in await self.received():
            for (number,) in PART_NUMBER.iter_unpack(message.data):
                self.send(Kind.PART, 9, number, age_ms, parts[number])
        await trio.sleep(0.01)

    async def received(self):
        messages = []
        with trio.move_on_after(0.01):
            while True:
                messages.append(Message.decode((await self.channel.receive()).data))
        return messages


@pytest.fixture
async def listener(start):
    """One daemon in a burst, before its own table is due."""
    (rig,) = await start_cluster(start, qos_subnet(), JOB[:1])
    await job(rig, PEERS[:4])
    return rig


async def test_shared_entry_is_served_only_after_an_echo(listener, autojump_clock):
    await Neighbour(listener).offer()
    before = listener.path_queries
    await job(listener, PEERS[4:50])
    assert (listener.path_queries, listener.subnet.traffic["echo"]) == (before, 46)
    listener.sa.silent = True
    listener.subnet.echo_loss = 1
    assert not isinstance(await listener.attempt(by_gid(PEERS[50])), PathRecord)


async def test_paths_to_the_fetcher_and_to_the_port_itself_are_queried(listener, autojump_clock):
    await Neighbour(listener).offer(lambda number: 5 if number == JOB[0] else number + 1)
    before = listener.path_queries
    await job(listener, JOB[:3])
    assert listener.path_queries == before + 2


async def test_shared_table_is_as_old_as_its_sender_says(listener, autojump_clock):
    await Neighbour(listener).offer(age_ms=8000)
    assert listener.port_report.sa_counters.shared_tables_used == 1
    listener.subnet.ports[PEERS[50]].rate_code = 16
    await trio.sleep(SA_AGE_S - 8)
    await job(listener, [PEERS[50]])


async def test_table_from_before_the_port_started_is_not_used(listener, autojump_clock):
    await Neighbour(listener).offer(age_ms=50_000)
    assert listener.port_report.sa_counters.shared_tables_used == 0


@pytest.mark.parametrize("wrong", [range(NODES), PEERS[50:52]], ids=["all", "two"])
async def test_wrong_lids_are_never_served(listener, wrong, autojump_clock):
    swapped = dict(zip(wrong, reversed(wrong), strict=True))
    await Neighbour(listener).offer(lambda number: swapped.get(number, number) + 1)
    await job(listener)
    assert listener.port_report.sa_counters.shared_tables_used == 1


async def test_endless_announcements_and_empty_offers_only_delay_the_ports_own_table(listener, nursery, autojump_clock):
    liar = Neighbour(listener)

    async def lie():
        while True:
            liar.send(Kind.FETCHING)
            liar.send(Kind.OFFER, 1, 300)
            await trio.sleep(0.2)

    nursery.start_soon(lie)
    await job(listener)
    await trio.sleep(2)
    assert listener.tables == 1 and listener.path_queries < 70 and len(await liar.received()) < 25


async def test_port_that_asks_again_and_again_gets_a_few_copies(listener, autojump_clock):
    await job(listener, PEERS[:60])
    await trio.sleep(0.01)
    (offer,) = [each._offer for each in exchanges(listener)]
    greedy, modest = Neighbour(listener), Neighbour(listener, JOB[2] + 1)
    want = b"".join(map(PART_NUMBER.pack, range(len(offer.parts))))
    for neighbour in [greedy] * 100 + [modest]:
        neighbour.send(Kind.WANT, offer.serial, data=want)
    assert len(await greedy.received()) == sharing.MAX_COPIES * len(offer.parts)
    assert len(await modest.received()) == len(offer.parts)


def exchanges(rig):
    group = rig.daemon.node.directory.active[0].paths.sharing.group(0xFFFF)
    return [receive.__self__ for receive in group.listeners.values()]


async def test_packet_that_cannot_be_sent_costs_no_lookup(listener, autojump_clock):
    def send(*arguments):
        raise DeviceError("the send queue has failed")

    sharing_channels(listener.subnet)[0].send = send
    await job(listener)
    assert listener.tables == 1 and listener.path_queries < 50


async def test_flood_closes_the_group_and_lookups_go_on(start, monkeypatch, caplog, autojump_clock):
    monkeypatch.setattr("acmd.paths.group.MAX_PACKETS", 500)
    (rig,) = await start_cluster(start, qos_subnet(), JOB[:1])
    await job(rig, PEERS[:4])
    flooder = Neighbour(rig)
    for _ in range(1000):
        flooder.send(Kind.PART, data=bytes(2000))
    with caplog.at_level("INFO", "acmd"):
        await job(rig, PEERS[:20])
    assert "the group is flooded" in caplog.text and rig.daemon.counters.faults == 0


async def test_group_can_be_tried(rig, autojump_clock):
    group = rig.daemon.node.directory.active[0].paths.sharing.group(0xFFFF)
    assert await group.try_out() is None
    rig.subnet.multicast_down = True
    assert "did not come back" in (await group.try_out()).cause


# ---- The packets ----


@given(st.integers(0, 5), st.binary(max_size=80))
def test_any_packet_is_refused_or_survives_a_round_trip(kind, rest):
    packet = MAGIC + bytes([wire.VERSION, kind]) + rest
    with suppress(Malformed):
        assert Message.decode(packet).encode() == packet


@given(st.integers(0, 2), st.integers(0, 3), st.binary(max_size=24))
def test_any_table_is_refused_or_has_a_class_for_each_entry(claimed, present, rest):
    with suppress(Malformed):
        classes, entries = wire.split_table(bytes([claimed]) + bytes(64 * present) + rest)
        assert len(classes) == claimed and all(number < claimed for _, _, number in ENTRY.iter_unpack(entries))


def test_packets_of_version_1_are_ignored():
    with pytest.raises(Malformed):
        Message.decode(MAGIC + b"\1" + Message(Kind.FETCHING, bytes(wire.TOPIC.size)).encode()[5:])
