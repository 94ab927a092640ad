"""A simulated machine's IP side: one IPoIB interface for each port, and the kernel's neighbour table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Protocol

import trio

from acmd.host.interfaces import Interface, Neighbour, TableFull
from acmd.sim.inbox import Inbox
from acmd.sim.model import SimPort, node_ip
from acmd.wire.address import IPV4, Address
from acmd.wire.rtnetlink import IpRoute, NeighbourTable, NextHop, table_setting

_ARP_S = 0.0005
_ARP_FAILS_S = 3.0


class Link(Protocol):
    """What ARP needs of the subnet."""

    traffic: Counter[str]

    def owner(self, address: Address) -> SimPort | None: ...


def _in_network(address: Address) -> bool:
    return address.kind == IPV4 and address.value[:2] == node_ip(0).value[:2]


class SimNetwork:
    """A simulated machine's `Network`. Tests change its addresses, routes and neighbours."""

    def __init__(self, subnet: Link, ports: list[SimPort]) -> None:
        self._subnet = subnet
        self._ports = dict(enumerate(ports, 1))
        self.interfaces = [
            Interface(ifindex, f"ib{ifindex - 1}", port.gid, 0xFFFF) for ifindex, port in self._ports.items()
        ]
        self._addresses = [(node_ip(port.number), each) for port, each in zip(ports, self.interfaces, strict=True)]
        self._neighbours: dict[tuple[int, Address], Neighbour] = {}
        self._failed: set[tuple[int, Address]] = set()
        self._happenings: Inbox[Callable[[], None]] = Inbox()
        self.behind_gateway: set[Address] = set()
        self.table_limit = 1 << 16

    def addresses(self) -> list[tuple[Address, Interface]]:
        return list(self._addresses)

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

    def neighbours(self, ifindex: int) -> list[tuple[Address, Neighbour]]:
        return [(address, found) for (index, address), found in self._neighbours.items() if index == ifindex]

    def has_failed(self, ifindex: int, address: Address) -> bool:
        return (ifindex, address) in self._failed

    async def neighbour_table(self, kind: int) -> NeighbourTable | None:
        return NeighbourTable(len(self._neighbours), self.table_limit, 0, table_setting(kind)) if kind == IPV4 else None

    async def solicit(self, ifindex: int, address: Address) -> None:
        known = self.neighbour(ifindex, address)
        if known is None and len(self._neighbours) >= self.table_limit:
            raise TableFull(address.kind)
        self._subnet.traffic["arp"] += 1
        self._failed.discard((ifindex, address))
        owner = self._subnet.owner(address)
        answers = owner and owner.answers_arp and self._ports[ifindex].reaches(owner, 0xFFFF)
        if owner and answers and (known is None or known.gid == owner.gid):  # a probe goes to the old owner alone
            answer = Neighbour(owner.gid, trio.current_time())
            self._happenings.put(partial(self.set_neighbour, ifindex, address, answer), _ARP_S)
        else:
            self._happenings.put(partial(self._fail, ifindex, address, known), _ARP_FAILS_S)

    def _fail(self, ifindex: int, address: Address, probed: Neighbour | None) -> None:
        if self.neighbour(ifindex, address) is probed:
            self._failed.add((ifindex, address))
            if probed:
                self.set_neighbour(ifindex, address, None)

    def set_neighbour(self, ifindex: int, address: Address, new: Neighbour | None) -> None:
        old = self._neighbours.pop((ifindex, address), None)
        if new:
            self._neighbours[ifindex, address] = new
            self._failed.discard((ifindex, address))
        self._on_neighbour(ifindex, address, old is not None and (new is None or new.gid != old.gid))

    async def watch(self, on_addresses: Callable[[], None], on_neighbour: Callable[[int, Address, bool], None]) -> None:
        self._on_addresses = on_addresses
        self._on_neighbour = on_neighbour
        on_addresses()
        while True:
            (await self._happenings.get())()
