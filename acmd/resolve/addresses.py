"""One endpoint's way from a peer's address to its GID.

First a live neighbour, the hosts file and what was learned; then ARP or ND; then the multicast group or the SA.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import trio

from acmd.cache.addresses import ATS, HOSTS_FILE, MULTICAST, NEIGHBOUR, Owner
from acmd.cache.budget import Budget
from acmd.cache.freshness import RECHECK_AGE_S, max_age_s
from acmd.fabric.ats import find_registration
from acmd.fabric.peers import PeerReply
from acmd.fabric.sa import SaUnavailable
from acmd.resolve.errors import ResolveError
from acmd.resolve.flights import Flights, Pending
from acmd.resolve.paths import CONFIRM_WAIT_S
from acmd.resolve.rechecks import Rechecks
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.ib import Gid
from acmd.wire.origins import Step
from acmd.wire.path import PathRecord

if TYPE_CHECKING:
    from acmd.resolve.endpoint import Endpoint

ARP_HEAD_START_S = 0.2  # every multicast query wakes every node
_ARP_PATIENCE_S = 3.0  # the kernel's own: three tries, a second apart
_PROBE_PATIENCE_S = 4.0
# A lookup that succeeds gets its token back, so these bound only what a flood of unknown addresses can cause.
UNANSWERED_BURST, UNANSWERED_ARPS_PER_S, UNANSWERED_MULTICASTS_PER_S = 256, 4, 10
RECHECK_BURST, RECHECKS_PER_S = 64, 50  # unicast, and no load on the SA


class AddressKey(NamedTuple):
    dest: Address
    ifindexes: tuple[int, ...]  # the interfaces whose neighbours count


class AddressFinder:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, port = endpoint, endpoint.port
        self._context, self._network = port.context, port.context.host.network
        self._max_age_s = max_age_s(self._context.options.addr_timeout_s)
        self.learned = port.owner.learned[endpoint.pkey]
        self._flights: Flights[AddressKey] = Flights(self._context, port.lifetime, Step.ADDRESS)
        self._arps = Budget(UNANSWERED_BURST, UNANSWERED_ARPS_PER_S)
        self._multicasts = Budget(UNANSWERED_BURST, UNANSWERED_MULTICASTS_PER_S)
        self._watchers: defaultdict[Address, set[Callable[[], None]]] = defaultdict(set)
        direct = Budget(RECHECK_BURST, RECHECKS_PER_S)
        self._direct_rechecks = Rechecks(self._flights, direct, self._recheck, self._confirmed_at, math.inf)
        self._sa_rechecks = Rechecks(
            self._flights, port.paths.budget, self._recheck, self._confirmed_at, CONFIRM_WAIT_S
        )
        port.lifetime.spawn(self._direct_rechecks.run)
        port.lifetime.spawn(self._sa_rechecks.run)

    def _neighbour(self, key: AddressKey) -> tuple[int, Owner] | None:
        for ifindex in key.ifindexes:
            if (found := self._network.neighbour(ifindex, key.dest)) and self._network.is_on_link(ifindex, key.dest):
                return ifindex, Owner(found.gid, NEIGHBOUR, found.confirmed_at)
        return None

    def known(self, key: AddressKey) -> Owner | None:
        """The owner, however long ago that was confirmed."""
        if neighbour := self._neighbour(key):
            return neighbour[1]
        gid = self._context.settings.hosts.get(key.dest)
        return Owner(gid, HOSTS_FILE) if gid else self.learned.get(key.dest)

    def get(self, key: AddressKey, *, patient: bool) -> Owner:
        owner = self.known(key)
        if owner is None:
            self._flights.miss(key, self._look_up, patient=patient)
        if owner.confirmed_at is not None:
            age_s = trio.current_time() - owner.confirmed_at
            if age_s > self._max_age_s:
                self._flights.miss(key, self._recheck, patient=patient)
            (self._sa_rechecks if owner.origin == ATS else self._direct_rechecks).hit(key, age_s, patient=patient)
        return owner

    def young_gid(self, dest: Address) -> Gid | None:
        """From the hosts file or the cache, without waiting and without starting a lookup."""
        key = AddressKey(dest, ())
        with suppress(Pending, ResolveError):
            return self.get(key, patient=False).gid if self.known(key) else None
        return None

    def entries(self) -> list[tuple[Address, Owner]]:
        neighbours = [each for ifindex in self._endpoint.ifindexes for each in self._network.neighbours(ifindex)]
        return [(address, Owner(gid, NEIGHBOUR, at)) for address, (gid, at) in neighbours] + list(self.learned.items())

    def forget(self, dest: Address | None) -> None:
        """Drop what was learned about one address, or about all."""
        if dest:
            self.learned.pop(dest, None)
        else:
            self.learned.clear()
        self._flights.failures.clear()
        self._context.on_invalidation()

    def neighbour_changed(self, ifindex: int, dest: Address, no_longer_holds: bool) -> None:
        found = self._network.neighbour(ifindex, dest)
        learned = self.learned.pop(dest, None)  # what a peer once said must not outlive the kernel's word
        stand_in = self._context.settings.hosts.get(dest) or (learned and learned.gid)
        if no_longer_holds or (found and stand_in and found.gid != stand_in):
            self._context.on_invalidation()
        for wake in self._watchers.get(dest, ()):
            wake()

    @contextmanager
    def _until(self, dest: Address, settled: Callable[[], object]) -> Iterator[trio.CancelScope]:
        """Cut the block short once an event for this neighbour has settled the matter."""

        def wake() -> None:
            if settled():
                scope.cancel()

        with trio.CancelScope() as scope:
            self._watchers[dest].add(wake)
            try:
                yield scope
            finally:
                self._watchers[dest].remove(wake)
                if not self._watchers[dest]:
                    del self._watchers[dest]

    async def _look_up(self, key: AddressKey) -> None:
        dest, begun = key.dest, trio.current_time()
        if self.known(key):
            return
        links = [ifindex for ifindex in key.ifindexes if dest.is_ip and self._network.is_on_link(ifindex, dest)]
        arp = bool(links) and self._arps.take(begun) and sum(self._network.solicit(link, dest) for link in links)
        with self._until(dest, lambda: self._neighbour(key)):
            await trio.sleep(ARP_HEAD_START_S if arp else 0)
            try:
                self.learned.put(dest, await self._ask_fabric(dest))
                return
            except ResolveError as error:
                if not arp:
                    raise
                await trio.sleep_until(begun + min(_ARP_PATIENCE_S, self._context.options.sa_patience_s))
                raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, f"no ARP or ND reply, and {error.reason}") from None
        self._arps.adjust(+1)

    async def _ask_fabric(self, dest: Address) -> Owner:
        endpoint = self._endpoint
        if dest.is_ip and self._context.options.addr_prot == "sa":
            if owner := await self._ask_sa(dest):
                return owner
            cause = f"the SA has no one service record for {dest}; check that the peer runs acmd with addr_prot sa"
            raise ResolveError(Status.ENODATA, Step.ADDRESS, cause)
        if endpoint.peers is None or not endpoint.addresses:
            raise ResolveError(
                Status.ENODATA, Step.ADDRESS, f"peers cannot be asked for {dest}: {endpoint.peer_trouble}"
            )
        if not self._multicasts.take(trio.current_time()):
            self._context.lookups_shed += 1
            cause = "too many unknown addresses are being looked up; see who asks with acmctl top"
            raise ResolveError(Status.ENODATA, Step.ADDRESS, cause)
        endpoint.counters.address_queries += 1
        if reply := await endpoint.peers.ask_all(endpoint.spokesman(dest), dest):
            self._multicasts.adjust(+1)
            return self._owner(reply)
        advice = (
            endpoint.peer_trouble or f"check that it is up, in partition {endpoint.pkey:#06x}, and has that address"
        )
        raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, f"no peer claims {dest}; {advice}")

    async def _ask_sa(self, dest: Address) -> Owner | None:
        self._endpoint.counters.address_queries += 1
        try:
            found = await find_registration(self._endpoint.port.sa, dest, self._endpoint.pkey)
        except SaUnavailable as error:
            raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, str(error)) from None
        return found and Owner(found.gid, ATS, trio.current_time())

    def _owner(self, reply: PeerReply) -> Owner:
        (peer, group), port, path = reply, self._endpoint.port.info, None
        if group and self._context.options.route_prot == "acm":
            shared = {name: value for name, value in group._asdict().items() if name in PathRecord._fields}
            path = PathRecord(peer.gid, port.gids[0], peer.lid, port.lid, reversible=True, paths=1, **shared).encode()
        return Owner(peer.gid, MULTICAST, trio.current_time(), peer.lid, peer.qpn, path)

    def _confirmed_at(self, key: AddressKey) -> float | None:
        """Without `known`'s route lookup: this is asked of every entry that is due."""
        neighbours = (self._network.neighbour(ifindex, key.dest) for ifindex in key.ifindexes)
        found = next(filter(None, neighbours), None) or self.learned.get(key.dest)
        return found.confirmed_at if found else None

    async def _recheck(self, key: AddressKey) -> None:
        """Confirm the entry or drop it; the next request for a dropped one is a miss."""
        dest, peers = key.dest, self._endpoint.peers
        if neighbour := self._neighbour(key):
            await self._probe_neighbour(neighbour[0], dest)
        elif old := self.learned.get(dest):
            new = None
            if old.origin == ATS:
                new = await self._ask_sa(dest)
            elif peers and self._endpoint.addresses:
                reply = await peers.ask_one(self._endpoint.spokesman(dest), dest, old.gid, old.lid, old.qpn)
                new = reply and self._owner(reply)
            if new is None or (new.gid, new.group_path) != (old.gid, old.group_path):
                self.forget(dest)
            if new:
                self.learned.put(dest, new)

    async def _probe_neighbour(self, ifindex: int, dest: Address) -> None:
        def settled() -> bool:
            found = self._network.neighbour(ifindex, dest)
            return not found or found.confirmed_at is None or trio.current_time() - found.confirmed_at < RECHECK_AGE_S

        with self._until(dest, settled):
            if not settled():
                await trio.sleep(_PROBE_PATIENCE_S if self._network.solicit(ifindex, dest) else 0)
                cause = f"the kernel does not confirm neighbour {dest}; check it with ip neigh"
                raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, cause)
