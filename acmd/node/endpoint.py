"""An endpoint: one partition of an active port, with the addresses that this node has in it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from acmd.cache.counters import PortCounters
from acmd.config.hosts import Hosts
from acmd.config.options import Options
from acmd.fabric.ats import Publisher
from acmd.fabric.peers import Peers
from acmd.fabric.sa import SaClient
from acmd.host.interfaces import Network, PortInfo, QueuePair
from acmd.lookup.addresses import AddressFinder
from acmd.lookup.lifetime import Lifetime
from acmd.lookup.own import OwnAddress, OwnAddresses
from acmd.lookup.owners import Owners
from acmd.node.memory import PortMemory
from acmd.wire.address import Address
from acmd.wire.ib import partition

_MOST_ANNOUNCEMENTS = 16


class Endpoint:
    """It owns its address finder, its part in the peer protocol and its service records.

    It can give paths by GID or LID without any address, but talks to peers only once it has one.
    """

    def __init__(
        self,
        port: PortInfo,
        pkey: int,
        options: Options,
        network: Network,
        sa: SaClient,
        open_queue_pair: Callable[[], Awaitable[QueuePair]],
        memory: PortMemory,
        counters: PortCounters,
        lifetime: Lifetime,
        invalidate: Callable[[], None],
    ) -> None:
        self.info = port
        self.pkey = pkey
        self.label = f"{port.label} partition {pkey:#06x}"
        self.counters = counters.by_partition[partition(pkey)]
        self.own = OwnAddresses()
        self.peers = Peers(sa, port, pkey, options, self.own.__contains__)
        self.owners = Owners(port, pkey, options, self.own, self.peers, sa, counters)
        learned = memory.learned[pkey]
        self.finder = AddressFinder(options, network, self.owners, learned, counters.lookups, lifetime, invalidate)
        self.publisher = Publisher(sa, pkey) if options.addr_prot == "sa" else None
        self._open_queue_pair = open_queue_pair
        self._announced_lids = memory.announced_lids
        self._lifetime = lifetime
        self._started = False

    def assign(self, addresses: dict[Address, OwnAddress], hosts: Hosts) -> None:
        self.own.assign(addresses)
        self.finder.hosts = hosts.in_partition(self.pkey)
        if self.publisher:
            routable = (each for each in addresses if each.is_ip and not each.is_link_local)
            self.publisher.want((address, addresses[address].gid) for address in routable)
        if addresses and not self._started:
            self._started = True
            self._lifetime.spawn(self._meet_peers)
            if self.publisher:
                self._lifetime.spawn(self.publisher.run)

    async def _meet_peers(self) -> None:
        queue_pair = await self.peers.start(self._open_queue_pair)
        if queue_pair is None:
            return
        self._lifetime.spawn(partial(self.peers.receive, queue_pair))
        await self.peers.join(queue_pair)
        lid = self.info.lid
        if self._announced_lids.setdefault(self.pkey, lid) != lid:  # ibacm would keep the old LID for a day
            self._announced_lids[self.pkey] = lid
            for address in [each for each in self.own.addresses if not each.is_link_local][:_MOST_ANNOUNCEMENTS]:
                self.peers.announce(address)
