"""One port's way from a GID or LID to a path. Every answer keeps to two ages.

That the peer is at that LID was confirmed within 10 s, by an echo or by the SA. The SL, MTU and rate, which no echo
shows, were given by the SA within 15 minutes, unless the SA does not answer.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from acmd.base.containers import Bounded
from acmd.fabric.echoes import Echo
from acmd.fabric.pace import SubnetSize
from acmd.fabric.sa import SaClient, SaState
from acmd.host.os.askers import Process
from acmd.lookup.context import PortContext
from acmd.lookup.errors import ResolveError, no_answer, passed_on
from acmd.lookup.pending import PendingLookups, Wait
from acmd.lookup.terms import CONFIRMED_FOR_S, Terms, life_s
from acmd.paths.answers import Answers
from acmd.paths.confirmations import UNANSWERED, Confirmation, Confirmations
from acmd.paths.keys import SA_AGE_S, CachedPath, PathKey, TableKey, same_route
from acmd.paths.preload import preload
from acmd.paths.sharing import Sharing
from acmd.paths.tables import BurstState, Tables
from acmd.wire.acm import Status
from acmd.wire.ib import Gid
from acmd.wire.path import DGID, DLID
from acmd.wire.question import NO_QOS, Origin, Step, port_text
from acmd.wire.sa import SaMad
from acmd.wire.text import Trouble

_PRELOAD_WAIT_S = 0.2  # A miss waits this long for the route preload, which takes minutes on a large subnet.
# When we refuse, the kernel asks the SA itself. So for this long it is left to ask for a peer that had no path.
_GONE_FOR_S = 300.0
_MOST_GONE = 4096
# While the SA does not answer, a path that is overdue may be repeated for this long before that is judged again.
_UNANSWERED_REPEAT_S = 1.0


@dataclass(slots=True)
class Found:
    path: bytes
    origin: Origin
    confirmation: Confirmation
    repeat_until: float  # Until then the same question may get this answer without coming here, unless invalidated.
    echo: Echo | None = None  # If set, the path may be served only after this echo is answered.


class Verdict(NamedTuple):
    """Whether a cached path agrees with the SA's, and the SA's path, if it has one."""

    agrees: bool
    path: bytes | None


class PathFinder:
    """Decides what a question needs: nothing, an echo, or the SA. It owns the port's path lookups."""

    def __init__(
        self, context: PortContext, sa: SaClient, size: SubnetSize, confirmations: Confirmations, sharing: Sharing
    ) -> None:
        self._context = context
        self._life_s = life_s(context.options.route_timeout_s)
        self._sa = sa
        self.confirmations = confirmations
        self.sharing = sharing
        self.answers = Answers(context, sa, size)
        self.cache = self.answers.cache
        self.tables = Tables(context, sa, self.answers, size, sharing, lambda: confirmations.by_echo)
        self._gone_at: Bounded[tuple[Gid, int], float] = Bounded(_MOST_GONE)  # by GID and P_Key
        pending = context.lifetime, Step.PATH, context.counters.lookups
        self._misses: PendingLookups[PathKey, None] = PendingLookups(*pending)
        self._own_work: PendingLookups[str, object] = PendingLookups(*pending)
        self._requests: PendingLookups[SaMad, SaMad] = PendingLookups(*pending)
        self._verdicts: PendingLookups[PathKey, Verdict] = PendingLookups(*pending)

    def uses_qos(self, terms: Terms, now: float) -> bool | Wait:
        """Whether the service is part of a path's key. QoS can be switched on without an event, so this ages too."""
        sa = self._sa
        if now - sa.probed_at < SA_AGE_S - CONFIRMED_FOR_S or sa.is_silent:
            return sa.qos
        is_known = sa.state is SaState.UP
        if is_known and now >= sa.overdue_at(now):
            return sa.qos
        probe = self._own_work.join("probe", sa.probe if is_known else sa.known)
        self._begin_wait_for_sa(terms, now)
        until = sa.overdue_at(now) if is_known or terms.falls_back_on_sa else math.inf
        return Wait(Step.PATH, probe.done, until, probe)

    def get(self, key: PathKey, terms: Terms, now: float) -> Found | Wait:
        """Return the path if it keeps to both ages. Otherwise start what it needs, and return what to wait for."""
        entry = self.cache.get(key, now)
        if entry is None or entry.given_at < terms.not_before or entry.given_at < now - self._life_s:
            return self._preloading(now) or self._look_up(key, terms, now)
        good_until = entry.given_at + SA_AGE_S
        if entry.needs_checks:
            good_until = min(good_until, self.tables.checked_until(key, now))
        if now >= good_until:  # The SA must give it again. Only if the SA is overdue does the old path serve.
            if entry.needs_checks and not self.cache.tables[self.cache.table_name(key)].has_passed_checks:
                return self._look_up(key, terms, now)
            if now < (overdue_at := self._sa.overdue_at(now)):
                return self._look_up(key, terms, now)._replace(until=overdue_at, lookup=None)
            good_until = now + _UNANSWERED_REPEAT_S
        confirmation = self.confirmation(entry, now)
        echo = None
        if now - confirmation.at < CONFIRMED_FOR_S:
            self.confirmations.note_served(entry.path, confirmation, now)
        elif terms.cached_only:
            raise passed_on("the path is not confirmed yet, so the request is left to the kernel")
        elif echo := self.confirmations.echo_first(entry.path, terms.asker.uid, now, last_resort=self._sa.is_silent):
            confirmation = Confirmation(echo.begun_at, Origin.ECHO)
        else:
            return self._confirm_without_echo(key, entry, confirmation, terms, now)
        repeat_until = min(confirmation.at + CONFIRMED_FOR_S, good_until, entry.given_at + self._life_s)
        return Found(entry.path, entry.origin, confirmation, repeat_until, echo)

    def confirmation(self, entry: CachedPath, now: float) -> Confirmation:
        # Any change to the own port is an event. An alias that shares its LID may leave without one.
        if entry.path[DGID] in self._context.info.gids:
            return Confirmation(now, Origin.OWN)
        return self.confirmations.latest(entry)

    def _confirm_without_echo(
        self, key: PathKey, entry: CachedPath, last: Confirmation, terms: Terms, now: float
    ) -> Found | Wait:
        # With neither echoes nor the SA, an old path is more use than none: the kernel would get no answer either.
        is_believed = not entry.needs_echo or entry.origin is Origin.PRELOAD
        known_at = max(last.at, entry.given_at)
        if self._sa.is_silent and is_believed and not self.confirmations.by_echo and now - known_at < SA_AGE_S:
            return Found(entry.path, entry.origin, Confirmation(known_at, last.by), -math.inf)
        return self._look_up(key, terms, now).whatever_the_outcome()

    # ---- Misses ----

    def _begin_wait_for_sa(self, terms: Terms, now: float) -> None:
        """The kernel's requests are held only while the SA answers ours. librdmacm's are not held at all."""
        if terms.cached_only:
            raise passed_on("the path is not at hand, so the request is left to the kernel")
        if terms.falls_back_on_sa and now >= self._sa.overdue_at(now):
            terms.deadline = now  # If its query has not been sent yet, it no longer will be.
            raise passed_on("the SA is not answering, so the kernel asks it instead")
        terms.waited_for_sa = True

    def _look_up(self, key: PathKey, terms: Terms, now: float) -> Wait:
        if self._sa.is_silent:
            raise no_answer(self._sa.silence)
        is_gone = now - self._gone_at.get((key.dgid, key.pkey), -math.inf) < _GONE_FOR_S
        if terms.falls_back_on_sa and is_gone and not terms.waited_for_sa:
            raise passed_on("the SA had no path to this peer a moment ago, so the kernel asks it instead")
        self._begin_wait_for_sa(terms, now)
        wait = self._misses.miss(key, partial(self._miss, key, terms), terms)
        return wait._replace(until=self._sa.overdue_at(now)) if terms.falls_back_on_sa else wait

    async def _miss(self, key: PathKey, terms: Terms) -> None:
        """Query the SA, unless a table brings the path first or the request's deadline passes.

        Either way, each request that waits for this lookup then tries the cache again.
        """
        begun = trio.current_time()
        with self.tables.missing(key) as burst:
            if terms.not_before > -math.inf:
                burst = None  # A client that insists on a fresh answer says nothing about the need for a table.
            while not (burst and self.tables.has_come_since(burst, key, begun)):
                async with self._sa.turn(terms.asker, urgent=terms.urgent):
                    if trio.current_time() >= terms.deadline:
                        return
                    if burst and self.tables.has_come_since(burst, key, begun):
                        return
                    work = self.tables.before_query(burst, key, terms.asker) if burst else None
                    if work is None:
                        await self._query(key, terms, burst)
                        return
                await work.wait()

    async def _query(self, key: PathKey, terms: Terms, burst: BurstState | None) -> None:
        terms.own_query = True
        counters = self._context.counters.sa
        was_cached = self.cache.get(key) is not None
        counters.rechecks += was_cached
        resends = counters.resends
        path = await self.answers.refresh(key, terms.asker)
        now = trio.current_time()
        if path is None:
            self._gone_at.put((key.dgid, key.pkey), now)
            if was_cached:
                self.confirmations.note_peer_gone(now)
            where = f"in partition {key.pkey:#06x}" if key.pkey else "in any partition"
            cause = f"the SA has no path to {port_text(key.dgid, key.dlid)} {where}"
            raise ResolveError(
                Status.ENODATA, Step.PATH, cause, "check that the peer's port is up and in that partition"
            )
        self._gone_at.pop((key.dgid, key.pkey), None)
        if burst:
            self.tables.note_answer(burst, key, path, self._sa.pace.latency_s(now), resent=counters.resends > resends)
        else:
            self.tables.check(key, path)
        if self.answers.holds_declaration and key.qos != NO_QOS:
            self._check_declaration(key, path)

    def _check_declaration(self, key: PathKey, path: bytes) -> None:
        bare = self.cache.get(key._replace(qos=NO_QOS))
        if bare and not same_route(bare.path, path) and bare.path[DLID] == path[DLID]:
            fields = ", ".join(f"{name} {value:#x}" for name, value in key.qos._asdict().items() if value is not None)
            self.answers.end_declaration(f"the SA gives {port_text(key.dgid, key.dlid)} another path for {fields}")

    def preload(self, file: Path, name: TableKey) -> None:
        self._own_work.join("preload", partial(preload, file, self._context.info, name, self.answers))

    def _preloading(self, now: float) -> Wait | None:
        reading = self._own_work.running.get("preload")
        if reading and now < reading.started_at + _PRELOAD_WAIT_S:
            return Wait(Step.PATH, reading.done, reading.started_at + _PRELOAD_WAIT_S)
        return None

    # ---- For operators. Each request is one of the port's own tasks, so that a port event ends it. ----

    def troubles(self) -> Iterator[Trouble]:
        """What is wrong just now with the SA, its tables, its QoS policy or the echoes."""
        yield from filter(None, (self._sa.trouble, self.tables.trouble, self.answers.contradiction))
        if self.confirmations.enabled and not self.confirmations.by_echo:
            yield UNANSWERED

    async def ask(self, request: SaMad, terms: Terms) -> SaMad:
        """Put any request to the SA, without reading or updating the cache."""
        return await self._requests.join(request, partial(self._sa.ask, request, terms.asker), terms).outcome()

    async def probe(self, asker: Process) -> bool:
        return bool(await self._own_work.join("check", partial(self._sa.probe, asker)).outcome())

    async def verify(self, key: PathKey, entry: CachedPath, asker: Process) -> Verdict:
        """Compare an entry with the SA's answer, and put the cache right."""

        async def verify() -> Verdict:
            async with self._sa.turn(asker):
                path = await self.answers.refresh(key, asker)
            if path:
                self.tables.check(key, path)
            return Verdict(not await self.answers.is_change(key, entry, path), path)

        return await self._verdicts.join(key, verify).outcome()

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        self._misses.failures.clear()
        self._gone_at.clear()
        self.answers.forget(gids, lids)

    def flush(self) -> None:
        self.cache.clear()
        self.tables.flush()
        self.forget(())

    def qos_changed(self) -> None:
        if self._sa.state is not SaState.UNKNOWN:  # Otherwise nothing has been served, and a preload may be under way.
            self._context.report(f"QoS is now {'on' if self._sa.qos else 'off'}")
            self.flush()
