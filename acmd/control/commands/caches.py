"""cache, verify, flush and warm."""

from __future__ import annotations

from dataclasses import dataclass

import trio

from acmd.control.call import Call
from acmd.control.commands.arguments import Targets, below
from acmd.control.commands.handler import Handler
from acmd.resolve.listing import Listing, batches
from acmd.resolve.upkeep import Upkeep
from acmd.wire.entries import (
    AddressEntry,
    CacheEntry,
    Difference,
    Flush,
    Flushed,
    ListCache,
    Listed,
    Verified,
    Verify,
    Warm,
    Warmed,
)
from acmd.wire.ib import partition


@dataclass(frozen=True)
class CacheCommands:
    """List the caches, or act on them."""

    listing: Listing
    upkeep: Upkeep
    targets: Targets

    def handlers(self) -> list[Handler]:
        return [
            Handler(ListCache, self._cache),
            Handler(Verify, self._verify),
            Handler(Flush, self._flush),
            Handler(Warm, self._warm),
        ]

    async def _cache(self, command: ListCache, call: Call[CacheEntry]) -> Listed:
        pkey = below(1 << 16, "pkey", command.pkey)
        names = await self.targets.names_of(command.dest)

        def matches(entry: CacheEntry) -> bool:
            return (
                command.kind in (None, entry.kind)
                and command.device in (None, entry.device)
                and command.origin in (None, entry.origin)
                and (not pkey or partition(entry.pkey or pkey) == partition(pkey))
                and (names is None or not names.isdisjoint(_names_in(entry)))
            )

        count = 0
        for batch in batches(self.listing.entries()):
            found = list(filter(matches, batch))
            await call.send_items(found)
            count += len(found)
        return Listed(count)

    async def _verify(self, command: Verify, call: Call[Difference]) -> Verified:
        return await self.upkeep.verify(
            lambda difference: call.send_items([difference]), call.send_progress, call.caller
        )

    async def _flush(self, command: Flush, call: Call[None]) -> Flushed:
        if command.dest is None:
            return self.upkeep.flush(None)
        results = []
        for target in self.targets.parse_all(command.dest):
            results.append(self.upkeep.flush(target))
            await trio.lowlevel.checkpoint()
        return Flushed(sum(each.paths for each in results), sum(each.addresses for each in results))

    async def _warm(self, command: Warm, call: Call[None]) -> tuple[Warmed, ...]:
        return await self.upkeep.warm(call.send_progress, call.caller)


def _names_in(entry: CacheEntry) -> tuple[str, ...]:
    if isinstance(entry, AddressEntry):
        return entry.dest, entry.gid
    return entry.dest, entry.path.dgid, f"lid:{entry.path.dlid}"
