"""Encoded replies to recent requests, so that a repeated request costs one dictionary lookup.

Decoding a request and attempting it takes Python many times as long as ibacm needs for a whole hit. So a server first
looks the request's bytes up here. The memo is derived state only, and can be emptied at any time. Two rules keep it
right: any invalidation anywhere empties all of it, and each reply leaves it when its answer's `repeat_until` comes.

A hit must not even read the clock or touch a counter. So replies leave in groups, and are counted in batches.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import TypeAlias

from acmd.lookup.context import Tally
from acmd.node.inquiry import Answer

MAX_REPLIES = 16384  # for each audience
_FREED_AT_A_TIME = 16  # Each new reply frees this many old ones, so even a small job clears what a large one left.
_STEP_S = 0.25  # replies leave in groups, at most this much too early

Replies: TypeAlias = dict[bytes, bytes]  # by request


class _Reply(bytes):
    """A reply that knows where its hits are counted."""

    tally: Tally
    dlid: int


class Memo:
    """The replies that may be repeated, for each audience.

    A server calls `expire` before it uses them, if `expires_at` has come. It adds each that it sends to `served`.
    """

    def __init__(self) -> None:
        self._replies: defaultdict[Hashable, Replies] = defaultdict(dict)
        # For each time, these are the requests whose replies leave then, by audience.
        self._leaving: defaultdict[float, defaultdict[Hashable, list[bytes]]] = defaultdict(lambda: defaultdict(list))
        # These replies have left the memo. To free thousands at once would hold clients up, so `remember` frees a few.
        self._discarded: list[bytes] = []
        self.expires_at = math.inf
        self.served: list[bytes] = []  # the replies that `settle` has yet to count

    def replies(self, audience: Hashable) -> Replies:
        """One kind of client is refused what another gets, so each audience has replies of its own."""
        return self._replies[audience]

    def remember(self, audience: Hashable, request: bytes, reply: bytes, answer: Answer, now: float) -> None:
        """Keep the reply for as long as its answer may be repeated, in place of any other reply to that request."""
        replies = self._replies[audience]
        if request in replies:
            if replies[request] == reply:
                return
            del replies[request]
        if answer.repeat_until < now + _STEP_S or len(replies) >= MAX_REPLIES:
            return
        del self._discarded[-_FREED_AT_A_TIME:]
        kept = replies[request] = _Reply(reply)
        kept.tally = answer.tally
        kept.dlid = answer.dlid
        leaves_at = answer.repeat_until - answer.repeat_until % _STEP_S
        self._leaving[leaves_at][audience].append(request)
        self.expires_at = min(self.expires_at, leaves_at)

    def expire(self, now: float) -> None:
        while self.expires_at <= now:
            for audience, requests in self._leaving.pop(self.expires_at).items():
                replies = self._replies[audience]
                self._discarded += [replies.pop(request) for request in requests if request in replies]
            self.expires_at = min(self._leaving, default=math.inf)

    def settle(self) -> None:
        """Count the replies that were served as hits."""
        if self.served:
            for reply, hits in Counter(self.served).items():
                assert isinstance(reply, _Reply)
                reply.tally.add_hits(reply.dlid, hits)
            self.served.clear()

    def clear(self) -> None:
        self._leaving.clear()
        self.expires_at = math.inf
        for replies in self._replies.values():
            self._discarded += replies.values()
            replies.clear()
