"""Assigns this node's addresses to its endpoints, and chooses the endpoint from which a lookup starts.

An endpoint is one port in one partition. It has the addresses of its IPoIB interfaces, and those that the address file
gives it. Where the file and a live interface disagree, the interface counts.

The first of these that a question has chooses its endpoint:

1. A source address. The endpoint that has it is used.
2. A destination IP address, and no port. The kernel's route to it decides, as it would in rdma_resolve_addr.
3. A port, SGID or SLID, or nothing at all. Each active port that fits is a candidate. If the question leaves the port
   open, those in the destination's subnet are tried in turn, since two fabrics may share a subnet prefix.

A P_Key in the question then chooses among that port's partitions.

Some ports show the prefix fe80:: although the SM has given them another, so that prefix matches any.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from acmd.addresses.neighbours import Outlet
from acmd.addresses.owners import OwnAddress, ifindexes_of
from acmd.base.containers import Bounded
from acmd.config.addresses import Assignment
from acmd.config.settings import Settings
from acmd.host.interfaces import Host, Interface, PortInfo
from acmd.lookup.errors import PortUnfit, ResolveError, passed_on
from acmd.node.active import ActivePort, Endpoint
from acmd.node.port import Port
from acmd.wire.acm import Status
from acmd.wire.address import NAME, Address
from acmd.wire.ib import LINK_LOCAL_PREFIX, NO_GID, PREFIX, Gid, names_port, partition
from acmd.wire.question import Question, Step
from acmd.wire.rtnetlink import IpRoute, NextHop

_MOST_NAMED_SOURCES = 1024  # A port that shows fe80:: can be named under any prefix.


class Source(NamedTuple):
    """The local end of a lookup."""

    port: ActivePort
    endpoint: Endpoint
    gid: Gid
    pkey: int  # for the path query; 0 lets the SA choose the partition
    outlet: Outlet
    address: Address | None = None


def _refusal(cause: str, remedy: str, kind: type[ResolveError] = ResolveError) -> ResolveError:
    return kind(Status.ESRCADDR, Step.ENDPOINT, cause, remedy)


def _default_assignments(host_name: str, ports: list[Port]) -> Iterator[Assignment]:
    """The names that `ib_acme -A` would write, which peers expect when there is no address file.

    The host's own name goes to the first port that is active, or that is only restarting after an event.
    """
    named = [(host_name, port) for port in ports if port.active or (port.info.usable and not port.fault)][:1]
    for name, port in named + [(f"{host_name}-{n}", port) for n, port in enumerate(ports, 1)]:
        address = Address(NAME, name.encode().lower()[:63])
        yield Assignment(address, name[:63], port.info.device.lower(), port.info.number, None)


def _may_be_equal(asked: Gid, own: Gid) -> bool:
    """Whether two GIDs may name one port. Some ports show fe80:: although the SM has given them another prefix."""
    return names_port(asked, own) or names_port(own, asked)


def _own_gid(port: PortInfo, asked: Gid) -> Gid | None:
    return next((own for own in port.gids if _may_be_equal(asked, own)), None)


def _ports_toward(dgid: Gid, ports: list[ActivePort]) -> list[ActivePort]:
    """The ports that may be in the subnet of `dgid`, with those that show its prefix first."""
    if own := [port for port in ports if _own_gid(port.info, dgid)]:
        return own
    prefixes = {port: port.info.gids[0][PREFIX] for port in ports}
    same = [port for port in ports if prefixes[port] == dgid[PREFIX]]
    return same + [port for port in ports if port not in same and LINK_LOCAL_PREFIX in (prefixes[port], dgid[PREFIX])]


class Directory:
    """A snapshot of which endpoint has which address. Any change of ports, addresses or settings makes a new one.

    Making one changes nothing else. `own_addresses` is for the node to hand to each endpoint.
    """

    def __init__(
        self, host: Host, settings: Settings, ports: list[Port], interfaces: list[tuple[Address, Interface]]
    ) -> None:
        self._network = host.network
        self._ports = ports
        self._interfaces = dict(interfaces)
        self.active = [port.active for port in ports if port.active]
        self.by_ifindex: dict[int, Endpoint] = {}
        self._owners: dict[Address, list[Source]] = {}
        self._by_route: dict[int, Source] = {}  # by interface index; the route supplies the address
        self._routed: dict[IpRoute, Source] = {}
        self._named: Bounded[tuple[object, ...], list[Source]] = Bounded(_MOST_NAMED_SOURCES)

        owned: defaultdict[Endpoint, dict[Address, OwnAddress]] = defaultdict(dict)
        lines = _default_assignments(host.name, ports) if settings.assignments is None else settings.assignments
        for line in lines:
            if endpoint := self._endpoint_for(line):
                owned[endpoint].setdefault(line.address, OwnAddress(line.spelling, endpoint.info.gids[0], None))
        for address, interface in interfaces:
            if endpoint := self._endpoint_of(interface):
                self.by_ifindex[interface.ifindex] = endpoint
                gid = endpoint.info.gid_with_guid(interface.gid) or interface.gid
                owned[endpoint][address] = OwnAddress(str(address), gid, interface)

        self.own_addresses: dict[Endpoint, dict[Address, OwnAddress]] = {}
        for port in self.active:
            for endpoint in port.endpoints.values():
                addresses = self.own_addresses[endpoint] = owned[endpoint]
                outlet = Outlet(ifindexes_of(addresses))
                for address, own in addresses.items():
                    self._add_source(Source(port, endpoint, own.gid, endpoint.pkey, outlet, address), address, own)

    def _add_source(self, source: Source, address: Address, own: OwnAddress) -> None:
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
        """Only the GUID counts: IPoIB takes on a new subnet prefix without announcing it over rtnetlink."""
        port = next((port for port in self.active if port.info.gid_with_guid(interface.gid)), None)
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
            gid = interface.gid if (interface := self._interfaces.get(address)) else NO_GID
            raise self._no_port(f"{address} is not the address of an active InfiniBand port", gid)
        if len(owners) > 1 and address.is_ip:  # an interface and its children share their link-local address
            raise _refusal(f"{address} is on several ports or partitions", "use an address that is on one")
        return owners[0]

    def select(self, question: Question) -> Source:
        return self.sources(question)[0]

    def sources(self, question: Question) -> list[Source]:
        """The sources to try, best first. There are several only if the question leaves the port open."""
        if question.sgid == NO_GID or question.source or question.dest:
            return self._find_sources(question)
        # The kernel names the same local GID and partition in request after request, so the result is kept.
        key = question.port, question.sgid, question.slid, question.pkey
        if key not in self._named:
            self._named.put(key, self._find_sources(question))
        return self._named[key]

    def _find_sources(self, question: Question) -> list[Source]:
        if question.source:
            source = self.owner(question.source)
        elif question.dest and question.dest.is_ip and not question.port:
            source = self._route_to(question.dest)
        else:
            return [self._source_on(port, question) for port in self._ports_for(question)]
        if question.pkey and (endpoint := self._endpoint_in(source.port, question.pkey)) is not source.endpoint:
            source = Source(source.port, endpoint, source.gid, endpoint.pkey, Outlet(endpoint.own.ifindexes))
        return [source]

    def _source_on(self, port: ActivePort, question: Question) -> Source:
        endpoint = self._endpoint_in(port, question.pkey)
        gid = port.info.gids[0] if question.sgid == NO_GID else question.sgid
        pkey = endpoint.pkey if partition(question.pkey) or question.dest else port.default_pkey
        return Source(port, endpoint, gid, pkey, Outlet(endpoint.own.ifindexes))

    def _route_to(self, dest: Address) -> Source:
        """As in the kernel, the route's interface decides the port, even if its source address is on another."""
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
        """Leave a request of librdmacm's to the kernel if its source address could mean either of two ports.

        The request does not say whether the program bound that address or a route chose it. Where a route leaves
        by one interface with the address of another, the two cases use different ports.
        """
        if source.outlet.bound_to and dest.is_ip:
            route = self._network.route(dest)
            elsewhere = route and route.next_hop is not NextHop.LOCAL and route.ifindex not in source.outlet.ifindexes
            if route and elsewhere and route.source == source.outlet.bound_to:
                raise passed_on(f"the route to {dest} has its source on another interface, and is left to the kernel")

    def _ports_for(self, question: Question) -> list[ActivePort]:
        fitting = [
            port
            for port in self.active
            if question.port in (None, (port.info.device, port.info.number))
            and (question.sgid == NO_GID or _own_gid(port.info, question.sgid))
            and (not question.slid or port.info.owns_lid(question.slid))
        ]
        if question.dgid != NO_GID and question.sgid == NO_GID and not question.slid and not question.port:
            fitting = _ports_toward(question.dgid, fitting)
        if not fitting:
            raise self._no_port("no active InfiniBand port fits the source and the destination's subnet", question.sgid)
        if partition(question.pkey):
            fitting = [port for port in fitting if partition(question.pkey) in port.endpoints] or fitting[:1]
        # In another subnet the same LID is another node, so a LID alone is looked for on one port only.
        return fitting if question.dest or question.dgid != NO_GID else fitting[:1]

    @staticmethod
    def _endpoint_in(port: ActivePort, pkey: int) -> Endpoint:
        endpoint = port.endpoints.get(partition(pkey)) if partition(pkey) else port.default_endpoint
        if endpoint is None:
            raise _refusal(
                f"{port.info.label} is not in partition {pkey:#06x}", "check the SM's partitions.conf", PortUnfit
            )
        return endpoint

    def _no_port(self, cause: str, gid: Gid) -> ResolveError:
        for port in self._ports:
            if port.trouble and (port.info.gid_with_guid(gid) or not self.active):
                return _refusal(*port.trouble.of(port.info.label), PortUnfit)
        if not self.active:
            return _refusal("there is no InfiniBand port", "check ibstat")
        return _refusal(cause, "see acmctl status")
