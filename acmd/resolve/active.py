"""A port between two events: its SA client, paths and endpoints. An event ends it whole, and a new one starts empty."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from acmd.cache.keys import TableKey
from acmd.fabric.sa import SaClient, SaState, SaUnavailable
from acmd.fabric.standing import cancel_traps, subscribe_to_traps
from acmd.host.interfaces import Channel, DeviceError
from acmd.resolve.endpoint import Endpoint
from acmd.resolve.lifetime import Lifetime
from acmd.resolve.paths import PathFinder
from acmd.wire.ib import DEFAULT_PARTITION, EXACTLY, FULL_MEMBER, Gid
from acmd.wire.path import PathRecord

if TYPE_CHECKING:
    from acmd.resolve.port import Port

log = logging.getLogger(__name__)

_SA_RECEIVE_DEPTH = 128
# After a failover all ports look for the SA: at this rate between them, and within this time.
_PROBES_PER_S, _LONGEST_STAGGER_S = 2000, 5.0


class ActivePort:
    def __init__(self, owner: Port, lifetime: Lifetime, subnet_size: int) -> None:
        self.owner, self.lifetime, self.context, self.info = owner, lifetime, owner.context, owner.info
        self.troubles: dict[str, str] = {}
        self._open_channels: list[Channel] = []
        info, options, device = self.info, self.context.options, owner.device

        reports = umad = queue_pair = None
        if options.subscribe_traps:
            reports = self._open("traps", partial(device.open_umad, info, reports=True))
        umad = reports or self._open("path tables", partial(device.open_umad, info))
        if options.sa_transport != "umad":
            depth = max(_SA_RECEIVE_DEPTH, 2 * options.sa_depth)
            queue_pair = self._open("verbs transport", partial(device.open_queue_pair, info, info.sa_pkey_index, depth))
        offered = {"verbs": queue_pair, "umad": umad}
        channels = {name: each for name, each in offered.items() if each and options.sa_transport in ("auto", name)}
        if not channels:
            self.close()
            raise DeviceError("no way to reach the SA: " + "; ".join(self.troubles.values()))

        self.sa = SaClient(info, options, channels, umad, self.context.sa_counters[info.device, info.number])
        self.paths = PathFinder(self.context, lifetime, info, self.sa, subnet_size)
        self.endpoints = {number: Endpoint(self, pkey) for number, pkey in info.partitions.items()}
        self.first_endpoint = next(iter(self.endpoints.values()))
        full_default = self.info.partitions.get(DEFAULT_PARTITION, 0) & FULL_MEMBER
        self.default_endpoint = self.endpoints[DEFAULT_PARTITION] if full_default else self.first_endpoint

        for channel in self._open_channels:
            lifetime.spawn(partial(self.sa.receive, channel))
        lifetime.spawn(partial(self.sa.watch, min(_LONGEST_STAGGER_S, subnet_size / _PROBES_PER_S)))
        self._subscribed = reports is not None
        if self._subscribed:
            lifetime.spawn(partial(subscribe_to_traps, self.sa, partial(self._note_trouble, "traps")))

    def _note_trouble(self, lacking: str, cause: object) -> None:
        self.troubles[lacking] = f"no {lacking}: {cause}"
        log.info("%s: %s", self.info.label, self.troubles[lacking])

    def _open(self, purpose: str, open_channel: Callable[[], Channel]) -> Channel | None:
        try:
            self._open_channels.append(open_channel())
        except DeviceError as error:
            self._note_trouble(purpose, error)
            return None
        return self._open_channels[-1]

    def table_key(self, endpoint: Endpoint) -> TableKey:
        return TableKey(self.info.gids[0], self.info.lid, endpoint.pkey)

    def loopback_path(self, sgid: Gid, dgid: Gid, slid: int, dlid: int, pkey: int, *, as_sa: bool) -> bytes:
        """ibacm builds the path to an own address without selectors, and asks the SA for that to an own GID."""
        selector = EXACTLY * as_sa
        mtu, rate = selector | self.info.mtu_code, selector | self.info.rate_code
        return PathRecord(dgid, sgid, dlid, slid, pkey, 0, mtu, rate, selector, reversible=True).encode()

    async def take_leave(self) -> None:
        """Remove what the SA would otherwise keep for us."""
        with suppress(SaUnavailable, DeviceError):
            if self._subscribed and self.sa.state is SaState.UP:
                await cancel_traps(self.sa)
            for endpoint in self.endpoints.values():
                if endpoint.publisher:
                    await endpoint.publisher.withdraw()

    def close(self) -> None:
        self.lifetime.end()
        for channel in self._open_channels:
            channel.close()
