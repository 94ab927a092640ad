"""How many path queries a port may have at the SA, and how long it waits for them.

The SA serves all ports from one queue. A slow SA is nearly always one whose queue is long, and a further query or a
resend only makes it longer. But a port cannot tell whether the queue is somebody else's, which it should simply
tolerate, or that of thousands of ports like itself, which must all hold back.

So a port tolerates the queue that it finds, and adds little to it. It begins with one query in flight, and takes that
query's latency as the queue that was there before it. Its aim is twice that latency plus 50 ms, but at most a quarter
of a second more than it. At each answer the window, which is the number of queries in flight, is scaled by
aim / latency, and at most doubles. Behind a steady queue of up to a quarter of a second the window thus doubles in each
round trip. In a crowd it stops growing once the crowd has brought the latency up to the aim.

From outside, a long queue also looks just like a dead SA. So each wait here grows with the queue that a launch on this
subnet could make.

Nothing here does I/O or reads a clock, so the benchmark's model runs these very classes on thousands of nodes.
"""

from __future__ import annotations

import math
import random

# This is OpenSM's time for one query. When every port has a query at the SA, the queue is this long for each port.
_QUERY_S = 38e-6
# An SA with no queue answers in about a millisecond. One that takes this long is serving hundreds of ports.
CROWDED_S = 0.02

LARGEST_WINDOW = 128
# A short queue keeps the SA as busy as a long one, and wastes fewer queries that are in flight when a table comes.
_LEAST_ADDED_S = 0.05
_MOST_ADDED_S = 0.25
# A node with no daemon gives the SA 2 s for a route, so the queue must stay shorter than that.
_HIGHEST_AIM_S = 1.8
_FASTEST_GROWTH = 2
# A latency from longer ago says nothing about the present queue.
_LATENCY_HOLDS_S = 6.0

# If the SA is dead and was not slow just before, the kernel's own query starts so much later than with no daemon.
_SHORTEST_HOLD_S = 0.4
_LONGEST_HOLD_S = 3.0

# Too low a guess would make small jobs fetch tables that cost more than they save. Too high a guess only delays the
# first table, which then gives the true number.
_ASSUMED_PORTS = 20_000


class SubnetSize:
    """How many ports the subnet has.

    A table that lists every port gives the true number. Before that the subnet's highest LID stands in for it, which
    the port's switch knows as its LinearFDBTop. With neither, the subnet is taken to be large.
    """

    def __init__(self) -> None:
        self.ports = _ASSUMED_PORTS
        self.counted = False
        self.highest_lid: int | None = None  # as the switch last gave it

    def note_highest_lid(self, lid: int, lmc: int) -> None:
        """A count stays in force until the highest LID changes, which shows that ports have come or gone."""
        if not self.counted or self.highest_lid not in (None, lid):
            self.ports = max(1, lid >> lmc)
            self.counted = False
        self.highest_lid = lid

    def note_count(self, ports: int) -> None:
        self.ports = ports
        self.counted = True


class Pace:
    """What one port has seen of the SA's latency, and the window and the waits that follow from it."""

    def __init__(self, size: SubnetSize, largest_window: int = LARGEST_WINDOW) -> None:
        self._size = size
        self._largest_window = largest_window
        self._window = 1.0
        # Each port rounds its window up at another point, or the windows of a crowd would all pass 2 together.
        self._rounding = random.random()
        self._first_s = 0.0
        self._was_idle = True
        self._latest_s = 0.0
        self.heard_at = -math.inf  # when the SA last gave a reply that was neither BUSY nor a redirect
        self.smoothed_s: float | None = None

    def _is_recent(self, now: float) -> bool:
        return now - self.heard_at < _LATENCY_HOLDS_S

    def latency_s(self, now: float) -> float:
        """How long the latest reply took, or 0 if that was long ago."""
        return self._latest_s if self._is_recent(now) else 0.0

    def window(self, now: float) -> int:
        """How many queries may be in flight. After a pause, a port starts again with one."""
        return int(self._window + self._rounding) if self._is_recent(now) else 1

    def was_idle(self) -> None:
        """No query of this port was waiting, so the queue that the next one meets may be somebody else's."""
        self._was_idle = True

    def window_in_use(self, queries: int, now: float) -> float:
        """The part of the window that so many waiting queries fill. Only that part can grow."""
        return max(1, min(self._window, queries)) if self._is_recent(now) else 1

    def answered(self, latency_s: float, window_in_use: float, now: float) -> None:
        """`window_in_use` is that of the moment when the query was sent."""
        # A queue that this port helped to make takes a round trip to drain. If it counted as somebody else's, each
        # short pause would raise the aim of every port in a crowd.
        if self._was_idle and now - latency_s >= self.heard_at + self._latest_s:
            self._first_s = latency_s
        self._was_idle = False
        aim_s = min(_HIGHEST_AIM_S, self._first_s + min(_MOST_ADDED_S, self._first_s + _LEAST_ADDED_S))
        growth = aim_s / max(latency_s, aim_s / _FASTEST_GROWTH)
        self._window = max(1, min(self._largest_window, window_in_use * growth))
        self._latest_s = latency_s
        self.heard_at = now
        smoothed_s = latency_s if self.smoothed_s is None else self.smoothed_s
        self.smoothed_s = smoothed_s + (latency_s - smoothed_s) / 8

    def congested(self) -> None:
        """A query was lost, or the SA said BUSY."""
        self._window = max(1, self._window / 2)

    def _longest_queue_s(self) -> float:
        """A generous bound on the queue of a launch, which has a query from each port and some tables."""
        return min(_LONGEST_HOLD_S, max(_SHORTEST_HOLD_S, 4 * self._size.ports * _QUERY_S))

    def kernel_hold_s(self, now: float) -> float:
        """How long we hold the kernel's requests while the SA is silent. The kernel then asks the SA itself.

        In a crowd there is no such limit, since all ranks of all nodes would then turn to the SA together.
        """
        return math.inf if self.latency_s(now) > CROWDED_S else self._longest_queue_s()

    def resend_after_s(self, now: float, timeout_s: float) -> float:
        """How long a request waits before it is sent again. `timeout_s` is the option `timeout`.

        Jitter adds up to half, and one resend must still go before that hold ends. Any sooner, and the resends into
        somebody else's long queue would more than double what a job of a few peers costs the SA.
        """
        return max(min(timeout_s, self._longest_queue_s() / 1.5), 3 * self.latency_s(now))

    def resend_table_after_s(self, now: float) -> float:
        """A table also takes time to compute and to send, and later queries overtake it meanwhile."""
        return max(0.25, 4 * self.latency_s(now)) + self._size.ports * _QUERY_S / 2
