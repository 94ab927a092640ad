"""Requests that wait for an echo. A launch has thousands, and a task for each would cost a quarter of its time."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

import trio

from acmd.base.containers import batches
from acmd.base.tasks import Backlog

_RESUMED_PER_TURN = 32

R = TypeVar("R", bound=Hashable)


class Pauses(Generic[R]):
    """Resumes requests in a task of the server's, because the port's task that ends a wait must not serve clients.

    `resume` is given some requests and the time, after `catch_up` has let any port event take effect.
    """

    def __init__(self, resume: Callable[[list[R], float], None], catch_up: Callable[[], Awaitable[None]]) -> None:
        self._resume = resume
        self._catch_up = catch_up
        self._over: Backlog[R] = Backlog()

    def add(self, request: R, callbacks: list[Callable[[], None]]) -> None:
        """The wait must be sure to end soon, since there is no timer. Whoever ends it calls the callbacks."""
        callbacks.append(partial(self._over.add, request))

    async def run(self) -> None:
        while True:
            for batch in batches(await self._over.take(), _RESUMED_PER_TURN):
                await self._catch_up()
                self._resume(batch, trio.current_time())
                if len(batch) == _RESUMED_PER_TURN:
                    await trio.lowlevel.checkpoint()
