"""The kernel's links, IPoIB addresses, routes and neighbours, kept current over rtnetlink.

The tables are dumped once, and then followed by their events. If events are lost, they are dumped again.

A neighbour's event gives its age as of when the event was queued, and does not say when that was. It was after we last
found the queue empty, so the age is counted from then, which can only make a neighbour seem too old. After an idle
spell that would be far too old, and the entries that seem fresh are read again instead. That is too costly for a
backlog of events, unless a lookup of ours is waiting to see a neighbour confirmed.
"""

from __future__ import annotations

import errno
import logging
import math
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import trio

from acmd.base.containers import Bounded
from acmd.host.interfaces import Interface, Link, Neighbour, NeighbourCallback
from acmd.host.net import marked_entries
from acmd.host.net.neighbours import ENTRIES_PER_TURN, Key, NeighbourMirror, read_entries
from acmd.host.net.rtnetlink import DATAGRAM_SIZE, Rtnetlink, RtnetlinkThread
from acmd.host.os.sockets import force_receive_buffer
from acmd.wire import rtnetlink
from acmd.wire.address import IP_SIZES, IPV6, Address
from acmd.wire.netlink import Message, messages
from acmd.wire.rtnetlink import InterfaceAddress, IpRoute, LinkState, NeighbourEntry, NeighbourState, NeighbourTable

log = logging.getLogger(__name__)

_SYSFS = Path("/sys/class/net")
_IPV4_SETTINGS = Path("/proc/sys/net/ipv4/conf")
_ARPHRD_INFINIBAND = 32
_PKEY_IN_BROADCAST = slice(8, 10)
_DISCARD_PORT = 9
_RESYNC_PAUSE_S = 0.1
# A lookup that needs an echo takes several turns of trio's loop. Without this pause between the batches of a backlog,
# it would wait for a batch in each of those turns.
_BACKLOG_PAUSE_S = 0.001
_PROMPT_S = 0.25  # an event that may have been queued for longer does not tell the neighbour's age
_UNCONFIRMED_S = 10.0  # a neighbour of this age is confirmed before use, however much older it may be
_SOLICITING_S = 5.0  # no lookup waits longer for the answer to its ARP or ND
_MOST_ROUTES = 65536  # one for each port of a full subnet
# The kernel doubles this, and charges about 1 KiB for each event that waits. So it holds a whole table's events.
_EVENT_BUFFER_BYTES = 32 << 20


def _pkey(folder: Path) -> int:
    try:
        return int((folder / "pkey").read_text(), 16)
    except FileNotFoundError:
        # Neither a bond nor a child made by `ip link add` has that file. The broadcast group names the partition too.
        return int.from_bytes(_link_address(folder / "broadcast")[_PKEY_IN_BROADCAST], "big")


def _link_address(file: Path) -> bytes:
    return bytes.fromhex(file.read_text().replace(":", ""))


def _ipoib_interface(ifindex: int) -> Interface | None:
    with suppress(OSError, ValueError):  # it has gone
        folder = _SYSFS / socket.if_indextoname(ifindex)
        if int((folder / "type").read_text()) == _ARPHRD_INFINIBAND:
            return Interface(ifindex, folder.name, _link_address(folder / "address")[4:], _pkey(folder))
    return None


def _checked(entry: NeighbourEntry) -> NeighbourEntry:
    """On an interface with ARP off, the kernel gives every unknown neighbour the interface's own address."""
    if entry.static and entry.gid and entry.state is NeighbourState.NOARP:
        interface = _ipoib_interface(entry.ifindex)
        if interface and interface.gid == entry.gid:
            return entry._replace(gid=None)
    return entry


def _ipv6_source(dest: Address) -> Address | None:
    """The source address that the kernel would choose for this destination."""
    with suppress(OSError), socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as probe:
        probe.connect((str(dest), _DISCARD_PORT))  # this looks the route up, and sends nothing
        return Address(IPV6, socket.inet_pton(socket.AF_INET6, probe.getsockname()[0].partition("%")[0]))
    return None


@lru_cache(maxsize=256)
def _shared(route: IpRoute | None) -> IpRoute | None:
    """Return one object for all equal routes, of which thousands of destinations have the same few."""
    return route


