"""The one verdict on this node, which `status`, `check`, `doctor`, the metrics and systemd's status line all show.

It is all that is known to be wrong without sending a packet. `check` first probes the SA, so that this knowledge is
fresh, and `doctor` adds the tests that do send packets.

A fault is critical (broken, in `doctor`) only if it is a fault of this one node, since a health checker drains the node
for it. What a change at the SM or in a shared file can do to every node at once is a warning, and so is what any user
can cause.
"""

from __future__ import annotations

import math
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Interface, IPv6Interface, ip_interface
from itertools import combinations
from typing import NamedTuple

import trio

from acmd.admin.statistics import has_just_restarted
from acmd.config.options import Options
from acmd.host.identity import board_id
from acmd.host.interfaces import Interface, Network, PortInfo
from acmd.host.net.rdma_netlink import listening_inodes
from acmd.lookup.context import Counters
from acmd.node.active import ActivePort
from acmd.node.node import Node
from acmd.node.port import Port
from acmd.wire.address import IPV4, IPV6, Address
from acmd.wire.control.diagnosis import NODE, Finding, Outcome
from acmd.wire.control.status import SPEED, Problem, Severity
from acmd.wire.ib import RATE_GBPS, partition
from acmd.wire.rtnetlink import LinkState, NeighbourTable
from acmd.wire.text import RECENT_S, Trouble

CHECK_THE_LINK = "check this port's cable and its switch port with iblinkinfo"
# Reading the neighbour table takes the kernel's RTNL lock, which the driver of a hung adapter may hold for a minute.
_LOOK_WITHIN_S = 0.25
_LOOK_LASTS_S = 60.0
CARRIER_WITHIN_S = 10.0  # After a port event, IPoIB has no carrier until it has joined its broadcast group again.
_NEARLY_FULL = 7 / 8
_PACKAGES_LIMIT = 65536  # as in conf/10-acmd.conf
_MODULES = {"verbs transport": "ib_uverbs", "path tables": "ib_umad"}  # by what a port lacks without them


def ipoib_prefixes(network: Network) -> list[tuple[IPv4Interface | IPv6Interface, Interface]]:
    """Each address of an IPoIB interface, with its prefix."""
    interfaces = {interface.ifindex: interface for _, interface in network.addresses()}
    return [
        (ip_interface((own.address.value, own.prefix)), interfaces[own.ifindex])
        for own in network.interface_addresses()
        if own.ifindex in interfaces
    ]


class Fault(NamedTuple):
    """One thing that is wrong. It is a problem to `status`, and a finding to `doctor`."""

    place: PortInfo | str  # a port, an adapter's name or NODE
    check: str
    trouble: Trouble
    is_critical: bool = False

    def as_problem(self) -> Problem:
        place = self.place if isinstance(self.place, str) else self.place.label
        trouble = self.trouble if place == NODE else self.trouble.of(place)
        return Problem(Severity.CRITICAL if self.is_critical else Severity.WARNING, str(trouble), *trouble, self.check)

    def as_finding(self) -> Finding:
        subject = self.place if isinstance(self.place, str) else self.place.name
        return Finding(subject, self.check, Outcome.BROKEN if self.is_critical else Outcome.WARNING, *self.trouble)


