"""What an operator can have done to the caches and asked of the SA: flush, warm, verify and probe."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

import trio

from acmd.cache.paths import same_route
from acmd.resolve.active import ActivePort
from acmd.resolve.errors import ResolveError
from acmd.resolve.listing import Listing, batches, path_entry, path_report
from acmd.resolve.node import Node
from acmd.wire.control import ControlError, Refusal
from acmd.wire.entries import Difference, Flushed, Verified, Warmed
from acmd.wire.sa import path_query
from acmd.wire.target import Target

Progress: TypeAlias = Callable[[int, int], Awaitable[None]]  # told how many are done, and of how many

VERIFY_PER_S = 200
PROBE_TIMEOUT_S = 1.5


class Upkeep:
    """Acts on all active ports. It owns only the lock that keeps users from multiplying `verify`'s rate."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._verifying = trio.Lock()

    def flush(self, target: Target | None) -> Flushed:
        """Forget one destination, or everything."""
        gids = Listing(self._node).gids_of(target) if target else set()
        paths = addresses = 0
        for port in self._node.directory.active:
            before = len(port.paths.cache)
            if target:
                port.paths.forget(gids, [target.lid])
            else:
                port.paths.flush()
            paths += before - len(port.paths.cache)
            if target and not target.address:
                continue
            for endpoint in port.endpoints.values():
                before = len(endpoint.finder.learned)
                endpoint.finder.forget(target.address if target else None)
                addresses += before - len(endpoint.finder.learned)
        return Flushed(paths, addresses)

    async def warm(self, on_progress: Progress) -> tuple[Warmed, ...]:
        endpoints = [
            endpoint
            for port in self._node.directory.active
            for endpoint in port.endpoints.values()
            if endpoint.addresses or endpoint is port.default_endpoint
        ]
        if not endpoints:
            raise ControlError(Refusal.FAILED, "no InfiniBand port is active; see acmctl status")
        loaded = []
        for done, endpoint in enumerate(endpoints):
            await on_progress(done, len(endpoints))
            port = endpoint.port
            count = 0
            with suppress(ResolveError):
                count = await port.paths.tables.fetch(port.table_key(endpoint)).outcome()
            loaded.append(Warmed(port.info.device, port.info.number, endpoint.pkey, count))
        return tuple(loaded)

    async def verify(self, on_difference: Callable[[Difference], Awaitable[None]], on_progress: Progress) -> Verified:
        """Ask the SA for each cached path, one at a time. What differs is reported, and put right."""
        if self._verifying.locked():
            raise ControlError(Refusal.FAILED, "another verify is under way; try again when it has ended")
        async with self._verifying:
            return await self._verify(on_difference, on_progress)

    async def _verify(self, on_difference: Callable[[Difference], Awaitable[None]], on_progress: Progress) -> Verified:
        total = sum(len(port.paths.cache) for port in self._node.directory.active)
        checked = different = 0
        for port in self._node.directory.active:
            cached = []  # taken first: one correction drops the entries that it casts doubt on
            for batch in batches(port.paths.cache.entries()):
                cached += batch
                await trio.lowlevel.checkpoint()
            for key, entry in cached:
                next_at = trio.current_time() + 1 / VERIFY_PER_S
                mark = port.paths.cache.invalidations
                try:
                    actual = port.paths.path_in(await port.paths.ask(path_query(key.record)), key)
                except ResolveError as error:
                    raise ControlError(Refusal.FAILED, f"{port.info.label}: {error.reason}") from None
                checked += 1
                if actual is None or not same_route(entry.path, actual):
                    different += 1
                    if not port.paths.cache.in_doubt_since(mark, key, actual):
                        port.paths.confirm(key, actual)
                    sa_path = path_report(actual) if actual else None
                    await on_difference(Difference(**vars(path_entry(port, key, entry)), sa_path=sa_path))
                await on_progress(checked, max(checked, total))
                await trio.sleep_until(next_at)
        return Verified(checked, different)

    async def probe(self) -> tuple[str, ...]:
        """A message for each port whose SA does not answer just now."""
        unanswered = {port.info.label: port.sa.silence for port in self._node.directory.active}

        async def probe(port: ActivePort) -> None:
            with suppress(ResolveError):
                if await port.paths.probe():
                    del unanswered[port.info.label]

        with trio.move_on_after(PROBE_TIMEOUT_S):
            async with trio.open_nursery() as nursery:
                for port in self._node.directory.active:
                    nursery.start_soon(probe, port)
        return tuple(f"{label}: {why}" for label, why in unanswered.items())
