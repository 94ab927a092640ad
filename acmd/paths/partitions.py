"""Which partitions a table may name.

OpenSM logs and flushes an error for each port that the asker can see and that the named partition lacks. A table that
names none gives each peer's first common partition instead, with the default one last, and so shows who may be lacking.
"""

from __future__ import annotations

import random
from collections.abc import Awaitable, Callable

from acmd.host.interfaces import PortInfo
from acmd.paths.keys import PathKey, TableKey
from acmd.wire.ib import DEFAULT_PARTITION, FULL_MEMBER, partition
from acmd.wire.path import DGID, pkey_of

_TRIAL_PEERS = 16


class Partitions:
    """What one port knows of that. 0 stands for naming none."""

    def __init__(self, port: PortInfo) -> None:
        self.sees_all = bool(port.partitions.get(DEFAULT_PARTITION, 0) & FULL_MEMBER)
        others = port.partitions.keys() - {DEFAULT_PARTITION}
        self._nameable = {0}
        if self.sees_all or not others:
            self._nameable.add(DEFAULT_PARTITION)  # every port is in it
        elif len(others) == 1:
            self._nameable |= others  # a limited member sees few ports through the default partition
        self._barred: set[int] = set()

    def may_name(self, pkey: int) -> bool:
        return partition(pkey) in self._nameable

    def is_barred(self, pkey: int) -> bool:
        """No table is of use without naming it, and it lacks some port."""
        return partition(pkey) in self._barred

    async def judge(
        self, name: TableKey, unnamed: list[bytes], ask: Callable[[PathKey], Awaitable[bytes | None]], *, qos: bool
    ) -> bool:
        """Whether the paths of a table that named no partition serve for this one. If not, it is named or barred.

        Under QoS they never do, since a rule may go by the P_Key that is named.
        """
        number = partition(name.pkey)
        firsts = {path[DGID]: partition(pkey_of(path)) for path in unnamed}
        hidden = [gid for gid, first in firsts.items() if first not in (number, DEFAULT_PARTITION)]
        if not qos and (not hidden or firsts.get(name.sgid) == number):
            return True
        whole = number == DEFAULT_PARTITION or DEFAULT_PARTITION not in firsts.values()
        for gid in random.sample(hidden, min(_TRIAL_PEERS, len(hidden))):
            whole = whole and await ask(name.path_to(gid)) is not None  # at most one error
        (self._nameable if whole else self._barred).add(number)
        return False
