"""What the daemon needs of a machine. The real one and the simulated one both provide it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol, TypeAlias

from acmd.wire.address import Address
from acmd.wire.ib import GSI_QKEY, GUID, NO_GID, Gid, partition
from acmd.wire.question import local_port_text
from acmd.wire.rtnetlink import InterfaceAddress, IpRoute, LinkState, NeighbourTable, table_setting
from acmd.wire.sa import MAD_SIZE

# No host has this address (RFC 7600), so a request for it only tells the others who is asking.
DUMMY_IP = bytes([192, 0, 0, 8])


class DeviceError(Exception):
    """An adapter, or a channel on it, failed or is gone."""


class PortInfo(NamedTuple):
    """The attributes of one port, as the adapter gave them at one moment."""

    device: str
    number: int
    node_guid: int
    port_count: int
    infiniband: bool
    active: bool
    lid: int
    lmc: int
    sm_lid: int
    sm_sl: int
    gids: tuple[Gid, ...]
    pkeys: tuple[int, ...]  # the whole table, gaps included
    mtu_code: int
    rate_code: int
    subnet_timeout: int
    grh_required: bool = False
    omni_path: bool = False

    @property
    def name(self) -> str:
        """As it is typed and listed. Sentences use `label`."""
        return local_port_text(self.device, self.number)

    @property
    def label(self) -> str:
        return f"{self.device} port {self.number}"

    @property
    def usable(self) -> bool:
        return self.infiniband and self.active and bool(self.lid and self.gids and self.partitions)

    @property
    def partitions(self) -> dict[int, int]:
        """The P_Key of each partition, in table order. If the table lists both memberships, this is the full one."""
        found: dict[int, int] = {}
        for pkey in filter(partition, self.pkeys):
            found[partition(pkey)] = found.get(partition(pkey), 0) | pkey
        return found

    @property
    def sa_pkey_index(self) -> int:
        return next((self.pkeys.index(pkey) for pkey in (0xFFFF, 0x7FFF) if pkey in self.pkeys), 0)

    def gid_with_guid(self, gid: Gid) -> Gid | None:
        """The port's own GID that has the GUID of `gid`, whatever the prefix of either."""
        return next((own for own in self.gids if own[GUID] == gid[GUID]), None)

    def owns_lid(self, lid: int) -> bool:
        return 0 <= lid - self.lid < 1 << self.lmc


class EventKind(IntEnum):
    """The verbs events after which a port's paths, joins or SM may be out of date."""

    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


class PortEvent(NamedTuple):
    port: int
    kind: EventKind


class Remote(NamedTuple):
    """Where a datagram goes, or came from. If `gid` is set, the datagram has a GRH."""

    lid: int
    qpn: int
    sl: int = 0
    gid: Gid = NO_GID
    qkey: int = GSI_QKEY
    rate_code: int = 0
    traffic_class: int = 0
    flow_label: int = 0
    hop_limit: int = 0


class Packet(NamedTuple):
    data: bytes | memoryview  # A table is a view, since to copy its megabytes would hold clients up.
    sender: Remote


class Channel(Protocol):
    """Unreliable datagrams on one port and partition. Each method may raise DeviceError."""

    def send(self, data: bytes, to: Remote, reply_within_s: float = 0) -> None:
        """Send without waiting. On a umad channel, the kernel drops a reply that comes after `reply_within_s`."""

    async def receive(self) -> Packet: ...

    def close(self) -> None: ...


class QueuePair(Channel, Protocol):
    async def attach(self, mgid: Gid, mlid: int) -> None:
        """Receive this multicast group, in place of any other."""


class Device(Protocol):
    """An open adapter."""

    async def ports(self) -> list[PortInfo]: ...

    async def events(self) -> list[PortEvent]:
        """Wait for the next events. Raises DeviceError when the adapter is removed."""

    async def open_queue_pair(
        self, port: PortInfo, pkey_index: int, depth: int, packet_size: int = MAD_SIZE
    ) -> QueuePair: ...

    async def open_umad(self, port: PortInfo, *, reports: bool = False) -> Channel:
        """Open QP 1 for SA requests; the kernel reassembles tables. With `reports`, the SM's notices arrive too."""

    async def open_echo_umad(self, port: PortInfo, pkey_index: int) -> Channel:
        """Open QP 1 for requests to other nodes' connection managers. Only their replies arrive on it."""

    def close(self) -> None: ...


