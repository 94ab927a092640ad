"""Fetching a port's whole table of paths, once single queries have cost the SA as much, however slow it is."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Collection, Iterator
from functools import partial

import trio

from acmd.cache.counters import PortCounters
from acmd.cache.keys import PathKey, TableKey
from acmd.cache.rent import Account, Rent
from acmd.cache.size import SubnetSize
from acmd.cache.timing import FEWEST_MISSES, SA_WORD_S, table_price
from acmd.fabric.observer import Happening, Observer
from acmd.fabric.sa import SaClient, SaState
from acmd.host.interfaces import PortInfo
from acmd.host.processes import Process
from acmd.lookup.answers import Answers
from acmd.lookup.flights import Flight, Flights
from acmd.lookup.lifetime import Lifetime
from acmd.wire.ib import DEFAULT_PARTITION, FULL_MEMBER, NO_GID, partition
from acmd.wire.origins import Step
from acmd.wire.path import RECORD, pkey_of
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
        self._flights: Flights[TableKey, int] = Flights(lifetime, Step.PATH, counters.lookups)
        self._arrivals: dict[TableKey, trio.Event] = {}  # of the tables that misses still wait for
        self._quiet_partitions = _quiet_partitions(port)
        self._small_partitions: set[int] = set()  # known to lack some port that we can see

    def _is_listed(self, key: PathKey) -> bool:
        """A table holds paths between base LIDs, and none through a router."""
        if key.slid != self._port.lid or key.dlid % (1 << self._port.lmc):
            return False
        return key.dgid == NO_GID or key.dgid[:8] == key.sgid[:8]

    def _is_barred(self, pkey: int) -> bool:
        return self._sa.qos and partition(pkey) in self._small_partitions

    def account(self, key: PathKey) -> Account | None:
        """Where this miss pays its rent, if a table could answer it."""
        can_ask = self._sa.umad is not None and not self._is_barred(key.pkey)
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
        idle = name not in self._flights.running and self._sa.state is SaState.UP
        if account and idle and self._rent.may_buy(name, now) and account.reaches(self._price(name), now):
            self._start(name, asker, account.answered, quietly=partition(name.pkey) not in self._quiet_partitions)
        return self._arrivals.get(name) if self._is_listed(key) else None

    def _price(self, name: TableKey) -> int:
        """With no echoes every job is a cold one. If the last table was worth its price, the next is bought early."""
        price = table_price(self._size.ports)
        last = self._answers.cache.tables.get(name)
        return FEWEST_MISSES if last and not self._echoes_work() and last.paths_used >= 2 * price else price

    def fetch(self, name: TableKey, asker: Process) -> Flight[int]:
        """At an operator's word. The result is the number of paths loaded."""
        return self._flights.running.get(name) or self._start(name, asker, (), quietly=False)

    def _start(self, name: TableKey, asker: Process, expected: Collection[PathKey], *, quietly: bool) -> Flight[int]:
        flight = self._flights.join(name, partial(self._fetch, name, asker, expected, quietly=quietly))
        self._arrivals[name] = trio.Event()
        return flight

    def _release_misses(self, name: TableKey) -> None:
        if name in self._arrivals:
            self._arrivals.pop(name).set()

    async def _fetch(self, name: TableKey, asker: Process, expected: Collection[PathKey], *, quietly: bool) -> int:
        begun = trio.current_time()
        mark = self._answers.cache.mark
        try:
            reply = await (self._ask_quietly(name, asker) if quietly else self._ask(name, name, asker))
            count = _count(reply) if reply else 0
            if not (reply and count):
                if not self._is_barred(name.pkey):
                    self._failed(name, "no table")
                return 0
            paths = (path for path in paths_in(reply) if partition(name.pkey) in (0, partition(pkey_of(path))))
            taken = await self._answers.store_table(name, paths, count, mark, preloaded=False)
            if len(reply.data) % reply.stride or self._lacks(name, expected, mark):
                self._failed(name, f"only {taken} paths of a table")
            else:
                self._succeeded(name, count, f"loaded {taken} paths in {trio.current_time() - begun:.2f} s")
            return taken
        finally:
            self._rent.account(name).close()
            self._release_misses(name)

    async def _ask(self, name: TableKey, asked: TableKey, asker: Process) -> SaMad | None:
        return await self._sa.ask_table(asked.query, asker, partial(self._release_misses, name))

    async def _ask_quietly(self, name: TableKey, asker: Process) -> SaMad | None:
        """Name no P_Key: the SA then gives each peer's first common partition, and OpenSM's default one comes last.

        Under QoS a rule may go by the P_Key that is named, so that only shows whether to name it is harmless.
        """
        reply = await self._ask(name, name._replace(pkey=0), asker)
        if reply is None or not _count(reply) or not self._sa.qos:
            return reply
        number = partition(name.pkey)
        if any(partition(pkey_of(path)) != number for path in paths_in(reply)):
            self._small_partitions.add(number)
            return None
        self._quiet_partitions.add(number)
        return await self._ask(name, name, asker)

    def _lacks(self, name: TableKey, expected: Collection[PathKey], mark: int) -> bool:
        """Whether it misses more of the peers that were there a moment ago than may have left since."""
        cache = self._answers.cache
        table = cache.tables.get(name)
        kept = [key for key in expected if not cache.overtaken(mark, key.dgid, key.dlid)]
        found = [key for key in kept if table and (entry := table.find(key)) and entry.given_at == table.filled_at]
        return len(found) < len(kept) * 3 / 4

    def _succeeded(self, name: TableKey, count: int, text: str) -> None:
        log.info("%s: %s", self._port.label, text)
        self._observer.happened(Happening.TABLE, self._port.label, text)
        self._rent.bought(name)
        self._size.note_table(count)

    def _failed(self, name: TableKey, what: str) -> None:
        text = f"the SA gave {what}; paths are asked for singly"
        log.info("%s: %s", self._port.label, text)
        self._observer.happened(Happening.TABLE, self._port.label, text)
        self._counters.table_failures += 1
        self._rent.failed(name, trio.current_time(), random.random())


def _quiet_partitions(port: PortInfo) -> set[int]:
    """Those that a table may name unasked; 0 stands for naming none.

    OpenSM logs and flushes an error for each port that we can see and that the named partition lacks. All ports are
    in the default partition, and a limited member sees few of them through it.
    """
    others = port.partitions.keys() - {DEFAULT_PARTITION}
    if port.partitions.get(DEFAULT_PARTITION, 0) & FULL_MEMBER or not others:
        return {0, DEFAULT_PARTITION}
    return {0, *others} if len(others) == 1 else {0}
