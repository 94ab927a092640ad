"""Small tools for trio tasks, which every layer above uses."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Generic, TypeVar

import trio

log = logging.getLogger(__name__)


class Lifetime:
    """Tasks and channels that end together.

    A port event must take effect before the next request is read, so `end` does not await.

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


R = TypeVar("R")
T = TypeVar("T", bound=Hashable)


async def gather(calls: Iterable[Callable[[], Awaitable[R]]]) -> list[R]:
    """Run the calls at once, and return their results in order. They must not raise."""
    results: dict[int, R] = {}

    async def run(index: int, call: Callable[[], Awaitable[R]]) -> None:
        results[index] = await call()

    async with trio.open_nursery() as nursery:
        for index, call in enumerate(calls):
            nursery.start_soon(run, index, call)
    return [results[index] for index in sorted(results)]


class Latch:
    """Something that happens once. A task can wait for it, as for a trio.Event, and a callback can do so with no task.

    A callback runs in the task that sets the latch, so it must do no more than take note. Its owner removes it.
    """

    __slots__ = ("callbacks", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self.callbacks: dict[Callable[[], None], None] = {}  # This is a set that keeps its order.

    def set(self) -> None:
        self.is_set = True
        self.wake()

    def wake(self) -> None:
        """Call the callbacks now, because what they really wait for may have come another way."""
        for callback in list(self.callbacks):
            callback()

    async def wait(self) -> None:
        if self.is_set:
            await trio.lowlevel.checkpoint()
        while not self.is_set:
            woken = trio.Event()
            self.callbacks[woken.set] = None
            try:
                await woken.wait()
            finally:
                self.callbacks.pop(woken.set, None)


class Signal:
    """Something that can happen again and again. `next` is set at the next `notify`."""

    def __init__(self) -> None:
        self.next = Latch()

    def notify(self) -> None:
        latch = self.next
        self.next = Latch()
        latch.set()

    async def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next.wait()


class Backlog(Generic[T]):
    """Work that synchronous code leaves for one task. An item that is added twice is taken once."""

    def __init__(self) -> None:
        self._items: dict[T, None] = {}
        self._some = trio.Event()

    def add(self, item: T) -> None:
        if not self._items:
            self._some.set()
        self._items[item] = None

    async def take(self) -> list[T]:
        """Wait until there is an item, and take all that there are, oldest first."""
        await self._some.wait()
        return self.take_nowait()

    def take_nowait(self) -> list[T]:
        items = list(self._items)
        self._items.clear()
        self._some = trio.Event()
        return items