class Health:
    """Reads the node and the kernel, and changes nothing. `notes` says what the daemon as a whole goes without."""

    def __init__(
        self,
        node: Node,
        network: Network,
        counters: Counters,
        notes: Callable[[], Iterable[Trouble]] = lambda: (),
        netlink: socket.socket | None = None,
    ) -> None:
        self._node = node
        self._network = network
        self._counters = counters
        self._notes = notes
        self._tables = [_NeighbourWatch(network, kind) for kind in (IPV4, IPV6)]
        self.netlink = netlink  # on which the kernel is served

    async def look(self, within_s: float = _LOOK_WITHIN_S) -> None:
        """Read what the kernel gives only after a wait. Call this at start-up, and before `faults` if somebody asks."""
        with trio.move_on_after(within_s), suppress(OSError):
            for table in self._tables:
                await table.look()

    def faults(self) -> list[Fault]:
        """All that is wrong just now."""
        found = [*self._adapters(), *self._listeners()]
        for port in self._node.directory.active:
            found += _of_active_port(port, self._node.settings.options)
        found += [*self._slow_links(), *self._stranded_addresses(), *self._rails_in_one_subnet()]
        found += [Fault(NODE, "neighbours", trouble) for table in self._tables if (trouble := table.trouble)]
        found += [Fault(NODE, "settings", Trouble(text)) for text in self._node.settings.problems]
        found += [Fault(NODE, "start-up", note) for note in self._notes()]
        if trio.current_time() - self._counters.last_fault_at < RECENT_S:
            cause = f"acmd has met {self._counters.faults} internal error(s)"
            found.append(Fault(NODE, "daemon", Trouble(cause, "report the trace in its log")))
        return found

    def _adapters(self) -> Iterator[Fault]:
        node = self._node
        ports = [port for port in node.adapters.ports if port.info.infiniband]
        for name, fault in node.adapters.faults.items():
            yield Fault(name, "adapter", Trouble(fault), is_critical=True)
        if not ports and not node.starting():
            trouble = Trouble("there is no InfiniBand port", "check the adapter's driver with ibstat")
            yield Fault(NODE, "adapter", trouble, is_critical=True)
        for port in ports:
            if port.trouble and node.is_broken(port) and not has_just_restarted(port):
                yield Fault(port.info, "link", port.trouble, is_critical=True)

    def _listeners(self) -> Iterator[Fault]:
        """The kernel must offer its path queries to acmd, and to nobody else."""
        if self.netlink is None:
            return
        with suppress(OSError):
            inodes = listening_inodes()
            if os.fstat(self.netlink.fileno()).st_ino not in inodes:
                cause = "acmd's socket is not among those that get the kernel's queries"
                yield Fault(NODE, "netlink", Trouble(cause, "check that acmd.socket has ListenNetlink=rdma 4"))
            elif len(inodes) > 1:
                cause = "another program gets the kernel's queries too, and the first reply counts"
                yield Fault(NODE, "netlink", Trouble(cause, "find it among the rdma sockets in ss -f netlink -ap"))

    def _slow_links(self) -> Iterator[Fault]:
        """A link is slow if it has been faster, or if another port on the same model of adapter is.

        Other models do not count, since many nodes have slower adapters for their storage by design.
        """
        by_model: defaultdict[str | None, dict[Port, float]] = defaultdict(dict)
        for port in self._node.adapters.ports:
            if port.active and (gbps := RATE_GBPS.get(port.info.rate_code)):
                by_model[board_id(port.info.device)][port] = gbps
        for rates in by_model.values():
            fastest = max(rates.values())
            for port, gbps in rates.items():
                if gbps < fastest:
                    faster = sum(each == fastest for each in rates.values())
                    cause = f"the link runs at {gbps:g} Gb/s, and {faster} other(s) of this node at {fastest:g}"
                elif gbps < port.best_gbps:
                    cause = f"the link runs at {gbps:g} Gb/s, and has run at {port.best_gbps:g}"
                else:
                    continue
                yield Fault(port.info, SPEED, Trouble(cause, CHECK_THE_LINK))

    def _stranded_addresses(self) -> Iterator[Fault]:
        """An address shows that the site means its interface to work. Only the first cause that it cannot is given."""
        routable = {interface: address for address, interface in self._network.addresses() if not address.is_link_local}
        for port in self._node.adapters.ports:
            if not port.info.infiniband or self._node.is_broken(port) or has_just_restarted(port):
                continue
            for interface, address in routable.items():
                if not port.info.gid_with_guid(interface.gid):
                    continue
                stranded = f"though {interface.name} has the address {address}"
                if port.trouble:
                    yield Fault(port.info, "link", Trouble(f"{port.trouble.cause}, {stranded}", port.trouble.remedy))
                elif partition(interface.pkey) not in port.info.partitions:
                    cause = f"the port is not in partition {interface.pkey:#06x}, {stranded}"
                    yield Fault(port.info, "partitions", Trouble(cause, "check the SM's partitions.conf"))
                elif port.active and (trouble := self._of_interface(interface, port.active)):
                    cause = f"{trouble.cause}, though it has the address {address}"
                    yield Fault(port.info, "interface", Trouble(cause, trouble.remedy))

    def _of_interface(self, interface: Interface, port: ActivePort) -> Trouble | None:
        link = self._network.link(interface.ifindex)
        if link is None or link.state is LinkState.UP:
            return None
        if link.state is LinkState.DOWN:
            return Trouble(f"{interface.name} is down", f"ip link set {interface.name} up")
        # A trial has only just started, and looks only once.
        is_recent = trio.current_time() - max(link.since, port.started_at) < CARRIER_WITHIN_S
        if is_recent and not self._node.settings.options.on_trial:
            return None
        remedy = "see dmesg, and check that its partition has an IPoIB group whose rate and MTU suit this link"
        return Trouble(f"{interface.name} has no carrier", remedy)

    def _rails_in_one_subnet(self) -> Iterator[Fault]:
        """By default Linux answers ARP for any of its addresses on any interface, so peers get the wrong port."""
        rails = {
            (own.network, interface): own
            for own, interface in ipoib_prefixes(self._network)
            if isinstance(own, IPv4Interface) and own.network.num_addresses > 2
        }
        sharing: dict[Interface, IPv4Interface] = {}
        for one, other in combinations(rails, 2):
            if one[1] != other[1] and partition(one[1].pkey) == partition(other[1].pkey) and one[0].overlaps(other[0]):
                sharing |= {one[1]: rails[one], other[1]: rails[other]}
        with suppress(OSError):  # An interface has just gone.
            needed = {setting: None for each in sharing.items() for setting in self._settings_lacking(*each)}
            if needed:
                names = ", ".join(interface.name for interface in sharing)
                cause = f"{names} are in one IP subnet, and with these ARP settings peers get the wrong port, or none"
                yield Fault(NODE, "rails", Trouble(cause, f"sysctl -w {' '.join(needed)}"))

    def _settings_lacking(self, interface: Interface, own: IPv4Interface) -> Iterator[str]:
        def setting(name: str) -> int:
            return self._network.ipv4_setting(interface, name)

        # Both kinds of filter are right only where a rule sends each address's packets out by its own interface.
        ours = {address for address, _ in self._network.addresses()}
        hosts = (Address.of_ip(host.packed) for host in own.network.hosts())
        peer = next((host for host in hosts if host not in ours), None)
        route = self._network.route(peer, Address.of_ip(own.packed)) if peer else None
        is_routed_by_source = route is not None and route.ifindex == interface.ifindex
        if setting("arp_ignore") not in (1, 2) and not setting("arp_filter"):
            yield "net.ipv4.conf.all.arp_ignore=1"
        if setting("arp_announce") < 2:
            yield "net.ipv4.conf.all.arp_announce=2"
        if not setting("accept_local"):
            yield "net.ipv4.conf.all.accept_local=1"
        # A dot in the interface's name is written as a slash.
        own_settings = f"net.ipv4.conf.{interface.name.replace('.', '/')}"
        if setting("rp_filter") == 1 and not is_routed_by_source:
            yield f"{own_settings}.rp_filter=2"
        if setting("arp_filter") and not is_routed_by_source:
            yield from ("net.ipv4.conf.all.arp_filter=0", f"{own_settings}.arp_filter=0")
            yield "net.ipv4.conf.all.arp_ignore=1"


