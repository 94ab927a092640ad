"""Acting on the rules for a burst: fetching a table, sharing it, using those of others, and checking them.

A miss waits only for what its own port is doing, and never for long. A table that fails a check is dropped.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio

from acmd.base.containers import Bounded
from acmd.fabric.pace import SubnetSize
from acmd.fabric.sa import SaClient
from acmd.host.os.askers import Process
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import PortContext
from acmd.lookup.errors import ResolveError, SaUnavailable
from acmd.lookup.pending import PendingLookup, PendingLookups
from acmd.paths.answers import Answers, change_text, records_of
from acmd.paths.burst import CHECKS_LAST_S, PAUSE_S, QUICK_S, Action, Burst, Checks
from acmd.paths.fetcher import Fetcher
from acmd.paths.keys import SA_AGE_S, CachedPath, PathKey, TableKey
from acmd.paths.sharing import Listener, Sharing
from acmd.paths.table import Table
from acmd.paths.votes import is_at_full_speed, paths_like
from acmd.wire.ib import FULL_MEMBER, LINK_LOCAL_PREFIX, NO_GID, PREFIX, Gid
from acmd.wire.path import DGID, HOP_LIMIT, dlid_of, same_fields
from acmd.wire.question import Origin, Step
from acmd.wire.sa import PROBE
from acmd.wire.sharing import Kind
from acmd.wire.text import Trouble

MAX_BURSTS = 1024  # Where ephemeral ports keep their own keys, each has a burst.
_ANSWERS_KEPT = 64
_DRAWS = 3  # A peer that is drawn for a check may have left.


class BurstState:
    """What a port keeps about one burst. Its rule is in `rule`."""

    def __init__(self, name: TableKey, now: float) -> None:
        self.name = name
        self.rule = Burst()
        self.begun_at = now
        self.active_at = now
        self.misses = 0  # Those that are under way keep the burst going.
        self.answers: Bounded[PathKey, tuple[bytes, float]] = Bounded(_ANSWERS_KEPT)  # with the time of each
        self.peers: Bounded[Gid, None] = Bounded(_ANSWERS_KEPT)
        self.checks = Checks()
        self.table_ready_at = -math.inf
        self.work: trio.Event | None = None  # Misses wait for it, while a table is being fetched or checked.
        self.listener: Listener | None = None
        self.may_listen_at = -math.inf
        self.bars_tables = False  # Another port has found that ephemeral ports differ.

    def ends_at(self, now: float) -> float:
        return (now if self.misses else self.active_at) + PAUSE_S

    def may_check(self, table: Table | CachedPath) -> bool:
        """Other ports' tables speak only for their own launch. A later one may reach peers with another SL."""
        return table.needs_checks and (table.origin is not Origin.SHARED_TABLE or table.given_at >= self.begun_at)


