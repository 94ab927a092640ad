"""From the words in a command to this node's ports and to questions. What fits nothing is refused, with the cause."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from ipaddress import ip_address
from typing import NamedTuple

import trio

from acmd.admin.caches import Caches
from acmd.admin.health import ipoib_prefixes
from acmd.host.interfaces import Network, PortInfo
from acmd.lookup.errors import PortUnfit, ResolveError
from acmd.node.node import Node
from acmd.wire.address import Address
from acmd.wire.control.protocol import ControlError, Destinations, Refusal
from acmd.wire.ib import NO_GID, gid_text, partition
from acmd.wire.question import Question, Target, parse_local_port, parse_target, port_text


def below(limit: int, name: str, number: int | None) -> int:
    """Check that a number is in range, and return it, or 0 if it was not given."""
    if number is not None and not 0 <= number < limit:
        raise ControlError(Refusal.USAGE, f"{name} must be a number from 0 to {limit - 1}")
    return number or 0


class Place(NamedTuple):
    """Some of this node's ports: all those of an adapter, or one. An interface stands for a partition too."""

    ports: list[PortInfo]
    pkey: int = 0


@dataclass(frozen=True)
class Targets:
    node: Node
    network: Network
    caches: Caches

    # ---- Destinations ----

    def parse(self, text: str) -> Target:
        """Only the node's subnet prefixes can tell a GID from an IPv6 address."""
        prefixes = {port.info.gids[0][:8] for port in self.node.directory.active}
        try:
            return parse_target(text, prefixes)
        except ValueError as error:
            raise ControlError(Refusal.USAGE, str(error)) from None

    def parse_all(self, dest: str | tuple[str, ...]) -> list[Target]:
        return [self.parse(text) for text in ([dest] if isinstance(dest, str) else dest)]

    async def unknown_names(self, dest: Destinations, also_known: Container[str] = ()) -> tuple[str, ...]:
        """Those destinations that are names which no port is known to have. They are most likely mistakes."""
        unknown = []
        for text in [dest] if isinstance(dest, str) else dest or ():
            target = self.parse(text)
            if target.address and not target.address.is_ip:
                if str(target.address) not in also_known and not self.caches.gids_of(target):
                    unknown.append(text)
                await trio.lowlevel.checkpoint()
        return tuple(unknown)

    def is_off_infiniband(self, dest: Address) -> bool:
        """Whether it is an IP address that is neither in an IPoIB interface's prefix nor routed by one."""
        if not dest.is_ip:
            return False
        route = self.network.route(dest)
        return not any(
            ip_address(dest.value) in prefix.network or (route and route.ifindex == interface.ifindex)
            for prefix, interface in ipoib_prefixes(self.network)
        )

    async def names_of(self, dest: Destinations) -> set[str] | None:
        """Every address and GID by which the destinations are known, or None if no destination was given."""
        if dest is None:
            return None
        names = set()
        for target in self.parse_all(dest):
            names.add(str(target.address) if target.address else port_text(target.gid, target.lid))
            names.update(map(gid_text, self.caches.gids_of(target)))
            await trio.lowlevel.checkpoint()
        return names

    # ---- This node's end ----

    @property
    def _ports(self) -> list[PortInfo]:
        return [port.info for port in self.node.adapters.ports if port.info.infiniband]

    def _place(self, text: str) -> Place | None:
        named = parse_local_port(text)
        if ports := [port for port in self._ports if text == port.device or named == (port.device, port.number)]:
            return Place(ports)
        for _, interface in self.network.addresses():
            if interface.name == text:
                return Place([port for port in self._ports if port.gid_with_guid(interface.gid)], interface.pkey)
        return None

    def place(self, text: str) -> Place:
        if place := self._place(text):
            return place
        raise self._not_ours(text, "adapter, port or interface")

    def _not_ours(self, text: str, kinds: str) -> ControlError:
        names = [
            *(port.name for port in self._ports),
            *dict.fromkeys(each.name for _, each in self.network.addresses()),
        ]
        choices = f"it has {', '.join(names)}" if names else "it has none, so check ibstat"
        return ControlError(Refusal.USAGE, f"{text[:80]!r} is no InfiniBand {kinds} of this node", choices)

    def _source(self, text: str) -> Question:
        """A question that has only its source. A port that is down counts as ours, and its lookup then says so."""
        if (place := self._place(text)) and place.ports:
            ports = [port for port in place.ports if port.usable] or place.ports[:1]
            if len(ports) > 1:
                raise ControlError(Refusal.USAGE, f"{text} has several ports", f"give one, as in {ports[0].name}")
            return Question(port=(ports[0].device, ports[0].number), pkey=place.pkey)
        source = self.parse(text) if text.lower().startswith("lid:") or not parse_local_port(text) else Target()
        for port in self._ports:
            if (source.gid != NO_GID and port.gid_with_guid(source.gid)) or (source.lid and port.owns_lid(source.lid)):
                return Question(sgid=source.gid, slid=source.lid, port=(port.device, port.number))
        if source.address and self._has(source.address):
            return Question(source=source.address)
        raise self._not_ours(text, "adapter, port, interface or address")

    def _has(self, address: Address) -> bool:
        try:
            self.node.directory.owner(address)
        except ResolveError as error:
            return isinstance(error, PortUnfit) or any(address == own for own, _ in self.network.addresses())
        return True

    async def question(self, dest: str, source: str | None, pkey: int | None) -> Question:
        target = self.parse(dest)
        question = Question()
        if source is not None:
            await self.node.settle()
            question = self._source(source)
        pkey = below(1 << 16, "pkey", pkey) or question.pkey
        return question._replace(dest=target.address, dgid=target.gid, dlid=target.lid, pkey=pkey)

    def partition_of_address(self, question: Question) -> int:
        """The P_Key of the interface on which to look for the destination, or 0 to leave that to routing.

        Routing has no say once a port or a partition is named. An IP address is then looked for on the interface whose
        prefix has it, and by preference in the partition that was named.
        """
        if not (question.dest and question.dest.is_ip):
            return 0
        ports = [port for port in self._ports if question.port in (None, (port.device, port.number))]
        prefixes = ipoib_prefixes(self.network)
        own = [(prefix, each) for prefix, each in prefixes if any(port.gid_with_guid(each.gid) for port in ports)]
        dest = ip_address(question.dest.value)
        fitting = [each.pkey for prefix, each in own if dest in prefix.network] or [each.pkey for _, each in own]
        if partition(question.pkey) in map(partition, fitting):
            return question.pkey
        return fitting[0] if question.port and fitting else 0
