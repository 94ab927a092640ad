"""When a port stops sending a query for each peer, and fetches its table instead.

A burst is a port's run of misses for one table, which a pause of 3 s ends. A table costs the SA as much as N / 32
queries, where N is the number of ports in the subnet. So a table must pay for itself, and a burst cannot know how many
more peers will be asked for. It decides as follows.

1. Its first N / 32 answers do not count, so a small job costs the SA what it would with no daemon. While most of
   its answers are slow, only the first 4 do not count: many ports are then asking, and a table is likely to serve
   several of them. A few slow answers show no crowd, since another job's table delays them too.
2. It draws a number from 0 to N / 32 at random, and fetches after so many answers that count. The ports of one switch
   share a table, so the one with the lowest number fetches for all. Between them they have then spent about one
   table's worth of queries, however many they are, and nobody had to be elected.
3. When another port of the switch announces a fetch, this one puts its own off for a few round trips. It goes on with
   queries meanwhile, so nothing is lost if that table never comes.
4. After a table, good or bad, counting begins again, and the first N / 32 answers never count. So tables that keep
   failing cost the SA no more than the queries between them.

The states are these, and only the methods of `Burst` change them:

    QUERYING --fetch()--> FETCHING --fetch_is_late()--> FETCH_LATE
        ^                     |                              |
        +---------------------+------- fetch_ended() --------+

Nothing here does I/O or reads a clock, so the benchmark's model and `acmd --watch` run this very class.
"""

from __future__ import annotations

import math
import random
from enum import Enum, auto

from acmd.fabric.pace import CROWDED_S, SubnetSize

PAUSE_S = 3.0
# OpenSM spends as long on one query as on so many paths of a table.
PATHS_PER_QUERY = 32
_UNCOUNTED_IN_A_CROWD = 4
# A table that another port has announced should come within so many of the SA's round trips.
_ROUND_TRIPS_DEFERRED = 6
_SHORTEST_DEFERRAL_S = 0.1
# A port that announces tables and never sends one must not keep this one from fetching.
_MOST_DEFERRALS = 4


class State(Enum):
    QUERYING = auto()  # Each miss gets a query.
    FETCHING = auto()  # The port has asked for its table, and misses wait for that.
    FETCH_LATE = auto()  # The table may still come, but misses get queries again.


class Burst:
    """Only the SA's answers count towards a table. Misses must not, since they can arrive all at once."""

    def __init__(self, size: SubnetSize, now: float) -> None:
        self._size = size
        self._state = State.QUERYING
        self._misses = 0
        self._active_at = now
        self._answers = 0
        self._slow_answers = 0
        self._has_had_table = False
        self._fraction_drawn = random.random()
        self._deferred_until = -math.inf
        self._deferrals = 0

    @property
    def state(self) -> State:
        return self._state

    # ---- The burst's life ----

    def miss_began(self) -> None:
        self._misses += 1

    def miss_ended(self, now: float) -> None:
        self._misses -= 1
        self._active_at = now

    def ends_at(self, now: float) -> float:
        """When the burst ends, unless there is another miss before then."""
        return (now if self._misses else self._active_at) + PAUSE_S

    # ---- Counting ----

    def answered(self, latency_s: float) -> None:
        """The SA has given the path to one more peer."""
        self._answers += 1
        self._slow_answers += latency_s > CROWDED_S

    @property
    def _table_cost(self) -> float:
        """What a table costs the SA, in queries."""
        return self._size.ports / PATHS_PER_QUERY

    @property
    def _uncounted(self) -> float:
        if self._slow_answers > self._answers / 2 and not self._has_had_table:
            return _UNCOUNTED_IN_A_CROWD
        return max(_UNCOUNTED_IN_A_CROWD, self._table_cost)

    @property
    def should_listen(self) -> bool:
        """Whether a table may soon be due. Listening for other ports' tables needs a queue pair, so it begins late."""
        return self._answers >= self._uncounted / 2 or self._slow_answers >= _UNCOUNTED_IN_A_CROWD / 2

    def is_table_due(self, now: float) -> bool:
        """Whether the next miss should fetch the table instead of sending a query."""
        if self._state is not State.QUERYING or now < self._deferred_until:
            return False
        return self._answers >= self._uncounted + int(self._fraction_drawn * self._table_cost)

    # ---- Tables ----

    def defer(self, latency_s: float, now: float) -> None:
        """Another port of the switch has announced a table."""
        if self._deferrals < _MOST_DEFERRALS:
            self._deferrals += 1
            self._deferred_until = now + max(_SHORTEST_DEFERRAL_S, _ROUND_TRIPS_DEFERRED * latency_s)

    def fetch(self) -> None:
        assert self._state is State.QUERYING
        self._state = State.FETCHING

    def fetch_is_late(self) -> None:
        assert self._state is State.FETCHING
        self._state = State.FETCH_LATE

    def fetch_ended(self) -> None:
        assert self._state is not State.QUERYING
        self._state = State.QUERYING
        self.count_again()

    def count_again(self) -> None:
        """The port has had a table, from the SA or from another port."""
        self._has_had_table = True
        self._answers = 0
        self._slow_answers = 0
        self._fraction_drawn = random.random()
