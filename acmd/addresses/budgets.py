"""A budget for each user's broadcasts, so that a flood of unknown addresses harms only the user who makes it.

Each broadcast takes a token from the user's bucket, and an answer gives the token back. The budget therefore limits
only the broadcasts that nobody answers, and a launch may look up any number of live addresses.
"""

from __future__ import annotations

import math

import trio

from acmd.base.containers import Bounded, TokenBucket
from acmd.base.tasks import Signal
from acmd.host.os.askers import Process

UNANSWERED_BURST = 256
UNANSWERED_ARPS_PER_S = 4
UNANSWERED_MULTICASTS_PER_S = 10
# A user whose bucket is empty waits for a token only if an answer, or the first broadcast, was this recent.
# So a launch with many lookups under way is slowed down, and a flood is refused at once.
_ANSWER_WAIT_S = 0.5
_MOST_USERS = 4096


class _UserBudget(TokenBucket):
    """One user's bucket, and the queue of that user's lookups that wait for a token."""

    def __init__(self, burst: int, per_s: float) -> None:
        super().__init__(burst, per_s)
        self._queue = trio.StrictFIFOLock()
        self._answered = Signal()
        self._wait_until = -math.inf

    async def take_or_wait(self) -> bool:
        async with self._queue:
            while not self.take(now := trio.current_time()):
                if now >= self._wait_until:
                    return False
                with trio.move_on_at(self._wait_until):
                    await self._answered.next.wait()
            if self._tokens >= self._burst - 1:  # the bucket was full, so this is the first broadcast
                self._wait_until = now + _ANSWER_WAIT_S
            return True

    def refund(self) -> None:
        self._tokens += 1
        self._wait_until = trio.current_time() + _ANSWER_WAIT_S
        self._answered.notify()


class BroadcastBudgets:
    """The users' budgets for one kind of broadcast on one endpoint."""

    def __init__(self, burst: int, per_s: float) -> None:
        self._burst = burst
        self._per_s = per_s
        self._by_uid: Bounded[int, _UserBudget] = Bounded(_MOST_USERS)

    def _budget(self, asker: Process) -> _UserBudget:
        if asker.uid not in self._by_uid:
            self._by_uid.put(asker.uid, _UserBudget(self._burst, self._per_s))
        return self._by_uid[asker.uid]

    async def take(self, asker: Process) -> bool:
        """Return whether the asker may send one broadcast."""
        return await self._budget(asker).take_or_wait()

    def refund(self, asker: Process) -> None:
        """Give back the token of a broadcast that was answered, or was never sent."""
        self._budget(asker).refund()