def _of_active_port(port: ActivePort, options: Options) -> Iterator[Fault]:
    for trouble in port.paths.troubles():
        yield Fault(port.info, "paths", trouble)
    for lacking, cause in port.channels.troubles.items():
        remedy = f"check that {_MODULES[lacking]} is loaded" if lacking in _MODULES else ""
        yield Fault(port.info, "channels", Trouble(cause, remedy))
    for endpoint in port.endpoints.values():
        if endpoint.own.addresses and endpoint.peers.refusal and not options.on_trial:
            trouble = too_slow_for_group(port.info, options) or endpoint.peers.refusal
            yield Fault(port.info, "multicast", trouble.of(f"no ACM multicast in partition {endpoint.pkey:#06x}"))


def too_slow_for_group(port: PortInfo, options: Options) -> Trouble | None:
    """The SA keeps a port out of a multicast group that is faster than its link. The link is then the likely fault."""
    own = RATE_GBPS.get(port.rate_code)
    needed = RATE_GBPS[options.min_rate_code]
    if own and own < needed:
        return Trouble(f"the link runs at only {own:g} Gb/s, and the group at {needed:g}", CHECK_THE_LINK)
    return None


def raise_limit(table: NeighbourTable, needed: int) -> str:
    """The command that gives the neighbour table ample room for so many entries."""
    enough = max(_PACKAGES_LIMIT, table.limit, 1 << (3 * needed).bit_length())
    return f"sysctl -w {table.setting.replace('thresh3', 'thresh2')}={enough // 2} {table.setting}={enough}"


def table_title(kind: int) -> str:
    return f"the {'IPv4' if kind == IPV4 else 'IPv6'} neighbour table"


class _NeighbourWatch:
    """One of the kernel's neighbour tables. It is in trouble while it is nearly full, and after it has overflowed."""

    def __init__(self, network: Network, kind: int) -> None:
        self._network = network
        self._kind = kind
        self._table: NeighbourTable | None = None
        self._full_at = -math.inf
        self._overflowed_at = -math.inf

    @property
    def trouble(self) -> Trouble | None:
        now = trio.current_time()
        if table := self._table:
            if now - self._full_at < _LOOK_LASTS_S:
                cause = f"{table_title(self._kind)} is full, with {table.entries} of {table.limit} entries"
                return Trouble(cause, raise_limit(table, table.limit))
            if now - self._overflowed_at < RECENT_S:
                cause = f"{table_title(self._kind)} has overflowed its {table.limit} entries"
                return Trouble(cause, raise_limit(table, table.limit))
        return None

    async def look(self) -> None:
        table = await self._network.neighbour_table(self._kind)
        last, self._table = self._table, table
        if table is None:
            return
        now = trio.current_time()
        if last and table.limit > last.limit:
            self._overflowed_at = -math.inf
        elif last and table.overflows > last.overflows:
            self._overflowed_at = now
        is_full = table.entries - table.permanent >= _NEARLY_FULL * table.limit
        self._full_at = now if is_full else -math.inf
