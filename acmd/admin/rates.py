"""`slow`: the peers whose path has a lower rate than most, as after a link has come up with fewer lanes.

A peer is slow if its fastest cached path from a local port is slower than that port's median. The fastest counts, since
a QoS policy may limit the rate of one service. Tables are read by their classes, so no path is built for a sound peer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from statistics import median_high

import trio

from acmd.admin.caches import ENTRIES_PER_TURN, age_s, path_entry
from acmd.base.containers import batches
from acmd.node.active import ActivePort
from acmd.paths.keys import PathKey, TableKey
from acmd.wire.control.entries import Compared, SlowPeer
from acmd.wire.ib import CODE_BITS, PREFIX, RATE_GBPS, guid_of
from acmd.wire.path import DGID, RATE, pkey_of

_PEERS_PER_TURN = 4096  # This is about two milliseconds' work, after which clients are served.


def _gbps(path: bytes) -> float:
    return RATE_GBPS.get(path[RATE] & CODE_BITS, 0)


class _Rates:
    """The rate of the fastest path from one port to each peer, by the peer's GUID."""

    def __init__(self, port: ActivePort) -> None:
        self._port = port
        self._cache = port.paths.cache
        self._single_keys: dict[int, list[PathKey]] = {}
        self.gbps: dict[int, float] = {}
        self.oldest_at = math.inf

    async def read(self) -> None:
        # A single answer that the cache prefers is the newer. It replaces only the entry of the table that would hold
        # it, since another service or partition may have another rate.
        replaced: defaultdict[TableKey, set[int]] = defaultdict(set)
        known = self.gbps.get
        for keys in batches(list(self._cache.singles.entries), _PEERS_PER_TURN // 8):
            for key in keys:
                if entry := self._cache.get(key):
                    guid = guid_of(entry.path[DGID])
                    self.gbps[guid] = max(known(guid, 0), _gbps(entry.path))
                    replaced[self._cache.table_name(key._replace(pkey=key.pkey or pkey_of(entry.path)))].add(guid)
                    self._single_keys.setdefault(guid, []).append(key)
                    self.oldest_at = min(self.oldest_at, entry.given_at)
            await trio.lowlevel.checkpoint()
        for name, table in list(self._cache.tables.items()):
            self.oldest_at = min(self.oldest_at, table.given_at)
            of_class = list(map(_gbps, table.classes))
            outdated = replaced[name]
            for batch in batches(table.entries(), _PEERS_PER_TURN):
                self.gbps |= {
                    guid: of_class[number]
                    for guid, _, number in batch
                    if of_class[number] > known(guid, 0) and guid not in outdated
                }
                await trio.lowlevel.checkpoint()
        for own in self._port.info.gids:
            self.gbps.pop(guid_of(own), None)

    def describe(self, guid: int, usual_gbps: float) -> SlowPeer | None:
        """None if no path with that rate can be served, as when it has been dropped meanwhile."""
        in_tables = (name.path_to(name.sgid[PREFIX] + guid.to_bytes(8, "big")) for name in self._cache.tables)
        for key in chain(self._single_keys.get(guid, ()), in_tables):
            if (entry := self._cache.get(key)) and _gbps(entry.path) == self.gbps[guid]:
                return SlowPeer(**vars(path_entry(self._port, key, entry)), usual_gbps=usual_gbps, ports=())
        return None


async def slow_peers(ports: list[ActivePort]) -> tuple[list[SlowPeer], Compared]:
    """A peer that looks the same from several ports is listed once."""
    found: dict[tuple[int, float, float], tuple[SlowPeer, list[str]]] = {}
    peers: set[int] = set()
    oldest_at = math.inf
    for port in ports:
        rates = _Rates(port)
        await rates.read()
        peers.update(rates.gbps)
        oldest_at = min(oldest_at, rates.oldest_at)
        usual = median_high(rates.gbps.values() or [0])
        await trio.lowlevel.checkpoint()
        slower = sorted((guid, gbps, usual) for guid, gbps in rates.gbps.items() if gbps < usual)
        for batch in batches(slower, ENTRIES_PER_TURN):
            for key in batch:
                if key not in found and (peer := rates.describe(key[0], usual)):
                    found[key] = peer, []
                if key in found:
                    found[key][1].append(port.info.name)
            await trio.lowlevel.checkpoint()
    listed = [replace(peer, ports=tuple(seen_from)) for peer, seen_from in found.values()]
    return listed, Compared(len(peers), age_s(oldest_at) if peers else None)
