"""Requests that wait for an echo. A launch has thousands, and a task for each would cost a quarter of its time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, Protocol, TypeVar

import trio

from acmd.base.containers import batches
from acmd.base.tasks import Backlog

_RESUMED_PER_TURN = 32


class Pause(Protocol):
    """A wait that is sure to end soon, and so needs neither a task nor a timer."""

    @property
    def callbacks(self) -> list[Callable[[], None]] | None:
        """Whoever ends the wait calls these."""


R = TypeVar("R")
P = TypeVar("P", bound=Pause)


class Pauses(Generic[R, P]):
    """Resumes requests in a task of the server's, because the port's task that ends a wait must not serve clients."""

    def __init__(self, resume: Callable[[R, P, float], None], catch_up: Callable[[], Awaitable[None]]) -> None:
        self._resume = resume
        self._catch_up = catch_up  # It lets port events take effect.
        self._over: Backlog[Callable[[float], None]] = Backlog()

    def add(self, requester: R, pause: P) -> None:
        assert pause.callbacks is not None
        pause.callbacks.append(partial(self._over.add, partial(self._resume, requester, pause)))

    async def run(self) -> None:
        while True:
            for batch in batches(await self._over.take(), _RESUMED_PER_TURN):
                await self._catch_up()
                now = trio.current_time()
                for resume in batch:
                    resume(now)
                if len(batch) == _RESUMED_PER_TURN:
                    await trio.lowlevel.checkpoint()
