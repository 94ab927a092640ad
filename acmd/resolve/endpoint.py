"""An endpoint: one partition of an active port, with the addresses that this node has in it."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, NamedTuple

from acmd.fabric.ats import Publisher
from acmd.fabric.peers import Peers
from acmd.host.interfaces import DeviceError, Interface
from acmd.resolve.addresses import AddressFinder
from acmd.wire.address import Address
from acmd.wire.ib import Gid, partition

if TYPE_CHECKING:
    from acmd.resolve.active import ActivePort

log = logging.getLogger(__name__)

_MOST_ANNOUNCEMENTS = 16


class OwnAddress(NamedTuple):
    spelling: str
    gid: Gid
    interface: Interface | None  # None: it comes from the address file


class Endpoint:
    """It can give paths by GID or LID without any address, but talks to peers only once it has one."""

    def __init__(self, port: ActivePort, pkey: int) -> None:
        self.port, self.pkey = port, pkey
        self.counters = port.context.endpoint_counters[port.info.device, port.info.number, partition(pkey)]
        self.addresses: dict[Address, OwnAddress] = {}
        self.ifindexes: tuple[int, ...] = ()
        self.finder = AddressFinder(self)
        self.peers: Peers | None = None
        self.publisher: Publisher | None = None
        self._no_peers_because: str | None = None

    @property
    def label(self) -> str:
        return f"{self.port.info.label} partition {self.pkey:#06x}"

    @property
    def peer_trouble(self) -> str | None:
        if not self.addresses:
            return "this node has no address in the partition; add one to ibacm_addr.cfg"
        if self.peers is None:
            return self._no_peers_because
        return self.peers.refusal or (None if self.peers.joined.is_set() else "the multicast group is not joined yet")

    def spokesman(self, dest: Address) -> Address:
        """The address of ours that peers see a question come from."""
        alike = (own for own in self.addresses if own.kind == dest.kind and not own.is_link_local)
        return next(alike, next(iter(self.addresses)))

    def assign(self, addresses: dict[Address, OwnAddress]) -> None:
        self.addresses = addresses
        self.ifindexes = tuple({own.interface.ifindex: None for own in addresses.values() if own.interface})
        if addresses and not self.peers and not self._no_peers_because:
            self._start_peers()
        if addresses and not self.publisher and self.port.context.options.addr_prot == "sa":
            self.publisher = Publisher(self.port.sa, self.pkey)
            self.port.lifetime.spawn(self.publisher.run)
        if self.publisher:
            self.publisher.want((a, own.gid) for a, own in addresses.items() if a.is_ip and not a.is_link_local)

    def _start_peers(self) -> None:
        port = self.port
        try:
            queue_pair = port.owner.peer_queue_pair(self.pkey)
        except DeviceError as error:
            self._no_peers_because = str(error)
            log.warning("%s: the ACM multicast protocol is off: %s", self.label, error)
            return
        peers = Peers(queue_pair, port.sa, port.info, self.pkey, port.context.options, lambda a: a in self.addresses)
        self.peers = peers
        port.lifetime.spawn(peers.receive)
        port.lifetime.spawn(lambda: self._join(peers))

    async def _join(self, peers: Peers) -> None:
        await peers.join()
        owner, lid = self.port.owner, self.port.info.lid
        if owner.announced_lids.setdefault(self.pkey, lid) != lid:  # ibacm would keep the old LID for a day
            owner.announced_lids[self.pkey] = lid
            for address in [each for each in self.addresses if not each.is_link_local][:_MOST_ANNOUNCEMENTS]:
                peers.announce(address)
