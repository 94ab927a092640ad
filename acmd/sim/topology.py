"""The simulated subnet's ports, and how to find one by GID, LID or address."""

from __future__ import annotations

from collections import Counter

from acmd.sim.model import SimPort, number_of_address, number_of_gid
from acmd.wire.address import Address
from acmd.wire.ib import Gid


class Topology:
    """Node N has LID N + 1, the address 198.18.0.0 + N and the name nodeNNNNN."""

    def __init__(self, nodes: int, lmc: int) -> None:
        self.lmc = lmc
        self.ports = [SimPort(number, number + 1 << lmc) for number in range(nodes + 1)]
        self.moved: dict[Address, int] = {}
        self.aliases: dict[Gid, int] = {}  # further GIDs of a node, or those of ports behind it as a router
        self.traffic: Counter[str] = Counter()  # all but the SA's
        self._index_lids()

    def _index_lids(self) -> None:
        self._by_lid = {port.lid: port for port in self.ports}

    def _port(self, number: int | None) -> SimPort | None:
        return self.ports[number] if number is not None and 0 <= number < len(self.ports) else None

    def port_with(self, gid: Gid) -> SimPort | None:
        return self._port(self.aliases.get(gid, number_of_gid(gid)))

    def port_at(self, lid: int) -> SimPort | None:
        return self._by_lid.get(lid >> self.lmc << self.lmc)

    def owner(self, address: Address) -> SimPort | None:
        return self._port(self.moved.get(address, number_of_address(address)))
