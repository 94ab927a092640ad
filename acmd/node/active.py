"""An active port and its endpoints, from one port event to the next. An event ends it, with all its paths."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from acmd.addresses.ats import Publisher
from acmd.addresses.finder import AddressFinder
from acmd.addresses.owners import OwnAddress, OwnAddresses, Owners
from acmd.addresses.peers import Peers
from acmd.config.hosts import Hosts
from acmd.fabric.groups import cancel_traps, subscribe_to_traps
from acmd.fabric.sa import SaClient, SaState
from acmd.fabric.switch import Switch
from acmd.host.interfaces import DeviceError, Network, QueuePair
from acmd.lookup.context import PortContext, Tally
from acmd.lookup.errors import SaUnavailable
from acmd.node.channels import Channels
from acmd.node.memory import PortMemory
from acmd.paths.confirmations import Confirmations
from acmd.paths.finder import PathFinder
from acmd.paths.keys import TableKey
from acmd.paths.sharing import Sharing
from acmd.paths.uncached import UncachedRequests
from acmd.wire.address import Address
from acmd.wire.ib import DEFAULT_PARTITION, FULL_MEMBER, partition
from acmd.wire.text import Trouble

_MOST_ANNOUNCEMENTS = 16
NO_ACM_ON_TRIAL = Trouble(
    "acmd --doctor leaves ACM multicast alone",
    "see that the peer is up and answers ARP; in place of a name, give its IP address or GID",
)


class Endpoint:
    """One partition on one port, with its addresses, its address finder and its part in the peer protocol.

    It can give paths by GID or LID without any address, but talks to peers only once it has one.
    """

    def __init__(
        self,
        context: PortContext,
        pkey: int,
        network: Network,
        sa: SaClient,
        open_queue_pair: Callable[[], Awaitable[QueuePair]],
        memory: PortMemory,
        sharing: Sharing | None,
        uses: memoryview,
    ) -> None:
        port = context.info
        options = context.options
        counters = context.counters
        lifetime = context.lifetime
        self.info = port
        self.pkey = pkey
        self.label = f"{port.label} partition {pkey:#06x}"
        self.counters = counters.by_partition[partition(pkey)]
        self.tallies = {for_kernel: Tally(self.counters, uses, for_kernel) for for_kernel in (False, True)}
        self.own = OwnAddresses()
        self.peers = Peers(context, pkey, sa, self.own.__contains__)
        owners = Owners(context, pkey, self.own, self.peers, sa)
        learned = memory.learned[pkey]
        self.finder = AddressFinder(options, network, owners, learned, counters.lookups, lifetime, context.invalidate)
        self.publisher = Publisher(sa, pkey) if options.addr_prot == "sa" else None
        self._open_queue_pair = open_queue_pair
        self._sharing = sharing
        self._announced_lids = memory.announced_lids
        self._lifetime = lifetime
        self._started = False
        self._on_trial = options.on_trial
        if options.on_trial:
            self.peers.off = True
            self.peers.refusal = NO_ACM_ON_TRIAL

    def assign(self, addresses: dict[Address, OwnAddress], hosts: Hosts) -> None:
        self.own.assign(addresses)
        self.finder.hosts = hosts.in_partition(self.pkey)
        if self.publisher:
            routable = (each for each in addresses if each.is_ip and not each.is_link_local)
            self.publisher.want((address, addresses[address].gid) for address in routable)

    def start(self) -> None:
        """Join the partition's multicast groups and publish the addresses, if there are any. Only one call counts."""
        if self._on_trial:  # A trial answers no peer and publishes nothing.
            return
        if self.own.addresses and not self._started:
            self._started = True
            self._lifetime.spawn(self._meet_peers)
            if self._sharing:
                self._lifetime.spawn(partial(self._sharing.join, self.pkey))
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


class ActivePort:
    """Owns the port's SA client, path finder and endpoints, and starts their tasks."""

    def __init__(self, context: PortContext, network: Network, channels: Channels, memory: PortMemory) -> None:
        info = context.info
        options = context.options
        counters = context.counters
        lifetime = context.lifetime
        self.info = info
        self.started_at = trio.current_time()
        self.channels = channels
        self.sa = sa = SaClient(context, channels.for_sa, channels.umad, memory.size)
        confirmations = Confirmations(
            context, lambda number: channels.open_for_echoes(number, sa.transport), memory.echo_trust
        )
        self.switch = Switch(context, sa, memory.size)
        sharing = Sharing(context, sa, self.switch, channels.open_for_sharing)
        self.paths = PathFinder(context, sa, memory.size, self.switch, confirmations, sharing)
        self.uncached = UncachedRequests(sa, self.paths, lifetime, counters.lookups)
        self.size = memory.size
        sa.on_qos_change = self.paths.qos_changed
        sa.on_port_change = lambda gid: self.paths.forget([gid])

        self.endpoints: dict[int, Endpoint] = {}  # by partition
        shares = options.share_tables != "no" and confirmations.enabled
        for number, pkey in info.partitions.items():
            open_queue_pair = partial(channels.open_for_peers, pkey)
            self.endpoints[number] = Endpoint(
                context, pkey, network, sa, open_queue_pair, memory, sharing if shares else None, self.paths.cache.uses
            )
        self.first_endpoint = next(iter(self.endpoints.values()))
        # A lookup with no P_Key uses the default partition only from a full member: two limited ones cannot talk.
        if info.partitions.get(DEFAULT_PARTITION, 0) & FULL_MEMBER:
            self.default_endpoint = self.endpoints[DEFAULT_PARTITION]
            self.default_pkey = self.default_endpoint.pkey
        else:
            self.default_endpoint = self.first_endpoint
            self.default_pkey = self.first_endpoint.pkey if len(self.endpoints) == 1 else 0  # the SA chooses

        for channel in {*channels.for_sa.values(), channels.umad}:
            if channel:
                lifetime.spawn(partial(sa.receive, channel))
        lifetime.spawn(sa.watch)
        if channels.hears_reports:
            lifetime.spawn(partial(subscribe_to_traps, sa, partial(channels.note_trouble, "traps")))
        if options.route_preload and not memory.preloaded:
            memory.preloaded = True
            self.paths.preload(options.route_data_file, self.table_key(self.default_endpoint))

    def table_key(self, endpoint: Endpoint) -> TableKey:
        return TableKey(self.info.gids[0], self.info.lid, endpoint.pkey)

    async def take_leave(self) -> None:
        """Delete our subscriptions and ServiceRecords, which the SA would otherwise keep."""
        with suppress(SaUnavailable, DeviceError):
            if self.channels.hears_reports and self.sa.state is SaState.UP:
                await cancel_traps(self.sa)
            for endpoint in self.endpoints.values():
                if endpoint.publisher:
                    await endpoint.publisher.withdraw()
