"""Encoded replies to requests seen a moment ago, so that a repeat costs one dictionary lookup.

It is derived state only. Any invalidation empties it, and so does a second's age, after which the
next request reaches the cache again and shows that its entry is in use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import MutableSequence
from typing import NamedTuple

import trio

from acmd.resolve.context import Counters

MAX_REPLIES = 16384
LIFE_S = 1.0


class Account(NamedTuple):
    """What a hit adds one to."""

    counters: Counters
    uses: MutableSequence[int]
    dlid: int


class Memo:
    def __init__(self) -> None:
        # By request. librdmacm is refused some of what other clients get, so it has replies of its own.
        self._replies: dict[bool, dict[bytes, bytes]] = {True: {}, False: {}}
        self._accounts: dict[bytes, Account] = {}  # by reply
        self._filled = trio.Event()
        self.served: list[bytes] = []  # replies sent since `settle`

    def replies(self, *, librdmacm: bool) -> dict[bytes, bytes]:
        return self._replies[librdmacm]

    def remember(self, request: bytes, reply: bytes, account: Account, *, librdmacm: bool) -> None:
        if len(replies := self._replies[librdmacm]) < MAX_REPLIES:
            replies[request], self._accounts[reply] = reply, account
            self._filled.set()

    def settle(self) -> None:
        """Bring the counters up to date. Whoever serves does this before any other task runs."""
        for reply, hits in Counter(self.served).items():
            counters, uses, dlid = self._accounts[reply]
            counters.hits += hits
            uses[dlid] += hits
        self.served.clear()

    def clear(self) -> None:
        self.settle()
        self._accounts.clear()
        for replies in self._replies.values():
            replies.clear()

    async def run(self) -> None:
        while True:
            await self._filled.wait()
            await trio.sleep(LIFE_S)
            self._filled = trio.Event()
            self.clear()
