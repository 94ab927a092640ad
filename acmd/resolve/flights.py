"""Lookups under way. Identical ones are joined, their number is bounded, and a failure is remembered briefly.

A lookup belongs to its port, so a client that leaves cancels only its own wait. It leaves its result in a cache,
and the clients that waited look there again: whatever was invalidated in between is never served.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Generic, NoReturn, TypeVar

import trio

from acmd.cache.bounded import Bounded
from acmd.cache.freshness import FAILURE_MEMORY_S
from acmd.resolve.context import Context
from acmd.resolve.errors import ResolveError
from acmd.resolve.lifetime import Lifetime
from acmd.wire.acm import Status
from acmd.wire.origins import Step

K = TypeVar("K", bound=Hashable)

MAX_FLIGHTS = 4096
MAX_UNAWAITED_FLIGHTS = 512  # a NODELAY client is not slowed by its own lookups, and could take every slot
MAX_FAILURES = 4096


class Flight:
    __slots__ = ("done", "error", "result", "started_at", "step")

    def __init__(self, step: Step) -> None:
        self.step, self.started_at, self.done = step, trio.current_time(), trio.Event()
        self.error: ResolveError | None = None
        self.result: Any = None

    async def outcome(self) -> Any:
        await self.done.wait()
        if self.error:
            raise self.error.copy()
        return self.result


class Pending(Exception):
    """There is no answer yet: ask again after `wait`. With `optional_until` there is one, but an old one."""

    def __init__(self, flight: Flight, optional_until: float | None = None) -> None:
        self.flight, self._optional_until = flight, optional_until

    async def wait(self) -> None:
        if self._optional_until is None:
            await self.flight.outcome()
        else:
            with trio.move_on_at(self._optional_until):
                await self.flight.done.wait()


class Flights(Generic[K]):
    def __init__(self, context: Context, lifetime: Lifetime, step: Step) -> None:
        self._context, self._lifetime, self._step = context, lifetime, step
        self.running: dict[K, Flight] = {}
        self.failures: Bounded[K, tuple[float, ResolveError]] = Bounded(MAX_FAILURES)

    def recent_failure(self, key: K) -> ResolveError | None:
        until, error = self.failures.get(key, (-math.inf, None))
        return error if trio.current_time() < until else None

    def has_room(self, *, patient: bool = True) -> bool:
        return not self._lifetime.ended and len(self.running) < (MAX_FLIGHTS if patient else MAX_UNAWAITED_FLIGHTS)

    def join(self, key: K, work: Callable[[K], Awaitable[object]], *, patient: bool = True) -> Flight:
        if flight := self.running.get(key):
            return flight
        if self._lifetime.ended:
            raise self._port_changed()
        if not self.has_room(patient=patient):
            self._context.lookups_shed += 1
            raise ResolveError(
                Status.ENODATA, self._step, "too many lookups are under way; see who asks with acmctl top"
            )
        flight = self.running[key] = Flight(self._step)
        self._context.lookups_pending += 1
        self._lifetime.spawn(lambda: self._fly(key, work, flight))
        return flight

    def miss(self, key: K, work: Callable[[K], Awaitable[object]], *, patient: bool) -> NoReturn:
        if error := self.recent_failure(key):
            raise error.copy()
        raise Pending(self.join(key, work, patient=patient))

    def _port_changed(self) -> ResolveError:
        return ResolveError(Status.ENODATA, self._step, "the port changed during the lookup; try again")

    async def _fly(self, key: K, work: Callable[[K], Awaitable[object]], flight: Flight) -> None:
        try:
            flight.result = await work(key)
        except ResolveError as error:
            flight.error = error.copy()
            self.failures.put(key, (trio.current_time() + FAILURE_MEMORY_S, flight.error))
        except BaseException:
            flight.error = self._port_changed()
            raise
        finally:
            del self.running[key]
            self._context.lookups_pending -= 1
            flight.done.set()
