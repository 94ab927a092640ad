"""Keeping the history."""

from __future__ import annotations

import time

from acmd.control.history import History
from acmd.wire.history import PastEvent


class Recorder:
    """Owns the history, and stamps what goes into it with the time of day."""

    def __init__(self) -> None:
        self.history = History()
        self.started = time.time()

    def event(self, text: str, at: float | None = None) -> None:
        at = at or time.time()
        self.history.add(PastEvent(number=0, time=at, last_time=at, count=1, kind="event", text=text))
