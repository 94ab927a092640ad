"""The SA's answers about one port's paths. Every answer and every table enters the cache here, and nowhere else."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain

import trio

from acmd.base.containers import batches
from acmd.config.options import Options
from acmd.fabric.pace import SubnetSize
from acmd.fabric.sa import SaClient
from acmd.host.os.askers import DAEMON, Process
from acmd.host.os.logs import NOTICE
from acmd.lookup.context import PortContext
from acmd.lookup.errors import ResolveError
from acmd.lookup.pending import PendingLookups
from acmd.paths.cache import PathCache
from acmd.paths.keys import CachedPath, PathKey, TableKey, same_route
from acmd.paths.table import PATHS_AT_A_TIME, Table
from acmd.wire.acm import Status
from acmd.wire.ib import Gid, gid_text, partition
from acmd.wire.path import DGID, RECORD, PathRecord, dlid_of, sl_of
from acmd.wire.question import EPHEMERAL_PORTS, UNPRIVILEGED_PORTS, Origin, Step
from acmd.wire.sa import INVALID_GID, INVALID_REQUEST, NO_RECORDS, status_text
from acmd.wire.text import Trouble

_NO_SUCH_PATH = (NO_RECORDS, INVALID_GID, INVALID_REQUEST)
# One query is repeated so often to see whether the SA draws SLs at random. With only two SLs, that fails once in 500.
_DRAWS = 10
_MOST_CHANGES_LISTED = 16  # for each table


class Answers:
    """Owns the port's cache. An answer that a change has overtaken is not stored, and a changed path is reported."""

    def __init__(self, context: PortContext, sa: SaClient, size: SubnetSize) -> None:
        self._context = context
        self._port = context.info
        self._sa = sa
        self._size = size
        self._draws: PendingLookups[None, bool] = PendingLookups(context.lifetime, Step.PATH, context.counters.lookups)
        self.cache = PathCache(_joined_ports(context.options))
        self.sl_is_random: bool | None = None  # None until it has had to be found out
        self.contradiction: Trouble | None = None  # It is set once the SA has disproved `qos_refuse_librdmacm no`.

    # ---- Single paths. None means that the SA has no such path. ----

    async def ask(self, key: PathKey, asker: Process = DAEMON) -> bytes | None:
        """Query the SA, without reading or updating the cache."""
        async with self._sa.turn(asker):
            return await self._ask_now(key, asker)

    async def ask_between(self, like: TableKey, sgid: Gid, dgid: Gid) -> bytes | None:
        """Query the SA for the path between two other ports, in that table's partition and for its service."""
        async with self._sa.turn(DAEMON, urgent=True):
            self._context.counters.by_partition[partition(like.pkey)].path_queries += 1
            reply = await self._sa.ask_now(PathKey(sgid, 0, like.pkey, dgid, 0, like.qos).query, DAEMON)
        return None if reply.status else reply.data[: RECORD.size]

    async def refresh(self, key: PathKey, asker: Process) -> bytes | None:
        """Query the SA, and bring the cache into line with its answer. The caller holds a turn at the SA."""
        mark = self.cache.mark
        asked_at = trio.current_time()  # An answer is as old as its question: it may lie unread through a stall.
        path = await self._ask_now(key, asker)
        gid, lid = (path[DGID], dlid_of(path)) if path else (key.dgid, key.dlid)
        if not self.cache.overtaken(mark, gid, lid):
            self._store(key, path, asked_at)
        return path

    async def _ask_now(self, key: PathKey, asker: Process) -> bytes | None:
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
        # Where a table that needs checks disagrees, that is a failed check, and `Tables` deals with it.
        if old and not (path and (old.needs_checks or same_route(old.path, path))):
            is_guess = old.origin is Origin.TABLE and old.needs_echo  # The peer may never have been in the partition.
            if not is_guess:
                self._context.lifetime.spawn(partial(self._report_changes, [(key, old, path)]))
            if path and same_route(old.path, path, any_sl=True):
                self._context.invalidate()
            else:
                # LIDs are swapped as well as moved, so whatever leads to either is in doubt.
                both = [old.path, path or old.path]
                self.forget({each[DGID] for each in both}, {dlid_of(each) for each in both})
        if path:
            self.cache.put(key, path, asked_at)
            if dlid_of(path) != self._port.sm_lid:  # The SM's LID is often far above all others.
                self._size.note_lid(dlid_of(path), self._port.lmc)

    # ---- Changes ----

    async def is_change(self, key: PathKey, old: CachedPath, path: bytes | None) -> bool:
        """Whether the SA's answer contradicts an older one. Under dfsssp it draws the SL anew, and any is right."""
        if path is None or not same_route(old.path, path, any_sl=True):
            return True
        return not (same_route(old.path, path) or await self.draws_sl(key))

    async def draws_sl(self, key: PathKey) -> bool:
        """Whether the SA draws each answer's SL at random. The first call finds out, by repeating this query."""
        if self.sl_is_random is None:
            self.sl_is_random = await self._draws.join(None, partial(self._draw, key)).outcome()
        return self.sl_is_random

    async def _draw(self, key: PathKey) -> bool:
        sls = set()
        for _ in range(_DRAWS):
            if path := await self.ask(key):
                sls.add(sl_of(path))
            if len(sls) > 1:
                return True
        return False

    async def _report_changes(self, pairs: Iterable[tuple[PathKey, CachedPath, bytes | None]]) -> None:
        changes = 0
        with suppress(ResolveError):
            for count, (key, old, path) in enumerate(pairs, 1):
                if await self.is_change(key, old, path):
                    changes += 1
                    self._context.counters.sa.changes += 1
                    if changes <= _MOST_CHANGES_LISTED:
                        self._context.report(change_text(old.path, path), NOTICE)
                if count % PATHS_AT_A_TIME == 0:
                    await trio.lowlevel.checkpoint()
        if changes > _MOST_CHANGES_LISTED:
            self._context.report(f"{changes - _MOST_CHANGES_LISTED} more paths have changed", NOTICE)

    @property
    def holds_declaration(self) -> bool:
        """`qos_refuse_librdmacm no` declares that the service makes no difference to a path."""
        return not (self._context.options.qos_refuse_librdmacm or self.contradiction)

    def end_declaration(self, cause: str) -> None:
        self.contradiction = Trouble(f"{cause}, so qos_refuse_librdmacm no is ignored", "remove it")
        self._context.report(self.contradiction, logging.WARNING)
        if self.cache.joined_ports:
            self.cache.joined_ports = EPHEMERAL_PORTS
        self.cache.clear()
        self._context.invalidate()

    # ---- Tables ----

    def prune(self, table: Table, mark: int) -> None:
        """Drop what cannot be trusted in a table that was asked for at `mark`. Call `install` next, without waiting."""
        if table.needs_echo:  # The own port is never echoed, and a limited member has no path to itself.
            table.forget((), [self._port.lid])
        if mark != self.cache.mark:
            table.forget([path[DGID] for path in table if self.cache.overtaken(mark, path[DGID], dlid_of(path))], ())

    def install(self, name: TableKey, table: Table) -> None:
        """Replace the last table of that name, and report each path that the SA now gives differently."""
        last = self.cache.tables.get(name)
        replaced = self.cache.put_table(name, table)
        self._context.invalidate()
        if not table.needs_echo:
            listed = () if last is None or last.needs_echo else (name.path_to(path[DGID]) for path in last)
            olds = chain(replaced, ((key, old) for key in listed if last and (old := last.find(key))))
            pairs = ((key, old, new.path) for key, old in olds if (new := table.find(key)))
            self._context.lifetime.spawn(partial(self._report_changes, pairs))

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        self.cache.forget(gids, lids)
        self._context.invalidate()


async def records_of(paths: Iterable[bytes]) -> bytes:
    """Join paths that take time to make, and let clients be served meanwhile."""
    parts = []
    for batch in batches(paths, PATHS_AT_A_TIME):
        parts.append(b"".join(batch))
        await trio.lowlevel.checkpoint()
    return b"".join(parts)


def _joined_ports(options: Options) -> range:
    if not options.share_tables:
        return range(0)
    return EPHEMERAL_PORTS if options.qos_refuse_librdmacm else UNPRIVILEGED_PORTS


def change_text(old: bytes, new: bytes | None) -> str:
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
