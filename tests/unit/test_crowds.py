"""Many nodes launch at once. The first tests check the simulator that the others rely on."""

import math

import trio

from acmd.host.interfaces import Remote
from acmd.sim.model import node_gid
from acmd.sim.sa import SmHost, Timeline
from acmd.sim.subnet import Subnet
from acmd.wire.ib import GSI_QPN, MULTICAST_QPN
from acmd.wire.path import PathRecord
from acmd.wire.sa import Attribute, Method, SaMad
from acmd.wire.sa_records import MEMBER_RECORD, Group


def ask_together(requests, gap_s=10e-6, packet_s=2e-6):
    """Each request is a number of paths. Returns the SM's host, and when each request was answered."""
    timeline, answered_at = Timeline(), {}
    host = SmHost(timeline, packet_s)
    for index, paths in enumerate(requests):
        timeline.at(index * gap_s, host.ask, lambda index=index: answered_at.update({index: timeline.now}), paths)
    timeline.run_until(math.inf)
    return host, answered_at


def test_tables_finish_late_and_together_and_a_query_overtakes_them():
    host, answered_at = ask_together([10_000] * 50 + [0], packet_s=50e-6)
    tables = [answered_at[index] for index in range(50)]
    assert answered_at[50] < 1 and 6 < min(tables) < max(tables) < 8.5  # One table alone takes 0.17 s.
    assert (host.most_memory_bytes, host.memory_bytes) == (50 * 3200 * 256, 0)


def test_too_many_tables_overrun_the_ring_and_are_aborted():
    host, answered_at = ask_together([4096] * 2000, gap_s=0.001, packet_s=100e-6)
    assert host.overruns and host.aborted and len(answered_at) < 2000 and host.memory_bytes == 0


def test_opensm_drops_what_arrives_while_its_queue_is_10_s_long():
    host, answered_at = ask_together([10_000] * 1000, gap_s=0.001, packet_s=0)
    assert 10 < host.longest_queue_s < 10.1 and 0 < host.dropped == 1000 - len(answered_at)


async def ask_sa(channel, request):
    channel.send(request.encode(), Remote(1, GSI_QPN))
    return SaMad.decode((await channel.receive()).data)


async def open_queue_pair(subnet, number):
    device = await subnet.host(number).open_device("sim0")
    return await device.open_queue_pair((await device.ports())[0], 0, 16)


async def test_multicast_reaches_only_the_queue_pairs_attached_to_its_group(autojump_clock):
    subnet, groups, channels = Subnet(8), {}, {}
    for number, last_byte in {1: b"a", 2: b"a", 3: b"b", 4: b"a"}.items():
        channels[number] = await open_queue_pair(subnet, number)
        record = MEMBER_RECORD.build(mgid=b"\xff" * 15 + last_byte, pkey=0xFFFF)
        reply = await ask_sa(channels[number], SaMad(Method.SET, Attribute.MEMBER_RECORD, record))
        groups[number] = Group.decode(reply.data)
        await channels[number].attach(groups[number].mgid, groups[number].mlid)
    await channels[4].detach()
    subnet.received.clear()
    channels[1].send(b"hello", Remote(groups[1].mlid, MULTICAST_QPN, gid=groups[1].mgid))
    assert groups[1].mlid == groups[2].mlid != groups[3].mlid and subnet.received == {1: 1, 2: 1}


async def test_sa_on_trios_clock_takes_the_hosts_time(autojump_clock):
    subnet = Subnet(8)
    subnet.sa.crowd, subnet.sa.latency_s = 1000, 0
    subnet.sa.sl_rule = lambda source, dest, service_id: 3 if (dest.number, service_id) == (2, 7) else None
    subnet.ports[1].rate_code = 16
    channel, begun = await open_queue_pair(subnet, 1), trio.current_time()
    query = SaMad(Method.GET, Attribute.PATH_RECORD, PathRecord(dgid=node_gid(2), service_id=7).encode())
    path = PathRecord.decode((await ask_sa(channel, query)).data)
    assert (path.sl, path.rate_gbps, path.service_id) == (3, 100, 7)
    assert round(trio.current_time() - begun, 3) == 0.040
