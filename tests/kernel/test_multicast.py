"""Multicast between nodes: what the guest's fabric and SA carry, and two daemons that hear each other."""

import random
from contextlib import closing

from tests.kernel.clients import GroupMember
from tests.kernel.service import PeerDaemon
from tests.kernel.subnet import FIRST, OTHER_PEER, PEER

GROUP = "ff15:4001:ffff::7e57:1"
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
