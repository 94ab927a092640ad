"""A mirror of the kernel's IPoIB addresses and neighbours, kept current over rtnetlink."""

from __future__ import annotations

import errno
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import trio

from acmd.cache.bounded import Bounded
from acmd.host.interfaces import Interface, Neighbour
from acmd.host.rtnetlink import DATAGRAM_SIZE, Rtnetlink
from acmd.wire import rtnetlink
from acmd.wire.address import IPV4, Address
from acmd.wire.netlink import Message, messages

log = logging.getLogger(__name__)

_SYSFS = Path("/sys/class/net")
_ARPHRD_INFINIBAND = 32
_PKEY_IN_BROADCAST = slice(8, 10)
_DISCARD_PORT = 9
_EVENTS_PER_TURN = 64
_RESYNC_PAUSE_S = 0.1
_MOST_ROUTES = 16384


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


class KernelNetwork:
    def __init__(self) -> None:
        self._kernel = Rtnetlink()
        self._events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.NETLINK_ROUTE)
        self._events.bind((0, rtnetlink.GROUPS))
        self._addresses: dict[tuple[int, Address, int], None] = {}
        self._neighbours: dict[tuple[int, Address], Neighbour] = {}
        self._on_link: Bounded[tuple[int, Address], bool] = Bounded(_MOST_ROUTES)  # asking costs five cached lookups
        self._on_neighbour: Callable[[int, Address, bool], None] = lambda *_: None

    def addresses(self) -> list[tuple[Address, Interface]]:
        interfaces = {ifindex: _ipoib_interface(ifindex) for ifindex in {key[0] for key in self._addresses}}
        return [(address, found) for ifindex, address, _ in self._addresses if (found := interfaces[ifindex])]

    def source_for(self, dest: Address) -> Address | None:
        family = socket.AF_INET if dest.kind == IPV4 else socket.AF_INET6
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((socket.inet_ntop(family, dest.value), _DISCARD_PORT))  # routes, and sends nothing
            return Address(dest.kind, socket.inet_pton(family, probe.getsockname()[0].partition("%")[0]))
        return None

    def is_on_link(self, ifindex: int, dest: Address) -> bool:
        if (ifindex, dest) not in self._on_link:
            try:
                routes = self._kernel.ask(rtnetlink.route_request(ifindex, dest))
            except OSError:  # there is no route
                routes = []
            self._on_link.put((ifindex, dest), any(rtnetlink.is_direct_route(route, ifindex) for route in routes))
        return self._on_link[ifindex, dest]

    def neighbour(self, ifindex: int, address: Address) -> Neighbour | None:
        return self._neighbours.get((ifindex, address))

    def neighbours(self, ifindex: int) -> list[tuple[Address, Neighbour]]:
        return [(address, found) for (index, address), found in self._neighbours.items() if index == ifindex]

    def solicit(self, ifindex: int, address: Address) -> bool:
        request = rtnetlink.probe_request if (ifindex, address) in self._neighbours else rtnetlink.solicit_request
        try:
            self._kernel.ask(request(ifindex, address))
        except OSError as error:
            log.warning("cannot have the kernel look for neighbour %s: %s", address, error.strerror)
            return False
        return True

    async def watch(self, on_addresses: Callable[[], None], on_neighbour: Callable[[int, Address, bool], None]) -> None:
        self._on_neighbour = on_neighbour
        while True:
            try:
                self._resynchronise()
                on_addresses()
                while True:
                    await trio.lowlevel.wait_readable(self._events)
                    if self._read_events():
                        on_addresses()
            except OSError as error:
                if error.errno not in (errno.ENOBUFS, errno.EINTR):
                    raise
                log.info("address or neighbour events were lost; reading the tables again")
                await trio.sleep(_RESYNC_PAUSE_S)

    def _resynchronise(self) -> None:
        with suppress(BlockingIOError):  # what is queued is older than the dumps below
            while True:
                self._events.recv(DATAGRAM_SIZE)
        dumps = self._kernel.ask(rtnetlink.DUMP_ADDRESSES) + self._kernel.ask(rtnetlink.DUMP_NEIGHBOURS)
        known_before, self._addresses, self._neighbours = self._neighbours, {}, {}
        for message in dumps:
            self._apply(message)
        for ifindex, address in known_before:
            self._on_neighbour(ifindex, address, True)

    def _read_events(self) -> bool:
        """Returns whether links or addresses changed."""
        changed = False
        with suppress(BlockingIOError):
            for _ in range(_EVENTS_PER_TURN):
                datagram, (sender, _) = self._events.recvfrom(DATAGRAM_SIZE)
                for message in messages(datagram) if sender == 0 else ():
                    changed |= self._apply(message)
        return changed

    def _apply(self, message: Message) -> bool:
        if message.kind in (rtnetlink.NEW_NEIGHBOUR, rtnetlink.DEL_NEIGHBOUR):
            if neighbour := rtnetlink.decode_neighbour(message):
                self._apply_neighbour(neighbour)
            return False
        self._on_link.clear()
        if message.kind in (rtnetlink.NEW_ADDRESS, rtnetlink.DEL_ADDRESS) and (
            change := rtnetlink.decode_address(message)
        ):
            if change.present:
                self._addresses[change[:3]] = None
            else:
                self._addresses.pop(change[:3], None)
            return True
        return message.kind in (rtnetlink.NEW_LINK, rtnetlink.DEL_LINK)

    def _apply_neighbour(self, change: rtnetlink.NeighbourChange) -> None:
        key = change.ifindex, change.address
        old = self._neighbours.pop(key, None)
        if change.gid:
            confirmed_at = None if change.permanent else trio.current_time() - change.age_s
            self._neighbours[key] = Neighbour(change.gid, confirmed_at)
        if old or change.gid:
            self._on_neighbour(*key, old is not None and old.gid != change.gid)
