"""What one port has seen of the SA's pace, and the waits that follow from it.

A slow SA is nearly always a queue, and from outside a long queue looks just like a dead SA. So a port waits longer
than its options say only with evidence of a queue, and only for as long as a launch on its subnet could explain.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from acmd.lookup.size import SubnetSize
from acmd.lookup.timing import LONGEST_TABLE_WAIT_S, QUERY_COST_S, launch_s, table_wait_s
from acmd.wire.ib import UNICAST_LIDS

_QUEUE_LATENCY_S = 0.05  # an SA with no queue answers in a millisecond
_EVIDENCE_S = 10.0  # a latency measured longer ago says nothing about now


class Pace:
    """The latest latency, and when the SA was last heard."""

    def __init__(self, size: SubnetSize, patience_s: float) -> None:
        self._size = size
        self._patience_s = patience_s
        self.heard_at = -math.inf
        self.smoothed_s: float | None = None
        self._tables_asked = 0
        self._latest_s = 0.0
        self._measured_at = -math.inf
        self._crowd = 0.0  # how many ports like this one would explain the latest latency

    def measured(self, latency_s: float, in_flight: int, now: float) -> None:
        smoothed_s = latency_s if self.smoothed_s is None else self.smoothed_s
        self.smoothed_s = smoothed_s + (latency_s - smoothed_s) / 8
        self._latest_s = latency_s
        self._measured_at = now
        self._crowd = latency_s / in_flight / QUERY_COST_S

    def expected_s(self, asked_at: float) -> float:
        """How long the SA will take over a request made then; 0 if nothing is known."""
        return self._latest_s if asked_at - self._measured_at < _EVIDENCE_S else 0.0

    def is_queueing(self, asked_at: float) -> bool:
        return self.expected_s(asked_at) >= _QUEUE_LATENCY_S

    @contextmanager
    def table_asked(self) -> Iterator[None]:
        """If this port wants its table, so may every other."""
        self._tables_asked += 1
        try:
            yield
        finally:
            self._tables_asked -= 1

    def suspected_sizes(self, now: float) -> list[int]:
        """Subnet sizes, far above the one that the port has seen, at which a crowd would explain the SA's latency.

        Only those at which it would have to wait longer than usual for its table.
        """
        sizes = []
        size = min(self._crowd, len(UNICAST_LIDS)) if self.is_queueing(now) and not self._size.counted else 0
        while size > 2 * self._size.ports and 3 * launch_s(size) > self._patience_s:
            sizes.append(int(size))
            size /= 2
        return sizes

    def _queued_ports(self) -> float:
        """Before its first table a port has seen only some of the LIDs, but it feels the whole crowd."""
        ports = self._size.ports
        return ports if self._size.counted else max(ports, min(self._crowd, 2 * ports))

    def longest_wait_s(self, asked_at: float) -> float:
        """How long a miss from then may take in all, if the SA has a queue; 0 if there is no sign of one."""
        return table_wait_s(self._queued_ports()) if self.is_queueing(asked_at) else 0.0

    def patience_s(self, asked_at: float) -> float:
        """How long a request made then may go unanswered."""
        if not self.is_queueing(asked_at):
            return self._patience_s
        # Behind its own table, or behind those of the other ports.
        queue_s = 3 * launch_s(self._queued_ports()) if self._tables_asked else 1.5 * launch_s(self._size.ports)
        # Time for a witness to be answered and, if the SA is there, for a resend too.
        round_trips = 5 if self.heard_at > asked_at else 2.5
        slow_s = round_trips * self.expected_s(asked_at) + 1
        return max(self._patience_s, min(LONGEST_TABLE_WAIT_S, max(queue_s, slow_s)))
