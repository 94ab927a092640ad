"""The SA's word on one port's paths. Every answer enters the cache here, and nowhere else."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice

import trio

from acmd.base.tasks import Lifetime
from acmd.fabric.sa import SaClient
from acmd.host.interfaces import PortInfo
from acmd.host.os.askers import DAEMON, Process
from acmd.lookup.context import PortCounters
from acmd.lookup.errors import ResolveError, SaUnavailable
from acmd.lookup.pending import PendingLookups
from acmd.lookup.size import SubnetSize
from acmd.lookup.timing import SA_WORD_S
from acmd.paths.cache import PathCache
from acmd.paths.keys import CachedPath, PathKey, TableKey, same_route
from acmd.paths.plainness import Plainness
from acmd.paths.policy import PolicyFindings
from acmd.wire.acm import Status
from acmd.wire.ib import CODE_BITS, Gid, partition
from acmd.wire.path import DGID, MTU, RATE, RECORD, SL, dlid_of
from acmd.wire.question import Step, port_text
from acmd.wire.sa import INVALID_GID, INVALID_REQUEST, NO_RECORDS, status_text

log = logging.getLogger(__name__)

_NO_SUCH_PATH = (NO_RECORDS, INVALID_GID, INVALID_REQUEST)
_PATHS_PER_TURN = 256
_DRAWS = 10  # an SA that draws from only two SLs passes for steady once in 500 times


class Answers:
    """It owns the port's cache, and knows which entries the SA must give again.

    An answer that a change has overtaken is not stored. One that contradicts the cache drops all that it puts in doubt.
    """

    def __init__(
        self,
        port: PortInfo,
        sa: SaClient,
        size: SubnetSize,
        policy: PolicyFindings,
        counters: PortCounters,
        lifetime: Lifetime,
        invalidate: Callable[[], None],
    ) -> None:
        self._port = port
        self._sa = sa
        self._size = size
        self._policy = policy
        self._counters = counters
        self._lifetime = lifetime
        self._invalidate = invalidate
        self.cache = PathCache()
        self._plainness = Plainness()
        self._doubted_at = -math.inf  # the SA must give again all that it gave before this
        self._draws_sl = False
        self._draws: PendingLookups[None, bool] = PendingLookups(lifetime, Step.PATH, counters.lookups)

    def holds_until(self, entry: CachedPath) -> float:
        """When the entry needs the SA's word again, however well its peer answers echoes."""
        if entry.given_at < self._doubted_at:
            return -math.inf
        plain = not self._sa.qos and self._plainness.is_plain(entry.path)
        return math.inf if plain else entry.given_at + SA_WORD_S

    # ---- Single paths. None means that the SA has none. ----

    async def ask(self, key: PathKey, asker: Process = DAEMON) -> bytes | None:
        """Past the cache."""
        try:
            async with self._sa.turn(asker.uid):
                return await self._ask_now(key, asker)
        except SaUnavailable as error:
            raise error

    async def refresh(self, key: PathKey, asker: Process = DAEMON) -> bytes | None:
        """Ask, and bring the cache into line."""
        try:
            async with self._sa.turn(asker.uid):
                return await self.refresh_now(key, asker)
        except SaUnavailable as error:
            raise error

    async def refresh_now(self, key: PathKey, asker: Process) -> bytes | None:
        """As `refresh`, within a turn at the SA."""
        mark = self.cache.mark
        path = await self._ask_now(key, asker)
        gid, lid = (path[DGID], dlid_of(path)) if path else (key.dgid, key.dlid)
        if not self.cache.overtaken(mark, gid, lid):
            self._store(key, path)
        return path

    async def _ask_now(self, key: PathKey, asker: Process) -> bytes | None:
        self._counters.by_partition[partition(key.pkey)].path_queries += 1
        # The kernel names no SLID, and without LMC the SGID says as much.
        asked = key if self._port.lmc else key._replace(slid=0)
        reply = await self._sa.ask_now(asked.query, asker)
        if reply.status in _NO_SUCH_PATH:
            return None
        path = reply.data[: RECORD.size]
        if reply.status or not key.is_answered_by(path):
            cause = status_text(reply.status) if reply.status else "a path between other ports"
            raise ResolveError(Status.ENODATA, Step.PATH, f"the SA answered with {cause}", "check its log")
        if self._sa.qos:
            self._policy.note(key.pkey, key.qos, path)
        return path

    def _store(self, key: PathKey, path: bytes | None) -> None:
        old = self.cache.get(key)
        if old and not (path and same_route(old.path, path, any_sl=True)):
            self._changed(key, old, path)
        elif old and path and not same_route(old.path, path):
            self._lifetime.spawn(partial(self._judge_sl, key, old, path))
        if path:
            self.cache.put(key, path, trio.current_time())
            self._plainness.note(path)
            if dlid_of(path) != self._port.sm_lid:
                self._size.note_lid(dlid_of(path), self._port.lmc)

    def _changed(self, key: PathKey, old: CachedPath, path: bytes | None) -> None:
        self._count_change(key)
        # LIDs are swapped as well as moved, so whatever leads to either is in doubt.
        both = [old.path, path or old.path]
        self.forget({each[DGID] for each in both}, {dlid_of(each) for each in both})
        if path and path[DGID] == old.path[DGID]:
            # A link that was worse than the rest is its peer's own. One that was like the rest may be shared by many.
            other_mtu = (path[MTU] ^ old.path[MTU]) & CODE_BITS
            other_rate = (path[RATE] ^ old.path[RATE]) & CODE_BITS
            if other_mtu or (other_rate and self._plainness.is_plain(old.path)):
                self._doubt_all(old, trio.current_time())

    async def _judge_sl(self, key: PathKey, old: CachedPath, path: bytes) -> None:
        seen_at = trio.current_time()
        with suppress(ResolveError):  # the other entries are sampled in their turn
            if await self.is_change(key, old, path):
                self._count_change(key)
                self._doubt_all(old, seen_at)
                self._plainness.note(path)

    def _count_change(self, key: PathKey) -> None:
        log.info("%s: the path to %s has changed", self._port.label, port_text(key.dgid, key.dlid))
        self._counters.sa.changes += 1

    def _doubt_all(self, old: CachedPath, since: float) -> None:
        """Another policy, routing or shared link, which no echo would show."""
        if old.given_at >= self._doubted_at:
            self._doubted_at = since
            self._plainness = Plainness()
            self._invalidate()

    async def is_change(self, key: PathKey, old: CachedPath, path: bytes | None) -> bool:
        """Whether the SA's answer contradicts an older one. Under dfsssp it draws the SL anew, and any is right."""
        if path is None or not same_route(old.path, path, any_sl=True):
            return True
        if same_route(old.path, path) or self._draws_sl:
            return False
        return old.given_at < self._doubted_at or not await self.draws_sl(key)

    async def draws_sl(self, key: PathKey) -> bool:
        return self._draws_sl or await self._draws.join(None, partial(self._draw, key)).outcome()

    async def _draw(self, key: PathKey) -> bool:
        sls = set()
        for _ in range(_DRAWS):
            if path := await self.ask(key):
                sls.add(path[SL] & 0xF)
            if len(sls) > 1:
                self._draws_sl = True
                break
        return self._draws_sl

    # ---- Many at once ----

    async def store_table(
        self, name: TableKey, paths: Iterable[bytes], count: int, mark: int, *, preloaded: bool
    ) -> int:
        """Merge in up to `count` paths that were asked for at `mark`, a few at a time. Returns how many were taken."""
        now = trio.current_time()
        remaining = iter(paths)
        taken = 0
        while batch := list(islice(remaining, _PATHS_PER_TURN)):
            batch = [path for path in batch if not self.cache.overtaken(mark, path[DGID], dlid_of(path))]
            if batch:
                table = self.cache.table_to_fill(name, now)
                table.reserve(count)
                for path in batch:
                    if table.put(path, now, preloaded=preloaded):
                        self._plainness.note(path)
                        taken += 1
            await trio.lowlevel.checkpoint()
        self.cache.tidy(name)
        self._invalidate()
        return taken

    def forget(self, gids: Collection[Gid], lids: Collection[int] = ()) -> None:
        self.cache.forget(gids, lids)
        self._invalidate()

    def flush(self) -> None:
        self.cache.clear()
        self._plainness = Plainness()
        self._invalidate()
