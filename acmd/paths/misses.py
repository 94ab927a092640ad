"""Paths that only the SA can give now: each is asked for singly, or waits for its table.

The kernel asks the SA itself when we refuse, and cannot wait long. So its miss is put to the SA only where the answer
can be expected in time; otherwise we would both ask.
"""

from __future__ import annotations

import math
from functools import partial

import trio

from acmd.base.tasks import Lifetime
from acmd.fabric.sa import SaClient, SaState
from acmd.lookup.context import LookupCounters
from acmd.lookup.errors import ResolveError, SaUnavailable, no_answer, passed_on
from acmd.lookup.pending import PendingLookups, Wait
from acmd.lookup.terms import Terms
from acmd.paths.answers import Answers
from acmd.paths.keys import PathKey
from acmd.paths.tables import Tables
from acmd.wire.acm import Status
from acmd.wire.question import Origin, Step, port_text


class Misses:
    """It owns the flights of one port's path lookups."""

    def __init__(
        self, sa: SaClient, answers: Answers, tables: Tables, counters: LookupCounters, lifetime: Lifetime
    ) -> None:
        self._sa = sa
        self._answers = answers
        self._tables = tables
        self.pending: PendingLookups[PathKey, None] = PendingLookups(lifetime, Step.PATH, counters)

    def look_up(self, key: PathKey, terms: Terms) -> Wait:
        if terms.cached_only:
            raise passed_on("the path is not at hand, so the request is left to the kernel")
        terms.waited_for_sa = True
        if self._sa.state is SaState.SILENT:
            raise no_answer(self._sa.silence)
        if terms.falls_back_on_sa and key not in self.pending.running and not self.pending.recent_failure(key):
            self._tables.count_kernel_miss(key)
            if (arrival := self._tables.arrival(key, terms.asker)) is not None:
                return Wait(Step.PATH, arrival)
            if not self._sa.would_answer_by(terms.deadline):
                raise passed_on("the SA is too slow for the kernel to wait, so the kernel asks it instead")
        return self.pending.miss(key, partial(self._fetch, key, terms), terms)

    async def _fetch(self, key: PathKey, terms: Terms) -> None:
        """It may also end with nothing. Whoever still waits then asks again, on their own terms."""
        begun = trio.current_time()
        # A client that merely insists on a fresh answer says nothing about the need for a table.
        may_use_table = terms.not_before == -math.inf
        if terms.falls_back_on_sa and self._sa.is_in_doubt_since(begun):
            with trio.move_on_at(terms.deadline):
                await self._sa.next_reply()
        try:
            while True:
                async with self._sa.turn(terms.share):
                    if self._given_since(key, begun) or not self._sa.would_answer_by(terms.deadline):
                        return
                    arrival = self._tables.arrival(key, terms.asker) if may_use_table else None
                    if arrival is None:
                        await self._query(key, terms)
                        return
                await arrival.wait()
                may_use_table = False
        except SaUnavailable as error:
            raise error

    def _given_since(self, key: PathKey, moment: float) -> bool:
        entry = self._answers.cache.get(key)
        return entry is not None and entry.given_at > moment and entry.origin is not Origin.PRELOAD

    async def _query(self, key: PathKey, terms: Terms) -> None:
        terms.own_query = True
        account = self._tables.account(key) if terms.not_before == -math.inf else None
        if account is None:
            path = await self._answers.refresh_now(key, terms.asker)
        else:
            with account.querying(key):
                path = await self._answers.refresh_now(key, terms.asker)
            if path:
                account.pay(key, trio.current_time(), answered=True)
            else:
                account.refund(key)
        if path is None:
            where = f"in partition {key.pkey:#06x}" if key.pkey else "in any partition"
            cause = f"the SA has no path to {port_text(key.dgid, key.dlid)} {where}"
            raise ResolveError(Status.ENODATA, Step.PATH, f"{cause}", "check that the port is up and in that partition")
