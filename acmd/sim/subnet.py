"""The simulated subnet: it carries packets, plays the peers, and changes as a test tells it to.

Node 0 carries the SM.
"""

from __future__ import annotations

import itertools
import random
from contextlib import suppress

from acmd.host.interfaces import EventKind, Packet, Remote
from acmd.sim.channel import SimChannel
from acmd.sim.host import SimDevice, SimHost
from acmd.sim.sa import SimSa
from acmd.sim.topology import Topology
from acmd.wire.echo import CM_CLASS
from acmd.wire.format import Malformed
from acmd.wire.ib import GSI_QPN, MULTICAST_QPN, NO_GID
from acmd.wire.peer import IHave, WhoHas, decode_peer_message
from acmd.wire.sa import Attribute, Method, SaMad
from acmd.wire.sa_records import NOTICE

HOP_S = 0.0001
PLAYED_QPN = 2  # of the ibacm that the subnet plays on every node that runs no daemon
_UNSUPPORTED = b"\x00\x0c"


class Subnet(Topology):
    """It owns the SA, and the adapters and channels of the nodes that run a daemon."""

    def __init__(self, nodes: int, *, lmc: int = 0) -> None:
        super().__init__(nodes, lmc)
        self.sa = SimSa(self, lid=self.ports[0].lid)
        self.devices: dict[int, SimDevice] = {}
        self.channels: list[SimChannel] = []
        self.echo_loss = 0.0
        self.echoed_lids: set[int] = set()
        self._chance = random.Random(2)
        self._qpns = itertools.count(0x100)

    @property
    def sm_lid(self) -> int:
        return self.sa.lid

    def new_qpn(self) -> int:
        return next(self._qpns)

    def host(self, *numbers: int) -> SimHost:
        """A machine with one adapter for each of these nodes' ports."""
        for index, number in enumerate(numbers):
            self.devices[number] = SimDevice(self, f"sim{index}", self.ports[number])
        return SimHost(self, [self.devices[number] for number in numbers])

    def carry(self, channel: SimChannel, data: bytes, to: Remote) -> None:
        if not channel.port.up:
            return
        if to.qpn != GSI_QPN:
            self._carry_to_peers(channel, data, to)
        elif data[1] == CM_CLASS:
            self._play_kernel(channel, data, to)
        elif taken := self.sa.take(channel.port, to.lid, data, from_qp1=channel.qpn == GSI_QPN):
            delay_s, make_reply = taken
            channel.inbox.put(lambda: Packet(make_reply().encode(), Remote(to.lid, GSI_QPN)), delay_s)

    def _play_kernel(self, asker: SimChannel, echo: bytes, to: Remote) -> None:
        """It refuses the Get, if its port has the GID and the partition."""
        self.traffic["echo"] += 1
        self.echoed_lids.add(to.lid)
        peer = self.port_at(to.lid)
        if peer is None or peer is not self.port_with(to.gid) or not peer.answers_echoes:
            return
        if asker.port.reaches(peer, asker.pkey) and self._chance.random() >= self.echo_loss:
            refusal = echo[:3] + bytes([Method.GET.response]) + _UNSUPPORTED + echo[6:]
            asker.inbox.put(Packet(refusal, Remote(to.lid, GSI_QPN, to.sl, to.gid)), 2 * HOP_S)

    def _carry_to_peers(self, channel: SimChannel, data: bytes, to: Remote) -> None:
        port = channel.port
        multicast = to.qpn == MULTICAST_QPN
        self.traffic["multicast" if multicast else "unicast"] += 1
        sender = Remote(port.lid, channel.qpn, to.sl, NO_GID if to.gid == NO_GID else port.gid)
        for other in self.channels:
            if multicast:
                addressed = other.group == to.gid and (to.gid, other.port.number) in self.sa.members
            else:
                addressed = (other.port.lid, other.qpn) == (to.lid, to.qpn)
            if addressed and port.reaches(other.port, channel.pkey):
                other.inbox.put(Packet(data, sender), HOP_S)
        with suppress(Malformed):
            self._play_peer(channel, decode_peer_message(data), None if multicast else to.lid)

    def _play_peer(self, asker: SimChannel, message: WhoHas | IHave, lid: int | None) -> None:
        if not isinstance(message, WhoHas):
            return
        owner = self.owner(message.dest)
        if owner is None or owner.number in self.devices or not owner.runs_ibacm:
            return
        if lid in (None, owner.lid) and asker.port.reaches(owner, asker.pkey):
            reply = IHave(message.tid, message.groups[0]).encode()
            asker.inbox.put(Packet(reply, Remote(owner.lid, PLAYED_QPN, 0, owner.gid)), 2 * HOP_S)

    def _raise(self, number: int, kind: EventKind) -> None:
        if device := self.devices.get(number):
            device.raise_event(kind)

    def set_link(self, number: int, *, up: bool) -> None:
        port = self.ports[number]
        port.up = up
        self.sa.members = {member for member in self.sa.members if member[1] != number}
        self._raise(number, EventKind.PORT_ACTIVE if up else EventKind.PORT_ERR)
        trap = 64 if up else 65
        notice = NOTICE.build(generic_type_producer=0x83000004, trap=trap, gid=port.gid)
        for channel in self.channels:
            if channel.reports and (channel.port.number, trap) in self.sa.subscribers:
                report = SaMad(Method.REPORT, Attribute.NOTICE, notice).encode()
                channel.inbox.put(Packet(report, Remote(self.sa.lid, GSI_QPN)), HOP_S)

    def set_lids(self, lids: dict[int, int]) -> None:
        """As with OpenSM, only the ports concerned hear of it."""
        for number, lid in lids.items():
            self.ports[number].lid = lid
            self._raise(number, EventKind.LID_CHANGE)
        self._index_lids()

    def set_pkeys(self, number: int, *pkeys: int) -> None:
        self.ports[number].pkeys = pkeys
        self._raise(number, EventKind.PKEY_CHANGE)

    def move_sm(self, number: int, *, announced: bool = True) -> None:
        """A new SM, which knows of no joins, subscriptions or services."""
        self.sa.lid = self.ports[number].lid
        for forgotten in (self.sa.members, self.sa.subscribers, self.sa.services):
            forgotten.clear()
        for each in self.devices if announced else ():
            self._raise(each, EventKind.CLIENT_REREGISTER)
