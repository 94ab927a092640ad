"""One port of an adapter, through all its events. No path from before an event is served after it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable

import trio

from acmd.cache.addresses import AddressCache
from acmd.host.interfaces import Device, DeviceError, PortInfo, QueuePair
from acmd.host.logs import NOTICE
from acmd.resolve.active import ActivePort
from acmd.resolve.context import Context
from acmd.resolve.lifetime import Lifetime

log = logging.getLogger(__name__)

RETRY_S = 2.0


class Port:
    def __init__(
        self, context: Context, nursery: trio.Nursery, device: Device, info: PortInfo, on_change: Callable[[], None]
    ) -> None:
        self.context, self.device, self.info = context, device, info
        self._nursery, self._on_change = nursery, on_change
        self.active: ActivePort | None = None
        self.fault: str | None = None
        self.was_active = False
        self._lifetime = Lifetime(nursery, self._fail)
        self._subnet_size = 0
        self._preloaded = False
        # By P_Key. These outlast an event, which changes no peer's GID.
        self.learned: defaultdict[int, AddressCache] = defaultdict(AddressCache)
        self.announced_lids: dict[int, int] = {}
        self._peer_queue_pairs: dict[int, QueuePair] = {}

    @property
    def trouble(self) -> str | None:
        """Why an InfiniBand port serves nothing."""
        if self.active or not self.info.infiniband:
            return None
        return self.fault or "the port is not active; check its cable and the subnet manager with ibstat"

    def peer_queue_pair(self, pkey: int) -> QueuePair:
        if pkey not in self._peer_queue_pairs:
            index, depth = self.info.pkeys.index(pkey), self.context.options.recv_depth
            self._peer_queue_pairs[pkey] = self.device.open_queue_pair(self.info, index, depth)
        return self._peer_queue_pairs[pkey]

    def restart(self, info: PortInfo, *, reconfigured: bool = False) -> None:
        # Peers recheck us at our queue pair, so it stays when only the SM has changed. After a change of
        # LID it must not: ibacm takes note of a peer's new LID only together with a new queue pair.
        same_port = info._replace(sm_lid=0, sm_sl=0) == self.info._replace(sm_lid=0, sm_sl=0)
        self.stop(keep_queue_pairs=same_port and not reconfigured)
        if reconfigured or self.context.options.route_prot == "acm":  # those entries hold LIDs
            self.learned.clear()
        self._preloaded &= not reconfigured
        self.info, self.fault, self._lifetime = info, None, Lifetime(self._nursery, self._fail)
        if info.usable:
            self._subnet_size = max(self._subnet_size, info.lid, info.sm_lid)
            try:
                self.active = active = ActivePort(self, self._lifetime, self._subnet_size)
            except DeviceError as error:
                self._fail(error)
                return
            self.was_active = True
            log.log(NOTICE, "%s: active, at LID %d with the SM at LID %d", info.label, info.lid, info.sm_lid)
            if self.context.options.route_preload and not self._preloaded:  # an event outdates the file too
                self._preloaded = True
                active.paths.tables.preload(active.table_key(active.default_endpoint))
        elif self.trouble:
            log.log(NOTICE, "%s: %s", info.label, self.trouble)
        self._on_change()

    def stop(self, *, keep_queue_pairs: bool = False) -> None:
        self._lifetime.end()
        if self.active:
            self._subnet_size = self.active.paths.cache.highest_lid
            self.active.close()
            self.active = None
        while self._peer_queue_pairs and not keep_queue_pairs:
            self._peer_queue_pairs.popitem()[1].close()

    def _fail(self, error: DeviceError) -> None:
        log.warning("%s: %s", self.info.label, error)
        self.stop()
        self.fault, self._lifetime = str(error), Lifetime(self._nursery, self._fail)
        self._lifetime.spawn(self._retry)
        self._on_change()

    async def _retry(self) -> None:
        await trio.sleep(RETRY_S)
        if not self._lifetime.ended and self.fault:
            self.restart(self.info)
