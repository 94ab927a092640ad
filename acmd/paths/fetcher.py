"""Fetching a port's own table from the SA with a GetTable, without filling the SM's log.

For a GetTable that names a P_Key, OpenSM logs an error for each port that the asker can see and the partition lacks.
So a partition is named only where it is known to lack none. A table that names no P_Key gives each peer's first common
partition instead, with the default partition last.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Collection

import trio

from acmd.fabric.pace import SubnetSize
from acmd.fabric.sa import SaClient
from acmd.host.os.askers import Process
from acmd.lookup.context import PortContext
from acmd.paths.answers import Answers
from acmd.paths.keys import PathKey, TableKey
from acmd.paths.table import Table
from acmd.wire.ib import DEFAULT_PARTITION, FULL_MEMBER, partition
from acmd.wire.path import PKEY, RECORD, SL, pkey_of
from acmd.wire.question import Origin
from acmd.wire.sa import SaMad
from acmd.wire.text import Trouble

# After a table that was refused, ignored, cut short or wrong, the next is put off with exponential back-off.
_FIRST_BACK_OFF_S = 30.0
_LONGEST_BACK_OFF_S = 3600.0
_NO_TABLE = Trouble(
    "the SA gives no path table, so a launch costs it a query for each peer",
    "with NVIDIA's SM, check sa_enhanced_trust_model",
)


def records_in(reply: SaMad | None) -> bytes:
    """The whole records of a table, without any padding between them."""
    if reply is None or reply.stride < RECORD.size:
        return b""
    end = len(reply.data) - len(reply.data) % reply.stride
    if reply.stride == RECORD.size:
        return reply.data[:end]
    return b"".join(reply.data[at : at + RECORD.size] for at in range(0, end, reply.stride))


def paths_in(records: bytes) -> list[bytes]:
    return [records[at : at + RECORD.size] for at in range(0, len(records), RECORD.size)]


class Fetcher:
    """Knows which partitions a table may name, and when the SA may be asked for the next."""

    def __init__(self, context: PortContext, sa: SaClient, answers: Answers, size: SubnetSize) -> None:
        self._context = context
        self._sa = sa
        self._answers = answers
        self._size = size
        partitions = context.info.partitions
        others = partitions.keys() - {DEFAULT_PARTITION}
        self._sees_all = bool(partitions.get(DEFAULT_PARTITION, 0) & FULL_MEMBER)
        self._nameable = {0}  # 0 stands for naming no partition.
        if self._sees_all or not others:
            self._nameable.add(DEFAULT_PARTITION)  # Every port is in it.
        elif len(others) == 1:
            self._nameable |= others  # A limited member sees few ports through the default partition.
        self._back_off: dict[int, tuple[float, float]] = {}  # by P_Key: its length, and when it ends
        self.trouble: Trouble | None = None

    def may_fetch(self, name: TableKey, now: float) -> bool:
        return self._sa.umad is not None and now >= self._back_off.get(name.pkey, (0, now))[1]

    def back_off(self, name: TableKey, why: object) -> None:
        """The jitter keeps the ports that failed together from coming back together."""
        last_s = self._back_off.get(name.pkey, (_FIRST_BACK_OFF_S / 2, 0))[0]
        length_s = min(_LONGEST_BACK_OFF_S, 2 * last_s)
        self._back_off[name.pkey] = length_s, trio.current_time() + length_s * random.uniform(1, 1.5)
        self._context.counters.sa.table_failures += 1
        self._context.report(why, logging.WARNING if why is _NO_TABLE else logging.INFO)

    def note_good_table(self, name: TableKey) -> None:
        self._back_off.pop(name.pkey, None)

    async def fetch(
        self, asked: TableKey, asker: Process, expected: Collection[PathKey], *, named: bool = False
    ) -> Table | None:
        """Return None if the SA gives no whole table. `expected` are paths that it has just given, which one must have.

        With `named`, the request names its partition even if that costs errors in the SM's log.
        """
        asked_at = trio.current_time()
        cache = self._answers.cache
        mark = cache.mark
        is_for_many_ports = cache.is_for_joined_ports(asked)
        number = partition(asked.pkey)
        named = named or number in self._nameable
        reply = await self._sa.ask_table((asked if named else asked._replace(pkey=0)).query, asker)
        records = all_records = records_in(reply)
        if not (reply and records):
            if not self._sa.trouble:  # Otherwise the SA answers nothing, and tables are not the matter.
                self.trouble = _NO_TABLE
                self.back_off(asked, _NO_TABLE)
            return None
        is_guess = False
        if not named:
            listed = paths_in(records)
            firsts = {partition(pkey_of(path)) for path in listed}
            if firsts == {number} and self._sa.qos:  # A QoS rule may go by the P_Key that is named.
                self._nameable.add(number)
                return await self.fetch(asked, asker, expected)
            is_guess = self._sa.qos or not firsts <= {number, DEFAULT_PARTITION}
            is_guess = is_guess and self._context.options.share_tables
            records = b"".join(_guess_partition(listed, asked.pkey) if is_guess else self._only_in(listed, number))
        needs_checks = is_guess or is_for_many_ports
        if needs_checks and expected and len(set(records[SL :: RECORD.size])) > 1:
            await self._answers.draws_sl(next(iter(expected)))  # If the SA does, no check can expect a certain SL.
        table = Table(Origin.TABLE, asked_at, records, needs_checks=needs_checks, needs_echo=is_guess)
        self._answers.prune(table, mark)
        kept = [key for key in expected if not cache.overtaken(mark, key.dgid, key.dlid)]
        if len(reply.data) % reply.stride or sum(table.find(key) is None for key in kept) > len(kept) / 4:
            self.back_off(asked, f"a table of {len(table)} paths lacks peers, so paths are asked for singly")
            return None
        if self._sees_all and (number == DEFAULT_PARTITION or not named):  # Then it lists every port.
            self._size.note_count(len(all_records) // RECORD.size, table.highest_lid)
        self.trouble = None
        self._context.report(f"loaded {len(table)} paths in {trio.current_time() - asked_at:.2f} s")
        return table

    def _only_in(self, listed: list[bytes], number: int) -> list[bytes]:
        """Under QoS none will do, since a rule may go by the P_Key that the request names."""
        return [] if self._sa.qos else [path for path in listed if partition(pkey_of(path)) == number]


def _guess_partition(listed: list[bytes], pkey: int) -> list[bytes]:
    """Any peer that is in more than the default partition may be in this one. An echo will show whether it is."""
    is_default = partition(pkey) == DEFAULT_PARTITION
    members = (path for path in listed if is_default or partition(pkey_of(path)) != DEFAULT_PARTITION)
    return [path[: PKEY.start] + pkey.to_bytes(2, "big") + path[PKEY.stop :] for path in members]
