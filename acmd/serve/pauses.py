"""Requests that wait for an echo. A launch has thousands, and a task for each would cost a quarter of its time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

import trio

from acmd.serve.connection import Connection
from acmd.serve.requests import Paused

_PER_TURN = 32


class Pauses:
    """It owns the requests whose pause is over, and resumes them from one task of the door's, not the port's."""

    def __init__(self, resume: Callable[[Connection, Paused], None]) -> None:
        self._resume = resume
        self._over: deque[tuple[Connection, Paused]] = deque()
        self._some_over = trio.Event()

    def add(self, client: Connection, paused: Paused) -> None:
        paused.callbacks.append(partial(self._end, client, paused))

    def _end(self, client: Connection, paused: Paused) -> None:
        self._over.append((client, paused))
        self._some_over.set()

    async def run(self) -> None:
        while True:
            await self._some_over.wait()
            for _ in range(min(len(self._over), _PER_TURN)):
                self._resume(*self._over.popleft())
            if not self._over:
                self._some_over = trio.Event()
