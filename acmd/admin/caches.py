"""What an operator can do with the caches of all ports: flush, warm and verify them."""

from __future__ import annotations

import math
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

import trio

from acmd.addresses.neighbours import Outlet
from acmd.base.containers import batches
from acmd.host.os.askers import Process
from acmd.lookup.errors import ResolveError
from acmd.node.active import ActivePort, Endpoint
from acmd.node.node import Node
from acmd.paths.keys import CachedPath, PathKey
from acmd.wire.control.entries import (
    Difference,
    Flushed,
    PathEntry,
    PathReport,
    Verified,
    Warmed,
)
from acmd.wire.control.protocol import ControlError, Refusal
from acmd.wire.ib import NO_GID, Gid, gid_text
from acmd.wire.path import PathRecord, dlid_of, pkey_of
from acmd.wire.question import Target, port_text

Progress: TypeAlias = Callable[[int, int], Awaitable[None]]  # is told how many are done, and of how many
OnDifference: TypeAlias = Callable[[Difference], Awaitable[None]]

VERIFY_PER_S = 200
VERIFY_SAMPLE = 32  # paths that a user other than root may verify at one go
ENTRIES_PER_TURN = 32
_SIGN_OF_LIFE_S = 2.0  # a table may take minutes, and acmctl takes a long silence for a hang


class Caches:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._verifying = trio.Lock()  # so that several runs cannot multiply the rate

    def gids_of(self, target: Target) -> set[Gid]:
        """The GIDs that the target is known to have. Nothing is sent to find out."""
        if not target.address:
            return {target.gid} - {NO_GID}
        endpoints = [endpoint for port in self._node.directory.active for endpoint in port.endpoints.values()]
        owners = [endpoint.finder.known(target.address, Outlet(endpoint.own.ifindexes)) for endpoint in endpoints]
        return {owner.gid for owner in owners if owner}

    def flush(self, target: Target | None) -> Flushed:
        """Forget one destination, or everything."""
        gids = self.gids_of(target) if target else set()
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

    async def warm(self, on_progress: Progress, asker: Process) -> tuple[Warmed, ...]:
        await self._node.settle()
        places = [
            (port, endpoint)
            for port in self._node.directory.active
            for endpoint in port.endpoints.values()
            if endpoint.own.addresses or endpoint is port.default_endpoint
        ]
        if not places:
            raise ControlError(Refusal.FAILED, "no InfiniBand port is active", "see acmctl status")
        loaded = []
        for done, (port, endpoint) in enumerate(places):
            count = await _warm(port, endpoint, asker, partial(on_progress, done, len(places)))
            loaded.append(Warmed(port.info.device, port.info.number, endpoint.pkey, count))
        return tuple(loaded)

    async def verify(
        self, on_difference: OnDifference, on_progress: Progress, asker: Process, *, only_sample: bool
    ) -> Verified:
        """Ask the SA for each cached path, one at a time. A path that differs is reported and corrected."""
        if self._verifying.locked():
            raise ControlError(Refusal.FAILED, "another verify is under way", "try again when it has ended")
        async with self._verifying:
            # All entries are copied first, since one correction may drop others from the cache.
            cached = []
            for port in self._node.directory.active:
                for batch in batches(port.paths.cache.entries(), ENTRIES_PER_TURN):
                    cached += [(port, key, entry) for key, entry in batch]
                    await trio.lowlevel.checkpoint()
            chosen = random.sample(cached, min(VERIFY_SAMPLE, len(cached))) if only_sample else cached
            different = 0
            for done, (port, key, entry) in enumerate(chosen, 1):
                next_at = trio.current_time() + 1 / VERIFY_PER_S
                if difference := await _difference(port, key, entry, asker):
                    different += 1
                    await on_difference(difference)
                await on_progress(done, len(chosen))
                await trio.sleep_until(next_at)
            return Verified(len(chosen), different, unchecked=len(cached) - len(chosen))


async def _difference(port: ActivePort, key: PathKey, entry: CachedPath, asker: Process) -> Difference | None:
    try:
        agrees, actual = await port.paths.verify(key, entry, asker)
    except ResolveError as error:
        raise ControlError(Refusal.FAILED, *error.trouble.of(port.info.label)) from None
    if agrees:
        return None
    return Difference(**vars(path_entry(port, key, entry)), sa_path=path_report(actual) if actual else None)


async def _warm(port: ActivePort, endpoint: Endpoint, asker: Process, show_life: Callable[[], Awaitable[None]]) -> int:
    """Fetch the endpoint's table, and return its number of paths, or 0 if the SA gave none."""
    await show_life()
    with suppress(ResolveError):
        table = port.paths.tables.warm(port.table_key(endpoint), asker)
        while True:
            with trio.move_on_after(_SIGN_OF_LIFE_S):
                return await table.outcome()
            await show_life()
    return 0


def age_s(confirmed_at: float | None) -> float | None:
    return None if confirmed_at is None else trio.current_time() - confirmed_at


def path_entry(port: ActivePort, key: PathKey, entry: CachedPath) -> PathEntry:
    now = trio.current_time()
    confirmation = port.paths.confirmations.latest(entry)
    confirmed = confirmation.at > -math.inf  # a preloaded or shared entry waits for its first echo
    return PathEntry(
        kind="path",
        device=port.info.device,
        port=port.info.number,
        pkey=key.pkey or pkey_of(entry.path),
        dest=port_text(key.dgid, key.dlid),
        service_id=key.qos.service_id or 0,
        origin=entry.origin,
        confirmed_by=confirmation.by if confirmed else None,
        age_s=now - (confirmation.at if confirmed else entry.given_at),
        uses=port.paths.cache.uses[dlid_of(entry.path)],
        path=path_report(entry.path),
    )


def path_report(path: bytes) -> PathReport:
    record = PathRecord.decode(path)
    return PathReport(
        sgid=gid_text(record.sgid),
        dgid=gid_text(record.dgid),
        slid=record.slid,
        dlid=record.dlid,
        pkey=record.pkey,
        sl=record.sl,
        mtu_bytes=record.mtu_bytes,
        rate_gbps=record.rate_gbps,
        lifetime_s=record.lifetime_s,
        reversible=record.reversible,
        hop_limit=record.hop_limit,
        traffic_class=record.traffic_class,
        flow_label=record.flow_label,
        record=path.hex(),
    )
