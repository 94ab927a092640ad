"""The kernel's IPoIB addresses, routes and neighbours, kept current over rtnetlink."""

from __future__ import annotations

import errno
import logging
import math
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import trio

from acmd.base.containers import Bounded
from acmd.host.interfaces import Interface, Neighbour, NeighbourCallback
from acmd.host.net import marked_entries
from acmd.host.net.neighbours import CHANGES_PER_TURN, Key, NeighbourMirror
from acmd.host.net.rtnetlink import DATAGRAM_SIZE, Rtnetlink, RtnetlinkThread
from acmd.wire import rtnetlink
from acmd.wire.address import IPV6, Address
from acmd.wire.netlink import Message, messages
from acmd.wire.rtnetlink import InterfaceAddress, IpRoute, NeighbourChange, NeighbourState, NeighbourTable

log = logging.getLogger(__name__)

_SYSFS = Path("/sys/class/net")
_IPV4_SETTINGS = Path("/proc/sys/net/ipv4/conf")
_ARPHRD_INFINIBAND = 32
_PKEY_IN_BROADCAST = slice(8, 10)
_DISCARD_PORT = 9
_RESYNC_PAUSE_S = 0.1
_PROMPT_S = 0.25  # an event that may have been queued for longer does not tell the neighbour's age
_UNCONFIRMED_S = 10.0  # a neighbour of this age is confirmed before use, however much older it may be
_NEIGHBOUR_EVENTS = (rtnetlink.NEW_NEIGHBOUR, rtnetlink.DEL_NEIGHBOUR)
_MOST_ROUTES = 65536  # one for each port of a full subnet
# The kernel doubles this, and charges about 1 KiB for each event that waits. So it holds a whole table's events.
_EVENT_BUFFER_BYTES = 32 << 20
_SO_RCVBUFFORCE = 33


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


def _neighbour_changes(received: Iterable[Message]) -> Iterator[NeighbourChange]:
    for message in received:
        if message.kind in _NEIGHBOUR_EVENTS and (change := rtnetlink.decode_neighbour(message)):
            if change.gid and change.state is NeighbourState.NOARP:
                # On an interface with ARP off, the kernel gives every unknown neighbour the interface's own address.
                interface = _ipoib_interface(change.ifindex)
                if interface and interface.gid == change.gid:
                    change = change._replace(gid=None)
            yield change


def _seems_fresh(change: NeighbourChange) -> bool:
    return change.gid is not None and not change.static and change.age_s < _UNCONFIRMED_S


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
            self._events.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _EVENT_BUFFER_BYTES)
        self._events.bind((0, rtnetlink.GROUPS))
        self._events_empty_at = -math.inf
        self._addresses: dict[InterfaceAddress, None] = {}
        self._ipoib_addresses: list[tuple[Address, Interface]] | None = None  # None: sysfs must be read again
        self._neighbours = NeighbourMirror(self._kernel)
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
        return self._neighbours.get((ifindex, address))

    def neighbours(self, ifindex: int) -> list[tuple[Address, Neighbour]]:
        return self._neighbours.on_interface(ifindex)

    async def neighbour_table(self, kind: int) -> NeighbourTable | None:
        return await self._neighbours.table(kind)

    async def solicit(self, ifindex: int, address: Address) -> None:
        await self._neighbours.solicit((ifindex, address))

    async def add_empty_entries(self, ifindex: int, addresses: Sequence[Address]) -> int:
        return await self._kernel.run(lambda kernel: marked_entries.add_empty(kernel, ifindex, addresses))

    async def announce(self, ifindex: int) -> None:
        await self._kernel.run(lambda kernel: marked_entries.announce(kernel, ifindex))

    async def withdraw_entries(self, ifindex: int, addresses: Sequence[Address]) -> None:
        await self._kernel.run(lambda kernel: marked_entries.withdraw(kernel, [(ifindex, each) for each in addresses]))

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
        with suppress(BlockingIOError):  # what is queued is older than the dumps below
            while True:
                self._events.recv(DATAGRAM_SIZE)
        addresses = await self._kernel.ask(rtnetlink.DUMP_ADDRESSES)
        dumped_at = trio.current_time()
        neighbours = await self._kernel.ask(rtnetlink.DUMP_NEIGHBOURS)
        self._routes.clear()
        self._addresses.clear()
        self._ipoib_addresses = None
        for message in addresses:
            self._apply(message)
        await self._neighbours.replace(_neighbour_changes(neighbours), dumped_at)

    async def _follow_events(self, on_addresses: Callable[[], None]) -> None:
        queued_since = self._events_empty_at
        events = self._receive_events()
        if others := [event for event in events if event.kind not in _NEIGHBOUR_EVENTS]:
            for event in others:
                self._apply(event)
            on_addresses()
        await self._apply_neighbours(list(_neighbour_changes(events)), queued_since)

    def _receive_events(self) -> list[Message]:
        events: list[Message] = []
        now = trio.current_time()
        for _ in range(CHANGES_PER_TURN):
            try:
                datagram, (sender, _) = self._events.recvfrom(DATAGRAM_SIZE)
            except BlockingIOError:
                self._events_empty_at = now
                break
            if sender == 0:
                events += messages(datagram)
        return events

    async def _apply_neighbours(self, changes: list[NeighbourChange], queued_since: float) -> None:
        """An event gives a neighbour's age as of when it was queued, which was at some time after `queued_since`.

        If that is long ago, we may have been stalled. So the entries that seem freshly confirmed are read again.
        """
        as_of = trio.current_time()
        if as_of - queued_since <= _PROMPT_S:
            as_of = queued_since
        elif fresh := [each for each in changes if _seems_fresh(each)]:
            with suppress(OSError):  # Linux is older than 5.0
                current = await self._read_again(fresh)
                changes = [current.get((each.ifindex, each.address), each) for each in changes]
        for change in changes:
            self._neighbours.apply(change, as_of)

    async def _read_again(self, changes: list[NeighbourChange]) -> dict[Key, NeighbourChange]:
        """What the kernel has now in place of each. One that has gone is made old, until its deletion is read."""
        requests = [rtnetlink.neighbour_request(each.ifindex, each.address) for each in changes]
        replies = await self._kernel.run(lambda kernel: kernel.ask_each(requests, rtnetlink.GONE))
        found = {(each.ifindex, each.address): each for each in _neighbour_changes(replies)}
        for each in changes:
            if (each.ifindex, each.address) not in found:
                found[each.ifindex, each.address] = each._replace(age_s=_UNCONFIRMED_S)
        return found

    def _apply(self, message: Message) -> None:
        """Take in any event other than a neighbour's. Each of them may alter a route."""
        self._routes.clear()
        if message.kind in (rtnetlink.NEW_LINK, rtnetlink.DEL_LINK):
            self._ipoib_addresses = None
        elif message.kind in (rtnetlink.NEW_ADDRESS, rtnetlink.DEL_ADDRESS):
            self._ipoib_addresses = None
            if change := rtnetlink.decode_address(message):
                if change.present:
                    self._addresses[change.own] = None
                else:
                    self._addresses.pop(change.own, None)
