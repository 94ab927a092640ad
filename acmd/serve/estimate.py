"""Watch mode's estimate of how many of the kernel's path queries acmd would have kept from the SA. It does no I/O.

The rule is a simple form of the daemon's own, and takes QoS to be on, under which acmd spares less. A query is spared:

- as a **repeat**, if the SA would have answered the very same question within the last 15 minutes;
- by a **table**, if its burst has already cost the SA 10 requests.

A burst is a port's run of queries for one partition, service and class. All ephemeral TCP ports are one service.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from acmd.base.containers import Bounded
from acmd.wire.question import EPHEMERAL_PORTS, TCP_SERVICES, Question

ANSWER_LIFE_S = 900.0  # the daemon asks the SA again after so long, and until then confirms a path by echoes
BURST_PAUSE_S = 3.0
LONGEST_BURST_S = 60.0  # the checks on which the daemon trusts a table last no longer
REQUESTS_PER_BURST = 10  # with an SA that answers quickly: 8 queries, the GetTable, and one query that checks it
MAX_ANSWERS = 65536  # past these limits the oldest are forgotten, which can only lower the estimate
MAX_BURSTS = 4096

_EPHEMERAL_SERVICES = range(TCP_SERVICES + EPHEMERAL_PORTS.start, TCP_SERVICES + EPHEMERAL_PORTS.stop)


@dataclass(slots=True)
class _Burst:
    began_at: float
    latest_at: float
    requests: int = 0


def _burst_key(question: Question) -> Question:
    qos = question.qos
    if qos.service_id is not None and qos.service_id in _EPHEMERAL_SERVICES:
        qos = qos._replace(service_id=_EPHEMERAL_SERVICES.start)
    return Question(sgid=question.sgid, pkey=question.pkey, qos=qos, port=question.port)


class Estimate:
    """Counts, for each local port, the "queries" and those of them that are spared as "repeats" or "by_tables"."""

    def __init__(self) -> None:
        self.by_port: defaultdict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        self._answered_at: Bounded[Question, float] = Bounded(MAX_ANSWERS)
        self._bursts: Bounded[Question, _Burst] = Bounded(MAX_BURSTS)

    def add(self, question: Question, now: float) -> None:
        assert question.port, "the kernel always names the port"
        counts = self.by_port[question.port]
        counts["queries"] += 1
        burst = self._join_burst(_burst_key(question), now)
        if now - self._answered_at.get(question, -math.inf) < ANSWER_LIFE_S:
            counts["repeats"] += 1
        elif burst.requests >= REQUESTS_PER_BURST:
            counts["by_tables"] += 1
        else:
            burst.requests += 1
            self._answered_at.put(question, now)

    def _join_burst(self, key: Question, now: float) -> _Burst:
        burst = self._bursts.get(key)
        if not burst or now - burst.latest_at > BURST_PAUSE_S or now - burst.began_at > LONGEST_BURST_S:
            burst = _Burst(now, now)
        burst.latest_at = now
        self._bursts.put(key, burst)
        return burst
