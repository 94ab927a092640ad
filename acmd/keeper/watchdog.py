"""A keeper that hung would never pass its connections to the next daemon, so systemd must end it."""

from __future__ import annotations

import math
import os
import socket
from contextlib import suppress

_FEEDS_PER_PERIOD = 4


class Watchdog:
    """Owns the socket to systemd, and the time at which that must next hear from the keeper."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._interval_s = int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6 / _FEEDS_PER_PERIOD
        self.due_at = 0.0 if self._interval_s else math.inf

    def feed(self, now: float) -> None:
        if now >= self.due_at:
            self.due_at = now + self._interval_s
            with suppress(OSError):  # systemd is busy, and gets the next one
                self._socket.sendto(b"WATCHDOG=1", socket.MSG_DONTWAIT, os.environ["NOTIFY_SOCKET"])
