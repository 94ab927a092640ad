"""The owner of an address is the port that has it. Here are our own addresses, and the queries that find others'.

A name is always asked of the multicast group. So is an IP address, unless `addr_prot sa` sends it to the SA. A
multicast wakes every node, so each is charged to the asking user's budget, and an owner that is already known is
confirmed by unicast instead. `finder.py` decides when to ask, and keeps the answers.
"""

from __future__ import annotations

from typing import NamedTuple

import trio

from acmd.addresses.ats import find_registration
from acmd.addresses.budgets import UNANSWERED_BURST, UNANSWERED_MULTICASTS_PER_S, BroadcastBudgets
from acmd.addresses.peers import PeerReply, Peers
from acmd.base.containers import Bounded
from acmd.fabric.sa import SaClient
from acmd.host.interfaces import Interface
from acmd.host.os.askers import Process
from acmd.lookup.context import PortContext
from acmd.lookup.errors import ResolveError, SaUnavailable
from acmd.wire.acm import Status
from acmd.wire.address import Address
from acmd.wire.ib import Gid, partition
from acmd.wire.path import PathRecord
from acmd.wire.question import Origin, Step
from acmd.wire.text import Trouble

MAX_ADDRESSES = 65536


class Owner(NamedTuple):
    """The port that has an address, and how we know."""

    gid: Gid
    origin: Origin
    confirmed_at: float | None = None  # None if it never needs a confirmation
    lid: int = 0  # with `qpn`, where the peer's reply came from, and where a confirmation is sent
    qpn: int = 0
    group_path: bytes | None = None  # under route_prot acm, a path with the multicast group's parameters


class AddressCache(Bounded[Address, Owner]):
    def __init__(self) -> None:
        super().__init__(MAX_ADDRESSES)


class OwnAddress(NamedTuple):
    spelling: str
    gid: Gid
    interface: Interface | None  # None: it comes from the address file


def ifindexes_of(addresses: dict[Address, OwnAddress]) -> tuple[int, ...]:
    return tuple({own.interface.ifindex: None for own in addresses.values() if own.interface})


class OwnAddresses:
    """One endpoint's addresses, and the IPoIB interfaces that they are on."""

    def __init__(self) -> None:
        self.addresses: dict[Address, OwnAddress] = {}
        self.ifindexes: tuple[int, ...] = ()

    def __contains__(self, address: Address) -> bool:
        return address in self.addresses

    def assign(self, addresses: dict[Address, OwnAddress]) -> None:
        self.addresses = addresses
        self.ifindexes = ifindexes_of(addresses)

    def source_for(self, dest: Address) -> Address:
        """Choose the source address for a query to peers."""
        alike = (own for own in self.addresses if own.kind == dest.kind and not own.is_link_local)
        return next(alike, next(iter(self.addresses)))


class BudgetExhausted(ResolveError):
    """The asker's user has no budget left for broadcasts. That says nothing about the address."""


class Owners:
    """Asks the multicast group or the SA for the owner of an address. It caches nothing."""

    def __init__(self, context: PortContext, pkey: int, own: OwnAddresses, peers: Peers, sa: SaClient) -> None:
        self._port = context.info
        self._pkey = pkey
        self._options = context.options
        self._own = own
        self._peers = peers
        self._sa = sa
        self._counters = context.counters.by_partition[partition(pkey)]
        self._lookups = context.counters.lookups
        self._multicast_budgets = BroadcastBudgets(UNANSWERED_BURST, UNANSWERED_MULTICASTS_PER_S)

    @property
    def peer_trouble(self) -> Trouble | None:
        """Why the multicast group cannot be asked, if it cannot."""
        if not self._own.addresses:
            return Trouble("this node has no address in the partition", "add one to ibacm_addr.cfg")
        if self._peers.refusal or self._peers.joined.is_set():
            return self._peers.refusal
        return Trouble("the multicast group is not joined yet")

    async def find(self, dest: Address, asker: Process) -> Owner:
        if not (dest.is_ip and self._options.addr_prot == "sa"):
            return await self._ask_group(dest, asker)
        if owner := await self._ask_sa(dest, asker):
            return owner
        cause = f"the SA has no one service record for {dest}"
        raise ResolveError(Status.ENODATA, Step.ADDRESS, cause, "check that the peer runs acmd with addr_prot sa")

    async def confirm(self, dest: Address, old: Owner, asker: Process) -> Owner | None:
        """Ask where the last answer came from, which wakes no other node."""
        if old.origin is Origin.ATS:
            return await self._ask_sa(dest, asker)
        if not self._own.addresses:
            return None
        asked_at = trio.current_time()
        reply = await self._peers.ask_by_unicast(self._own.source_for(dest), dest, old.gid, old.lid, old.qpn)
        return self._owner(reply, asked_at) if reply else None

    async def _ask_group(self, dest: Address, asker: Process) -> Owner:
        if (self._peers.off or not self._own.addresses) and (trouble := self.peer_trouble):
            raise ResolveError(Status.ENODATA, Step.ADDRESS, *trouble.of(f"peers cannot be asked for {dest}"))
        source = self._own.source_for(dest)
        if not await self._multicast_budgets.take(asker):
            self._lookups.shed += 1
            cause = "this user asks for too many unknown addresses"
            raise BudgetExhausted(Status.ENODATA, Step.ADDRESS, cause, "see who asks with acmctl top")
        self._counters.address_queries += 1
        asked_at = trio.current_time()
        try:
            reply = await self._peers.ask_by_multicast(source, dest)
        except trio.Cancelled:  # ARP or ND has found the address first
            self._multicast_budgets.refund(asker)
            raise
        if reply:
            self._multicast_budgets.refund(asker)
            return self._owner(reply, asked_at)
        cause = f"no peer claims {dest}"
        if trouble := self.peer_trouble:
            raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, *trouble.of(cause))
        remedy = f"check that it is up, in partition {self._pkey:#06x}, and has that address"
        raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, cause, remedy)

    async def _ask_sa(self, dest: Address, asker: Process) -> Owner | None:
        self._counters.address_queries += 1
        try:
            found = await find_registration(self._sa, dest, self._pkey, asker)
        except SaUnavailable as error:
            raise ResolveError(Status.ETIMEDOUT, Step.ADDRESS, *error.trouble) from None
        return Owner(found.gid, Origin.ATS, trio.current_time()) if found else None

    def _owner(self, reply: PeerReply, asked_at: float) -> Owner:
        """The reply counts from the time of the query, since the daemon may have been stalled before it read it."""
        peer, group = reply
        port = self._port
        path = None
        if group and self._options.route_prot == "acm":
            shared = {name: value for name, value in group._asdict().items() if name in PathRecord._fields}
            path = PathRecord(peer.gid, port.gids[0], peer.lid, port.lid, reversible=True, paths=1, **shared).encode()
        return Owner(peer.gid, Origin.MULTICAST, asked_at, peer.lid, peer.qpn, path)
