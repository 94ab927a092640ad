"""What an operator can have done to the caches and asked of the SA: flush, warm, verify and probe."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import trio

from acmd.admin.listing import Listing, batches, path_entry, path_report
from acmd.host.os.askers import DAEMON, Process
from acmd.lookup.errors import ResolveError
from acmd.node.active import ActivePort, Endpoint
from acmd.node.node import Node
from acmd.wire.control.entries import Difference, Flushed, Verified, Warmed
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.question import Target

Progress: TypeAlias = Callable[[int, int], Awaitable[None]]  # told how many are done, and of how many
OnDifference: TypeAlias = Callable[[Difference], Awaitable[None]]

VERIFY_PER_S = 200
PROBE_TIMEOUT_S = 1.5
_SIGN_OF_LIFE_S = 2.0  # a table may take minutes, and acmctl takes a long silence for a hang


class Upkeep:
    """Acts on all active ports. It owns only the lock that keeps users from multiplying `verify`'s rate."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._verifying = trio.Lock()

    def flush(self, target: Target | None) -> Flushed:
        """Forget one destination, or everything."""
        gids = Listing(self._node).gids_of(target) if target else set()
        paths = 0
        addresses = 0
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

    async def warm(self, on_progress: Progress, asker: Process = DAEMON) -> tuple[Warmed, ...]:
        await self._node.settle()
        places = [
            (port, endpoint)
            for port in self._node.directory.active
            for endpoint in port.endpoints.values()
            if endpoint.own.addresses or endpoint is port.default_endpoint
        ]
        if not places:
            raise ControlError(Refusal.FAILED, "no InfiniBand port is active; see acmctl status")
        loaded = []
        for done, (port, endpoint) in enumerate(places):
            count = await _warm(port, endpoint, asker, partial(on_progress, done, len(places)))
            loaded.append(Warmed(port.info.device, port.info.number, endpoint.pkey, count))
        return tuple(loaded)

    async def verify(self, on_difference: OnDifference, on_progress: Progress, asker: Process = DAEMON) -> Verified:
        """Ask the SA for each cached path, one at a time. What differs is reported, and put right."""
        if self._verifying.locked():
            raise ControlError(Refusal.FAILED, "another verify is under way; try again when it has ended")
        async with self._verifying:
            return await self._verify(on_difference, on_progress, asker)

    async def _verify(self, on_difference: OnDifference, on_progress: Progress, asker: Process) -> Verified:
        total = sum(len(port.paths.cache) for port in self._node.directory.active)
        checked = 0
        different = 0
        for port in self._node.directory.active:
            cached = []  # taken first: one correction drops the entries that it casts doubt on
            for batch in batches(port.paths.cache.entries()):
                cached += batch
                await trio.lowlevel.checkpoint()
            for key, entry in cached:
                next_at = trio.current_time() + 1 / VERIFY_PER_S
                try:
                    agrees, actual = await port.paths.verify(key, entry, asker)
                except ResolveError as error:
                    raise ControlError(Refusal.FAILED, f"{port.info.label}: {error.reason}") from None
                checked += 1
                if not agrees:
                    different += 1
                    sa_path = path_report(actual) if actual else None
                    await on_difference(Difference(**vars(path_entry(port, key, entry)), sa_path=sa_path))
                await on_progress(checked, max(checked, total))
                await trio.sleep_until(next_at)
        return Verified(checked, different)

    async def probe(self, asker: Process = DAEMON) -> tuple[str, ...]:
        """A message for each port whose SA does not answer just now."""
        deadline = trio.current_time() + PROBE_TIMEOUT_S
        with trio.move_on_at(deadline):
            await self._node.settle()
        unanswered = {port.info.label: port.sa.silence for port in self._node.directory.active}

        async def probe(port: ActivePort) -> None:
            with suppress(ResolveError):
                if await port.paths.probe(asker):
                    del unanswered[port.info.label]

        with trio.move_on_at(deadline):
            async with trio.open_nursery() as nursery:
                for port in self._node.directory.active:
                    nursery.start_soon(probe, port)
        return tuple(f"{label}: {why}" for label, why in unanswered.items())


async def _warm(port: ActivePort, endpoint: Endpoint, asker: Process, show_life: Callable[[], Awaitable[None]]) -> int:
    """The number of paths loaded."""
    await show_life()
    with suppress(ResolveError):
        table = port.paths.tables.fetch(port.table_key(endpoint), asker)
        while True:
            with trio.move_on_after(_SIGN_OF_LIFE_S):
                return await table.outcome()
            await show_life()
    return 0
