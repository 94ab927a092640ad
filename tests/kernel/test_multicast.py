"""Multicast between nodes: what the guest's fabric and SA carry, and two daemons that hear each other."""

import random
import shlex
from contextlib import closing

from tests.kernel.clients import GroupMember
from tests.kernel.guest import Program
from tests.kernel.service import PeerDaemon
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER, SECOND

GROUP = "ff15:4001:ffff::7e57:1"
SHARING_GROUP = "ff15:4001:ffff:3:400:0:6163:6d64"
OTHER_GROUP = "ff15:4001:ffff::7e57:2"
FULL_PACKET = random.Random(0).randbytes(2048)


def test_a_packet_reaches_each_queue_pair_that_is_attached_to_its_group(guest, subnet, running, cleanup):
    ports = (FIRST, PEER, PEER, OTHER_PEER)
    members = [cleanup.enter_context(closing(GroupMember(guest, port))) for port in ports]
    sender, *_, last = members
    for member in members:
        member.join(GROUP)
    for member in (sender, last):
        member.join(OTHER_GROUP)
    assert subnet.members()[GROUP] == [FIRST.lid, PEER.lid, OTHER_PEER.lid]

    sender.send(GROUP, FULL_PACKET)
    assert [member.receive() for member in members] == [[FULL_PACKET]] * 4
    [packet] = [each for each in subnet.take_packets("multicast") if each.dgid == GROUP]
    assert (packet.slid, packet.dlid, packet.size) == (FIRST.lid, sender.mlids[GROUP], len(FULL_PACKET))

    last.leave(GROUP)
    assert subnet.members()[GROUP] == [FIRST.lid, PEER.lid]
    sender.send(GROUP, b"one")
    sender.send(OTHER_GROUP, b"other")
    assert [member.receive() for member in members] == [[b"one", b"other"], [b"one"], [b"one"], [b"other"]]

    sender.mlids[GROUP] = sender.mlids[OTHER_GROUP]
    sender.send(GROUP, b"with the other group's MLID")
    assert [member.receive() for member in members] == [[]] * 4


def test_two_daemons_resolve_each_others_names(guest, running, cleanup):
    peer = cleanup.enter_context(closing(PeerDaemon(guest, PEER)))
    guest.wait_until(lambda: guest.succeeds(f"ib_acme -f n -s node-1 -d peer-1 | grep 'dgid: {PEER.gid}$'"))
    assert f"dgid: {FIRST.gid}\n" in guest.run(peer.beside("ib_acme -f n -s peer-1 -d node-1"))
    assert PEER.device in str(peer.command("status"))


def test_a_table_goes_from_one_daemon_to_another_by_unicast(guest, subnet, running, cleanup):
    running.shared = False  # It takes the subnet for a larger one from here on.
    subnet.set_sa(ports=600, qos=True)
    running.forget()
    peer = cleanup.enter_context(closing(PeerDaemon(guest, PEER)))
    bystander = cleanup.enter_context(closing(GroupMember(guest, OTHER_PEER)))
    bystander.join(SHARING_GROUP)
    guest.wait_until(lambda: {FIRST.lid, PEER.lid} <= set(subnet.members()[SHARING_GROUP]))

    def look_up(port, lids):
        return f"ib_acme -f l -s {port.lid} -d '[{lids}]'"

    # Two slow answers make the node listen. Misses for absent ports then keep its burst going, and bring no table.
    subnet.set_sa(delay_s=0.1)
    guest.run(look_up(FIRST, "500-502"))
    misses = f"for lid in $(seq 5000 5060); do ib_acme -f l -s {FIRST.lid} -d $lid; sleep 1; done"
    cleanup.callback(Program(guest, f"sh -c {shlex.quote(misses)} >/dev/null").close)
    guest.run(peer.beside(look_up(PEER, "10-40")))
    guest.wait_until(lambda: running.command("status")["ports"][0]["sa_counters"]["shared_tables_used"] == 1)
    assert peer.command("status")["ports"][0]["sa_counters"]["tables_shared"] == 1
    announcements = bystander.receive()
    assert announcements and all(len(packet) < 64 for packet in announcements)

    path = running.command("resolve", dest=SECOND.gid, source=FIRST.gid)["path"]
    assert (path["origin"], path["confirmed_by"], path["dlid"]) == ("shared table", "echo", SECOND.lid)
    assert all(query.dlid for query in subnet.take_path_queries())  # The node has asked for no table.
