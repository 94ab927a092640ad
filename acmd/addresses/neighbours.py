"""Looks an IP address up in the kernel's neighbour table, as rdma_resolve_addr does, and starts ARP or ND for it.

A neighbour counts only on the interface by which the route leaves, and only if that route has no gateway. The kernel
would use no other entry, so any other could lead to a different port than a program reaches with no daemon.

acmd sends no ARP or ND itself. It asks the kernel to, and then waits for the event that changes the entry.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import trio

from acmd.host.interfaces import Neighbour, Network, NotSolicited, TableFull
from acmd.lookup.errors import ResolveError
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.question import Step
from acmd.wire.rtnetlink import NextHop

# The kernel gives a probed neighbour up after three tries, a second apart.
NEIGHBOUR_PROBE_WAIT_S = 4.0
# Answers to our own ARP requests soon make room in a full table. After this long, something else is filling it.
NEIGHBOUR_ROOM_WAIT_S = 1.0
NEIGHBOUR_ROOM_POLL_S = 0.05

log = logging.getLogger(__name__)


class Outlet(NamedTuple):
    """The IPoIB interfaces by which a lookup may leave the node."""

    ifindexes: tuple[int, ...] = ()
    bound_to: Address | None = None  # the interface's address that the client gave as its source
    routed: bool = False  # the client gave none, and the kernel's routing chose the interface

    @property
    def is_ipoib(self) -> bool:
        """Whether the kernel could find the destination by itself."""
        return self.routed or self.bound_to is not None


class Neighbours:
    """One endpoint's view of the kernel's routes and neighbours. Tasks can wait here for a neighbour to change."""

    def __init__(self, network: Network, confirmed_for_s: float) -> None:
        self._network = network
        self._confirmed_for_s = confirmed_for_s
        self._watchers: defaultdict[Address, set[Callable[[], None]]] = defaultdict(set)
        self._table_is_full = False

    def _is_on_link(self, dest: Address, outlet: Outlet, ifindex: int) -> bool:
        if outlet.routed:
            route = self._network.route(dest)
        else:
            source = outlet.bound_to if outlet.bound_to and outlet.bound_to.kind == dest.kind else None
            route = self._network.route(dest, source, ifindex)
        return route is not None and route.next_hop is NextHop.ON_LINK and route.ifindex == ifindex

    def links(self, dest: Address, outlet: Outlet) -> tuple[int, ...]:
        """The interfaces on which the kernel would send ARP or ND for the address."""
        return tuple(ifindex for ifindex in outlet.ifindexes if dest.is_ip and self._is_on_link(dest, outlet, ifindex))

    def is_recent(self, confirmed_at: float | None, now: float) -> bool:
        """None stands for what an administrator has set, which needs no confirmation."""
        return confirmed_at is None or now - confirmed_at < self._confirmed_for_s

    def _is_fresh(self, neighbour: Neighbour) -> bool:
        return self.is_recent(neighbour.confirmed_at, trio.current_time())

    def _is_usable(self, neighbour: Neighbour) -> bool:
        """A neighbour that we took out of the table cannot be probed, so it counts only while it is fresh."""
        return neighbour.in_table or self._is_fresh(neighbour)

    def get(self, ifindex: int, dest: Address) -> Neighbour | None:
        found = self._network.neighbour(ifindex, dest)
        return found if found and self._is_usable(found) else None

    def find(self, dest: Address, outlet: Outlet) -> tuple[int, Neighbour] | None:
        """The neighbour and its interface. The route is checked last, since that costs the most."""
        for ifindex in outlet.ifindexes:
            if (found := self.get(ifindex, dest)) and self._is_on_link(dest, outlet, ifindex):
                return ifindex, found
        return None

    def on_interface(self, ifindex: int) -> Iterator[tuple[Address, Neighbour]]:
        return ((address, found) for address, found in self._network.neighbours(ifindex) if self._is_usable(found))

    def changed(self, dest: Address) -> None:
        for wake in self._watchers.get(dest, ()):
            wake()

    @contextmanager
    def cancelled_when(self, dest: Address, settled: Callable[[], object]) -> Iterator[None]:
        """Cancel the block as soon as `settled` is true after an event for this neighbour."""

        def wake() -> None:
            if settled():
                scope.cancel()

        with trio.CancelScope() as scope:
            self._watchers[dest].add(wake)
            try:
                yield
            finally:
                self._watchers[dest].remove(wake)
                if not self._watchers[dest]:
                    del self._watchers[dest]

    async def solicit(self, ifindex: int, dest: Address) -> None:
        """Have the kernel send ARP or ND. If its table is full, wait a little for room."""
        deadline = trio.current_time() + NEIGHBOUR_ROOM_WAIT_S
        while True:
            try:
                await self._network.solicit(ifindex, dest)
            except NotSolicited as error:
                if isinstance(error, TableFull) and trio.current_time() < deadline:
                    await trio.sleep(NEIGHBOUR_ROOM_POLL_S)
                    continue
                if isinstance(error, TableFull) and not self._table_is_full:
                    log.warning("%s", error)
                    self._table_is_full = True
                raise ResolveError(Status.ENODATA, Step.ADDRESS, str(error)) from None
            self._table_is_full = False
            return

    async def probe(self, ifindex: int, dest: Address) -> None:
        """Return once the neighbour is freshly confirmed, or gone."""

        def settled() -> bool:
            found = self.get(ifindex, dest)
            return found is None or self._is_fresh(found)

        with self.cancelled_when(dest, settled):
            if not settled():
                await self.solicit(ifindex, dest)
                await trio.sleep(NEIGHBOUR_PROBE_WAIT_S)
                cause = f"the kernel does not confirm neighbour {dest}"
                raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, cause, "check it with ip neigh")
