"""The queries and echoes that `ping` and `doctor` send from one port. They neither read nor update the cache."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import trio

from acmd.base.tasks import Lifetime
from acmd.fabric.sa import SaClient
from acmd.host.os.askers import Process
from acmd.lookup.context import LookupCounters
from acmd.lookup.pending import PendingLookups
from acmd.lookup.terms import Terms
from acmd.paths.finder import PathFinder
from acmd.paths.keys import PathKey, TableKey
from acmd.wire.question import Step
from acmd.wire.sa import SaMad

R = TypeVar("R")

TRANSPORT_TIMEOUT_S = 3.0


class UncachedRequests:
    """Each method runs as a task of the port, so a port event ends it, and a caller who leaves cancels only its wait.

    Each may raise ResolveError.
    """

    def __init__(self, sa: SaClient, paths: PathFinder, lifetime: Lifetime, counters: LookupCounters) -> None:
        self._sa = sa
        self._paths = paths
        self._pending: PendingLookups[object, Any] = PendingLookups(lifetime, Step.PATH, counters)

    async def _run(self, work: Callable[[], Awaitable[R]], asker: Process) -> R:
        try:
            result: R = await self._pending.join(object(), work, Terms(asker=asker)).outcome()
        finally:
            self._pending.failures.clear()  # No later call has the same key, so a failure need not be kept.
        return result

    async def path(self, key: PathKey, asker: Process) -> bytes | None:
        """The SA's path, or None if it has none."""
        return await self._run(partial(self._paths.answers.ask, key, asker), asker)

    async def draws_sl(self, key: PathKey, asker: Process) -> bool:
        return await self._run(partial(self._paths.answers.draws_sl, key), asker)

    async def table(self, name: TableKey, asker: Process) -> SaMad | None:
        return await self._run(partial(self._sa.ask_table, name.query, asker), asker)

    async def transport(self, name: str, asker: Process) -> float | None:
        """How long the SA takes to answer over the named transport, or None if it does not."""
        begun = trio.current_time()
        answered = await self._run(partial(self._sa.answers_over, name, TRANSPORT_TIMEOUT_S, asker), asker)
        return trio.current_time() - begun if answered else None

    async def echo(self, path: bytes, asker: Process) -> float | None:
        """The round trip, or None if no reply comes."""

        async def echo() -> float | None:
            sent = self._paths.confirmations.echoes.start(path, asker.uid)
            await sent.ended.wait()
            return None if sent.confirmed_at is None else sent.round_trip_s

        return await self._run(echo, asker)
