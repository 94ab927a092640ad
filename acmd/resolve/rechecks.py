"""Keeping the entries that are in use young, within a budget. Nothing is rechecked unless a client asks for it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Generic, TypeVar

import trio

from acmd.cache.bounded import Bounded
from acmd.cache.budget import Budget
from acmd.cache.freshness import CONFIRM_AGE_S, IDLE_AGE_S, RECHECK_AGE_S
from acmd.resolve.flights import Flight, Flights, Pending

K = TypeVar("K", bound=Hashable)

MAX_DUE = 4096
_IN_USE_S = 15.0  # an entry that has waited this long for its turn, with no further hit, loses it


class Rechecks(Generic[K]):
    """`reserve` confirms long-idle entries, as a job starts. `in_bulk` takes on a key with others that are due."""

    def __init__(
        self,
        flights: Flights[K],
        budget: Budget,
        recheck: Callable[[K], Awaitable[object]],
        confirmed_at: Callable[[K], float | None],
        patience_s: float,
        reserve: Budget | None = None,
        in_bulk: Callable[[K, Iterable[K]], bool] = lambda key, due: False,
    ) -> None:
        self._flights, self._budget, self._reserve, self._recheck = flights, budget, reserve, recheck
        self._confirmed_at, self._patience_s, self._in_bulk = confirmed_at, patience_s, in_bulk
        self._due: Bounded[K, tuple[float, float]] = Bounded(MAX_DUE)  # when each was confirmed, and last hit
        self._work = trio.Event()

    def hit(self, key: K, age_s: float, *, patient: bool) -> None:
        """Raises Pending if the entry is old enough to wait for, and its recheck need not queue."""
        if age_s < RECHECK_AGE_S or self._flights.recent_failure(key):
            return
        now, flight = trio.current_time(), self._flights.running.get(key)
        if flight is None and not self._due and self._take(now, age_s):
            flight = self._start(key)
        if flight is None:
            self._due.put(key, (now - age_s, now))
            self._work.set()
        elif patient and age_s >= CONFIRM_AGE_S and now < flight.started_at + self._patience_s:
            raise Pending(flight, flight.started_at + self._patience_s)

    def _take(self, now: float, age_s: float) -> bool:
        return self._budget.take(now) or bool(self._reserve and age_s >= IDLE_AGE_S and self._reserve.take(now))

    def _start(self, key: K) -> Flight | None:
        return self._flights.join(key, self._recheck) if self._flights.has_room() else None

    def _oldest_due(self, now: float) -> K | None:
        """Drops those before it that are no longer in use, or have been confirmed or forgotten meanwhile."""
        for key in sorted(self._due, key=self._due.__getitem__):
            confirmed_at = self._confirmed_at(key) if now - self._due[key][1] <= _IN_USE_S else None
            if confirmed_at is not None and now - confirmed_at >= RECHECK_AGE_S:
                return key
            del self._due[key]
        return None

    async def run(self) -> None:
        while True:
            await self._work.wait()
            await trio.sleep(self._budget.wait_s(trio.current_time()))
            now = trio.current_time()
            if (oldest := self._oldest_due(now)) is not None and self._budget.take(now):
                in_use = (key for key, (_, hit_at) in self._due.items() if now - hit_at <= _IN_USE_S)
                if not self._in_bulk(oldest, in_use):
                    del self._due[oldest]
                    self._start(oldest)
            if not self._due:
                self._work = trio.Event()
