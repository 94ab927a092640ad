"""How hard one port presses the SA: requests in flight, and how long to wait before asking again."""

from __future__ import annotations

import trio

START, FLOOR = 16, 4
_FIRST_RESEND_S = 0.5
_PROMPT_S = 0.1


class Window:
    """Halves on loss or BUSY, and grows by one for each full window that is answered."""

    def __init__(self, sa_depth: int) -> None:
        self._ceiling = START if sa_depth == 1 else max(FLOOR, sa_depth)  # 1 is ibacm's default, not a choice
        self._size = float(min(START, self._ceiling))
        self.slots = trio.CapacityLimiter(int(self._size))
        self.latency_s: float | None = None  # smoothed

    def _resize(self, size: float) -> None:
        self._size = min(self._ceiling, max(FLOOR, size))
        self.slots.total_tokens = int(self._size)

    def answered(self, latency_s: float) -> None:
        self.latency_s = latency_s if self.latency_s is None else self.latency_s + (latency_s - self.latency_s) / 8
        self._resize(self._size + 1 / self._size)

    def congested(self) -> None:
        self._resize(self._size / 2)

    @property
    def prompt(self) -> bool:
        return self.latency_s is not None and self.latency_s < _PROMPT_S and self._size > min(FLOOR, self._ceiling - 1)

    def resend_after_s(self, timeout_s: float, retries: int) -> list[float]:
        """An SA that is known to be quick is asked again sooner than `timeout`; a slow one is not."""
        first = timeout_s if self.latency_s is None else max(_FIRST_RESEND_S, 8 * self.latency_s)
        return [min(timeout_s, first * 2**attempt) for attempt in range(retries)]
