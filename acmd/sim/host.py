"""A machine on the simulated subnet: its adapters, its IPoIB interfaces and its kernel's neighbour table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import trio

from acmd.host.interfaces import (
    DeviceError,
    EventKind,
    Interface,
    Link,
    Neighbour,
    NeighbourCallback,
    PortEvent,
    PortInfo,
    TableFull,
)
from acmd.sim.channel import Inbox, Links, SimAgent, SimChannel
from acmd.sim.model import SUBNET_TIMEOUT, SimPort, node_ip, node_name
from acmd.wire.address import IPV4, Address
from acmd.wire.ib import Gid
from acmd.wire.rtnetlink import InterfaceAddress, IpRoute, NeighbourTable, NextHop, table_setting
from acmd.wire.sa import MAD_SIZE

_ARP_S = 0.0005
_ARP_FAILS_S = 3.0
_NEW_ENTRY_AGE_S = 60.0  # Linux gives an entry that was never confirmed this age.


class Cabling(Links, Protocol):
    """What a machine needs of the subnet."""

    lmc: int
    traffic: Counter[str]

    @property
    def sm_lid(self) -> int: ...

    def new_qpn(self) -> int: ...

    def owner(self, address: Address) -> SimPort | None: ...


class SimDevice:
    """An adapter with one port."""

    def __init__(self, subnet: Cabling, name: str, port: SimPort) -> None:
        self._subnet = subnet
        self.name = name
        self.port = port
        self.infiniband = True
        self.has_queue_pairs = True
        self.present = True
        self.is_open = False
        self._events: Inbox[EventKind | None] = Inbox()

    def raise_event(self, kind: EventKind | None) -> None:
        """Queue a port event. None says that the adapter has been removed."""
        if self.is_open:
            self._events.put(kind)

    async def ports(self) -> list[PortInfo]:
        port = self.port
        info = PortInfo(
            device=self.name,
            number=1,
            node_guid=port.guid - 1,
            port_count=1,
            infiniband=self.infiniband,
            active=port.up,
            lid=port.lid,
            lmc=self._subnet.lmc,
            sm_lid=self._subnet.sm_lid,
            sm_sl=0,
            gids=(port.gid,),
            pkeys=port.pkeys,
            mtu_code=port.mtu_code,
            rate_code=port.rate_code,
            subnet_timeout=SUBNET_TIMEOUT,
            grh_required=port.grh_required,
        )
        return [info]

    async def events(self) -> list[PortEvent]:
        if (kind := await self._events.get()) is None:
            raise DeviceError("the adapter was removed")
        return [PortEvent(1, kind)]

    async def open_queue_pair(
        self, port: PortInfo, pkey_index: int, depth: int, packet_size: int = MAD_SIZE
    ) -> SimChannel:
        if not self.has_queue_pairs:
            raise DeviceError("the adapter has no queue pair to give")
        return SimChannel(self._subnet, self.port, port.pkeys[pkey_index], self._subnet.new_qpn(), packet_size)

    async def open_umad(self, port: PortInfo, *, reports: bool = False) -> SimAgent:
        return SimAgent(self._subnet, self.port, port.pkeys[port.sa_pkey_index], reports=reports)

    async def open_echo_umad(self, port: PortInfo, pkey_index: int) -> SimAgent:
        return SimAgent(self._subnet, self.port, port.pkeys[pkey_index])

    def close(self) -> None:
        self.is_open = False
        self._events = Inbox()


def _in_network(address: Address) -> bool:
    return address.kind == IPV4 and address.value[:2] == node_ip(0).value[:2]


class SimNetwork:
    """A simulated machine's `Network`. Tests change its addresses, routes and neighbours."""

    def __init__(self, subnet: Cabling, ports: list[SimPort]) -> None:
        self._subnet = subnet
        self._ports = dict(enumerate(ports, 1))
        self.interfaces = [
            Interface(ifindex, f"ib{ifindex - 1}", port.gid, 0xFFFF) for ifindex, port in self._ports.items()
        ]
        self._addresses = [(node_ip(port.number), each) for port, each in zip(ports, self.interfaces, strict=True)]
        self._neighbours: dict[tuple[int, Address], Neighbour] = {}
        self._happenings: Inbox[Callable[[], None]] = Inbox()
        self.behind_gateway: set[Address] = set()
        self.links: dict[int, Link] = {}
        self.table_limit = 1 << 16
        self.prefix_bits: dict[Address, int] = {}  # 16 for any other
        self.settings = {"arp_ignore": 1, "arp_announce": 2, "accept_local": 1}
        self.marked: set[tuple[int, Address]] = set()  # the entries that acmd has added, whether filled or empty
        self.announcements = 0

    def addresses(self) -> list[tuple[Address, Interface]]:
        return list(self._addresses)

    def interface_addresses(self) -> list[InterfaceAddress]:
        return [InterfaceAddress(each.ifindex, own, self.prefix_bits.get(own, 16)) for own, each in self._addresses]

    def link(self, ifindex: int) -> Link | None:
        return self.links.get(ifindex)

    def ipv4_setting(self, interface: Interface, name: str) -> int:
        return self.settings.get(name, 0)

    def set_addresses(self, addresses: list[tuple[Address, Interface]]) -> None:
        self._addresses = addresses
        self._happenings.put(lambda: self._on_addresses())

    def route(self, dest: Address, source: Address | None = None, ifindex: int = 0) -> IpRoute | None:
        if any(dest == address for address, _ in self._addresses):
            return IpRoute(NextHop.LOCAL, 0, source or dest)
        if not (self._addresses and _in_network(dest)):
            return None
        first_address, first_interface = self._addresses[0]
        reach = NextHop.GATEWAY if dest in self.behind_gateway else NextHop.ON_LINK
        return IpRoute(reach, ifindex or first_interface.ifindex, source or first_address)

    def neighbour(self, ifindex: int, address: Address) -> Neighbour | None:
        return self._neighbours.get((ifindex, address))

    def neighbours(self, ifindex: int) -> Iterator[tuple[Address, Neighbour]]:
        return ((address, found) for (index, address), found in self._neighbours.copy().items() if index == ifindex)

    async def neighbour_table(self, kind: int) -> NeighbourTable | None:
        if kind != IPV4:
            return None
        entries = len(self.marked.union(self._neighbours))
        permanent = sum(each.confirmed_at is None for each in self._neighbours.values())
        return NeighbourTable(entries, self.table_limit // 2, self.table_limit, 0, table_setting(kind), permanent)

    async def solicit(self, ifindex: int, address: Address) -> None:
        known = self.neighbour(ifindex, address)
        if known is None and len(self._neighbours) >= self.table_limit:
            raise TableFull(address.kind)
        self._subnet.traffic["arp"] += 1
        owner = self._subnet.owner(address)
        answers = owner and owner.answers_arp and self._ports[ifindex].reaches(owner, 0xFFFF)
        # The kernel probes a known neighbour by unicast, so an address's new owner does not hear that.
        if owner and answers and (known is None or known.gid == owner.gid):
            answer = Neighbour(owner.gid, trio.current_time())
            self._happenings.put(partial(self.set_neighbour, ifindex, address, answer), _ARP_S)
        else:
            self._happenings.put(partial(self._fail, ifindex, address, known), _ARP_FAILS_S)

    def _fail(self, ifindex: int, address: Address, probed: Neighbour | None) -> None:
        if probed and self.neighbour(ifindex, address) is probed:
            self.set_neighbour(ifindex, address, None)

    def set_neighbour(self, ifindex: int, address: Address, new: Neighbour | None) -> None:
        old = self._neighbours.pop((ifindex, address), None)
        if new:
            self._neighbours[ifindex, address] = new
        self._on_neighbour(ifindex, address, old.gid if old else None, new)

    def hear_request(self, ifindex: int, sender: Address, gid: Gid) -> None:
        """An ARP request for some other node arrives. It fills the sender's entry, if acmd has added an empty one."""
        if (ifindex, sender) in self.marked and not self.neighbour(ifindex, sender):
            self.set_neighbour(ifindex, sender, Neighbour(gid, trio.current_time() - _NEW_ENTRY_AGE_S, overheard=True))

    async def add_empty_entries(self, ifindex: int, ips: Sequence[bytes]) -> int:
        new = {(ifindex, each) for each in map(Address.of_ip, ips) if not self.neighbour(ifindex, each)} - self.marked
        self.marked |= new
        return len(new)

    async def announce(self, ifindex: int) -> None:
        self.announcements += 1

    async def withdraw_entries(self, ifindex: int, ips: Sequence[bytes]) -> None:
        for address in map(Address.of_ip, ips):
            self.marked.discard((ifindex, address))
            if (found := self.neighbour(ifindex, address)) and found.overheard:
                self.set_neighbour(ifindex, address, None)

    async def withdraw_all_entries(self) -> None:
        for ifindex, address in list(self.marked):
            await self.withdraw_entries(ifindex, [address.value])

    async def watch(self, on_addresses: Callable[[], None], on_neighbour: NeighbourCallback) -> None:
        self._on_addresses = on_addresses
        self._on_neighbour = on_neighbour
        on_addresses()
        while True:
            (await self._happenings.get())()


class SimHost:
    """A machine with those adapters, and an IPoIB interface on each."""

    event_fd = None

    def __init__(self, subnet: Cabling, devices: list[SimDevice]) -> None:
        self.devices = {device.name: device for device in devices}
        self.name = str(node_name(devices[0].port.number))
        self.network = SimNetwork(subnet, [device.port for device in devices])
        self._changes: Inbox[None] = Inbox()

    def device_names(self) -> list[str]:
        return [name for name, device in self.devices.items() if device.present]

    async def open_device(self, name: str) -> SimDevice:
        self.devices[name].is_open = True
        return self.devices[name]

    async def devices_changed(self) -> None:
        await self._changes.get()

    def set_present(self, name: str, *, present: bool) -> None:
        self.devices[name].present = present
        if not present:
            self.devices[name].raise_event(None)
        self._changes.put(None)
