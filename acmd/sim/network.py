"""A simulated machine's IP side: one IPoIB interface for each port, and the kernel's neighbour table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import trio

from acmd.host.interfaces import Interface, Neighbour
from acmd.sim.inbox import Inbox
from acmd.sim.model import SimPort, node_ip
from acmd.wire.address import IPV4, Address

if TYPE_CHECKING:
    from acmd.sim.subnet import Subnet

_ARP_S, _ARP_FAILS_S = 0.0005, 3.0


class SimNetwork:
    def __init__(self, subnet: Subnet, ports: list[SimPort]) -> None:
        self._subnet, self._ports = subnet, dict(enumerate(ports, 1))
        self.interfaces = [
            Interface(ifindex, f"ib{ifindex - 1}", port.gid, 0xFFFF) for ifindex, port in self._ports.items()
        ]
        self._addresses = [(node_ip(port.number), each) for port, each in zip(ports, self.interfaces, strict=True)]
        self._neighbours: dict[tuple[int, Address], Neighbour] = {}
        self._happenings: Inbox[Callable[[], None]] = Inbox()
        self.behind_gateway: set[Address] = set()

    def addresses(self) -> list[tuple[Address, Interface]]:
        return list(self._addresses)

    def set_addresses(self, addresses: list[tuple[Address, Interface]]) -> None:
        self._addresses = addresses
        self._happenings.put(lambda: self._on_addresses())

    @staticmethod
    def _in_network(address: Address) -> bool:
        return address.kind == IPV4 and address.value[:2] == node_ip(0).value[:2]

    def source_for(self, dest: Address) -> Address | None:
        own = [address for address, _ in self._addresses]
        return dest if dest in own else own[0] if own and self._in_network(dest) else None

    def is_on_link(self, ifindex: int, dest: Address) -> bool:
        return self._in_network(dest) and dest not in self.behind_gateway

    def neighbour(self, ifindex: int, address: Address) -> Neighbour | None:
        return self._neighbours.get((ifindex, address))

    def neighbours(self, ifindex: int) -> list[tuple[Address, Neighbour]]:
        return [(address, found) for (index, address), found in self._neighbours.items() if index == ifindex]

    def solicit(self, ifindex: int, address: Address) -> bool:
        self._subnet.traffic["arp"] += 1
        owner, known = self._subnet.owner(address), self.neighbour(ifindex, address)
        if (
            owner
            and owner.answers_arp
            and self._ports[ifindex].reaches(owner, 0xFFFF)
            and (not known or known.gid == owner.gid)
        ):
            self._happenings.put(
                partial(self.set_neighbour, ifindex, address, Neighbour(owner.gid, trio.current_time())), _ARP_S
            )
        elif known:  # a probe goes to the old owner alone
            self._happenings.put(partial(self.set_neighbour, ifindex, address, None), _ARP_FAILS_S)
        return True

    def set_neighbour(self, ifindex: int, address: Address, new: Neighbour | None) -> None:
        old = self._neighbours.pop((ifindex, address), None)
        if new:
            self._neighbours[ifindex, address] = new
        self._on_neighbour(ifindex, address, old is not None and (new is None or new.gid != old.gid))

    async def watch(self, on_addresses: Callable[[], None], on_neighbour: Callable[[int, Address, bool], None]) -> None:
        self._on_addresses, self._on_neighbour = on_addresses, on_neighbour
        on_addresses()
        while True:
            (await self._happenings.get())()
