"""The rules for a burst: a port's run of lookups for one partition and service, which a pause of a few seconds ends.

`Burst` chooses between a single query, fetching the port's own table, and using the tables that other ports share.
`Checks` says when a table that is not the SA's answer to the very question may be used. Neither does I/O or reads a
clock, so a model can run tens of thousands of them.
"""

from __future__ import annotations

import math
import random
from enum import Enum, auto

from acmd.wire.ib import Gid

PAUSE_S = 3.0
CHECKS = 4
CHECKS_LAST_S = 60.0
FETCHERS = 16
# An SA that answers this soon has no crowd to serve, so a port may fetch its table after a few such answers.
QUICK_S = 0.005
_QUICK_ANSWERS = 8
# Otherwise the number of answers is drawn from a range of N / 8, so that about 8 of N ports fetch in each round trip.
_PORTS_PER_ANSWER = 8
_WIDEST_SPREAD = 8
# The tables that were announced should come within so many of the SA's round trips.
_ROUND_TRIPS_FOR_TABLES = 6
_SHORTEST_WAIT_FOR_TABLES_S = 0.1


class Action(Enum):
    QUERY = auto()
    FETCH = auto()
    USE_SHARED = auto()


class Burst:
    """Only the SA's answers count towards a table. Misses must not, since they can arrive all at once."""

    def __init__(self) -> None:
        self._spread = 1
        self.is_listening = False
        self._announced: set[int] = set()
        self._shared: set[int] = set()
        self._all_announced_at = math.inf
        self._all_answers = 0
        self.draw_again()

    def draw_again(self) -> None:
        """Start counting afresh, as after a table."""
        self._answers = 0
        self._quick_answers = 0
        self._fraction = random.random()

    def answered(self, latency_s: float) -> None:
        """The SA has given the path to one more peer."""
        self._all_answers += 1
        self._answers += 1
        self._quick_answers += latency_s <= QUICK_S

    def lost(self) -> None:
        """A request had to be sent again, perhaps because tables fill the SM's link. So the next comes later."""
        self._spread = min(_WIDEST_SPREAD, 2 * self._spread)
        self._answers = min(self._answers, CHECKS)
        self._fraction = random.random()

    def listen(self) -> None:
        self.is_listening = True
        self._announced.clear()
        self._shared.clear()
        self._all_announced_at = math.inf

    def stop_listening(self) -> None:
        self.is_listening = False

    def heard(self, port: int, now: float, *, table: bool) -> None:
        """Another port has announced that it fetches its table or, with `table`, has shared it."""
        if len(self._announced) < FETCHERS:
            self._announced.add(port)
            if len(self._announced) == FETCHERS:
                self._all_announced_at = now
        if table and len(self._shared) < FETCHERS:
            self._shared.add(port)

    def next_action(self, subnet_size: int, latency_s: float, now: float) -> Action:
        """What to do about the next miss. A port never waits for others' tables, but goes on with single queries."""
        if self.is_listening and len(self._announced) == FETCHERS:
            wait_s = max(_SHORTEST_WAIT_FOR_TABLES_S, _ROUND_TRIPS_FOR_TABLES * latency_s)
            is_overdue = now >= self._all_announced_at + wait_s
            if len(self._shared) >= (FETCHERS // 2 if is_overdue else FETCHERS):
                return Action.USE_SHARED if self._all_answers >= CHECKS else Action.QUERY
            if not is_overdue:
                return Action.QUERY
        drawn = CHECKS + int(self._fraction * self._spread * subnet_size / _PORTS_PER_ANSWER)
        return Action.FETCH if self._answers >= drawn or self._quick_answers >= _QUICK_ANSWERS else Action.QUERY


class Checks:
    """The port's own queries that have agreed with one table in this burst.

    The table may be used after those to 4 peers that clients asked for, and to one more that was drawn at random.
    """

    def __init__(self) -> None:
        self._agreed_at: dict[Gid, float] = {}  # the latest few, oldest first
        self._drawn_at = -math.inf
        self.valid_until = -math.inf

    def _asked_for_until(self) -> float:
        return min(self._agreed_at.values()) + CHECKS_LAST_S if len(self._agreed_at) == CHECKS else -math.inf

    def agreed(self, peer: Gid, at: float, *, drawn: bool) -> None:
        if drawn:
            self._drawn_at = at
        else:
            self._agreed_at.pop(peer, None)
            self._agreed_at[peer] = at
            if len(self._agreed_at) > CHECKS:
                del self._agreed_at[next(iter(self._agreed_at))]
        self.valid_until = min(self._asked_for_until(), self._drawn_at + CHECKS_LAST_S)

    def lack_only_the_drawn_one(self, now: float) -> bool:
        return self.valid_until <= now < self._asked_for_until()
