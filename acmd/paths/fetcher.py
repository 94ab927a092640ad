"""Fetching a port's own table from the SA with a GetTable, without filling the SM's log.

For a GetTable that names a P_Key, OpenSM logs an error for each port that the asker can see and the partition lacks.
So a partition is named only where it is known to lack none. A table that names no P_Key gives each peer's first common
partition instead, with the default partition last.

If no peer's first partition can hide the wanted one, the paths in the wanted one are simply picked out. Otherwise the
whole table is used as an inferred one (see `table.py`): the SA's answer in the wanted partition gives each class its
P_Key and SL, and an echo in that partition shows that a peer is a member. Under a QoS policy neither will do, since a
rule may go by the P_Key that a request names. Such a partition is then left to queries.
"""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Collection, Iterator

import trio

from acmd.fabric.pace import SubnetSize
from acmd.fabric.sa import SaClient
from acmd.host.os.askers import Process
from acmd.lookup.context import PortContext
from acmd.paths.answers import Answers
from acmd.paths.keys import TableKey
from acmd.paths.qos import QosPolicy
from acmd.paths.table import PATHS_AT_A_TIME, Table
from acmd.wire.ib import DEFAULT_PARTITION, FULL_MEMBER, Gid, partition
from acmd.wire.path import RECORD, pkey_of, pkeys_in
from acmd.wire.question import Origin
from acmd.wire.sa import SaMad
from acmd.wire.text import RECENT_S, Trouble

# After a table that was refused, ignored or cut short, the next is put off with exponential back-off.
_FIRST_BACK_OFF_S = 30.0
_LONGEST_BACK_OFF_S = 3600.0
NO_TABLE = Trouble(
    "the SA gives no path table, so a launch costs it a query for each peer",
    "with NVIDIA's SM, check sa_enhanced_trust_model",
)


def path_count(reply: SaMad) -> int:
    return len(reply.table) // reply.stride if reply.stride >= RECORD.size else 0


def records_in(reply: SaMad) -> Iterator[bytes]:
    """The whole records of a table, in batches, and without any padding between them."""
    count = path_count(reply)
    for first in range(0, count, PATHS_AT_A_TIME):
        batch = bytes(reply.table[first * reply.stride : min(count, first + PATHS_AT_A_TIME) * reply.stride])
        yield batch if reply.stride == RECORD.size else b"".join(paths_in(batch, reply.stride))


def paths_in(records: bytes, stride: int = RECORD.size) -> list[bytes]:
    return [records[at : at + RECORD.size] for at in range(0, len(records), stride)]


class Fetcher:
    """Knows which partitions a table may name, and when the SA may be asked for the next."""

    def __init__(self, context: PortContext, sa: SaClient, answers: Answers, qos: QosPolicy, size: SubnetSize) -> None:
        self._context = context
        self._sa = sa
        self._answers = answers
        self._qos = qos
        self._size = size
        partitions = context.info.partitions
        others = partitions.keys() - {DEFAULT_PARTITION}
        self._sees_all = bool(partitions.get(DEFAULT_PARTITION, 0) & FULL_MEMBER)
        self._nameable = {0}  # 0 stands for naming no partition.
        if self._sees_all or not others:
            self._nameable.add(DEFAULT_PARTITION)  # Every port is in it.
        elif len(others) == 1:
            self._nameable |= others  # A limited member sees few ports through the default partition.
        self._lacking_ports: set[int] = set()  # A table has shown that these partitions may not be named.
        self._back_off: dict[int, tuple[float, float]] = {}  # by P_Key: its length, and when it ends
        self._refused_at = -math.inf  # if the latest request brought no table

    @property
    def trouble(self) -> Trouble | None:
        """The next request may be days away, so a refusal is not held against the SA until then."""
        return NO_TABLE if trio.current_time() - self._refused_at < RECENT_S else None

    def may_fetch(self, name: TableKey, now: float) -> bool:
        if self._qos.service_matters and partition(name.pkey) in self._lacking_ports:
            return False
        return self._sa.umad is not None and now >= self._back_off.get(name.pkey, (0, now))[1]

    def _put_off(self, name: TableKey, why: object) -> None:
        """The jitter keeps the ports that failed together from coming back together."""
        last_s = self._back_off.get(name.pkey, (_FIRST_BACK_OFF_S / 2, 0))[0]
        length_s = min(_LONGEST_BACK_OFF_S, 2 * last_s)
        self._back_off[name.pkey] = length_s, trio.current_time() + length_s * random.uniform(1, 1.5)
        self._context.counters.sa.table_failures += 1
        self._context.report(why, logging.WARNING if why is NO_TABLE else logging.INFO)

    def note_size(self, name: TableKey, paths: int, *, named: bool = True) -> None:
        """Take the subnet's size from a table, if it is one that lists every port."""
        if self._sees_all and (partition(name.pkey) == DEFAULT_PARTITION or not named):
            self._size.note_count(paths)

    async def fetch(
        self,
        asked: TableKey,
        asker: Process,
        expected: Collection[Gid],
        *,
        named: bool = False,
        may_infer: bool = False,
    ) -> Table | None:
        """Return None if the SA gives no table of use. It must list the `expected` peers, to which there are paths.

        With `named`, the request names its partition even if that costs errors in the SM's log.
        """
        asked_at = trio.current_time()
        cache = self._answers.cache
        mark = cache.mark
        number = partition(asked.pkey)
        named = named or number in self._nameable
        reply = await self._sa.ask_table((asked if named else asked._replace(pkey=0)).query, asker)
        if not (reply and path_count(reply)):
            if not self._sa.trouble:  # Otherwise the SA answers nothing, and tables are not the matter.
                self._refused_at = trio.current_time()
                self._put_off(asked, NO_TABLE)
            return None
        self._refused_at = -math.inf
        is_inferred = False
        if not named:
            firsts = await _partitions_in(reply)
            if self._qos.service_matters:
                (self._nameable if firsts == {number} else self._lacking_ports).add(number)
                return await self.fetch(asked, asker, expected) if firsts == {number} else None
            is_inferred = may_infer and not firsts <= {number, DEFAULT_PARTITION}
        table = Table(Origin.TABLE, asked_at, is_inferred=is_inferred)
        await _fill(table, reply, None if named or is_inferred else number)
        lacking = [gid for gid in expected if not table.lists(gid)]
        if len(reply.table) % reply.stride or len(lacking) > len(expected) / 4:
            self._put_off(asked, f"a table of {len(table)} paths lacks peers, so paths are asked for singly")
            return None
        self._back_off.pop(asked.pkey, None)
        self.note_size(asked, path_count(reply), named=named)
        self._answers.prune(table, mark)
        self._context.report(f"loaded {len(table)} paths in {trio.current_time() - asked_at:.2f} s")
        return table


async def _partitions_in(reply: SaMad) -> set[int]:
    pkeys = set()
    for batch in records_in(reply):
        pkeys |= pkeys_in(batch)
        await trio.lowlevel.checkpoint()
    return set(map(partition, pkeys))


async def _fill(table: Table, reply: SaMad, only_partition: int | None) -> None:
    """Add the paths to the table, and let clients be served meanwhile."""
    for batch in records_in(reply):
        if only_partition is not None:
            batch = b"".join(path for path in paths_in(batch) if partition(pkey_of(path)) == only_partition)
        table.add_paths(batch)
        await trio.lowlevel.checkpoint()