class KernelNetwork:
    """The real machine's `Network`. It owns the rtnetlink sockets, and what it has read from them."""

    def __init__(self) -> None:
        self._router = Rtnetlink()
        self._kernel = RtnetlinkThread()
        self._events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
        with suppress(PermissionError):  # with a small buffer, `watch` has to read the tables again more often
            force_receive_buffer(self._events, _EVENT_BUFFER_BYTES)
        self._events.bind((0, rtnetlink.GROUPS))
        self._events_empty_at = -math.inf
        self._solicited_at = -math.inf
        self._links: dict[int, Link] = {}
        self._addresses: dict[InterfaceAddress, None] = {}
        self._ipoib_addresses: list[tuple[Address, Interface]] | None = None  # None: sysfs must be read again
        self._neighbours = NeighbourMirror(self._kernel)
        self._permanent: dict[int, set[Key]] = {size: set() for size in IP_SIZES.values()}  # by the size of an address
        # Routes are cached, since asking the kernel for one costs as much as answering five hits.
        self._routes: Bounded[bytes, IpRoute | None] = Bounded(_MOST_ROUTES)

    def addresses(self) -> list[tuple[Address, Interface]]:
        if self._ipoib_addresses is None:
            interfaces = {ifindex: _ipoib_interface(ifindex) for ifindex in {own.ifindex for own in self._addresses}}
            self._ipoib_addresses = [
                (own.address, found) for own in self._addresses if (found := interfaces[own.ifindex])
            ]
        return self._ipoib_addresses

    def interface_addresses(self) -> list[InterfaceAddress]:
        return list(self._addresses)

    def link(self, ifindex: int) -> Link | None:
        return self._links.get(ifindex)

    def ipv4_setting(self, interface: Interface, name: str) -> int:
        return max(int((_IPV4_SETTINGS / folder / name).read_text()) for folder in ("all", interface.name))

    def route(self, dest: Address, source: Address | None = None, ifindex: int = 0) -> IpRoute | None:
        # The key is bytes, since a tuple of addresses would take several times the memory.
        key = b"%d %d %b%b" % (ifindex, dest.kind, dest.value, source.value if source else b"")
        if key not in self._routes:
            self._routes.put(key, _shared(self._find_route(dest, source, ifindex)))
        return self._routes[key]

    def _find_route(self, dest: Address, source: Address | None, ifindex: int) -> IpRoute | None:
        if dest.is_link_local and not ifindex:
            return None
        with suppress(OSError):  # there is no route, or one that rejects
            return rtnetlink.decode_route(self._router.ask(rtnetlink.route_request(dest, source, ifindex))[0], source)
        # For IPv6 the kernel then chooses a source and looks again, since a rule or route may need that source.
        if dest.kind == IPV6 and source is None and (chosen := _ipv6_source(dest)):
            return self._find_route(dest, chosen, ifindex)
        return None

    def neighbour(self, ifindex: int, address: Address) -> Neighbour | None:
        return self._neighbours.get((ifindex, address.value))

    def neighbours(self, ifindex: int) -> Iterable[tuple[Address, Neighbour]]:
        return self._neighbours.on_interface(ifindex)

    async def neighbour_table(self, kind: int) -> NeighbourTable | None:
        table = await self._neighbours.table(kind)
        return table._replace(permanent=len(self._permanent[IP_SIZES[kind]])) if table else None

    async def solicit(self, ifindex: int, address: Address) -> None:
        self._solicited_at = trio.current_time()
        await self._neighbours.solicit((ifindex, address.value))

    async def add_empty_entries(self, ifindex: int, ips: Sequence[bytes]) -> int:
        return await self._kernel.run(lambda kernel: marked_entries.add_empty(kernel, ifindex, ips))

    async def announce(self, ifindex: int) -> None:
        await self._kernel.run(lambda kernel: marked_entries.announce(kernel, ifindex))

    async def withdraw_entries(self, ifindex: int, ips: Sequence[bytes]) -> None:
        keys = [(ifindex, ip) for ip in ips]
        self._neighbours.drop_overheard(keys)
        await self._kernel.run(lambda kernel: marked_entries.withdraw(kernel, keys))

    async def withdraw_all_entries(self) -> None:
        await self._kernel.run(marked_entries.withdraw_all)

    async def watch(self, on_addresses: Callable[[], None], on_neighbour: NeighbourCallback) -> None:
        self._neighbours.on_change = on_neighbour
        while True:
            try:
                await self._resynchronise()
                on_addresses()
                while True:
                    await trio.lowlevel.wait_readable(self._events)
                    await self._follow_events(on_addresses)
            except OSError as error:
                if error.errno not in (errno.ENOBUFS, errno.EINTR):
                    raise
                log.info("address or neighbour events were lost; reading the tables again")
                await trio.sleep(_RESYNC_PAUSE_S)

    async def _resynchronise(self) -> None:
        while len(self._receive_events(trio.current_time())) == ENTRIES_PER_TURN:  # These are older than the dumps.
            await trio.lowlevel.checkpoint()
        links = await self._kernel.ask(rtnetlink.DUMP_LINKS)
        addresses = await self._kernel.ask(rtnetlink.DUMP_ADDRESSES)
        dumped_at = trio.current_time()
        neighbours = await self._kernel.ask(rtnetlink.DUMP_NEIGHBOURS)
        self._routes.clear()
        self._addresses.clear()
        self._ipoib_addresses = None
        self._links = {
            ifindex: self._link_in(ifindex, state) for ifindex, state in filter(None, map(rtnetlink.decode_link, links))
        }
        for message in addresses:
            self._apply(message)
        for keys in self._permanent.values():
            keys.clear()
        entries = (rtnetlink.decode_neighbour(message.encode(), dumped_at) for message in neighbours)
        await self._neighbours.replace(self._take_in(entry) for entry in entries if entry)

    async def _follow_events(self, on_addresses: Callable[[], None]) -> None:
        now = trio.current_time()
        queued_since = self._events_empty_at
        datagrams = self._receive_events(now)
        is_backlog = len(datagrams) == ENTRIES_PER_TURN
        is_awaited = now - self._solicited_at < _SOLICITING_S
        reads_again = now - queued_since > _PROMPT_S and (is_awaited or not is_backlog)
        as_of = now if reads_again else queued_since
        entries = []
        others: list[Message] = []
        for datagram in datagrams:
            if entry := rtnetlink.decode_neighbour(datagram, as_of):  # Such an event has a datagram to itself.
                entries.append(entry)
            else:
                others += [event for event in messages(datagram) if event.kind not in rtnetlink.NEIGHBOUR_KINDS]
        if len(others) >= ENTRIES_PER_TURN:  # `on_addresses` is too costly to call for each turn of such a backlog.
            await self._resynchronise()
            on_addresses()
            return
        if others:
            for event in others:
                self._apply(event)
            on_addresses()
        for entry in await self._with_true_ages(entries, now) if reads_again else entries:
            self._neighbours.apply(self._take_in(entry))
        if is_backlog:
            await trio.sleep(_BACKLOG_PAUSE_S)

    def _take_in(self, entry: NeighbourEntry) -> NeighbourEntry:
        """Keep count of the permanent entries, and return the entry as the mirror is to have it."""
        permanent = self._permanent[len(entry.ip)]
        if entry.static and entry.state is not NeighbourState.NOARP:
            permanent.add((entry.ifindex, entry.ip))
        elif permanent:
            permanent.discard((entry.ifindex, entry.ip))
        return _checked(entry)

    def _link_in(self, ifindex: int, state: LinkState) -> Link:
        known = self._links.get(ifindex)
        return known if known and known.state is state else Link(state, trio.current_time())

    def _receive_events(self, now: float) -> list[bytes]:
        datagrams = []
        try:
            for _ in range(ENTRIES_PER_TURN):
                datagrams.append(self._events.recv(DATAGRAM_SIZE))
        except BlockingIOError:
            self._events_empty_at = now
        return datagrams

    async def _with_true_ages(self, entries: list[NeighbourEntry], now: float) -> list[NeighbourEntry]:
        """Read those again that seem freshly confirmed. One that has gone is made old, until its deletion is read."""
        long_ago = now - _UNCONFIRMED_S
        fresh = {(each.ifindex, each.ip): each for each in entries if each.gid and each.confirmed_at > long_ago}
        if not fresh:
            return entries
        try:
            found = await self._kernel.run(lambda kernel: read_entries(kernel, fresh, now))
        except OSError:  # Linux is older than 5.0
            return entries
        current = {(each.ifindex, each.ip): each for each in found}
        for key in fresh.keys() - current.keys():
            current[key] = fresh[key]._replace(confirmed_at=long_ago)
        # An event that takes the GID away must stand, since it may be the deletion.
        return [current.get((each.ifindex, each.ip), each) if each.gid else each for each in entries]

    def _apply(self, message: Message) -> None:
        """Take in any event other than a neighbour's. Each of them may alter a route."""
        self._routes.clear()
        if message.kind in (rtnetlink.NEW_LINK, rtnetlink.DEL_LINK):
            self._ipoib_addresses = None
            match rtnetlink.decode_link(message):
                case ifindex, LinkState.GONE:
                    self._links.pop(ifindex, None)
                case ifindex, state:
                    self._links[ifindex] = self._link_in(ifindex, state)
        elif message.kind in (rtnetlink.NEW_ADDRESS, rtnetlink.DEL_ADDRESS):
            self._ipoib_addresses = None
            if change := rtnetlink.decode_address(message):
                if change.present:
                    self._addresses[change.own] = None
                else:
                    self._addresses.pop(change.own, None)
