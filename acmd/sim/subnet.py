"""The simulated subnet: it carries packets, plays the peers, and changes as a test tells it to.

Node 0 carries the SM.
"""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from acmd.host.interfaces import EventKind, Packet, Remote
from acmd.sim.channel import SimChannel
from acmd.sim.host import SimDevice, SimHost
from acmd.sim.model import Topology
from acmd.sim.sa import SimSa
from acmd.wire.echo import CM_CLASS
from acmd.wire.format import Malformed
from acmd.wire.ib import GSI_QPN, MULTICAST_QPN, NO_GID
from acmd.wire.peer import IHave, WhoHas, decode_peer_message
from acmd.wire.sa import Attribute, Method, SaMad
from acmd.wire.sa_records import NOTICE
from acmd.wire.sharing import MAGIC

HOP_S = 0.0001
PLAYED_QPN = 2  # The subnet plays an ibacm with this queue pair on every node that runs no daemon.
_UNSUPPORTED = b"\x00\x0c"


class Subnet(Topology):
    """It owns the SA, and the adapters and channels of the nodes that run a daemon."""

    def __init__(self, nodes: int, *, lmc: int = 0) -> None:
        super().__init__(nodes, lmc)
        self.sa = SimSa(self, lid=self.ports[0].lid)
        self.devices: dict[int, SimDevice] = {}
        self.channels: list[SimChannel] = []
        self.echo_loss = 0.0
        self.echo_delay_s = 2 * HOP_S  # This is the whole round trip.
        self.echoed_lids: set[int] = set()
        self.multicast_loss = 0.0  # Each receiver loses packets on its own.
        self.multicast_delay_s = HOP_S
        self.multicast_down = False
        self.received: Counter[int] = Counter()  # The packets that reached each node's daemon, by node number.
        self._chance = random.Random(2)
        self._qpns = itertools.count(0x100)

    @property
    def sm_lid(self) -> int:
        return self.sa.lid

    def new_qpn(self) -> int:
        return next(self._qpns)

    def host(self, *numbers: int) -> SimHost:
        """Return a machine with one adapter for each of these nodes' ports."""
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
        elif serve := self.sa.take(channel.port, to.lid, data, from_qp1=channel.qpn == GSI_QPN):
            serve(partial(self._carry_from_sa, channel, to.lid))

    def _carry_from_sa(self, channel: SimChannel, lid: int, make_reply: Callable[[], SaMad], delay_s: float) -> None:
        self.received[channel.port.number] += 1
        channel.inbox.put(lambda: Packet(make_reply().encode(), Remote(lid, GSI_QPN)), delay_s)

    def _deliver(self, channel: SimChannel, packet: Packet, delay_s: float) -> None:
        if len(packet.data) > channel.packet_size:
            self.traffic["too large"] += 1
            return
        self.received[channel.port.number] += 1
        channel.inbox.put(packet, delay_s)

    def _play_kernel(self, asker: SimChannel, echo: bytes, to: Remote) -> None:
        """Answer an echo as the peer's kernel would: with "unsupported", if its port has the GID and the partition."""
        self.traffic["echo"] += 1
        self.echoed_lids.add(to.lid)
        peer = self.port_at(to.lid)
        if peer is None or peer is not self.port_with(to.gid) or not peer.answers_echoes:
            return
        if asker.port.reaches(peer, asker.pkey) and self._chance.random() >= self.echo_loss:
            refusal = echo[:3] + bytes([Method.GET.response]) + _UNSUPPORTED + echo[6:]
            self._deliver(asker, Packet(refusal, Remote(to.lid, GSI_QPN, to.sl, to.gid)), self.echo_delay_s)

    def _carry_to_peers(self, channel: SimChannel, data: bytes, to: Remote) -> None:
        port = channel.port
        multicast = to.qpn == MULTICAST_QPN
        self.traffic["sharing" if data.startswith(MAGIC) else "multicast" if multicast else "unicast"] += 1
        if multicast and self.multicast_down:
            return
        packet = Packet(data, Remote(port.lid, channel.qpn, to.sl, NO_GID if to.gid == NO_GID else port.gid))
        for other in self.channels:
            addressed = self._hears(other, to) if multicast else (other.port.lid, other.qpn) == (to.lid, to.qpn)
            if addressed and port.reaches(other.port, channel.pkey):
                self._deliver(other, packet, self.multicast_delay_s if multicast else HOP_S)
        with suppress(Malformed):
            self._play_peer(channel, decode_peer_message(data), None if multicast else to.lid)

    def _hears(self, channel: SimChannel, group: Remote) -> bool:
        """A multicast reaches each attached queue pair on a member port, and that includes the sender's own."""
        if channel.group != (group.gid, group.lid) or (group.gid, channel.port.number) not in self.sa.members:
            return False
        return self._chance.random() >= self.multicast_loss

    def _play_peer(self, asker: SimChannel, message: WhoHas | IHave, lid: int | None) -> None:
        if not isinstance(message, WhoHas):
            return
        owner = self.owner(message.dest)
        if owner is None or owner.number in self.devices or not owner.runs_ibacm:
            return
        if lid in (None, owner.lid) and asker.port.reaches(owner, asker.pkey):
            reply = IHave(message.tid, message.groups[0]).encode()
            self._deliver(asker, Packet(reply, Remote(owner.lid, PLAYED_QPN, 0, owner.gid)), 2 * HOP_S)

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
                self._deliver(channel, Packet(report, Remote(self.sa.lid, GSI_QPN)), HOP_S)

    def set_lids(self, lids: dict[int, int]) -> None:
        """Give these nodes new LIDs. As with OpenSM, the other nodes are not told."""
        for number, lid in lids.items():
            self.ports[number].lid = lid
            self._raise(number, EventKind.LID_CHANGE)
        self._index_lids()

    def set_pkeys(self, number: int, *pkeys: int) -> None:
        self.ports[number].pkeys = pkeys
        self._raise(number, EventKind.PKEY_CHANGE)

    def move_sm(self, number: int, *, announced: bool = True) -> None:
        """Start a new SM on this node. It knows of no joins, subscriptions or services."""
        self.sa.lid = self.ports[number].lid
        for forgotten in (self.sa.members, self.sa.subscribers, self.sa.services):
            forgotten.clear()
        for each in self.devices if announced else ():
            self._raise(each, EventKind.CLIENT_REREGISTER)
