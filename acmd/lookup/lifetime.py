"""Tasks and channels that end together, at a word from code that cannot wait for them."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable

import trio

log = logging.getLogger(__name__)


class Lifetime:
    """A port event must take effect before the next request is read, so `end` does not await.

    Any error in one of its tasks, the adapter's or our own, goes to `on_fault` and no further.
    """

    def __init__(self, nursery: trio.Nursery, on_fault: Callable[[Exception], None]) -> None:
        self._nursery = nursery
        self._on_fault = on_fault
        self._scopes: set[trio.CancelScope] = set()
        self._closers: list[Callable[[], None]] = []
        self.ended = False

    def spawn(self, work: Callable[[], Awaitable[object]]) -> None:
        if not self.ended:
            scope = trio.CancelScope()
            self._scopes.add(scope)
            self._nursery.start_soon(self._run, scope, work)

    async def _run(self, scope: trio.CancelScope, work: Callable[[], Awaitable[object]]) -> None:
        try:
            with scope:
                await work()
        except Exception as error:
            if self.ended:  # a task that was already awake has met what was closed under it
                log.debug("after a port's end: %r", error)
            else:
                self._on_fault(error)
        finally:
            self._scopes.discard(scope)

    def at_end(self, close: Callable[[], None]) -> None:
        if self.ended:
            close()
        else:
            self._closers.append(close)

    def end(self) -> None:
        self.ended = True
        for scope in self._scopes:
            scope.cancel()
        while self._closers:
            self._closers.pop()()
