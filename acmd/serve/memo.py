"""Encoded replies to recent requests, so that a repeat costs one dictionary lookup.

It is derived state only. Any invalidation empties it, and a reply leaves it when its confirmation runs out.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from acmd.node.inquiry import Answer, Tally
from acmd.serve.connection import Audience

MAX_REPLIES = 16384  # for each audience
_STEP_S = 0.25  # replies leave in groups, at most this much too early


class Asked(NamedTuple):
    audience: Audience
    request: bytes


class _Reply:
    """What is known of one reply, which several requests may get."""

    __slots__ = ("leaves_at", "tally")

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.leaves_at: dict[Asked, float] = {}


class Memo:
    """Whoever serves from it calls `expire` first if `expires_at` has come, and adds what it has sent to `served`."""

    def __init__(self) -> None:
        # By request. One audience is refused what another gets, so each has replies of its own.
        self._replies: dict[Audience, dict[bytes, bytes]] = {audience: {} for audience in Audience}
        self._known: dict[bytes, _Reply] = {}  # by reply
        self._leaving: defaultdict[float, list[Asked]] = defaultdict(list)
        self.expires_at = math.inf
        self.served: list[bytes] = []  # since `settle`

    def replies(self, audience: Audience) -> dict[bytes, bytes]:
        return self._replies[audience]

    def remember(self, asked: Asked, reply: bytes, answer: Answer, now: float) -> None:
        """In place of any earlier reply."""
        self.expire(now)
        replies = self._replies[asked.audience]
        if replies.get(asked.request, reply) != reply:
            self.forget(asked)
        if answer.repeat_until < now + _STEP_S or (len(replies) >= MAX_REPLIES and asked.request not in replies):
            return
        known = self._known.get(reply) or self._known.setdefault(reply, _Reply(answer.tally))
        leaves_at = answer.repeat_until - answer.repeat_until % _STEP_S
        replies[asked.request] = reply
        if known.leaves_at.get(asked) != leaves_at:
            known.leaves_at[asked] = leaves_at
            self._leaving[leaves_at].append(asked)
            self.expires_at = min(self.expires_at, leaves_at)

    def forget(self, asked: Asked) -> None:
        self.settle()
        reply = self._replies[asked.audience].pop(asked.request, None)
        if reply:
            del self._known[reply].leaves_at[asked]
            if not self._known[reply].leaves_at:
                del self._known[reply]

    def expire(self, now: float) -> None:
        while self.expires_at <= now:
            for asked in self._leaving.pop(self.expires_at):
                reply = self._replies[asked.audience].get(asked.request)
                if reply and self._known[reply].leaves_at[asked] <= now:
                    self.forget(asked)
            self.expires_at = min(self._leaving, default=math.inf)

    def settle(self) -> None:
        """Bring the counters up to date."""
        if self.served:
            for reply, hits in Counter(self.served).items():
                self._known[reply].tally.add(hits)
            self.served.clear()

    def clear(self) -> None:
        self.settle()
        self._known.clear()
        self._leaving.clear()
        self.expires_at = math.inf
        for replies in self._replies.values():
            replies.clear()
