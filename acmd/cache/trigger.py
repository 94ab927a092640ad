"""When one table costs the SA less than the single queries that it would save."""

from __future__ import annotations

import math

from acmd.cache.freshness import table_cost
from acmd.cache.keys import PathKey

FEWEST_MISSES = 8
RECENT_S = 30.0
FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S = 30.0, 3600.0


def table_threshold(subnet_size: int) -> int:
    return max(FEWEST_MISSES, table_cost(subnet_size))


class TableTrigger:
    """Counts the recent, distinct, successful misses that one table could have answered."""

    def __init__(self) -> None:
        self.misses: dict[PathKey, float] = {}
        self._back_off_s = FIRST_BACK_OFF_S
        self._not_before = -math.inf

    def note_miss(self, key: PathKey, now: float) -> None:
        if self.allowed(now):
            self.misses.pop(key, None)
            self.misses[key] = now

    def recent_misses(self, now: float) -> int:
        while self.misses and self.misses[oldest := next(iter(self.misses))] < now - RECENT_S:
            del self.misses[oldest]
        return len(self.misses)

    def allowed(self, now: float) -> bool:
        return now >= self._not_before

    def succeeded(self) -> None:
        self.misses.clear()
        self._back_off_s = FIRST_BACK_OFF_S

    def failed(self, now: float) -> None:
        self.misses.clear()
        self._not_before = now + self._back_off_s
        self._back_off_s = min(LONGEST_BACK_OFF_S, 2 * self._back_off_s)
