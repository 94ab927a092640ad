"""Fetching a port's whole table of paths, once single queries have cost the SA as much, however slow it is."""

from __future__ import annotations

import logging
import random
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from functools import partial

import trio

from acmd.base.tasks import Lifetime
from acmd.fabric.sa import SaClient, SaState
from acmd.host.interfaces import PortInfo
from acmd.host.os.askers import KERNEL, Process
from acmd.lookup.context import Observer, PortCounters
from acmd.lookup.errors import ResolveError
from acmd.lookup.pending import PendingLookup, PendingLookups
from acmd.lookup.size import SubnetSize
from acmd.lookup.timing import FEWEST_MISSES, HEARD_LATELY_S, SA_WORD_S, table_price
from acmd.paths.answers import Answers
from acmd.paths.keys import PathKey, TableKey
from acmd.paths.partitions import Partitions
from acmd.paths.rent import Account, Rent
from acmd.wire.ib import DEFAULT_PARTITION, NO_GID, UNICAST_LIDS, partition
from acmd.wire.path import RECORD, pkey_of
from acmd.wire.question import Step
from acmd.wire.sa import SaMad

log = logging.getLogger(__name__)


def paths_in(reply: SaMad) -> Iterator[bytes]:
    """The whole records of a table."""
    starts = (number * reply.stride for number in range(_count(reply)))
    return (reply.data[at : at + RECORD.size] for at in starts)


def _count(reply: SaMad) -> int:
    return len(reply.data) // reply.stride if reply.stride >= RECORD.size else 0


