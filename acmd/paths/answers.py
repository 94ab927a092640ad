"""The SA's answers about one port's paths. Every answer and every table enters the cache here, and nowhere else.

Each new answer is compared with what the cache has. If it names another LID, MTU or rate, the peer has changed, so the
change is reported and all else that leads to that peer or to either LID is dropped. An inferred table that it
contradicts is dropped whole. Another SL alone may be no change, since under dfsssp the SA draws one for each answer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import trio

from acmd.fabric.sa import SaClient
from acmd.fabric.transactions import Turn
from acmd.host.os.askers import DAEMON, Process
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import PortContext
from acmd.lookup.errors import ResolveError
from acmd.lookup.pending import PendingLookups
from acmd.paths.cache import PathCache
from acmd.paths.keys import CachedPath, PathKey, TableKey, same_route
from acmd.paths.table import Comparison, Table
from acmd.wire.acm import Status
from acmd.wire.ib import Gid, gid_text, partition
from acmd.wire.path import DGID, RECORD, PathRecord, dlid_of, sl_of
from acmd.wire.question import Origin, Step
from acmd.wire.sa import INVALID_GID, INVALID_REQUEST, NO_RECORDS, status_text

_NO_SUCH_PATH = (NO_RECORDS, INVALID_GID, INVALID_REQUEST)
# One query is repeated so often to see whether the SA draws SLs at random. With only two SLs, that fails once in 500.
_DRAWS = 10
_MOST_CHANGES_LISTED = 16  # for each table
_COMPARED_AT_A_TIME = 32  # Clients are served after each batch.

_Replaced: TypeAlias = tuple[PathKey, CachedPath, bytes | None]  # A question, its old path, and its new one if any.


class Answers:
    """Owns the port's cache. An answer that a change has overtaken is not stored, and a changed path is reported.

    `on_gain` is called when the cache may have gained paths that requests are waiting for.
    """

    def __init__(self, context: PortContext, sa: SaClient, on_gain: Callable[[], None]) -> None:
        self._context = context
        self._port = context.info
        self._sa = sa
        self._on_gain = on_gain
        self._draws: PendingLookups[None, bool] = PendingLookups(context.lifetime, Step.PATH, context.counters.lookups)
        self._sl_is_random: bool | None = None  # None until it has had to be found out
        self.cache = PathCache(ephemeral_ports_are_alike=context.options.share_tables == "always")

    # ---- Single paths. None means that the SA has no such path. ----

    async def ask(self, key: PathKey, asker: Process = DAEMON) -> bytes | None:
        """Query the SA, without reading or updating the cache."""
        async with self._sa.turn(Turn(asker.uid)):
            return await self.ask_now(key, asker)

    async def refresh(self, key: PathKey, asker: Process) -> bytes | None:
        """Query the SA, and bring the cache into line with its answer. The caller holds a turn at the SA."""
        mark = self.cache.mark
        asked_at = trio.current_time()  # An answer is as old as its question: it may lie unread through a stall.
        path = await self.ask_now(key, asker)
        gid, lid = (path[DGID], dlid_of(path)) if path else (key.dgid, key.dlid)
        if not self.cache.overtaken(mark, gid, lid):
            self._store(key, path, asked_at)
        return path

    async def ask_now(self, key: PathKey, asker: Process) -> bytes | None:
        """As `ask`, for a caller that holds a turn at the SA."""
        self._context.counters.by_partition[partition(key.pkey)].path_queries += 1
        # The kernel names no SLID, and without LMC the SGID says as much.
        asked = key if self._port.lmc else key._replace(slid=0)
        reply = await self._sa.ask_now(asked.query, asker)
        if reply.status in _NO_SUCH_PATH:
            return None
        path = reply.data[: RECORD.size]
        if reply.status or not key.is_answered_by(path):
            cause = status_text(reply.status) if reply.status else "a path between other ports"
            raise ResolveError(Status.ENODATA, Step.PATH, f"the SA answered with {cause}", "check its log")
        return path

    def _store(self, key: PathKey, path: bytes | None, asked_at: float) -> None:
        """Cache the SA's answer. If it contradicts the cache, report that and drop whatever it puts in doubt."""
        old = self.cache.get(key)
        if path:
            self._compare_with_table(self.cache.table_name(key), path)
        if old and not (path and same_route(old.path, path)):
            # An inferred table also lists peers that have never been in the partition.
            if path or not old.needs_echo or old.origin is Origin.PRELOAD:
                self._context.lifetime.spawn(partial(self._report_changes, [(key, old, path)]))
            if path and same_route(old.path, path, any_sl=True):
                self._context.invalidate()
            else:
                # LIDs are swapped as well as moved, so whatever leads to either is in doubt.
                both = [old.path, path or old.path]
                self.forget({each[DGID] for each in both}, {dlid_of(each) for each in both})
        if path:
            self.cache.put(key, path, asked_at)

    # ---- Changes ----

    async def is_change(self, key: PathKey, old: CachedPath, path: bytes | None) -> bool:
        """Whether the SA's answer contradicts an older one. Under dfsssp it draws the SL anew, and any is right."""
        if path is None or not same_route(old.path, path, any_sl=True):
            return True
        return not (same_route(old.path, path) or await self.draws_sl(key))

    async def draws_sl(self, key: PathKey) -> bool:
        """Whether the SA draws each answer's SL at random. The first call finds out, by repeating this query."""
        if self._sl_is_random is None:
            self._sl_is_random = await self._draws.join(None, partial(self._draw, key)).outcome()
        return self._sl_is_random

    async def _draw(self, key: PathKey) -> bool:
        sls = set()
        for _ in range(_DRAWS):
            if path := await self.ask(key):
                sls.add(sl_of(path))
            if len(sls) > 1:
                return True
        return False

    async def _report_changes(self, pairs: Iterable[_Replaced]) -> None:
        changes = 0
        with suppress(ResolveError):
            for count, (key, old, path) in enumerate(pairs, 1):
                if await self.is_change(key, old, path):
                    changes += 1
                    self._context.counters.sa.changes += 1
                    if changes <= _MOST_CHANGES_LISTED:
                        self._context.observer.path_changed(
                            self._port.label, old.path[DGID], _change_text(old.path, path)
                        )
                if count % _COMPARED_AT_A_TIME == 0:
                    await trio.lowlevel.checkpoint()
        if changes > _MOST_CHANGES_LISTED:
            self._context.report(f"{changes - _MOST_CHANGES_LISTED} more paths have changed", NOTICE)

    # ---- Tables ----

    def prune(self, table: Table, mark: int) -> None:
        """Drop what cannot be trusted in a table that was asked for at `mark`. Call `install` next, without waiting."""
        if table.needs_echo:  # The own port is never echoed, and a limited member has no path to itself.
            table.forget(self._port.gids, [self._port.lid])
        self.cache.prune(table, mark)

    def install(self, name: TableKey, table: Table, recent_answers: Iterable[CachedPath] = ()) -> bool:
        """Replace the last table of that name, unless this one differs from these answers. Says whether it did."""
        for answer in recent_answers:
            comparison = table.compare(answer.path)
            if comparison is Comparison.CONTRADICTION:
                self._report_contradiction(answer.path)
                return False
            if comparison is Comparison.NEW_TEMPLATE:  # The table's paths are as old as the oldest of their parts.
                table.given_at = min(table.given_at, answer.given_at)
        last = self.cache.tables.get(name)
        self.cache.put_table(name, table)
        self._context.invalidate()
        self._on_gain()
        if not table.needs_echo:
            self._context.lifetime.spawn(partial(self._report_changes, self._take_replaced(name, last, table)))
        return True

    def _compare_with_table(self, name: TableKey, answer: bytes) -> None:
        """Compare a single answer with the cached table, and drop the table if they differ.

        Nothing more is concluded from a difference, since a link may just have changed.
        """
        table = self.cache.tables.get(name)
        comparison = table.compare(answer) if table else Comparison.NOTHING_NEW
        if comparison is Comparison.NEW_TEMPLATE:
            self._on_gain()
        elif comparison is Comparison.CONTRADICTION:
            del self.cache.tables[name]
            self._context.invalidate()
            self._report_contradiction(answer)

    def _report_contradiction(self, answer: bytes) -> None:
        self._context.report(f"a table is dropped, since the SA's path to {gid_text(answer[DGID])} differs from it")

    def _take_replaced(self, name: TableKey, last: Table | None, table: Table) -> Iterator[_Replaced]:
        """Remove the single answers that the table has outdated, and pair each old path with the new one."""
        singles = self.cache.singles
        for key, single in list(singles.entries.items()):
            is_outdated = single.given_at < table.given_at and singles.entries.get(key) is single
            if is_outdated and self.cache.table_name(key) == name and (new := table.find(key)):
                singles.remove(key)
                yield key, single, new.path
        if last and not last.needs_echo:
            for path in last:
                key = name.path_to(path[DGID])
                if new := table.find(key):
                    yield key, CachedPath(path, last.given_at, last.origin), new.path

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        self.cache.forget(gids, lids)
        self._context.invalidate()


def _change_text(old: bytes, new: bytes | None) -> str:
    subject = f"the path to {gid_text(old[DGID])}"
    if new is None:
        return f"{subject}, at LID {dlid_of(old)}, is gone"
    before = _values(old)
    after = _values(new)
    changes = [f"{name} {before[name]} to {after[name]}" for name in before if before[name] != after[name]]
    return f"{subject} has changed: {', '.join(changes) or 'in another field'}"


def _values(path: bytes) -> dict[str, object]:
    record = PathRecord.decode(path)
    return {
        "GID": gid_text(record.dgid),
        "LID": record.dlid,
        "SL": record.sl,
        "MTU": record.mtu_bytes,
        "rate": f"{record.rate_gbps} Gb/s",
        "packet lifetime": f"{record.lifetime_s:.3g} s",
        "hop limit": record.hop_limit,
    }
