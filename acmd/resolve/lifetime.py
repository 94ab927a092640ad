"""Tasks that end together, at a word from code that cannot wait for them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio

from acmd.host.interfaces import DeviceError


class Lifetime:
    """A port event must take effect before the next request is read, so `end` does not await."""

    def __init__(self, nursery: trio.Nursery, on_fault: Callable[[DeviceError], None]) -> None:
        self._nursery, self._on_fault = nursery, on_fault
        self._scopes: set[trio.CancelScope] = set()
        self.ended = False

    def spawn(self, work: Callable[[], Awaitable[object]]) -> None:
        scope = trio.CancelScope()
        self._scopes.add(scope)
        self._nursery.start_soon(self._run, scope, work)

    async def _run(self, scope: trio.CancelScope, work: Callable[[], Awaitable[object]]) -> None:
        try:
            with scope:
                await work()
        except DeviceError as error:
            if not self.ended:
                self._on_fault(error)
        finally:
            self._scopes.discard(scope)

    def end(self) -> None:
        self.ended = True
        for scope in self._scopes:
            scope.cancel()
