"""How many requests a port may have at the SA, and how long it waits for them. Nothing here does I/O or reads a clock.

A slow SA is nearly always one with a queue, and a further request or a resend only lengthens that queue. From outside,
a queue looks just like a dead SA, so every wait here grows with the queue that the subnet could make.
"""

from __future__ import annotations

import bisect
import math

# OpenSM's time for one query. When every port has a request at the SA, the queue is this long for each port.
_QUERY_S = 38e-6
# A port takes more room at the SA only while replies come this soon.
_SHORT_QUEUE_S = 0.2
# An SA with no queue answers in about a millisecond. One that takes this long is serving hundreds of ports.
_CROWDED_S = 0.02
# The kernel's own query to a dead SA starts between these two times later than with no daemon.
_SHORTEST_PATIENCE_S = 0.4
_LONGEST_PATIENCE_S = 3.0
# A latency from longer ago says nothing about the present queue.
_LATENCY_HOLDS_S = 6.0
_MOST_LIDS_SEEN = 2048
# A port that has seen only low LIDs may be in a far larger subnet. So each wait allows for this many times
# the ports seen. A needless resend adds one request to the queue. Giving up too early adds ten for each rank, since
# the kernel resends too, and with the smaller margin that makes routes fail in a launch of 40,000.
_RESEND_MARGIN = 16
_PATIENCE_MARGIN = 128


class SubnetSize:
    """How many ports the subnet has. The SA has no cheap way to tell.

    The ports are counted when a table comes. Until then they are estimated from the LIDs seen, which an SM hands out
    from 1. LMC multiplies LIDs, and a few may lie far from the rest, so both are allowed for.
    """

    def __init__(self) -> None:
        self.ports = 1
        self.counted = False
        self._highest_counted = 0
        self._least = 1
        self._seen: list[int] = []

    def note_own_lid(self, lid: int, lmc: int) -> None:
        """The own LID is never taken for an outlier, since all ranks of a job may begin with the lowest peers."""
        self.note_lid(lid, lmc)
        if not self.counted:
            self._least = lid >> lmc
            self.ports = max(self.ports, self._least)

    def note_lid(self, lid: int, lmc: int) -> None:
        """A LID above all that the last table had shows that the subnet has grown since."""
        number = lid >> lmc
        at = bisect.bisect_left(self._seen, number)
        if lid <= self._highest_counted or number in self._seen[at : at + 1] or len(self._seen) >= _MOST_LIDS_SEEN:
            return
        self._seen.insert(at, number)
        median = self._seen[(len(self._seen) - 1) // 2]
        self.ports = max(self._least, self._seen[bisect.bisect_right(self._seen, 4 * median) - 1])
        self.counted = False

    def note_count(self, ports: int, highest_lid: int) -> None:
        self.ports = self._least = ports
        self.counted = True
        self._highest_counted = highest_lid
        self._seen.clear()


class Pace:
    """What one port has seen of the SA's latency, and the window and the waits that follow from it."""

    def __init__(self, size: SubnetSize, largest_window: int) -> None:
        self._size = size
        self._largest_window = largest_window
        self._window = 1
        self._latest_s = 0.0
        self.heard_at = -math.inf  # when the SA last gave a reply that was neither BUSY nor a redirect
        self.smoothed_s: float | None = None

    def latency_s(self, now: float) -> float:
        """How long the latest reply took, or 0 if that was long ago."""
        return self._latest_s if now - self.heard_at < _LATENCY_HOLDS_S else 0.0

    def window(self, now: float) -> int:
        """How many requests may be in flight. After a pause, a port starts again with one."""
        return self._window if now - self.heard_at < _LATENCY_HOLDS_S else 1

    def answered(self, latency_s: float, in_flight: int, now: float) -> None:
        """`in_flight` includes the request that was answered. A window that is not full does not grow."""
        window = self.window(now)
        if latency_s > _SHORT_QUEUE_S:
            window = max(1, window // 2)
        elif in_flight >= window:
            window = min(self._largest_window, window + 1)
        self._window = window
        self._latest_s = latency_s
        self.heard_at = now
        smoothed_s = latency_s if self.smoothed_s is None else self.smoothed_s
        self.smoothed_s = smoothed_s + (latency_s - smoothed_s) / 8

    def congested(self) -> None:
        """A request was lost, or the SA said BUSY."""
        self._window = max(1, self._window // 2)

    def _queue_bound_s(self, margin: int) -> float:
        """A generous bound on the queue of a launch, which has a request from each port and some tables."""
        ports = self._size.ports if self._size.counted else margin * self._size.ports
        return min(_LONGEST_PATIENCE_S, max(_SHORTEST_PATIENCE_S, 4 * ports * _QUERY_S))

    def patience_s(self, now: float) -> float:
        """How long the SA may say nothing before those who have another way out stop waiting for it.

        In a crowd there is no such limit, since all ranks of all nodes would then turn to the SA together.
        """
        return math.inf if self.latency_s(now) > _CROWDED_S else self._queue_bound_s(_PATIENCE_MARGIN)

    def resend_after_s(self, now: float) -> float:
        return max(self._queue_bound_s(_RESEND_MARGIN) / 2, 3 * self.latency_s(now))

    def resend_table_after_s(self, now: float) -> float:
        """A table also takes time to compute and to send, and later queries overtake it meanwhile."""
        return max(0.25, 4 * self.latency_s(now)) + self._size.ports * _QUERY_S / 2
