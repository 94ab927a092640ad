"""Keeping the entries that are in use young, within a budget. Nothing is rechecked unless a client asks for it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import trio

from acmd.cache.bounded import Bounded
from acmd.cache.budget import Budget
from acmd.cache.freshness import CONFIRM_AGE_S, RECHECK_AGE_S
from acmd.resolve.flights import Flight, Flights, Pending

K = TypeVar("K", bound=Hashable)

MAX_DUE = 4096
_IN_USE_S = 60.0  # an entry that has waited this long for its turn, with no further hit, loses it


class Rechecks(Generic[K]):
    """`in_bulk` is offered all that is due, and says whether it has taken them on."""

    def __init__(
        self,
        flights: Flights[K],
        budget: Budget,
        recheck: Callable[[K], Awaitable[object]],
        confirmed_at: Callable[[K], float | None],
        patience_s: float,
        in_bulk: Callable[[list[K]], bool] = lambda due: False,
    ) -> None:
        self._flights, self._budget, self._recheck = flights, budget, recheck
        self._confirmed_at, self._patience_s, self._in_bulk = confirmed_at, patience_s, in_bulk
        self._due: Bounded[K, float] = Bounded(MAX_DUE)  # when each was last hit
        self._work = trio.Event()

    def hit(self, key: K, age_s: float, *, patient: bool) -> None:
        """Raises Pending if the entry is old enough to wait for, and its recheck need not queue."""
        if age_s < RECHECK_AGE_S or self._flights.recent_failure(key):
            return
        now, flight = trio.current_time(), self._flights.running.get(key)
        if flight is None and not self._due and self._budget.take(now):
            flight = self._start(key)
        if flight is None:
            self._due.put(key, now)
            self._work.set()
        elif patient and age_s >= CONFIRM_AGE_S and now < flight.started_at + self._patience_s:
            raise Pending(flight, flight.started_at + self._patience_s)

    def _start(self, key: K) -> Flight | None:
        return self._flights.join(key, self._recheck) if self._flights.has_room() else None

    async def run(self) -> None:
        while True:
            await self._work.wait()
            await trio.sleep(self._budget.wait_s(trio.current_time()))
            now, due = trio.current_time(), {}
            for key, hit_at in list(self._due.items()):
                confirmed_at = self._confirmed_at(key)
                if confirmed_at is None or now - confirmed_at < RECHECK_AGE_S or now - hit_at > _IN_USE_S:
                    del self._due[key]
                else:
                    due[key] = confirmed_at
            if due and self._budget.take(now) and not self._in_bulk(list(due)):
                oldest = min(due, key=due.__getitem__)
                del self._due[oldest]
                self._start(oldest)
            if not self._due:
                self._work = trio.Event()
