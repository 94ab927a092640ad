"""Carries out what a port's bursts decide: fetching a table, offering it to the switch, and taking another port's.

`burst.py` has the rules, `fetcher.py` the request to the SA, and `sharing.py` the exchange with other ports. A miss
waits only for its own port's table, and never for long.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import trio

from acmd.base.containers import Bounded
from acmd.base.tasks import Latch
from acmd.fabric.pace import CROWDED_S, SubnetSize
from acmd.fabric.sa import SaClient
from acmd.fabric.transactions import Turn
from acmd.host.os.askers import Process
from acmd.lookup.context import PortContext
from acmd.lookup.pending import PendingLookup, PendingLookups
from acmd.paths.answers import Answers
from acmd.paths.burst import Burst, State
from acmd.paths.fetcher import Fetcher
from acmd.paths.keys import PathKey, TableKey
from acmd.paths.qos import QosPolicy
from acmd.paths.sharing import Exchange, Sharing, Taker
from acmd.paths.table import Table
from acmd.wire.ib import LINK_LOCAL_PREFIX, NO_GID, PREFIX, Gid
from acmd.wire.path import DGID, dlid_of, is_routed
from acmd.wire.question import Step
from acmd.wire.sa import PROBE
from acmd.wire.text import Trouble

MAX_BURSTS = 1024  # Under a QoS policy, each TCP port has a burst of its own.
_ANSWERS_KEPT = 64
_OLDEST_TEMPLATE_S = 10.0
# Misses wait for a table until its request has had time to be lost and sent again.
_RESEND_TIMES_WAITED = 2.5
_PROBES_BEFORE_WARMING = 4


@dataclass
class OpenBurst:
    """A burst that is under way, with what the port keeps for it."""

    name: TableKey
    rule: Burst
    # These are the latest questions that the SA has answered, by peer. An inferred table starts with their answers.
    answered: Bounded[Gid, PathKey] = field(default_factory=lambda: Bounded(_ANSWERS_KEPT))
    wait_over: Latch = field(default_factory=Latch)  # Misses wait for this while the table is being fetched.
    exchange: Exchange | None = None
    table: Table | None = None  # the last that has come in this burst


class Tables:
    """Owns the port's bursts, and the tables that are on their way."""

    def __init__(
        self,
        context: PortContext,
        sa: SaClient,
        answers: Answers,
        qos: QosPolicy,
        size: SubnetSize,
        sharing: Sharing,
        echoes_work: Callable[[], bool],
    ) -> None:
        self._context = context
        self._port = context.info
        self._prefix = context.info.gids[0][PREFIX]  # The port may show fe80::, and then the SA's answers correct it.
        self._sa = sa
        self._answers = answers
        self._cache = answers.cache
        self._qos = qos
        self._size = size
        self._sharing = sharing
        self._echoes_work = echoes_work
        self._fetcher = Fetcher(context, sa, answers, qos, size)
        self._bursts: Bounded[TableKey, OpenBurst] = Bounded(MAX_BURSTS)
        self._flushed_at = trio.current_time()
        self._fetches: PendingLookups[TableKey, int] = PendingLookups(
            context.lifetime, Step.PATH, context.counters.lookups
        )

    @property
    def trouble(self) -> Trouble | None:
        return self._fetcher.trouble

    def flush(self) -> None:
        self._bursts.clear()
        self._flushed_at = trio.current_time()

    @property
    def _may_infer(self) -> bool:
        """An inferred table is of no use without echoes."""
        return self._context.options.share_tables != "no" and self._echoes_work()

    # ---- Bursts ----

    @contextmanager
    def missing(self, key: PathKey) -> Iterator[OpenBurst | None]:
        """Keep the burst of this miss going. It has none if no table would have its path.

        A table holds the paths between base LIDs, and none through a router.
        """
        is_local = key.dgid == NO_GID or key.dgid[PREFIX] in (self._prefix, LINK_LOCAL_PREFIX)
        if key.slid != self._port.lid or key.dlid % (1 << self._port.lmc) or not is_local:
            yield None
            return
        name = self._cache.table_name(key)
        now = trio.current_time()
        burst = self._bursts.get(name)
        if burst is None or now >= burst.rule.ends_at(now):
            burst = OpenBurst(name, Burst(self._size, now))
            self._bursts.put(name, burst)
        burst.rule.miss_began()
        try:
            yield burst
        finally:
            burst.rule.miss_ended(trio.current_time())

    def before_query(self, burst: OpenBurst, key: PathKey, asker: Process) -> Latch | None:
        """A miss has its turn at the SA. Return what it should wait for instead of sending a query, if anything."""
        now = trio.current_time()
        is_due = burst.rule.is_table_due(now) and burst.name not in self._fetches.running
        if is_due and self._fetcher.may_fetch(burst.name, now):
            fetch = self._fetches.join(burst.name, partial(self._fetch, burst, key.table, asker))
            burst.rule.fetch()
            burst.wait_over = Latch()
            self._context.lifetime.spawn(partial(self._follow, burst, fetch))
        return burst.wait_over if burst.rule.state is State.FETCHING else None

    def note_answer(self, burst: OpenBurst | None, key: PathKey, path: bytes, now: float) -> None:
        if self._prefix == LINK_LOCAL_PREFIX and not is_routed(path):
            self._prefix = path[DGID][PREFIX]
        if burst is None or dlid_of(path) == self._port.lid:
            return
        if path[DGID] not in burst.answered:
            burst.rule.answered(self._sa.pace.latency_s(now))
        burst.answered.put(path[DGID], key)
        if burst.exchange is None and burst.rule.should_listen and self._may_share:
            taker = Taker(partial(self._wants_table, burst), partial(self._use, burst, self._cache.mark))
            burst.exchange = self._sharing.exchange(burst.name, burst.rule, taker)

    # ---- The port's own table ----

    async def _follow(self, burst: OpenBurst, fetch: PendingLookup[int]) -> None:
        wait_over = burst.wait_over
        with trio.move_on_after(_RESEND_TIMES_WAITED * self._sa.pace.resend_table_after_s(trio.current_time())):
            await fetch.done.wait()
        wait_over.set()
        if not fetch.done.is_set:
            burst.rule.fetch_is_late()
            await fetch.done.wait()
        burst.rule.fetch_ended()

    async def _fetch(self, burst: OpenBurst, asked: TableKey, asker: Process) -> int:
        if burst.exchange:
            burst.exchange.announce_fetch()
        table = await self._fetcher.fetch(asked, asker, list(burst.answered), may_infer=self._may_infer)
        if table and self._install(burst, table) and burst.exchange:
            self._context.lifetime.spawn(partial(burst.exchange.offer, table))
        return len(table or ())

    def _install(self, burst: OpenBurst, table: Table) -> bool:
        """Returns whether the table agrees with the burst's answers, and so has been kept."""
        # Only the answers that are still cached count, since any other has been flushed or has proved outdated.
        cached = filter(None, map(self._cache.singles.entries.get, burst.answered.values()))
        recent = [answer for answer in cached if answer.given_at > table.given_at - _OLDEST_TEMPLATE_S]
        if not self._answers.install(burst.name, table, recent):
            burst.answered.clear()  # One of them may be what is outdated, and must not stop the next table too.
            return False
        burst.table = table
        return True

    def warm(self, name: TableKey, asker: Process) -> PendingLookup[int]:
        """Fetch the table at an operator's request, however fresh the last is. The result is its number of paths."""
        return self._fetches.join(name, partial(self._warm, name, asker))

    async def _warm(self, name: TableKey, asker: Process) -> int:
        await self._qos.find_out(asker).outcome()
        await self._wait_out_a_crowd(asker)
        table = await self._fetcher.fetch(name, asker, (), named=True)
        if table:
            self._answers.install(name, table)
        return len(table or ())

    async def _wait_out_a_crowd(self, asker: Process) -> None:
        """Every node may be warming at once. Probes then spread their tables out, as queries do in a launch."""
        burst = Burst(self._size, trio.current_time())
        quick_probes = 0
        while quick_probes < _PROBES_BEFORE_WARMING and not burst.is_table_due(trio.current_time()):
            async with self._sa.turn(Turn(asker.uid)):
                await self._sa.ask_now(PROBE, asker)
            latency_s = self._sa.pace.latency_s(trio.current_time())
            burst.answered(latency_s)
            quick_probes = quick_probes + 1 if latency_s <= CROWDED_S else 0

    # ---- Other ports' tables ----

    @property
    def _may_share(self) -> bool:
        return self._may_infer and (self._context.options.share_tables == "always" or not self._qos.service_matters)

    def _wants_table(self, burst: OpenBurst) -> bool:
        return burst.table is None or self._cache.tables.get(burst.name) is not burst.table

    def _use(self, burst: OpenBurst, mark: int, table: Table) -> None:
        """Another port's table has come. `mark` is the cache's, from before the burst began to listen."""
        burst.rule.count_again()
        self._answers.prune(table, mark)
        if table and table.given_at >= self._flushed_at and self._install(burst, table):
            self._fetcher.note_size(burst.name, len(table))
            self._context.counters.sa.shared_tables_used += 1
            self._context.report(f"using {len(table)} paths from the table of another port on this switch")
