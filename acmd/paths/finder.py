"""One port's way from a GID or LID to a path.

Every answer keeps to two ages. That the peer is at that LID was confirmed within 10 s, by an echo or by the SA. The SL,
MTU and rate, which no echo shows, were given by the SA within 15 minutes, unless the SA does not answer.

`get` never waits. It looks in the cache, and goes one of three ways:

- The path keeps to both ages, and is returned.
- Only its confirmation is too old. An echo is sent, and `get` returns a `Wait` for that.
- The path is missing or too old, or its echo went unanswered. This is a miss. `get` starts a lookup, or joins the one
  that is under way for the same path, and returns a `Wait` for that.

After a wait the caller comes back to `get`, so a reply is always made from what holds at that moment.

A lookup is a task, `_miss`. It queues for a place in the SA's window, and then sends a query, unless its burst decides
that the time has come for a table (see `burst.py`). Both put what they bring in the cache. When a table comes, every
request that waits for a lookup is attempted again at once. A lookup that is no longer needed ends without a query.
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
from acmd.fabric.pace import SubnetSize
from acmd.fabric.sa import SaClient, SaState
from acmd.fabric.switch import Switch
from acmd.fabric.transactions import URGENT, Turn
from acmd.host.os.askers import Process
from acmd.lookup.context import PortContext
from acmd.lookup.errors import ResolveError, no_answer, passed_on
from acmd.lookup.pending import PendingLookup, PendingLookups, Wait
from acmd.lookup.terms import CONFIRMED_FOR_S, Caller, Terms, life_s
from acmd.paths.answers import Answers
from acmd.paths.confirmations import UNANSWERED, Confirmation, Confirmations
from acmd.paths.keys import SA_AGE_S, CachedPath, PathKey, TableKey
from acmd.paths.preload import preload
from acmd.paths.qos import QosPolicy, Verdict
from acmd.paths.sharing import Sharing
from acmd.paths.tables import OpenBurst, Tables
from acmd.wire.acm import Status
from acmd.wire.ib import Gid
from acmd.wire.path import DGID, dlid_of
from acmd.wire.question import Origin, Step, port_text
from acmd.wire.sa import SaMad
from acmd.wire.text import Trouble

_PRELOAD_WAIT_S = 0.2  # A miss waits this long for the route preload, which takes minutes on a large subnet.
# When we refuse, the kernel asks the SA itself. So for this long it is left to ask for a peer that had no path.
_GONE_FOR_S = 300.0
_MOST_GONE = 4096
# While the SA does not answer, a path that is overdue may be repeated for this long before that is judged again.
_UNANSWERED_REPEAT_S = 1.0

NOT_AT_HAND = "the path is not at hand, so the request is left to the kernel"
POLICY = Trouble(
    "the SA has a QoS policy, or routes with lash, dfsssp or nue, so no table is shared and each service needs its own",
    "read the SM's qos-policy.conf, and set share_tables always only if no rule's source group has just some ports of "
    "a switch, and no rule names a TCP port from 32768 up",
)
UNKNOWN_SWITCH = Trouble(
    "the SA does not name this port's switch, so no table is shared",
    "with NVIDIA's SM, check sa_enhanced_trust_model; the port must also be a full member of some partition",
)
UNKNOWN_SIZE = Trouble(
    "the SA does not give the subnet's size, so a table is fetched only after several hundred queries",
    "make the switches full members of a partition that this port is in, as with ALL_SWITCHES=full",
)


@dataclass(slots=True)
class Found:
    path: bytes
    origin: Origin
    confirmation: Confirmation
    repeat_until: float  # Until then the same question may get this answer without coming here, unless invalidated.


class Verification(NamedTuple):
    """Whether a cached path agrees with the SA's, and the SA's path, if it has one."""

    agrees: bool
    path: bytes | None


class PathFinder:
    """Decides what a question needs: nothing, an echo, or the SA. It owns the port's path lookups."""

    def __init__(
        self,
        context: PortContext,
        sa: SaClient,
        size: SubnetSize,
        switch: Switch,
        confirmations: Confirmations,
        sharing: Sharing,
    ) -> None:
        self._context = context
        self._life_s = life_s(context.options.route_timeout_s)
        self._sa = sa
        self._size = size
        self._switch = switch
        self.confirmations = confirmations
        self.sharing = sharing
        self.answers = Answers(context, sa, self._wake_misses)
        self.cache = self.answers.cache
        self.qos = QosPolicy(context, sa, self.answers, self.flush)
        self.tables = Tables(context, sa, self.answers, self.qos, size, sharing, lambda: confirmations.by_echo)
        self._gone_at: Bounded[tuple[Gid, int], float] = Bounded(_MOST_GONE)  # by GID and P_Key
        pending = context.lifetime, Step.PATH, context.counters.lookups
        self._misses: PendingLookups[PathKey, None] = PendingLookups(*pending)
        self._turns: dict[PathKey, Turn] = {}  # for each of those lookups
        self._own_work: PendingLookups[str, object] = PendingLookups(*pending)
        self._requests: PendingLookups[SaMad, SaMad] = PendingLookups(*pending)
        self._verifications: PendingLookups[PathKey, Verification] = PendingLookups(*pending)

    def await_qos_verdict(self, key: PathKey | None, terms: Terms, now: float) -> Wait | None:
        """For when the verdict is not current: what to wait for, or None if the last one has to do."""
        sa = self._sa
        is_up = sa.state is SaState.UP
        if sa.is_silent or (is_up and now >= sa.serve_stale_at(now)):
            return None
        lookup = self.qos.find_out(terms.asker, key)
        until = self._held_until(terms, now, has_path=key is not None and self.cache.get(key) is not None)
        if is_up:
            until = min(until, sa.serve_stale_at(now))
        return Wait(Step.PATH, lookup.done, until, lookup, is_for_sa=True)

    def get(self, key: PathKey, terms: Terms, now: float, *, cached_only: bool = False) -> Found | Wait:
        """Return the path if it keeps to both ages. Otherwise start what it needs, and return what to wait for.

        With `cached_only` nothing is started, and PassedOn is raised instead.
        """
        entry = self.cache.get(key, now)
        if entry is None or entry.given_at < terms.not_before or entry.given_at < now - self._life_s:
            if cached_only:
                raise passed_on(NOT_AT_HAND)
            return self._preloading(now) or self._look_up(key, entry, terms, now)
        good_until = entry.given_at + SA_AGE_S
        if now >= good_until:  # The SA must give it again. The old path serves only if the SA gives no reply at all.
            if now < (serve_stale_at := self._sa.serve_stale_at(now)):
                if cached_only:
                    raise passed_on(NOT_AT_HAND)
                wait = self._look_up(key, entry, terms, now, has_path=True)
                return wait._replace(until=serve_stale_at, survives_failure=True)
            good_until = now + _UNANSWERED_REPEAT_S
        confirmation = self.confirmation(entry, now)
        if now - confirmation.at >= CONFIRMED_FOR_S:
            if cached_only:
                raise passed_on("the path is not confirmed yet, so the request is left to the kernel")
            return self._confirm(key, entry, confirmation, terms, now)
        self.confirmations.note_served(entry.path, confirmation, now)
        repeat_until = min(confirmation.at + CONFIRMED_FOR_S, good_until, entry.given_at + self._life_s)
        return Found(entry.path, entry.origin, confirmation, repeat_until)

    def confirmation(self, entry: CachedPath, now: float) -> Confirmation:
        # Any change to the own port is an event. An alias that shares its LID may leave without one.
        if entry.path[DGID] in self._context.info.gids:
            return Confirmation(now, Origin.OWN)
        return self.confirmations.latest(entry)

    def _confirm(self, key: PathKey, entry: CachedPath, last: Confirmation, terms: Terms, now: float) -> Found | Wait:
        if echo := self.confirmations.echo_first(entry.path, terms.asker.uid, now, last_resort=self._sa.is_silent):
            return Wait(Step.PATH, echo.ended)
        # With neither echoes nor the SA, an old path is more use than none: the kernel would get no answer either.
        # But an inferred table's entry was never more than another port's word, or a guess at the partition.
        is_inferred = entry.needs_echo and entry.origin is not Origin.PRELOAD
        known_at = max(last.at, entry.given_at)
        if self._sa.is_silent and not is_inferred and not self.confirmations.by_echo and now - known_at < SA_AGE_S:
            return Found(entry.path, entry.origin, Confirmation(known_at, last.by), -math.inf)
        return self._look_up(key, entry, terms, now)._replace(survives_failure=True)

    # ---- Misses ----

    def _held_until(self, terms: Terms, now: float, *, has_path: bool) -> float:
        """Until when a request may wait for an SA that says nothing. Raises PassedOn if that time has come.

        The kernel is soon left to ask the SA itself, unless we have an outdated path to fall back on.
        """
        until = self._sa.refuse_kernel_at(now) if terms.is_kernel and not has_path else math.inf
        if now >= until:
            raise passed_on("the SA is not answering, so the kernel asks it instead")
        return until

    def _look_up(
        self, key: PathKey, cached: CachedPath | None, terms: Terms, now: float, *, has_path: bool = False
    ) -> Wait:
        """`cached` is the entry that would not do, if there is one."""
        if self._sa.is_silent:
            raise no_answer(self._sa.silence)
        is_gone = now - self._gone_at.get((key.dgid, key.pkey), -math.inf) < _GONE_FOR_S
        if terms.is_kernel and is_gone and not self._misses.recent_failure(key):
            raise passed_on("the SA lately had no path to this peer, so the kernel asks it instead")
        until = self._held_until(terms, now, has_path=has_path)
        lookup = self._misses.miss(key, partial(self._miss, key, cached, terms), terms).lookup
        assert lookup
        queue = URGENT if terms.caller is Caller.IPOIB else terms.asker.uid
        self._sa.window.add_to_queue(self._turns.setdefault(key, Turn(queue)), queue)
        return Wait(Step.PATH, lookup.done, until, lookup, is_for_sa=True)

    def _wake_misses(self) -> None:
        for lookup in self._misses.running.values():
            lookup.done.wake()

    async def _miss(self, key: PathKey, cached: CachedPath | None, terms: Terms) -> None:
        """Query the SA, unless a table brings the path first or nobody waits for it any more."""
        lookup = self._misses.running[key]

        def is_needed() -> bool:
            # Each waiting request has left a callback. One that may not wait wants the path for next time.
            is_wanted = lookup.done.callbacks or not terms.may_wait
            return bool(is_wanted) and self.cache.get(key) in (None, cached)

        try:
            with self.tables.missing(key) as burst:
                if terms.not_before > -math.inf:
                    burst = None  # A client that insists on a fresh answer says nothing about the need for a table.
                while is_needed():
                    async with self._sa.turn(self._turns[key]):
                        if not is_needed():
                            return
                        table = self.tables.before_query(burst, key, terms.asker) if burst else None
                        if table is None:
                            await self._query(key, terms.asker, lookup, burst)
                            return
                    await table.wait()
        finally:
            del self._turns[key]

    async def _query(self, key: PathKey, asker: Process, lookup: PendingLookup[None], burst: OpenBurst | None) -> None:
        was_cached = self.cache.get(key) is not None
        self._context.counters.sa.rechecks += was_cached
        path = await self.answers.refresh(key, asker)
        lookup.has_uncounted_query = True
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
        self._switch.note_peer(dlid_of(path))
        self.tables.note_answer(burst, key, path, now)

    def preload(self, file: Path, name: TableKey) -> None:
        self._own_work.join("preload", partial(preload, file, self._context.info, name, self.answers))

    def _preloading(self, now: float) -> Wait | None:
        reading = self._own_work.running.get("preload")
        if reading and now < reading.started_at + _PRELOAD_WAIT_S:
            return Wait(Step.PATH, reading.done, reading.started_at + _PRELOAD_WAIT_S)
        return None

    # ---- For operators. Each request is one of the port's own tasks, so that a port event ends it. ----

    def troubles(self) -> Iterator[Trouble]:
        """What is wrong just now with the SA, its tables or the echoes."""
        yield from filter(None, (self._sa.trouble, self.tables.trouble))
        if self.confirmations.enabled and not self.confirmations.by_echo:
            yield UNANSWERED

    def launch_limits(self) -> Iterator[Trouble]:
        """Why a launch gains little on this port, although nothing is wrong."""
        sharing = self._context.options.share_tables
        if sharing == "yes" and self.qos.verdict is Verdict.POLICY:
            yield POLICY
        if sharing != "no" and self._switch.lid is None and self._switch.first_try.is_set:
            yield UNKNOWN_SWITCH
        elif self._switch.first_try.is_set and not (self._size.counted or self._size.highest_lid):
            yield UNKNOWN_SIZE

    def put_to_sa(self, request: SaMad, terms: Terms) -> PendingLookup[SaMad]:
        """Put any request to the SA, without reading or updating the cache."""
        return self._requests.join(request, partial(self._sa.ask, request, terms.asker), terms)

    async def ask(self, request: SaMad, terms: Terms) -> SaMad:
        return await self.put_to_sa(request, terms).outcome()

    async def probe(self, asker: Process) -> bool:
        return bool(await self._own_work.join("check", partial(self._sa.probe, asker)).outcome())

    async def verify(self, key: PathKey, entry: CachedPath, asker: Process) -> Verification:
        """Compare an entry with the SA's answer, and put the cache right."""

        async def verify() -> Verification:
            async with self._sa.turn(Turn(asker.uid)):
                path = await self.answers.refresh(key, asker)
            return Verification(not await self.answers.is_change(key, entry, path), path)

        return await self._verifications.join(key, verify).outcome()

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        self._forget_failures()
        self.answers.forget(gids, lids)

    def flush(self) -> None:
        self._forget_failures()
        self.cache.clear()
        self.qos.forget()
        self.tables.flush()
        self._context.invalidate()

    def _forget_failures(self) -> None:
        self._misses.failures.clear()
        self._gone_at.clear()

    def qos_changed(self) -> None:
        if self._sa.state is not SaState.UNKNOWN:  # Otherwise nothing has been served, and a preload may be under way.
            self._context.report(f"QoS is now {'on' if self._sa.qos else 'off'}")
            self.flush()
