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

from acmd.cache.bounded import Bounded
from acmd.cache.counters import LookupCounters
from acmd.cache.timing import FAILURE_MEMORY_S
from acmd.lookup.errors import ResolveError
from acmd.lookup.lifetime import Lifetime
from acmd.lookup.terms import Terms
from acmd.wire.acm import Status
from acmd.wire.origins import Step

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")

# For each user. A NODELAY client is not slowed by its own lookups, and would start them without end.
MAX_FLIGHTS = 4096
MAX_UNAWAITED_FLIGHTS = 512
# Once all users together have that many, each may still have a few.
MAX_FLIGHTS_OF_ALL = 2 * MAX_FLIGHTS
_ASSURED_FLIGHTS = 64
MAX_FAILURES = 4096
_OWN_TERMS = Terms()


class Flight(Generic[R]):
    """One lookup, and in the end its result or its error."""

    __slots__ = ("done", "error", "result", "started_at")
    result: R

    def __init__(self) -> None:
        self.started_at = trio.current_time()
        self.done = trio.Event()
        self.error: ResolveError | None = None

    async def outcome(self) -> R:
        await self.done.wait()
        if self.error:
            raise self.error.copy()
        return self.result


class Wait(NamedTuple):
    """Not yet: attempt again once `done` is set, or at `until`. If `flight` fails, so does the request."""

    step: Step
    done: trio.Event
    until: float = math.inf
    flight: Flight[Any] | None = None
    # Only where `done` is sure to be set within a second. Add one, and be called then: that needs no task or timer.
    callbacks: list[Callable[[], None]] | None = None

    def whatever_the_outcome(self) -> Wait:
        """The same, for a request that may have an answer even if the flight fails."""
        return self._replace(flight=None)


class Flights(Generic[K, R]):
    """The flights of one kind on one port or endpoint, by key, and their recent failures."""

    def __init__(self, lifetime: Lifetime, step: Step, counters: LookupCounters) -> None:
        self._lifetime = lifetime
        self._step = step
        self._counters = counters
        self._by_share: Counter[Hashable] = Counter()
        self.running: dict[K, Flight[R]] = {}
        self.failures: Bounded[K, tuple[float, ResolveError]] = Bounded(MAX_FAILURES)

    def recent_failure(self, key: K) -> ResolveError | None:
        until, error = self.failures.get(key, (-math.inf, None))
        return error.copy() if error and trio.current_time() < until else None

    def has_room(self, terms: Terms = _OWN_TERMS) -> bool:
        limit = MAX_FLIGHTS if terms.may_wait else MAX_UNAWAITED_FLIGHTS
        if len(self.running) >= MAX_FLIGHTS_OF_ALL:
            limit = _ASSURED_FLIGHTS
        return not self._lifetime.ended and self._by_share[terms.share] < limit

    def join(self, key: K, work: Callable[[], Awaitable[R]], terms: Terms = _OWN_TERMS) -> Flight[R]:
        """`work` is called only if no flight for that key is under way."""
        if flight := self.running.get(key):
            return flight
        if self._lifetime.ended:
            raise self._port_changed()
        if not self.has_room(terms):
            self._counters.shed += 1
            cause = "too many lookups are under way; see who asks with acmctl top"
            raise ResolveError(Status.ENODATA, self._step, cause)
        flight = self.running[key] = Flight()
        self._by_share[terms.share] += 1
        self._counters.pending += 1
        self._lifetime.spawn(partial(self._fly, key, work, flight, terms.share))
        return flight

    def miss(self, key: K, work: Callable[[], Awaitable[R]], terms: Terms) -> Wait:
        """Join, unless the same lookup has just failed."""
        if error := self.recent_failure(key):
            raise error
        flight = self.join(key, work, terms)
        return Wait(self._step, flight.done, flight=flight)

    def _port_changed(self) -> ResolveError:
        return ResolveError(Status.ENODATA, self._step, "the port changed during the lookup; try again")

    async def _fly(self, key: K, work: Callable[[], Awaitable[R]], flight: Flight[R], share: Hashable) -> None:
        try:
            flight.result = await work()
        except ResolveError as error:
            flight.error = error.copy()
            self.failures.put(key, (trio.current_time() + FAILURE_MEMORY_S, flight.error))
        except BaseException:
            flight.error = self._port_changed()
            raise
        finally:
            del self.running[key]
            self._by_share[share] -= 1
            self._counters.pending -= 1
            flight.done.set()