class Interface(NamedTuple):
    """An IPoIB interface. The prefix of `gid` may be out of date."""

    ifindex: int
    name: str
    gid: Gid
    pkey: int


class Link(NamedTuple):
    state: LinkState
    since: float  # when we learnt of that state


class Neighbour(NamedTuple):
    gid: Gid
    confirmed_at: float | None  # None for a static entry
    in_table: bool = True  # False: we took it out of a crowded table, so only a broadcast can confirm it
    overheard: bool = False  # the kernel filled an empty entry of ours with it, and has not confirmed it


# It is called when an address gains, changes or loses its GID, or is confirmed. It is given the interface's index,
# the address, the GID that it had, and the neighbour as it is now.
NeighbourCallback: TypeAlias = Callable[[int, Address, Gid | None, Neighbour | None], None]


class NotSolicited(Exception):
    """The kernel refused to send ARP or ND. That says nothing about whether the neighbour exists."""


class TableFull(NotSolicited):
    def __init__(self, kind: int) -> None:
        super().__init__(f"the kernel's neighbour table is full; raise {table_setting(kind)}")


class Network(Protocol):
    """The IP side: IPoIB interfaces, routes and the neighbour table."""

    def addresses(self) -> list[tuple[Address, Interface]]: ...

    def interface_addresses(self) -> list[InterfaceAddress]:
        """The addresses of all interfaces, IPoIB or not, with their prefixes."""

    def link(self, ifindex: int) -> Link | None:
        """Whether the interface is up and has a carrier, if that is known."""

    def ipv4_setting(self, interface: Interface, name: str) -> int:
        """The larger of net.ipv4.conf.all.NAME and the interface's own, as for arp_ignore. May raise OSError."""

    def route(self, dest: Address, source: Address | None = None, ifindex: int = 0) -> IpRoute | None:
        """The route that rdma_resolve_addr takes, for a program that is bound to this source and interface, or not."""

    def neighbour(self, ifindex: int, address: Address) -> Neighbour | None: ...

    def neighbours(self, ifindex: int) -> Iterable[tuple[Address, Neighbour]]:
        """Those that are there now. The caller may await between them."""

    async def neighbour_table(self, kind: int) -> NeighbourTable | None:
        """The table for IPV4 or IPV6, if the kernel has one."""

    async def solicit(self, ifindex: int, address: Address) -> None:
        """Have the kernel find the neighbour, or confirm it if it is known. May raise NotSolicited."""

    async def add_empty_entries(self, ifindex: int, ips: Sequence[bytes]) -> int:
        """Add an entry of ours for each IPv4 address that has none, and return how many. May raise OSError."""

    async def announce(self, ifindex: int) -> None:
        """Have the kernel broadcast a request for DUMMY_IP, which gets an entry of ours. May raise OSError."""

    async def withdraw_entries(self, ifindex: int, ips: Sequence[bytes]) -> None:
        """Delete our entries for these addresses, unless the host has taken them over. May raise OSError."""

    async def withdraw_all_entries(self) -> None:
        """The same for all entries of ours, and for those of any other acmd process."""

    async def watch(self, on_addresses: Callable[[], None], on_neighbour: NeighbourCallback) -> None:
        """Follow changes for ever. `on_addresses` is also called for links, routes and rules."""


class Host(Protocol):
    """A machine: its name, its IP side and its adapters."""

    @property
    def name(self) -> str: ...

    @property
    def network(self) -> Network: ...

    @property
    def event_fd(self) -> int | None:
        """Readable while a port event is waiting to be read."""

    def device_names(self) -> list[str]:
        """The adapters in the kernel's order, which is the one that a newly started verbs program sees."""

    async def open_device(self, name: str) -> Device: ...

    async def devices_changed(self) -> None:
        """Wait until an adapter may have come or gone."""
