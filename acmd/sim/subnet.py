"""The simulated subnet: it carries packets, plays the peers, and changes as a test tells it to.

Node N has LID N + 1, the address 198.18.0.0 + N and the name nodeNNNNN. Node 0 carries the SM.
"""

from __future__ import annotations

import itertools
from collections import Counter
from contextlib import suppress

from acmd.host.interfaces import EventKind, Packet, Remote
from acmd.sim.host import SimChannel, SimDevice, SimHost
from acmd.sim.model import SimPort, number_of_address, number_of_gid
from acmd.sim.sa import SimSa
from acmd.wire.address import Address
from acmd.wire.format import Malformed
from acmd.wire.ib import GSI_QPN, MULTICAST_QPN, NO_GID, Gid
from acmd.wire.peer import IHave, WhoHas, decode_peer_message
from acmd.wire.sa import Attribute, Method, SaMad
from acmd.wire.traps import NOTICE

HOP_S = 0.0001
PLAYED_QPN = 2  # of the ibacm that the subnet plays on every node that runs no daemon


class Subnet:
    def __init__(self, nodes: int, *, lmc: int = 0) -> None:
        self.lmc = lmc
        self.ports = [SimPort(number, number + 1 << lmc) for number in range(nodes + 1)]
        self._by_lid = {port.lid: port for port in self.ports}
        self.sa = SimSa(self, self.ports[0].lid)
        self.devices: dict[int, SimDevice] = {}  # of the nodes that run a daemon
        self.channels: list[SimChannel] = []
        self.moved: dict[Address, int] = {}
        self.traffic: Counter[str] = Counter()
        self.qpns = itertools.count(0x100)

    def host(self, *numbers: int) -> SimHost:
        """A machine with one adapter for each of these nodes' ports."""
        for index, number in enumerate(numbers):
            self.devices[number] = SimDevice(self, f"sim{index}", self.ports[number])
        return SimHost(self, [self.devices[number] for number in numbers])

    def _port(self, number: int | None) -> SimPort | None:
        return self.ports[number] if number is not None and 0 <= number < len(self.ports) else None

    def port_with(self, gid: Gid) -> SimPort | None:
        return self._port(number_of_gid(gid))

    def port_at(self, lid: int) -> SimPort | None:
        return self._by_lid.get(lid >> self.lmc << self.lmc)

    def owner(self, address: Address) -> SimPort | None:
        return self._port(self.moved.get(address, number_of_address(address)))

    def pkey_tables(self) -> set[tuple[int, ...]]:
        return {port.pkeys for port in self.ports}

    def carry(self, channel: SimChannel, data: bytes, to: Remote) -> None:
        port = channel.port
        if not port.up:
            return
        if to.qpn == GSI_QPN:
            if reply := self.sa.answer(port, to.lid, data, from_qp1=channel.qpn == GSI_QPN):
                channel.inbox.put(Packet(reply.encode(), Remote(to.lid, GSI_QPN)), self.sa.latency_s)
            return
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
        if isinstance(message, WhoHas) and (owner := self.owner(message.dest)) and owner.number not in self.devices:  # noqa: SIM102
            if owner.runs_ibacm and lid in (None, owner.lid) and asker.port.reaches(owner, asker.pkey):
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
        self._by_lid = {port.lid: port for port in self.ports}

    def set_pkeys(self, number: int, *pkeys: int) -> None:
        self.ports[number].pkeys = pkeys
        self._raise(number, EventKind.PKEY_CHANGE)

    def move_sm(self, number: int) -> None:
        """A new SM, which knows of no joins, subscriptions or services."""
        self.sa.lid = self.ports[number].lid
        for forgotten in (self.sa.members, self.sa.subscribers, self.sa.services):
            forgotten.clear()
        for each in self.devices:
            self._raise(each, EventKind.CLIENT_REREGISTER)
