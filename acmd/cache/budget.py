"""A token bucket that may go into debt, for work that costs more than it holds."""

from __future__ import annotations

import math


class Budget:
    def __init__(self, burst: int, per_s: float) -> None:
        self.per_s = per_s
        self._burst = burst
        self._tokens = float(burst)
        self._counted_at = -math.inf

    def wait_s(self, now: float) -> float:
        """How long until `take` succeeds."""
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self.per_s)
        self._counted_at = now
        return 0.0 if self._tokens > 1 - 1e-6 else (1 - self._tokens) / self.per_s

    def take(self, now: float) -> bool:
        if self.wait_s(now):
            return False
        self._tokens -= 1
        return True
