"""How many requests one port has at the SA, and whose turn is next."""

from __future__ import annotations

import math
from collections.abc import Hashable

import trio

from acmd.base.containers import FairQueue

DEFAULT_DEPTH = 16
FLOOR = 4  # 10,000 ports with this many each make a queue of 1.5 s
_SHORT_QUEUE_S = 1.0
_LONG_QUEUE_S = 4.0  # a port that joins the queue must still be answered before it takes the SA for dead
_IDLE_S = 10.0
_AFTER_CONGESTION_S = 1.0


class Window:
    """Starts small and doubles while the SA is quick. Halves on loss or BUSY, and shrinks as its queue gets long.

    Those who wait for a slot get it in turns, owner by owner.
    """

    def __init__(self, sa_depth: int) -> None:
        self._ceiling = DEFAULT_DEPTH if sa_depth == 1 else max(FLOOR, sa_depth)  # 1 is ibacm's default, not a choice
        self._size = float(FLOOR)
        self._taken = 0
        self._waiting: FairQueue[trio.Event] = FairQueue()
        self._used_at = -math.inf
        self._congested_at = -math.inf

    @property
    def size(self) -> int:
        return int(self._size)

    async def acquire(self, owner: Hashable) -> None:
        if not self._taken and trio.current_time() - self._used_at > _IDLE_S:
            self._size = FLOOR
        if self._taken < self.size:
            self._taken += 1
            return
        granted = trio.Event()
        self._waiting.put(owner, granted)
        try:
            await granted.wait()
        except BaseException:
            self._waiting.discard(owner, granted)
            if granted.is_set():
                self.release()
            raise

    def release(self) -> None:
        self._taken -= 1
        self._used_at = trio.current_time()
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self._taken < self.size:
            self._taken += 1
            self._waiting.take().set()

    def _resize(self, size: float) -> None:
        self._size = min(self._ceiling, max(FLOOR, size))
        self._grant()

    def answered(self, latency_s: float) -> None:
        if latency_s > _LONG_QUEUE_S:
            self._resize(self._size - 0.5)
        elif latency_s > _SHORT_QUEUE_S or trio.current_time() - self._congested_at < _AFTER_CONGESTION_S:
            self._resize(self._size + 1 / self._size)
        else:
            self._resize(self._size + 1)

    def congested(self) -> None:
        self._congested_at = trio.current_time()
        self._resize(self._size / 2)
