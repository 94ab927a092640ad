"""One port's paths: from the cache while they are young enough, and otherwise from the SA."""

from __future__ import annotations

import logging
from collections.abc import Collection

import trio

from acmd.cache.budget import Budget
from acmd.cache.freshness import RESERVE, RESERVE_SHARE, max_age_s, rechecks_per_s
from acmd.cache.keys import PathKey
from acmd.cache.paths import CachedPath, PathCache
from acmd.fabric.sa import SaClient, SaState, SaUnavailable
from acmd.host.interfaces import PortInfo
from acmd.resolve.context import Context
from acmd.resolve.errors import ResolveError
from acmd.resolve.flights import Flight, Flights, Pending
from acmd.resolve.lifetime import Lifetime
from acmd.resolve.rechecks import Rechecks
from acmd.resolve.tables import Tables
from acmd.wire.acm import Status
from acmd.wire.ib import Gid, partition
from acmd.wire.origins import Step
from acmd.wire.path import RECORD, dlid_of
from acmd.wire.question import port_text
from acmd.wire.sa import INVALID_GID, INVALID_REQUEST, NO_RECORDS, SaMad, path_query, status_text

log = logging.getLogger(__name__)

CONFIRM_WAIT_S = 0.05  # how long a hit on an old entry waits for the SA to confirm it
_PROBE_AGE_S = 300.0  # QoS can be switched on without any event
_NO_SUCH_PATH = (NO_RECORDS, INVALID_GID, INVALID_REQUEST)


class PathFinder:
    def __init__(self, context: Context, lifetime: Lifetime, port: PortInfo, sa: SaClient, subnet_size: int) -> None:
        self._context, self._port, self._sa = context, port, sa
        self._max_age_s = max_age_s(context.options.route_timeout_s)
        self.cache = PathCache()
        self.cache.highest_lid = subnet_size
        self.budget = Budget(1, rechecks_per_s(subnet_size))
        self._reserve = Budget(RESERVE, RESERVE_SHARE * self.budget.per_s)
        self.tables = Tables(context, lifetime, port, sa, self.cache)
        self._flights: Flights[PathKey] = Flights(context, lifetime, Step.PATH)
        self._errands: Flights[SaMad | str] = Flights(context, lifetime, Step.PATH)
        self._rechecks = Rechecks(
            self._flights,
            self.budget,
            self._recheck,
            self._confirmed_at,
            CONFIRM_WAIT_S,
            self._reserve,
            self.tables.refresh,
        )
        lifetime.spawn(self._rechecks.run)
        sa.on_qos_change, sa.on_port_change = self._qos_changed, lambda gid: self.forget([gid])

    def uses_qos(self, *, patient: bool) -> bool:
        """No path can be looked up, even in the cache, before it is known what its key is."""
        if self._sa.state is SaState.UNKNOWN:
            raise Pending(self._errands.join("first probe", lambda _: self._sa.known()))
        if self._sa.state is SaState.UP and (now := trio.current_time()) - self._sa.probed_at > _PROBE_AGE_S:
            probe = self._start_probe()
            if patient and now < probe.started_at + CONFIRM_WAIT_S:
                raise Pending(probe, probe.started_at + CONFIRM_WAIT_S)
        return self._sa.qos

    def get(self, key: PathKey, *, patient: bool, not_before: float) -> CachedPath:
        entry, now = self.cache.get(key), trio.current_time()
        if entry is None or entry.confirmed_at < max(not_before, now - self._max_age_s):
            if self._sa.state is SaState.SILENT:
                raise ResolveError(Status.ETIMEDOUT, Step.PATH, self._sa.silence)
            # A client that merely insists on a fresh answer says nothing about the need for a table.
            is_miss = entry is None or entry.confirmed_at < now - self._max_age_s
            self._flights.miss(key, self._look_up if is_miss else self._query, patient=patient)
        if self._sa.state is SaState.UP:
            self._rechecks.hit(key, now - entry.confirmed_at, patient=patient)
        self.cache.uses[dlid_of(entry.path)] += 1
        return entry

    async def ask(self, request: SaMad) -> SaMad:
        """Put a request to the SA, past the cache."""
        reply: SaMad = await self._errands.join(request, lambda _: self._ask(request)).outcome()
        return reply

    async def probe(self) -> bool:
        return bool(await self._start_probe().outcome())

    def _start_probe(self) -> Flight:
        return self._errands.join("probe", lambda _: self._sa.probe())

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        self.cache.forget(gids, lids)
        self._invalidated()

    def flush(self) -> None:
        self.cache.clear()
        self._invalidated()

    def _invalidated(self) -> None:
        self._flights.failures.clear()
        self._context.on_invalidation()

    def _qos_changed(self) -> None:
        if self._sa.state is SaState.UNKNOWN:
            return  # nothing has been served yet, and a preload may be under way
        self.flush()

    async def _ask(self, request: SaMad) -> SaMad:
        try:
            return await self._sa.ask(request)
        except SaUnavailable as error:
            raise ResolveError(Status.ETIMEDOUT, Step.PATH, str(error)) from None

    def path_in(self, reply: SaMad, key: PathKey) -> bytes | None:
        """None if the SA says that there is no path."""
        if reply.status in _NO_SUCH_PATH:
            return None
        path = reply.data[: RECORD.size]
        if reply.status or not key.is_answered_by(path):
            cause = status_text(reply.status) if reply.status else "a path between other ports"
            raise ResolveError(Status.ENODATA, Step.PATH, f"the SA answered with {cause}; check its log")
        return path

    def confirm(self, key: PathKey, path: bytes | None) -> None:
        if self.cache.confirm(key, path, trio.current_time()):
            log.info("%s: the path to %s has changed", self._port.label, port_text(key.dgid, key.dlid))
            self._sa.counters.changes += 1
            self._context.on_invalidation()

    async def _look_up(self, key: PathKey) -> None:
        if not await self.tables.answers(key):
            with self.tables.counting_miss(key):
                await self._query(key)

    async def _query(self, key: PathKey) -> None:
        self._context.endpoint_counters[self._port.device, self._port.number, partition(key.pkey)].path_queries += 1
        mark = self.cache.invalidations
        path = self.path_in(await self._ask(path_query(key.record)), key)
        if self.cache.in_doubt_since(mark, key, path):
            return  # whoever still waits for it asks again
        self.confirm(key, path)
        if path is None:
            cause = f"the SA has no path to {port_text(key.dgid, key.dlid)} in partition {key.pkey:#06x}"
            raise ResolveError(Status.ENODATA, Step.PATH, f"{cause}; check that the port is up and in that partition")

    def _confirmed_at(self, key: PathKey) -> float | None:
        entry = self.cache.get(key) if self._sa.state is SaState.UP else None
        return entry.confirmed_at if entry else None

    async def _recheck(self, key: PathKey) -> None:
        self._sa.counters.rechecks += 1
        self.budget.per_s = rechecks_per_s(self.cache.highest_lid)
        self._reserve.per_s = RESERVE_SHARE * self.budget.per_s
        await self._query(key)
