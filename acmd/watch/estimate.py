"""Watch mode's estimate of how many of the kernel's path queries acmd would have kept from the SA. It does no I/O.

A query is spared:

- as a **repeat**, if the SA would have given the same path within the last 15 minutes;
- by a **table**, if a burst would have fetched one in that time. The daemon's own `Burst` decides that.

The watch asks the SA nothing. So it takes the SA to be quick and to have no QoS policy. Unless it is told the subnet's
size it takes that to be large, as the daemon would, which can only lower the estimate.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from acmd.base.containers import Bounded
from acmd.fabric.pace import SubnetSize
from acmd.paths.burst import Burst
from acmd.paths.cache import MAX_SINGLE_PATHS, MAX_TABLES
from acmd.paths.keys import SA_AGE_S, PathKey, TableKey
from acmd.wire.question import Question


class Estimate:
    """Counts, for each local port, the "queries" and those of them that are spared as "repeats" or "by_tables"."""

    def __init__(self, size: SubnetSize) -> None:
        self._size = size
        self.by_port: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        # Past these limits the oldest are forgotten, which can only lower the estimate.
        self._answered_at: Bounded[PathKey, float] = Bounded(MAX_SINGLE_PATHS)
        self._fetched_at: Bounded[TableKey, float] = Bounded(MAX_TABLES)
        self._bursts: Bounded[TableKey, Burst] = Bounded(MAX_TABLES)

    def add(self, question: Question, now: float) -> None:
        assert question.port, "the kernel always names the port"
        counts = self.by_port[question.port]
        counts["queries"] += 1
        key = PathKey(question.sgid, 0, question.pkey, question.dgid)
        if now - self._answered_at.get(key, -math.inf) < SA_AGE_S:
            counts["repeats"] += 1
        elif now - self._fetched_at.get(key.table, -math.inf) < SA_AGE_S:
            counts["by_tables"] += 1
        else:
            self._miss(key, now)

    def _miss(self, key: PathKey, now: float) -> None:
        burst = self._bursts.get(key.table)
        if burst is None or now >= burst.ends_at(now):
            burst = Burst(self._size, now)
            self._bursts.put(key.table, burst)
        burst.miss_began()
        if burst.is_table_due(now):
            self._fetched_at.put(key.table, now)
            burst.count_again()
        else:
            self._answered_at.put(key, now)
            burst.answered(latency_s=0)
        burst.miss_ended(now)
