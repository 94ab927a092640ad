"""Encoded replies to recent requests, so that a repeat costs one dictionary lookup.

It is derived state only. Any invalidation empties it. A reply also leaves it when its entry next needs attention,
after which the next request reaches the cache again and shows that the entry is in use.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

from acmd.resolve.inquiry import Answer, Tally
from acmd.serve.connection import Audience

MAX_REPLIES = 16384
_STEP_S = 0.25  # replies leave in groups, at most this much too early


class Memo:
    """Whoever serves from it calls `expire` first if `expires_at` has come, and adds what it has sent to `served`."""

    def __init__(self) -> None:
        # By request. One audience is refused what another gets, so each has replies of its own.
        self._replies: dict[Audience, dict[bytes, bytes]] = {audience: {} for audience in Audience}
        self._tallies: dict[bytes, Tally] = {}  # by reply
        self._leaving: defaultdict[float, list[tuple[dict[bytes, bytes], bytes]]] = defaultdict(list)
        self.expires_at = math.inf
        self.served: list[bytes] = []  # since `settle`

    def replies(self, audience: Audience) -> dict[bytes, bytes]:
        return self._replies[audience]

    def remember(self, request: bytes, reply: bytes, answer: Answer, now: float, audience: Audience) -> None:
        self.expire(now)
        if len(self._tallies) >= 4 * MAX_REPLIES:  # of replies that have left while others stayed
            self.clear()
        replies = self._replies[audience]
        if answer.repeat_until < now + _STEP_S or request in replies or len(replies) >= MAX_REPLIES:
            return
        leaves_at = answer.repeat_until - answer.repeat_until % _STEP_S
        replies[request] = reply
        self._tallies[reply] = answer.tally
        self._leaving[leaves_at].append((replies, request))
        self.expires_at = min(self.expires_at, leaves_at)

    def expire(self, now: float) -> None:
        while self.expires_at <= now:
            for replies, request in self._leaving.pop(self.expires_at):
                del replies[request]
            self.expires_at = min(self._leaving, default=math.inf)

    def settle(self) -> None:
        """Bring the counters up to date. Whoever serves does this before any other task runs."""
        tallies = self._tallies
        for reply, hits in Counter(self.served).items():
            tallies[reply].add(hits)
        self.served.clear()

    def clear(self) -> None:
        self.settle()
        self._tallies.clear()
        self._leaving.clear()
        self.expires_at = math.inf
        for replies in self._replies.values():
            replies.clear()
