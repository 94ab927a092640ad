"""Fetching a port's whole table of paths, when that is cheaper for the SA than single queries."""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from operator import countOf

import trio

from acmd.cache.freshness import rechecks_per_s, table_cost
from acmd.cache.keys import PathKey, TableKey
from acmd.cache.paths import PathCache
from acmd.cache.table import Table
from acmd.cache.trigger import TableTrigger, table_threshold
from acmd.config.lines import Problems
from acmd.config.routes import read_routes
from acmd.fabric.sa import SaClient
from acmd.host.interfaces import PortInfo
from acmd.resolve.context import Context
from acmd.resolve.flights import Flight, Flights
from acmd.resolve.lifetime import Lifetime
from acmd.wire.ib import NO_GID
from acmd.wire.origins import Step
from acmd.wire.path import RECORD, PathRecord
from acmd.wire.sa import Method, path_query

log = logging.getLogger(__name__)

WAIT_S = 0.2  # the longest that a miss waits for a table
_PATHS_PER_TURN = 512


class Tables:
    def __init__(self, context: Context, lifetime: Lifetime, port: PortInfo, sa: SaClient, cache: PathCache) -> None:
        self._context, self._port, self._sa, self._cache = context, port, sa, cache
        self._flights: Flights[TableKey] = Flights(context, lifetime, Step.PATH)
        self._triggers: defaultdict[TableKey, TableTrigger] = defaultdict(TableTrigger)
        self._next_refresh_at = -math.inf
        self._singles_in_flight: Counter[TableKey] = Counter()
        self._held: defaultdict[TableKey, trio.lowlevel.ParkingLot] = defaultdict(trio.lowlevel.ParkingLot)

    def _table_for(self, key: PathKey) -> TableKey | None:
        """Tables hold paths between base LIDs only."""
        further_lid = key.slid != self._port.lid or (key.dgid == NO_GID and key.dlid % (1 << self._port.lmc))
        return None if further_lid else key.table

    def _may_fetch(self, name: TableKey) -> bool:
        allowed = self._triggers[name].allowed(trio.current_time())
        return allowed and self._sa.umad is not None and self._sa.window.prompt and name not in self._flights.running

    def _misses_short(self, name: TableKey) -> int:
        return table_threshold(self._cache.highest_lid) - self._triggers[name].recent_misses(trio.current_time())

    async def answers(self, key: PathKey) -> bool:
        """Wait for a table that is loading, or that the queries in flight are about to call for."""
        if (name := self._table_for(key)) is None:
            return False
        before, give_up_at = self._cache.tables.get(name), trio.current_time() + WAIT_S
        with trio.move_on_at(give_up_at):
            while self._may_fetch(name) and self._singles_in_flight[name] >= max(1, self._misses_short(name)):
                await self._held[name].park()
        if flight := self._flights.running.get(name):
            with trio.move_on_at(min(give_up_at, flight.started_at + WAIT_S)):
                await flight.done.wait()
        table = self._cache.tables.get(name)
        return table is not None and table is not before and table.find(key) is not None

    @contextmanager
    def counting_miss(self, key: PathKey) -> Iterator[None]:
        """Wraps the single query for a miss, which counts if it succeeds."""
        if (name := self._table_for(key)) is None:
            yield
            return
        self._singles_in_flight[name] += 1
        try:
            yield
            trigger = self._triggers[name]
            trigger.note_miss(key, trio.current_time())
            if self._misses_short(name) <= 0 and self._may_fetch(name):
                self.fetch(name, list(trigger.misses))
        finally:
            self._singles_in_flight[name] -= 1
            if self._may_fetch(name):
                self._held[name].unpark(count=max(1, self._misses_short(name) - self._singles_in_flight[name]))
            else:
                self._held[name].unpark_all()

    def refresh(self, key: PathKey, due: Iterable[PathKey]) -> bool:
        """Whether enough rechecks are due to leave this one to its table, which is paced by what it costs the SA."""
        name, now, size = self._table_for(key), trio.current_time(), self._cache.highest_lid
        if not name or not self._may_fetch(name) or countOf(map(self._table_for, due), name) < table_threshold(size):
            return False
        if now >= self._next_refresh_at:
            self._next_refresh_at = now + table_cost(size) / rechecks_per_s(size)
            self.fetch(name)
        return True

    def fetch(self, name: TableKey, expected: Collection[PathKey] = ()) -> Flight:
        """The flight's result is the number of paths loaded."""
        return self._flights.join(name, lambda _: self._fetch(name, expected))

    async def _fetch(self, name: TableKey, expected: Collection[PathKey]) -> int:
        async def fill(table: Table) -> None:
            reply = await self._sa.ask_table(path_query(PathRecord(sgid=name.sgid, pkey=name.pkey), Method.GET_TABLE))
            if reply and reply.stride >= RECORD.size:
                starts = range(0, len(reply.data) - RECORD.size + 1, reply.stride)
                for first in range(0, len(starts), _PATHS_PER_TURN):
                    table.extend([reply.data[at : at + RECORD.size] for at in starts[first : first + _PATHS_PER_TURN]])
                    await trio.lowlevel.checkpoint()

        table = await self._load(name, "table", fill)
        if table and all(map(table.find, expected)):
            self._triggers[name].succeeded()
        else:
            log.info("%s: the SA gave no path table, or not all of it; paths are asked for singly", self._port.label)
            self._sa.counters.table_failures += 1
            self._triggers[name].failed(trio.current_time())
        return len(table) if self._cache.tables.get(name) is table else 0

    def preload(self, name: TableKey) -> None:
        self._flights.join(name, lambda _: self._load(name, "preload", lambda table: self._read_dump(name, table)))

    async def _read_dump(self, name: TableKey, table: Table) -> None:
        port, problems = self._port, Problems()
        path, own = self._context.options.route_data_file, (int.from_bytes(name.sgid[8:], "big"), port.lid)
        routes = await trio.to_thread.run_sync(read_routes, path, problems, own, abandon_on_cancel=True)
        for message in problems.messages:
            log.warning("%s", message, extra={"bounded": True})
        for count, (guid, lid, sl, mtu, rate) in enumerate(routes, 1):
            dgid, lifetime = name.sgid[:8] + guid.to_bytes(8, "big"), port.subnet_timeout * (lid != port.lid)
            table.extend(
                [PathRecord(dgid, name.sgid, lid, port.lid, name.pkey, sl, mtu, rate, lifetime, True).encode()]
            )
            if count % 128 == 0:
                await trio.lowlevel.checkpoint()

    async def _load(self, name: TableKey, origin: str, fill: Callable[[Table], Awaitable[None]]) -> Table:
        table, invalidations = Table(trio.current_time(), origin), self._cache.invalidations
        await fill(table)
        if table and self._cache.invalidations == invalidations:
            self._cache.install(name, table)
            self._context.on_invalidation()
            log.info("%s: loaded %d paths (%s)", self._port.label, len(table), origin)
        return table
