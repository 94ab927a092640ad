"""Encoded replies to requests seen a moment ago, so that a repeat costs one dictionary lookup.

It is derived state only. Any invalidation empties it, and so does a second's age, after which the
next request reaches the cache again and shows that its entry is in use.
"""

from __future__ import annotations

from collections.abc import MutableSequence
from typing import TypeAlias

import trio

from acmd.resolve.context import Counters

MAX_REPLIES = 16384
LIFE_S = 1.0

# The reply, then what a hit adds one to: the endpoint's counters, and the port's use counts at that DLID.
Memoized: TypeAlias = tuple[bytes, Counters, MutableSequence[int], int]
Replies: TypeAlias = dict[bytes, Memoized]


class Memo:
    def __init__(self) -> None:
        # librdmacm is refused some of what other clients get, so it has replies of its own.
        self._replies: dict[bool, Replies] = {True: {}, False: {}}
        self._filled = trio.Event()

    def replies(self, *, librdmacm: bool) -> Replies:
        return self._replies[librdmacm]

    def remember(self, request: bytes, memoized: Memoized, *, librdmacm: bool) -> None:
        if len(replies := self._replies[librdmacm]) < MAX_REPLIES:
            replies[request] = memoized
            self._filled.set()

    def clear(self) -> None:
        for replies in self._replies.values():
            replies.clear()

    async def run(self) -> None:
        while True:
            await self._filled.wait()
            await trio.sleep(LIFE_S)
            self._filled = trio.Event()
            self.clear()
