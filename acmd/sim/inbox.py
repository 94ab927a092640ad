"""Things that arrive after a delay, for one task to receive."""

from __future__ import annotations

import heapq
import itertools
import math
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Inbox(Generic[T]):
    def __init__(self) -> None:
        self._queue: list[tuple[float, int, T]] = []
        self._order = itertools.count()
        self._sleep = trio.CancelScope()

    def put(self, item: T, delay_s: float = 0) -> None:
        heapq.heappush(self._queue, (trio.current_time() + delay_s, next(self._order), item))
        self._sleep.deadline = self._queue[0][0]

    async def get(self) -> T:
        await trio.lowlevel.checkpoint()
        while not self._queue or self._queue[0][0] > trio.current_time():
            with trio.move_on_at(self._queue[0][0] if self._queue else math.inf) as self._sleep:
                await trio.sleep_forever()
        return heapq.heappop(self._queue)[2]
