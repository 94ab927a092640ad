"""Finds the GID that belongs to a peer's address, for one endpoint. It sends nothing unless a client has asked.

The port that has an address is its owner. What is known of an owner comes from the first of these that has it: the
kernel's neighbour table, the hosts file, or what a peer or the SA has said. A request then goes one of three ways:

    The owner was confirmed within 10 s, or an administrator set it.   It is the answer.
    The owner is known, but is older.   It is asked by unicast, which wakes no other node. If it no longer answers,
                                        the address counts as unknown.
    The address is unknown.             The kernel is made to send ARP or ND, which any host answers. If nothing comes
                                        at once, the multicast group or the SA is asked too, and the first answer wins.

A lookup leaves its result in the kernel's table or in `learned`, and the requests that waited look there again.

librdmacm is a special case, since it blocks its program while it waits, and asks the kernel when it is refused. Where
acmd serves the kernel, librdmacm gets a neighbour of any age, as the kernel would use it, and never waits. Elsewhere it
waits only briefly for an address that the kernel could find.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from acmd.addresses.budgets import UNANSWERED_ARPS_PER_S, UNANSWERED_BURST, BroadcastBudgets
from acmd.addresses.neighbours import Neighbours, Outlet
from acmd.addresses.owners import AddressCache, BudgetExhausted, Owner, Owners
from acmd.base.tasks import Lifetime
from acmd.config.options import Options
from acmd.host.interfaces import Neighbour, Network
from acmd.host.os.askers import Process
from acmd.lookup.context import LookupCounters
from acmd.lookup.errors import PassedOn, ResolveError
from acmd.lookup.pending import PendingLookups, Wait
from acmd.lookup.terms import CONFIRMED_FOR_S, Caller, Terms, life_s
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.ib import Gid
from acmd.wire.question import Origin, Step

# Every multicast query wakes every node, so ARP or ND goes first.
ARP_HEAD_START_S = 0.15
# This is how long the kernel tries: three times, a second apart.
ARP_WAIT_S = 3.0
# librdmacm blocks its whole process while it waits, and leaves the address to the kernel once it is refused.
# This is long enough for the first multicast query to be answered too.
LIBRDMACM_WAIT_S = 0.25

# When this many peers in a row were no longer where they had answered from, as after a reboot of the cluster,
# the group is asked at once.
_MOVED_IN_A_ROW = 3


class _LookupKey(NamedTuple):
    dest: Address
    links: tuple[int, ...]  # the interfaces on which the kernel looks for it
    uid: int  # a lookup spends its asker's budget, so users do not share one


class AddressFinder:
    """Owns one endpoint's address lookups. What they learn goes into `learned`, which outlives a port event."""

    def __init__(
        self,
        options: Options,
        network: Network,
        owners: Owners,
        learned: AddressCache,
        counters: LookupCounters,
        lifetime: Lifetime,
        invalidate: Callable[[], None],
    ) -> None:
        self.learned = learned
        self.hosts: Mapping[Address, Gid] = {}
        self._owners = owners
        self._invalidate = invalidate
        self.confirmed_for_s = min(CONFIRMED_FOR_S, life_s(options.addr_timeout_s))
        self._arp_wait_s = min(ARP_WAIT_S, options.sa_timeout_s)
        self._neighbours = Neighbours(network, self.confirmed_for_s)
        self._pending: PendingLookups[_LookupKey, None] = PendingLookups(lifetime, Step.ADDRESS, counters)
        self._arp_budgets = BroadcastBudgets(UNANSWERED_BURST, UNANSWERED_ARPS_PER_S)
        self._moved_in_a_row = 0

    def known(self, dest: Address, outlet: Outlet) -> Owner | None:
        """The address's owner as far as it is known, however long ago that was confirmed."""
        listed = self.hosts.get(dest)
        if found := self._neighbours.find(dest, outlet):
            _, neighbour = found
            if neighbour.gid != listed:
                return Owner(neighbour.gid, Origin.NEIGHBOUR, neighbour.confirmed_at)
        return Owner(listed, Origin.HOSTS_FILE) if listed else self.learned.get(dest)

    def kernel_can_find(self, dest: Address, outlet: Outlet) -> bool:
        """Whether the kernel has the neighbour, or could send an ARP for an address that we do not know either."""
        if self._neighbours.find(dest, outlet):
            return True
        owner = self.known(dest, outlet)
        if owner and self._neighbours.is_recent(owner.confirmed_at, trio.current_time()):
            return False
        return bool(self._neighbours.links(dest, outlet))

    def get(self, dest: Address, outlet: Outlet, terms: Terms, now: float) -> Owner | Wait:
        owner = self.known(dest, outlet)
        if owner and self._neighbours.is_recent(owner.confirmed_at, now):
            return owner
        key = _LookupKey(dest, self._neighbours.links(dest, outlet), terms.asker.uid)
        wait = self._start_or_join(key, outlet, owner, terms)
        if not (terms.caller is Caller.LIBRDMACM and outlet.is_ipoib and key.links):
            return wait
        until = self._pending.running[key].started_at + LIBRDMACM_WAIT_S
        if now >= until:  # The lookup goes on, so a later request may still get its result.
            cause = f"{dest} has not answered ARP or ND yet, and librdmacm is not kept waiting"
            raise ResolveError(Status.ENODATA, Step.ADDRESS, cause, f"try acmctl explain {dest}")
        return wait._replace(until=until)

    def from_neighbour_table(self, dest: Address, outlet: Outlet) -> Owner:
        """The kernel would use a neighbour in its table however old it is, so such a one needs no confirmation."""
        found = self._neighbours.find(dest, outlet)
        if found is None:
            raise PassedOn(Status.ENODATA, Step.ADDRESS, f"{dest} is no neighbour yet, and is left to the kernel")
        _, neighbour = found
        return Owner(neighbour.gid, Origin.NEIGHBOUR, None if neighbour.in_table else neighbour.confirmed_at)

    def confirmed_gid(self, dest: Address) -> Gid | None:
        """Look in the hosts file and in what peers have lately said. This neither waits nor starts a lookup."""
        owner = self.known(dest, Outlet())
        return owner.gid if owner and self._neighbours.is_recent(owner.confirmed_at, trio.current_time()) else None

    def entries(self, ifindexes: tuple[int, ...]) -> Iterator[tuple[Address, Owner]]:
        """The neighbours, and then the learned addresses. The caller may await between them."""
        for ifindex in ifindexes:
            for address, neighbour in self._neighbours.on_interface(ifindex):
                yield address, Owner(neighbour.gid, Origin.NEIGHBOUR, neighbour.confirmed_at)
        yield from self.learned.copy().items()

    def forget(self, dest: Address | None) -> None:
        """Drop what was learned about one address, or about all."""
        if dest:
            self.learned.pop(dest, None)
        else:
            self.learned.clear()
        self._pending.failures.clear()
        self._invalidate()

    def neighbour_changed(self, dest: Address, found: Neighbour | None, *, lost_old_gid: bool) -> None:
        learned = self.learned.pop(dest, None)  # the kernel's news replaces what a peer once said
        served_gid = self.hosts.get(dest) or (learned.gid if learned else None)
        if lost_old_gid or (found and served_gid and found.gid != served_gid):
            self._invalidate()
        self._neighbours.changed(dest)

    def _start_or_join(self, key: _LookupKey, outlet: Outlet, owner: Owner | None, terms: Terms) -> Wait:
        """Start or join the lookup that finds the address, or that confirms its owner."""
        if isinstance(self._pending.recent_failure(key), BudgetExhausted):  # The budget may have grown since.
            del self._pending.failures[key]
        if owner is None:
            work = partial(self._look_up, key, outlet, terms.asker)
        elif found := self._neighbours.find(key.dest, outlet):
            work = partial(self._neighbours.probe, found[0], key.dest)
        else:
            work = partial(self._confirm, key, outlet, owner, terms)
        return self._pending.miss(key, work, terms)

    async def _look_up(self, key: _LookupKey, outlet: Outlet, asker: Process) -> None:
        dest, links, _ = key
        found = partial(self._neighbours.find, dest, outlet)
        by_arp = bool(links) and not found() and await self._arp_budgets.take(asker)
        with self._neighbours.cancelled_when(dest, found):
            if not found():
                owner = await (self._arp_then_ask_fabric(key, asker) if by_arp else self._owners.find(dest, asker))
                self.learned.put(dest, owner)
                return
        if by_arp:
            self._arp_budgets.refund(asker)

    async def _arp_then_ask_fabric(self, key: _LookupKey, asker: Process) -> Owner:
        """Have an ARP sent, and then ask the fabric. The caller cancels this once the kernel has the neighbour."""
        dest, links, _ = key
        try:
            for ifindex in links:
                await self._neighbours.solicit(ifindex, dest)
        except ResolveError:
            self._arp_budgets.refund(asker)
            with suppress(ResolveError):  # a peer that was never sent an ARP is not to blame
                return await self._owners.find(dest, asker)
            raise
        begun = trio.current_time()
        await trio.sleep(ARP_HEAD_START_S)
        try:
            return await self._owners.find(dest, asker)
        except ResolveError as error:
            await trio.sleep_until(begun + self._arp_wait_s)
            raise ResolveError(
                Status.ETIMEDOUT, Step.ADDRESS, f"no ARP or ND reply, and {error.trouble.cause}", error.trouble.remedy
            ) from None

    async def _confirm(self, key: _LookupKey, outlet: Outlet, old: Owner, terms: Terms) -> None:
        """Confirm what was learned or drop it. For a client that waits, go on to look for a dropped one."""
        dest = key.dest
        new = None
        if old.origin is Origin.ATS or not terms.may_wait or self._moved_in_a_row < _MOVED_IN_A_ROW:
            new = await self._owners.confirm(dest, old, terms.asker)
        if self.learned.get(dest) is not old:  # it was flushed meanwhile, or the kernel has found the neighbour
            return
        if new is None or (new.gid, new.group_path) != (old.gid, old.group_path):
            del self.learned[dest]
            self._invalidate()
        if new:
            self.learned.put(dest, new)
        elif terms.may_wait:
            await self._look_up(key, outlet, terms.asker)
        if new := self.learned.get(dest):
            self._moved_in_a_row = 0 if (new.lid, new.qpn) == (old.lid, old.qpn) else self._moved_in_a_row + 1
