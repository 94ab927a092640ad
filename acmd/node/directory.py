"""Which endpoint has which of this node's addresses, and so which one a question starts from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from acmd.addresses.neighbours import Outlet
from acmd.addresses.owners import OwnAddress
from acmd.config.addresses import Assignment
from acmd.config.settings import Settings
from acmd.host.interfaces import Host, Interface
from acmd.lookup.errors import PortUnfit, ResolveError, passed_on
from acmd.node.active import ActivePort, Endpoint
from acmd.node.port import Port
from acmd.wire.acm import Status
from acmd.wire.address import NAME, Address
from acmd.wire.ib import NO_GID, Gid, partition
from acmd.wire.question import Question, Step
from acmd.wire.rtnetlink import IpRoute, NextHop


class Source(NamedTuple):
    """Where a question starts from."""

    port: ActivePort
    endpoint: Endpoint
    gid: Gid
    pkey: int  # to put to the SA; 0 lets it choose
    outlet: Outlet
    address: Address | None = None


def _refusal(cause: str, remedy: str, kind: type[ResolveError] = ResolveError) -> ResolveError:
    return kind(Status.ESRCADDR, Step.ENDPOINT, cause, remedy)


def default_assignments(host_name: str, ports: list[Port]) -> Iterator[Assignment]:
    """The names that `ib_acme -A` would write, which peers expect. A port that restarts keeps its own."""
    named = [(host_name, port) for port in ports if port.active or (port.info.usable and not port.fault)][:1]
    for name, port in named + [(f"{host_name}-{n}", port) for n, port in enumerate(ports, 1)]:
        address = Address(NAME, name.encode().lower()[:63])
        yield Assignment(address, name[:63], port.info.device.lower(), port.info.number, None)


class Directory:
    """A snapshot, made anew on any change of ports, addresses or settings. It gives each endpoint its addresses."""

    def __init__(
        self, host: Host, settings: Settings, ports: list[Port], interfaces: list[tuple[Address, Interface]]
    ) -> None:
        self._network = host.network
        self._ports = ports
        self._interfaces = dict(interfaces)
        self.active = [port.active for port in ports if port.active]
        self.by_ifindex: dict[int, Endpoint] = {}
        self._owners: dict[Address, list[Source]] = {}
        self._by_route: dict[int, Source] = {}  # by interface, still without an address
        self._routed: dict[IpRoute, Source] = {}

        owned: defaultdict[Endpoint, dict[Address, OwnAddress]] = defaultdict(dict)
        lines = default_assignments(host.name, ports) if settings.assignments is None else settings.assignments
        for line in lines:
            if endpoint := self._endpoint_for(line):
                owned[endpoint].setdefault(line.address, OwnAddress(line.spelling, endpoint.info.gids[0], None))
        for address, interface in interfaces:
            if endpoint := self._endpoint_of(interface):
                self.by_ifindex[interface.ifindex] = endpoint
                owned[endpoint][address] = OwnAddress(str(address), interface.gid, interface)

        for port in self.active:
            for endpoint in port.endpoints.values():
                endpoint.assign(owned[endpoint], settings.hosts)
                for address, own in owned[endpoint].items():
                    self._add_source(port, endpoint, address, own)

    def _add_source(self, port: ActivePort, endpoint: Endpoint, address: Address, own: OwnAddress) -> None:
        source = Source(port, endpoint, own.gid, endpoint.pkey, Outlet(endpoint.own.ifindexes), address)
        if own.interface:
            ifindex = own.interface.ifindex
            source = source._replace(outlet=Outlet((ifindex,), bound_to=address))
            self._by_route[ifindex] = source._replace(outlet=Outlet((ifindex,), routed=True), address=None)
        self._owners.setdefault(address, []).append(source)

    def _endpoint_for(self, line: Assignment) -> Endpoint | None:
        for port in self.active:
            if (port.info.device.lower(), port.info.number) == (line.device, line.port):
                endpoint = port.endpoints.get(partition(line.pkey)) if line.pkey else port.first_endpoint
                interface = self._interfaces.get(line.address)
                # Where the file and a live interface disagree about an address, the file is out of date.
                return endpoint if interface is None or self._endpoint_of(interface) is endpoint else None
        return None

    def _endpoint_of(self, interface: Interface) -> Endpoint | None:
        port = next((port for port in self.active if interface.gid in port.info.gids), None)
        return port.endpoints.get(partition(interface.pkey)) if port else None

    def own_gid(self, address: Address, source: Source) -> Gid | None:
        """The GID of one of this node's addresses, if it is in the source's partition."""
        owners = self._owners.get(address)
        if not owners:
            return None
        if own := source.endpoint.own.addresses.get(address):
            return own.gid
        wanted = partition(source.endpoint.pkey)
        return next((each.gid for each in owners if partition(each.endpoint.pkey) == wanted), None)

    def owner(self, address: Address) -> Source:
        owners = self._owners.get(address)
        if not owners:
            gid = interface.gid if (interface := self._interfaces.get(address)) else None
            raise self._no_port(f"{address} is not the address of an active InfiniBand port", gid)
        if len(owners) > 1 and address.is_ip:  # an interface and its children share their link-local address
            raise _refusal(f"{address} is on several ports or partitions", "use an address that is on one")
        return owners[0]

    def select(self, question: Question) -> Source:
        if question.source:
            source = self.owner(question.source)
        elif question.dest and question.dest.is_ip and not question.port:
            source = self._route_to(question.dest)
        else:
            port = self._port_for(question)
            endpoint = self._endpoint_in(port, question.pkey)
            gid = port.info.gids[0] if question.sgid == NO_GID else question.sgid
            pkey = endpoint.pkey if partition(question.pkey) or question.dest else port.default_pkey
            return Source(port, endpoint, gid, pkey, Outlet(endpoint.own.ifindexes))
        if question.pkey and (endpoint := self._endpoint_in(source.port, question.pkey)) is not source.endpoint:
            return Source(source.port, endpoint, source.gid, endpoint.pkey, Outlet(endpoint.own.ifindexes))
        return source

    def _route_to(self, dest: Address) -> Source:
        """As for the kernel, the route's interface decides the port, wherever the route's source address is."""
        route = self._network.route(dest)
        if route is None or route.source is None:
            raise _refusal(f"there is no route to {dest}", "check ip route")
        if source := self._routed.get(route):
            return source
        if route.next_hop is not NextHop.LOCAL and route.ifindex in self._by_route:
            source = self._by_route[route.ifindex]._replace(address=route.source)
        else:
            source = self.owner(route.source)
            if route.next_hop is not NextHop.LOCAL and source.outlet.is_ipoib:
                raise _refusal(f"the route to {dest} does not leave by an active InfiniBand port", "check ip route")
        self._routed[route] = source
        return source

    def check_port_is_certain(self, dest: Address, source: Source) -> None:
        """rdma_resolve_route gives the source address, but not whether the program or a route chose it.

        Where a route leaves by one interface with the address of another, those two mean different ports.
        """
        if source.outlet.bound_to and dest.is_ip:
            route = self._network.route(dest)
            elsewhere = route and route.next_hop is not NextHop.LOCAL and route.ifindex not in source.outlet.ifindexes
            if route and elsewhere and route.source == source.outlet.bound_to:
                raise passed_on(f"the route to {dest} has its source on another interface, and is left to the kernel")

    def _port_for(self, question: Question) -> ActivePort:
        fitting = [
            port
            for port in self.active
            if question.port in (None, (port.info.device, port.info.number))
            and (question.sgid == NO_GID or question.sgid in port.info.gids)
            and (not question.slid or port.info.owns_lid(question.slid))
        ]
        if question.dgid != NO_GID and question.sgid == NO_GID and not question.slid and not question.port:
            own = [port for port in fitting if question.dgid in port.info.gids]
            fitting = own or [port for port in fitting if question.dgid[:8] == port.info.gids[0][:8]]
        if not fitting:
            raise self._no_port("no active InfiniBand port fits the source and the destination's subnet", question.sgid)
        return next((port for port in fitting if partition(question.pkey) in port.endpoints), fitting[0])

    @staticmethod
    def _endpoint_in(port: ActivePort, pkey: int) -> Endpoint:
        endpoint = port.endpoints.get(partition(pkey)) if partition(pkey) else port.default_endpoint
        if endpoint is None:
            raise _refusal(
                f"{port.info.label} is not in partition {pkey:#06x}", "check the SM's partitions.conf", PortUnfit
            )
        return endpoint

    def _no_port(self, cause: str, gid: Gid | None) -> ResolveError:
        for port in self._ports:
            if port.trouble and (gid in port.info.gids or not self.active):
                return _refusal(*port.trouble.of(port.info.label), PortUnfit)
        if not self.active:
            return _refusal("there is no InfiniBand port", "check ibstat")
        return _refusal(cause, "see acmctl status")
