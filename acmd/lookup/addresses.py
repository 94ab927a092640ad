"""One endpoint's way from a peer's address to its GID.

First a live neighbour, the hosts file and what was learned; then ARP or ND; then the multicast group or the SA.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import trio

from acmd.cache import timing
from acmd.cache.addresses import AddressCache, Owner
from acmd.cache.budget import Budget
from acmd.cache.counters import PortCounters
from acmd.config.options import Options
from acmd.fabric.ats import find_registration
from acmd.fabric.peers import PeerReply, Peers
from acmd.fabric.sa import SaClient, SaUnavailable
from acmd.host.interfaces import Network, PortInfo
from acmd.lookup.errors import ResolveError
from acmd.lookup.flights import Flights, Wait
from acmd.lookup.lifetime import Lifetime
from acmd.lookup.own import OwnAddresses
from acmd.lookup.terms import Terms
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.ib import Gid, partition
from acmd.wire.origins import Origin, Step
from acmd.wire.path import PathRecord


class AddressKey(NamedTuple):
    dest: Address
    ifindexes: tuple[int, ...]  # the interfaces whose neighbours count


class AddressFinder:
    """It owns one endpoint's address lookups and their budgets. What they learn outlives it, in `learned`."""

    def __init__(
        self,
        port: PortInfo,
        pkey: int,
        options: Options,
        network: Network,
        own: OwnAddresses,
        peers: Peers,
        sa: SaClient,
        learned: AddressCache,
        counters: PortCounters,
        lifetime: Lifetime,
        invalidate: Callable[[], None],
    ) -> None:
        self._port = port
        self._pkey = pkey
        self._options = options
        self._network = network
        self._own = own
        self._peers = peers
        self._sa = sa
        self.learned = learned
        self.hosts: Mapping[Address, Gid] = {}
        self._counters = counters.by_partition[partition(pkey)]
        self._lookups = counters.lookups
        self._invalidate = invalidate
        self._confirmed_for_s = min(timing.CONFIRMED_FOR_S, timing.life_s(options.addr_timeout_s))
        self._flights: Flights[AddressKey, None] = Flights(lifetime, Step.ADDRESS, counters.lookups)
        self._arps = Budget(timing.UNANSWERED_BURST, timing.UNANSWERED_ARPS_PER_S)
        self._multicasts = Budget(timing.UNANSWERED_BURST, timing.UNANSWERED_MULTICASTS_PER_S)
        self._watchers: defaultdict[Address, set[Callable[[], None]]] = defaultdict(set)

    @property
    def peer_trouble(self) -> str | None:
        if not self._own.addresses:
            return "this node has no address in the partition; add one to ibacm_addr.cfg"
        return self._peers.refusal or (None if self._peers.joined.is_set() else "the multicast group is not joined yet")

    def _neighbour(self, key: AddressKey) -> tuple[int, Owner] | None:
        for ifindex in key.ifindexes:
            if (found := self._network.neighbour(ifindex, key.dest)) and self._network.is_on_link(ifindex, key.dest):
                return ifindex, Owner(found.gid, Origin.NEIGHBOUR, found.confirmed_at)
        return None

    def known(self, key: AddressKey) -> Owner | None:
        """The owner, however long ago that was confirmed."""
        if neighbour := self._neighbour(key):
            return neighbour[1]
        gid = self.hosts.get(key.dest)
        return Owner(gid, Origin.HOSTS_FILE) if gid else self.learned.get(key.dest)

    def get(self, key: AddressKey, terms: Terms, now: float) -> Owner | Wait:
        owner = self.known(key)
        if owner is None:
            return self._flights.miss(key, partial(self._look_up, key, terms), terms)
        age_s = 0 if owner.confirmed_at is None else now - owner.confirmed_at
        if age_s >= self._confirmed_for_s:
            return self._flights.miss(key, partial(self._confirm, key, terms), terms)
        if age_s >= timing.CONFIRM_AHEAD_S and self._flights.has_room() and not self._flights.recent_failure(key):
            self._flights.join(key, partial(self._confirm, key, terms))
        return owner

    def young_gid(self, dest: Address, terms: Terms) -> Gid | None:
        """From the hosts file or the cache, without waiting and without starting a lookup."""
        key = AddressKey(dest, ())
        with suppress(ResolveError):
            if self.known(key) and isinstance(owner := self.get(key, terms, trio.current_time()), Owner):
                return owner.gid
        return None

    def entries(self) -> list[tuple[Address, Owner]]:
        neighbours = [each for ifindex in self._own.ifindexes for each in self._network.neighbours(ifindex)]
        return [(address, Owner(gid, Origin.NEIGHBOUR, at)) for address, (gid, at) in neighbours] + list(
            self.learned.items()
        )

    def forget(self, dest: Address | None) -> None:
        """Drop what was learned about one address, or about all."""
        if dest:
            self.learned.pop(dest, None)
        else:
            self.learned.clear()
        self._flights.failures.clear()
        self._invalidate()

    def neighbour_changed(self, ifindex: int, dest: Address, no_longer_holds: bool) -> None:
        found = self._network.neighbour(ifindex, dest)
        learned = self.learned.pop(dest, None)  # what a peer once said must not outlive the kernel's word
        stand_in = self.hosts.get(dest) or (learned and learned.gid)
        if no_longer_holds or (found and stand_in and found.gid != stand_in):
            self._invalidate()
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

    async def _look_up(self, key: AddressKey, terms: Terms) -> None:
        dest = key.dest
        begun = trio.current_time()
        if self.known(key):
            return
        links = [ifindex for ifindex in key.ifindexes if dest.is_ip and self._network.is_on_link(ifindex, dest)]
        arp = bool(links) and self._arps.take(begun) and sum(self._network.solicit(link, dest) for link in links)
        with self._until(dest, lambda: self._neighbour(key)):
            await trio.sleep(timing.ARP_HEAD_START_S if arp else 0)
            try:
                self.learned.put(dest, await self._ask_fabric(dest, terms))
                return
            except ResolveError as error:
                if not arp:
                    raise
                await trio.sleep_until(begun + min(timing.ARP_WAIT_S, self._options.sa_patience_s))
                raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, f"no ARP or ND reply, and {error.reason}") from None
        self._arps.adjust(+1)

    async def _ask_fabric(self, dest: Address, terms: Terms) -> Owner:
        if dest.is_ip and self._options.addr_prot == "sa":
            if owner := await self._ask_sa(dest, terms):
                return owner
            cause = f"the SA has no one service record for {dest}; check that the peer runs acmd with addr_prot sa"
            raise ResolveError(Status.ENODATA, Step.ADDRESS, cause)
        if self._peers.off or not self._own.addresses:
            raise ResolveError(Status.ENODATA, Step.ADDRESS, f"peers cannot be asked for {dest}: {self.peer_trouble}")
        if not self._multicasts.take(trio.current_time()):
            self._lookups.shed += 1
            cause = "too many unknown addresses are being looked up; see who asks with acmctl top"
            raise ResolveError(Status.ENODATA, Step.ADDRESS, cause)
        self._counters.address_queries += 1
        if reply := await self._peers.ask_all(self._own.source_for(dest), dest):
            self._multicasts.adjust(+1)
            return self._owner(reply)
        advice = self.peer_trouble or f"check that it is up, in partition {self._pkey:#06x}, and has that address"
        raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, f"no peer claims {dest}; {advice}")

    async def _ask_sa(self, dest: Address, terms: Terms) -> Owner | None:
        self._counters.address_queries += 1
        try:
            found = await find_registration(self._sa, dest, self._pkey, terms.asker)
        except SaUnavailable as error:
            raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, str(error)) from None
        return found and Owner(found.gid, Origin.ATS, trio.current_time())

    def _owner(self, reply: PeerReply) -> Owner:
        peer, group = reply
        port = self._port
        path = None
        if group and self._options.route_prot == "acm":
            shared = {name: value for name, value in group._asdict().items() if name in PathRecord._fields}
            path = PathRecord(peer.gid, port.gids[0], peer.lid, port.lid, reversible=True, paths=1, **shared).encode()
        return Owner(peer.gid, Origin.MULTICAST, trio.current_time(), peer.lid, peer.qpn, path)

    async def _confirm(self, key: AddressKey, terms: Terms) -> None:
        """Confirm the entry or drop it; the next request for a dropped one is a miss."""
        dest = key.dest
        if neighbour := self._neighbour(key):
            await self._probe_neighbour(neighbour[0], dest)
        elif old := self.learned.get(dest):
            new = None
            if old.origin is Origin.ATS:
                new = await self._ask_sa(dest, terms)
            elif self._own.addresses:
                reply = await self._peers.ask_one(self._own.source_for(dest), dest, old.gid, old.lid, old.qpn)
                new = reply and self._owner(reply)
            if new is None or (new.gid, new.group_path) != (old.gid, old.group_path):
                self.forget(dest)
            if new:
                self.learned.put(dest, new)

    async def _probe_neighbour(self, ifindex: int, dest: Address) -> None:
        def settled() -> bool:
            found = self._network.neighbour(ifindex, dest)
            return (
                not found
                or found.confirmed_at is None
                or trio.current_time() - found.confirmed_at < timing.CONFIRM_AHEAD_S
            )

        with self._until(dest, settled):
            if not settled():
                await trio.sleep(timing.NEIGHBOUR_PROBE_WAIT_S if self._network.solicit(ifindex, dest) else 0)
                cause = f"the kernel does not confirm neighbour {dest}; check it with ip neigh"
                raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, cause)
