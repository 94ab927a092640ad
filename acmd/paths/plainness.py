"""Which of a port's paths are so ordinary that an echo alone may keep them.

An echo says nothing of the SL, MTU or rate that the SA would give now. A path is plain if all the port's paths have
one SL, and its MTU and rate are no worse than the commonest. A link that was cached while degraded is thus not plain.
"""

from __future__ import annotations

from array import array
from collections import Counter

from acmd.wire.ib import CODE_BITS, RATE_GBPS, UNICAST_LIDS
from acmd.wire.path import MTU, RATE, SL, dlid_of


def _link(path: bytes) -> int:
    """The MTU and rate codes, as one number."""
    return (path[MTU] & CODE_BITS) << 8 | path[RATE] & CODE_BITS


def _quality(link: int) -> tuple[float, int]:
    return RATE_GBPS.get(link & 0xFF, 0), link >> 8


class Plainness:
    """A census of the port's paths, with one vote for each DLID however often it is asked for."""

    def __init__(self) -> None:
        self._by_lid = array("H", bytes(2 * UNICAST_LIDS.stop))
        self._links: Counter[int] = Counter()
        self._sls: set[int] = set()
        self._verdicts: dict[int, bool] = {}  # by link

    def note(self, path: bytes) -> None:
        self._sls.add(path[SL] & 0xF)
        dlid = dlid_of(path)
        old = self._by_lid[dlid]
        new = _link(path)
        if old != new:
            self._by_lid[dlid] = new
            self._links[old] -= bool(old)
            self._links[new] += 1
            self._verdicts.clear()

    def is_plain(self, path: bytes) -> bool:
        link = _link(path)
        if link not in self._verdicts:
            commonest = max(self._links, key=lambda each: (self._links[each], _quality(each)), default=link)
            rate, mtu = _quality(link)
            usual_rate, usual_mtu = _quality(commonest)
            self._verdicts[link] = rate >= usual_rate and mtu >= usual_mtu
        return len(self._sls) <= 1 and self._verdicts[link]
