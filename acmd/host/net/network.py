"""The kernel's IPoIB addresses, routes and neighbours, kept current over rtnetlink."""

from __future__ import annotations

import errno
import logging
import math
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import trio

from acmd.base.containers import Bounded
from acmd.host.interfaces import Interface, Neighbour
from acmd.host.net.neighbours import NeighbourMirror
from acmd.host.net.rtnetlink import DATAGRAM_SIZE, Rtnetlink, RtnetlinkThread
from acmd.wire import rtnetlink
from acmd.wire.address import IPV6, Address
from acmd.wire.netlink import Message, messages
from acmd.wire.rtnetlink import InterfaceAddress, IpRoute, NeighbourChange, NeighbourState, NeighbourTable

log = logging.getLogger(__name__)

_SYSFS = Path("/sys/class/net")
_ARPHRD_INFINIBAND = 32
_PKEY_IN_BROADCAST = slice(8, 10)
_DISCARD_PORT = 9
_EVENTS_PER_TURN = 64
_RESYNC_PAUSE_S = 0.1
_PROMPT_S = 0.25  # if an event may have been queued for longer, the kernel is asked for the entry again
_NEIGHBOUR_EVENTS = (rtnetlink.NEW_NEIGHBOUR, rtnetlink.DEL_NEIGHBOUR)
_MOST_ROUTES = 65536  # one for each port of a full subnet
_EVENT_BUFFER_BYTES = 2 << 20  # a launch makes thousands of neighbour events at once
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


def _neighbour_change(message: Message) -> NeighbourChange | None:
    change = rtnetlink.decode_neighbour(message)
    if change and change.gid and change.state is NeighbourState.NOARP:
        # On an interface with ARP off, the kernel gives every unknown neighbour the interface's own address.
        interface = _ipoib_interface(change.ifindex)
        if interface and interface.gid == change.gid:
            return change._replace(gid=None)
    return change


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

    async def watch(self, on_addresses: Callable[[], None], on_neighbour: Callable[[int, Address, bool], None]) -> None:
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
        neighbours = await self._kernel.ask(rtnetlink.DUMP_NEIGHBOURS)
        self._routes.clear()
        self._addresses.clear()
        self._ipoib_addresses = None
        for message in addresses:
            self._apply(message)
        self._neighbours.replace([change for message in neighbours if (change := _neighbour_change(message))])

    async def _follow_events(self, on_addresses: Callable[[], None]) -> None:
        queued_since = self._events_empty_at
        events = self._receive_events()
        if others := [event for event in events if event.kind not in _NEIGHBOUR_EVENTS]:
            for event in others:
                self._apply(event)
            on_addresses()
        for event in events:
            if event.kind in _NEIGHBOUR_EVENTS and (change := _neighbour_change(event)):
                self._neighbours.apply(await self._with_true_age(change, queued_since))

    def _receive_events(self) -> list[Message]:
        events: list[Message] = []
        for _ in range(_EVENTS_PER_TURN):
            now = trio.current_time()
            try:
                datagram, (sender, _) = self._events.recvfrom(DATAGRAM_SIZE)
            except BlockingIOError:
                self._events_empty_at = now
                break
            if sender == 0:
                events += messages(datagram)
        return events

    async def _with_true_age(self, change: NeighbourChange, queued_since: float) -> NeighbourChange:
        """Correct the neighbour's age: an event has it as of when it was queued, and we may have been stalled."""
        queued_s = trio.current_time() - queued_since
        if change.gid and queued_s > _PROMPT_S:
            with suppress(OSError):  # it has gone, or Linux is older than 5.0
                (reply,) = await self._kernel.ask(rtnetlink.neighbour_request(change.ifindex, change.address))
                return _neighbour_change(reply) or change
            return change
        return change._replace(age_s=change.age_s + queued_s)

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
