"""Lookups under way. Identical ones are joined, their number is bounded, and a failure is remembered briefly.

A lookup belongs to its port, so a client that leaves cancels only its own wait. It leaves its result in a cache,
and the clients that waited look there again: whatever was invalidated in between is never served.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import trio

from acmd.base.containers import Bounded
from acmd.base.tasks import Latch, Lifetime
from acmd.host.os.askers import KERNEL
from acmd.lookup.context import LookupCounters
from acmd.lookup.errors import PortChanged, ResolveError
from acmd.lookup.terms import Terms
from acmd.wire.acm import Status
from acmd.wire.question import Step

# A lookup that failed is not repeated for this long, however often it is asked for.
FAILURE_MEMORY_S = 1.5

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")

# These are for each user. A NODELAY client is not slowed by its own lookups, and would start them without end.
# The kernel asks for all users, so its requests have a larger limit of their own, in `serve/kernel.py`.
MAX_PENDING = 4096
MAX_UNAWAITED = 512
# Once all users together have that many, each may still have a few.
MAX_PENDING_OF_ALL = 2 * MAX_PENDING
_ASSURED_PENDING = 64
MAX_FAILURES = 4096
_OWN_TERMS = Terms()


class PendingLookup(Generic[R]):
    """One lookup, and in the end its result or its error."""

    __slots__ = ("done", "error", "has_uncounted_query", "result", "started_at")
    result: R

    def __init__(self) -> None:
        self.started_at = trio.current_time()
        self.done = Latch()
        self.error: ResolveError | None = None
        # The lookup has cost the SA a query. The first request that sees this counts it as its own, and clears it.
        self.has_uncounted_query = False

    async def outcome(self) -> R:
        await self.done.wait()
        if self.error:
            raise self.error.copy()
        return self.result


class Wait(NamedTuple):
    """No answer yet: attempt the request again once `done` is set, or at `until`."""

    step: Step
    done: Latch
    until: float = math.inf
    lookup: PendingLookup[Any] | None = None  # If this fails, so does the request.
    is_for_sa: bool = False  # The request waits for the SA, and so is no hit.
    survives_failure: bool = False  # The request may have an answer even if the lookup fails.


class PendingLookups(Generic[K, R]):
    """The lookups of one kind that are under way on one port or endpoint, by key, and their recent failures."""

    def __init__(self, lifetime: Lifetime, step: Step, counters: LookupCounters) -> None:
        self._lifetime = lifetime
        self._step = step
        self._counters = counters
        self._by_user: Counter[int] = Counter()
        self.running: dict[K, PendingLookup[R]] = {}
        self.failures: Bounded[K, tuple[float, ResolveError]] = Bounded(MAX_FAILURES)

    def recent_failure(self, key: K) -> ResolveError | None:
        until, error = self.failures.get(key, (-math.inf, None))
        return error.copy() if error and trio.current_time() < until else None

    def has_room(self, terms: Terms = _OWN_TERMS) -> bool:
        limit = MAX_PENDING if terms.may_wait else MAX_UNAWAITED
        if len(self.running) >= MAX_PENDING_OF_ALL:
            limit = _ASSURED_PENDING
        return not self._lifetime.ended and (terms.is_kernel or self._by_user[terms.asker.uid] < limit)

    def join(self, key: K, work: Callable[[], Awaitable[R]], terms: Terms = _OWN_TERMS) -> PendingLookup[R]:
        """`work` is called only if no lookup for that key is under way."""
        if lookup := self.running.get(key):
            return lookup
        if self._lifetime.ended:
            raise self._port_changed()
        if not self.has_room(terms):
            self._counters.shed += 1
            cause = "too many lookups are under way"
            raise ResolveError(Status.ENODATA, self._step, cause, "see who asks with acmctl top")
        lookup = self.running[key] = PendingLookup()
        # The kernel's lookups have a limit of their own, so they do not use up that of the program's user.
        uid = KERNEL.uid if terms.is_kernel else terms.asker.uid
        self._by_user[uid] += 1
        self._counters.pending += 1
        self._lifetime.spawn(partial(self._run, key, work, lookup, uid))
        return lookup

    def miss(self, key: K, work: Callable[[], Awaitable[R]], terms: Terms) -> Wait:
        """Join, unless the same lookup has just failed."""
        if error := self.recent_failure(key):
            raise error
        lookup = self.join(key, work, terms)
        return Wait(self._step, lookup.done, lookup=lookup)

    def _port_changed(self) -> PortChanged:
        return PortChanged(Status.ENODATA, self._step, "the port changed during the lookup", "try again")

    async def _run(self, key: K, work: Callable[[], Awaitable[R]], lookup: PendingLookup[R], uid: int) -> None:
        try:
            lookup.result = await work()
        except ResolveError as error:
            lookup.error = error.copy()
            self.failures.put(key, (trio.current_time() + FAILURE_MEMORY_S, lookup.error))
        except BaseException:
            lookup.error = self._port_changed()
            raise
        finally:
            del self.running[key]
            self._by_user[uid] -= 1
            self._counters.pending -= 1
            lookup.done.set()
