"""A port between two events. An event ends it whole, and a new one starts empty."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from acmd.cache.counters import PortCounters
from acmd.cache.keys import TableKey
from acmd.config.options import Options
from acmd.fabric.observer import Observer
from acmd.fabric.sa import SaClient, SaState, SaUnavailable
from acmd.fabric.standing import cancel_traps, subscribe_to_traps
from acmd.host.interfaces import DeviceError, Network, PortInfo
from acmd.lookup.confirmations import Confirmations
from acmd.lookup.lifetime import Lifetime
from acmd.lookup.paths import PathFinder
from acmd.lookup.trials import Trials
from acmd.node.channels import Channels
from acmd.node.endpoint import Endpoint
from acmd.node.memory import PortMemory
from acmd.wire.ib import DEFAULT_PARTITION, FULL_MEMBER


class ActivePort:
    """It owns the port's SA client, path finder and endpoints, and starts their tasks."""

    def __init__(
        self,
        info: PortInfo,
        options: Options,
        network: Network,
        channels: Channels,
        memory: PortMemory,
        counters: PortCounters,
        lifetime: Lifetime,
        observer: Observer,
        invalidate: Callable[[], None],
    ) -> None:
        self.info = info
        self.channels = channels
        self.sa = sa = SaClient(info, options, channels.for_sa, channels.umad, memory.size, counters.sa, observer)
        confirmations = Confirmations(
            info.label,
            lambda number: channels.open_for_echoes(number, sa.transport),
            memory.echo_trust,
            counters.echoes,
            lifetime,
            observer,
            enabled=options.echo_peers,
        )
        self.paths = PathFinder(
            info, options, sa, confirmations, memory.size, memory.policy, counters, lifetime, observer, invalidate
        )
        self.trials = Trials(sa, self.paths, lifetime, counters.lookups)
        self.size = memory.size
        sa.on_qos_change = self.paths.qos_changed
        sa.on_port_change = lambda gid: self.paths.forget([gid])

        self.endpoints: dict[int, Endpoint] = {}  # by partition
        for number, pkey in info.partitions.items():
            open_queue_pair = partial(channels.open_for_peers, pkey)
            self.endpoints[number] = Endpoint(
                info, pkey, options, network, sa, open_queue_pair, memory, counters, lifetime, invalidate
            )
        self.first_endpoint = next(iter(self.endpoints.values()))
        # For a question that names no partition. Any port is in the default one, but two limited members cannot talk.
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
        """Remove what the SA would otherwise keep for us."""
        with suppress(SaUnavailable, DeviceError):
            if self.channels.hears_reports and self.sa.state is SaState.UP:
                await cancel_traps(self.sa)
            for endpoint in self.endpoints.values():
                if endpoint.publisher:
                    await endpoint.publisher.withdraw()