class Tables:
    """Owns the port's bursts, and the tables that are on their way."""

    def __init__(
        self,
        context: PortContext,
        sa: SaClient,
        answers: Answers,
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
        self._size = size
        self._sharing = sharing
        self._echoes_work = echoes_work
        self._fetcher = Fetcher(context, sa, answers, size)
        self._bursts: Bounded[TableKey, BurstState] = Bounded(MAX_BURSTS)
        self._fetches: PendingLookups[TableKey, int] = PendingLookups(
            context.lifetime, Step.PATH, context.counters.lookups
        )

    @property
    def trouble(self) -> Trouble | None:
        return self._fetcher.trouble

    def flush(self) -> None:
        self._bursts.clear()

    # ---- Bursts ----

    def _burst(self, name: TableKey, now: float) -> BurstState:
        burst = self._bursts.get(name)
        if burst is None or now >= burst.ends_at(now):
            burst = BurstState(name, now)
            self._bursts.put(name, burst)
        burst.active_at = now
        return burst

    @contextmanager
    def missing(self, key: PathKey) -> Iterator[BurstState | None]:
        """Keep the burst of this miss going. It has none if no table would have its path.

        A table holds the paths between base LIDs, and none through a router.
        """
        is_local = key.dgid == NO_GID or key.dgid[PREFIX] in (self._prefix, LINK_LOCAL_PREFIX)
        if key.slid != self._port.lid or key.dlid % (1 << self._port.lmc) or not is_local:
            yield None
            return
        burst = self._burst(self._cache.table_name(key), trio.current_time())
        burst.misses += 1
        try:
            yield burst
        finally:
            burst.misses -= 1
            burst.active_at = trio.current_time()

    def checked_until(self, key: PathKey, now: float) -> float:
        """For a hit on a table that needs checks: until when it may be served. The hit keeps the burst going."""
        burst = self._burst(self._cache.table_name(key), now)
        return min(burst.checks.valid_until, now + PAUSE_S)

    def has_come_since(self, burst: BurstState, key: PathKey, moment: float) -> bool:
        """Whether a table with this path has become ready for use since then."""
        return burst.table_ready_at > moment and self._cache.listed(key) is not None

    def before_query(self, burst: BurstState, key: PathKey, asker: Process) -> trio.Event | None:
        """A miss has its turn at the SA. Return what it should wait for instead, if anything."""
        now = trio.current_time()
        if burst.work is not None or burst.bars_tables or burst.name != self._cache.table_name(key):
            return burst.work
        listed = self._cache.listed(key)
        if listed and burst.may_check(listed) and now - listed.given_at < SA_AGE_S and now >= burst.checks.valid_until:
            if burst.checks.lack_only_the_drawn_one(now):
                self._start(burst, partial(self._check_at_random, burst, key.table, asker))
        elif burst.name not in self._fetches.running:
            action = burst.rule.next_action(self._size.ports, self._sa.pace.latency_s(now), now)
            if action is Action.USE_SHARED:
                self._start(burst, partial(self._use_shared, burst, key.table, asker))
            elif action is Action.FETCH and self._fetcher.may_fetch(burst.name, now):
                fetch = self._fetches.join(burst.name, partial(self._fetch, burst, key.table, asker))
                self._start(burst, fetch.done.wait, 2.5 * self._sa.pace.resend_table_after_s(now))
        return burst.work

    def _start(self, burst: BurstState, work: Callable[[], Awaitable[object]], at_most_s: float = math.inf) -> None:
        done = burst.work = trio.Event()

        async def run() -> None:
            with trio.move_on_after(at_most_s), suppress(ResolveError):
                await work()
            burst.work = None
            done.set()

        self._context.lifetime.spawn(run)

    def note_answer(self, burst: BurstState, key: PathKey, path: bytes, latency_s: float, *, resent: bool) -> None:
        now = trio.current_time()
        if dlid_of(path) == self._port.lid:
            return
        if resent:
            burst.rule.lost()
        if path[DGID] not in burst.peers:  # Each rank of one peer has a port of its own.
            burst.peers.put(path[DGID], None)
            burst.rule.answered(latency_s)
        burst.answers.put(key, (path, now))
        if burst.listener:
            burst.listener.compare_answer(path)
        elif latency_s > QUICK_S and len(burst.peers) > 1 and now >= burst.may_listen_at:
            self._listen(burst, now)
        self._check(burst, key, path, now)

    # ---- The port's own table ----

    def warm(self, name: TableKey, asker: Process) -> PendingLookup[int]:
        """Fetch the table at an operator's request, unless it is fresh. The result is the number of its paths."""
        return self._fetches.join(name, partial(self._warm, name, asker))

    async def _warm(self, name: TableKey, asker: Process) -> int:
        """Every node may be warming at once. Probes spread their tables out, as single queries do in a launch."""
        last = self._cache.tables.get(name)
        if last and not last.needs_echo and trio.current_time() - last.given_at < SA_AGE_S:
            return len(last)
        rule = Burst()
        while rule.next_action(self._size.ports, 0, trio.current_time()) is not Action.FETCH:
            await self._sa.ask(PROBE, asker)
            rule.answered(self._sa.pace.latency_s(trio.current_time()))
        table = await self._fetcher.fetch(name, asker, (), named=True)
        if table:
            self._install(self._burst(name, trio.current_time()), table)
        return len(table or ())

    async def _fetch(self, burst: BurstState, asked: TableKey, asker: Process) -> int:
        if burst.listener:
            burst.listener.announce()
        table = await self._fetcher.fetch(asked, asker, list(burst.answers))
        burst.rule.draw_again()
        if table and self._install(burst, table) and burst.listener and not table.needs_echo:
            self._context.lifetime.spawn(
                partial(burst.listener.share, table, partial(self._answers.ask_between, asked))
            )
        return len(table or ())

    def _install(self, burst: BurstState, table: Table) -> bool:
        """Returns whether the table has survived the comparison with the burst's answers so far."""
        self._answers.install(burst.name, table)
        burst.checks = Checks()
        if not table.needs_checks:
            self._ready(burst)
        for key, (path, at) in list(burst.answers.items()):
            if trio.current_time() - at < CHECKS_LAST_S:
                self._check(burst, key, path, at)
        return self._cache.tables.get(burst.name) is table

    def _ready(self, burst: BurstState) -> None:
        """Let the waiting misses use the table."""
        burst.table_ready_at = trio.current_time()
        burst.rule.draw_again()
        self._fetcher.note_good_table(burst.name)

    # ---- Other ports' tables ----

    def _listen(self, burst: BurstState, now: float) -> None:
        name = burst.name
        # A port listens only to ports with its own membership, and two limited members cannot hear each other.
        if not (self._context.options.share_tables and self._echoes_work() and name.pkey & FULL_MEMBER):
            return
        burst.may_listen_at = now + CHECKS_LAST_S
        listener = burst.listener = self._sharing.listener(name, burst.rule, partial(self._end_sharing, burst))
        if listener is None:
            return

        async def until_the_end() -> None:
            while (now := trio.current_time()) < (end := min(burst.may_listen_at, burst.ends_at(now))):
                await trio.sleep_until(end)
            burst.listener = None

        self._context.lifetime.spawn(partial(listener.listen_while, until_the_end))
        for path, _ in list(burst.answers.values()):
            listener.compare_answer(path)

    def _end_sharing(self, burst: BurstState, kind: Kind, why: str) -> None:
        self._context.report(f"sharing ends for this launch: {why}")
        burst.bars_tables |= kind is Kind.PORTS_DIFFER and self._cache.is_for_joined_ports(burst.name)
        table = self._cache.tables.get(burst.name)
        if table and (burst.bars_tables or table.origin is Origin.SHARED_TABLE):
            self._drop(burst)

    async def _use_shared(self, burst: BurstState, asked: TableKey, asker: Process) -> None:
        listener = burst.listener
        if listener is None:
            return
        mark = self._cache.mark
        entries = await listener.take_entries(lambda guid: self._ask(burst, asked.path_to(self._prefix + guid), asker))
        model = next((path for path, _ in burst.answers.values() if is_at_full_speed(path, self._port)), None)
        if not (model and entries):
            self._context.report("sharing ends for this launch: few peers are reached at the full speed of the link")
            return
        records = await records_of(paths_like(model, entries))
        table = Table(Origin.SHARED_TABLE, listener.begun_at, records, needs_checks=True, needs_echo=True)
        self._answers.prune(table, mark)
        if not listener.has_objections:
            self._install(burst, table)

    # ---- Checks ----

    def check(self, key: PathKey, path: bytes) -> None:
        """Hold an answer that came outside any burst against the table that has the same path."""
        if self._prefix == LINK_LOCAL_PREFIX and not path[HOP_LIMIT]:  # A path through a router has a hop limit.
            self._prefix = path[DGID][PREFIX]
        now = trio.current_time()
        self._check(BurstState(self._cache.table_name(key), now), key, path, now)

    def _check(self, burst: BurstState, key: PathKey, path: bytes, at: float, *, drawn: bool = False) -> None:
        table = self._cache.tables.get(burst.name)
        listed = table.find(key) if table and table.needs_checks else None
        if not (table and listed):
            return
        if not same_fields(listed.path, path, any_sl=bool(self._answers.sl_is_random) and not table.needs_echo):
            self._rule_out(burst, table, listed.path, path)
            return
        if not burst.may_check(table):
            return
        now = trio.current_time()
        was_valid = now < burst.checks.valid_until
        burst.checks.agreed(path[DGID], at, drawn=drawn)
        if not was_valid and now < burst.checks.valid_until:
            self._ready(burst)
            if table.origin is Origin.SHARED_TABLE and not table.has_passed_checks:
                self._context.counters.sa.shared_tables_used += 1
                self._size.note_count(max(self._size.ports, len(table)), table.highest_lid)
                self._context.report(f"using {len(table)} paths from other ports' tables")
            table.has_passed_checks = True

    async def _ask(self, burst: BurstState, key: PathKey, asker: Process) -> bytes | None:
        """Query the SA for a peer that no client has asked for. `key` has a client's real service ID all the same."""
        async with self._sa.turn(asker, urgent=True):
            self._context.counters.sa.rechecks += 1
            try:
                path = await self._answers.refresh(key, asker)
            except SaUnavailable:
                raise
            except ResolveError:
                return None
        if not path or dlid_of(path) == self._port.lid:
            return None
        if burst.listener:
            burst.listener.compare_answer(path)
        return path

    async def _check_at_random(self, burst: BurstState, asked: TableKey, asker: Process) -> None:
        for _ in range(_DRAWS):
            if not (table := self._cache.tables.get(burst.name)):
                return
            drawn = asked.path_to(table.draw())
            if path := await self._ask(burst, drawn, asker):
                self._check(burst, drawn, path, trio.current_time(), drawn=True)
                return
        self._drop(burst)
        self._fetcher.back_off(burst.name, "the SA has no path to the peers that were drawn from a table")

    def _rule_out(self, burst: BurstState, table: Table, listed: bytes, path: bytes) -> None:
        """Drop a table that has failed a check. Only a fresh table of the port's own shows that TCP ports differ."""
        self._drop(burst)
        difference = change_text(listed, path)
        if table.origin is Origin.SHARED_TABLE:
            self._context.report(f"a shared table has failed a check, and is dropped: against it, {difference}")
        elif table.given_at < burst.begun_at:
            self._context.counters.sa.changes += 1
            self._context.report(difference, NOTICE)
        elif table.needs_echo or dlid_of(listed) != dlid_of(path):
            self._fetcher.back_off(burst.name, f"a table has failed a check, and is dropped: against it, {difference}")
        elif self._answers.holds_declaration:
            self._answers.end_declaration(f"the SA gives TCP ports different paths: between two, {difference}")
        else:
            self._cache.joined_ports = range(0)
            text = f"the SA gives ephemeral TCP ports different paths, so each is asked for: between two, {difference}"
            self._context.report(text, logging.WARNING)
            if burst.listener:
                burst.listener.object(Kind.PORTS_DIFFER, "ephemeral ports differ")

    def _drop(self, burst: BurstState) -> None:
        self._cache.tables.pop(burst.name, None)
        burst.checks = Checks()
        self._context.invalidate()