class Tables:
    """It owns the port's rent, and the tables that are on their way."""

    def __init__(
        self,
        port: PortInfo,
        sa: SaClient,
        answers: Answers,
        size: SubnetSize,
        counters: PortCounters,
        lifetime: Lifetime,
        observer: Observer,
        echoes_work: Callable[[], bool],
    ) -> None:
        self._port = port
        self._sa = sa
        self._answers = answers
        self._size = size
        self._counters = counters.sa
        self._observer = observer
        self._echoes_work = echoes_work
        self._rent = Rent()
        self._pending: PendingLookups[TableKey, int] = PendingLookups(lifetime, Step.PATH, counters.lookups)
        self._arrivals: dict[TableKey, trio.Event] = {}  # of the tables that misses still wait for
        self._partitions = Partitions(port)

    def _is_listed(self, key: PathKey) -> bool:
        """A table holds paths between base LIDs, and none through a router."""
        if key.slid != self._port.lid or key.dlid % (1 << self._port.lmc):
            return False
        return key.dgid == NO_GID or key.dgid[:8] == key.sgid[:8]

    def account(self, key: PathKey) -> Account | None:
        """Where this miss pays its rent, if a table could answer it."""
        can_ask = self._sa.umad is not None and not self._partitions.is_barred(key.pkey)
        return self._rent.account(key.table) if can_ask and self._is_listed(key) else None

    def count_kernel_miss(self, key: PathKey) -> None:
        """Either we or the kernel will ask. A peer that a recent table lacked is likely gone, and does not count."""
        now = trio.current_time()
        cache = self._answers.cache
        table = cache.tables.get(key.table)
        lacked = table is not None and now - table.filled_at < SA_WORD_S and cache.get(key) is None
        if not lacked and (account := self.account(key)):
            account.pay(key, now, answered=False)

    def arrival(self, key: PathKey, asker: Process) -> trio.Event | None:
        """What this miss should wait for: a table that is on its way, or that the misses so far have paid for."""
        now = trio.current_time()
        name = key.table
        account = self.account(key)
        idle = name not in self._pending.running and self._sa.state is SaState.UP
        if account and idle and self._rent.may_buy(name, now) and account.reaches(self._price(name), now):
            named = self._partitions.may_name(name.pkey)
            self._start(name, partial(self._fetch, name, asker, account.answered, named=named))
        return self._arrivals.get(name) if self._is_listed(key) else None

    def _price(self, name: TableKey) -> int:
        """With no echoes every job is a cold one. If the last table was worth its price, the next is bought early."""
        price = table_price(self._size.ports)
        last = self._answers.cache.tables.get(name)
        return FEWEST_MISSES if last and not self._echoes_work() and last.paths_used >= 2 * price else price

    def fetch(self, name: TableKey, asker: Process) -> PendingLookup[int]:
        """At an operator's word. The result is the number of paths loaded."""
        return self._pending.running.get(name) or self._start(name, partial(self._warm, name, asker))

    async def _warm(self, name: TableKey, asker: Process) -> int:
        await self._sa.probe(asker)  # every node may be doing this, and no single query has shown the queue
        return await self._fetch(name, asker, (), named=True)

    def _start(self, name: TableKey, work: Callable[[], Awaitable[int]]) -> PendingLookup[int]:
        flight = self._pending.join(name, partial(self._while_misses_wait, name, work))
        self._arrivals[name] = trio.Event()
        return flight

    async def _while_misses_wait(self, name: TableKey, work: Callable[[], Awaitable[int]]) -> int:
        try:
            return await work()
        finally:
            self._rent.account(name).close()
            self._release_misses(name)

    def _release_misses(self, name: TableKey) -> None:
        if name in self._arrivals:
            self._arrivals.pop(name).set()

    async def _fetch(self, name: TableKey, asker: Process, expected: Collection[PathKey], *, named: bool) -> int:
        begun = trio.current_time()
        await self._prepare(name, asker)
        mark = self._answers.cache.mark
        reply = await (self._ask(name, name, asker) if named else self._ask_unnamed(name, asker))
        count = _count(reply) if reply else 0
        if not (reply and count):
            if not self._partitions.is_barred(name.pkey):
                self._failed(name, "no table")
            return 0
        paths = (path for path in paths_in(reply) if partition(name.pkey) in (0, partition(pkey_of(path))))
        taken = await self._answers.store_table(name, paths, count, mark, preloaded=False)
        if len(reply.data) % reply.stride or self._lacks(name, expected, mark):
            self._failed(name, f"only {taken} paths of a table")
        else:
            self._note_size(name, count)
            self._succeeded(name, f"loaded {taken} paths in {trio.current_time() - begun:.2f} s")
        return taken

    async def _ask(self, name: TableKey, asked: TableKey, asker: Process) -> SaMad | None:
        return await self._sa.ask_table(asked.query, asker, partial(self._release_misses, name))

    async def _ask_unnamed(self, name: TableKey, asker: Process) -> SaMad | None:
        reply = await self._ask(name, name._replace(pkey=0), asker)
        if reply is None or not _count(reply):
            return None
        ask = partial(self._answers.ask, asker=asker)
        if await self._partitions.judge(name, list(paths_in(reply)), ask, qos=self._sa.qos):
            return reply
        return await self._ask(name, name, asker) if self._partitions.may_name(name.pkey) else None

    async def _prepare(self, name: TableKey, asker: Process) -> None:
        """A table may be long in coming, so first make sure that the SA is there, and that the subnet explains a wait.

        The kernel does not wait, so for it only the first matters.
        """
        if trio.current_time() - self._sa.pace.heard_at > HEARD_LATELY_S:
            await self._sa.probe(asker)
        if asker is not KERNEL:
            async with trio.open_nursery() as nursery:
                for size in self._sa.pace.suspected_sizes(trio.current_time()):
                    nursery.start_soon(self._look_for_port, name, size // 2, asker)

    async def _look_for_port(self, name: TableKey, number: int, asker: Process) -> None:
        lid = number << self._port.lmc
        with suppress(ResolveError):
            if lid in UNICAST_LIDS and await self._answers.ask(PathKey(name.sgid, name.slid, 0, NO_GID, lid), asker):
                self._size.note_at_least(number)

    def _note_size(self, name: TableKey, count: int) -> None:
        """The SA visits every port for any table, but only a full member's of the default partition lists them all."""
        if self._partitions.sees_all and partition(name.pkey) == DEFAULT_PARTITION:
            self._size.note_count(count)
        else:
            self._size.note_at_least(count)

    def _lacks(self, name: TableKey, expected: Collection[PathKey], mark: int) -> bool:
        """Whether it misses more of the peers that were there a moment ago than may have left since."""
        cache = self._answers.cache
        table = cache.tables.get(name)
        kept = [key for key in expected if not cache.overtaken(mark, key.dgid, key.dlid)]
        found = [key for key in kept if table and (entry := table.find(key)) and entry.given_at == table.filled_at]
        return len(found) < len(kept) * 3 / 4

    def _succeeded(self, name: TableKey, text: str) -> None:
        self._report(text)
        self._rent.bought(name)

    def _failed(self, name: TableKey, what: str) -> None:
        self._report(f"the SA gave {what}; paths are asked for singly")
        self._counters.table_failures += 1
        self._rent.failed(name, trio.current_time(), random.random())

    def _report(self, text: str) -> None:
        log.info("%s: %s", self._port.label, text)
        self._observer.port_event(self._port.label, text)
