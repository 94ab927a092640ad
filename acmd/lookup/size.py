"""How many ports a subnet has, which sets the price of a table. The SA has no cheap way to tell."""

from __future__ import annotations

import bisect

_MOST_LIDS = 2048


class SubnetSize:
    """Counted once a table of all ports has come, and until then judged by the LIDs seen, which an SM hands out from 1.

    LMC multiplies LIDs, and a few may lie far from the rest. The SM's own often does, so it is never noted.
    """

    def __init__(self) -> None:
        self.ports = 1
        self.counted = False
        self._least = 1
        self._seen: list[int] = []

    def note_own_lid(self, lid: int, lmc: int) -> None:
        """A job's ranks may all begin with the lowest LIDs. Were every port to believe those, all would buy at once."""
        self.note_lid(lid, lmc)
        self.note_at_least(lid >> lmc)

    def note_at_least(self, ports: int) -> None:
        if not self.counted:
            self._least = max(self._least, ports)
            self.ports = max(self.ports, ports)

    def note_lid(self, lid: int, lmc: int) -> None:
        number = lid >> lmc
        at = bisect.bisect_left(self._seen, number)
        if self.counted or number in self._seen[at : at + 1] or len(self._seen) >= _MOST_LIDS:
            return
        self._seen.insert(at, number)
        median = self._seen[(len(self._seen) - 1) // 2]
        self.ports = max(self._least, self._seen[bisect.bisect_right(self._seen, 4 * median) - 1])

    def note_count(self, ports: int) -> None:
        self.ports = ports
        self.counted = True
